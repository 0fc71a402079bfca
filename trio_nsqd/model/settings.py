"""What /topic/config and /channel/config set. Each setting's default is the option of the same name."""

from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from trio_nsqd import values
from trio_nsqd.options import FLAGS

Overrides = dict[str, int | float | str]


@attrs.frozen
class TopicSettings:
    max_bytes: int = 0
    overflow: str = "reject"
    retain: float = 0.0
    key_window: float = 600.0
    max_keys: int = 5_000_000

    @property
    def drops_oldest(self) -> bool:
        return self.max_bytes > 0 and self.overflow == "drop-oldest"

    @property
    def rejects(self) -> bool:
        return self.max_bytes > 0 and self.overflow == "reject"


@attrs.frozen
class ChannelSettings:
    max_attempts: int = 0
    ttl: float = 0.0


S = TypeVar("S", TopicSettings, ChannelSettings)


def resolve(kind: type[S], defaults: object, overrides: Overrides) -> S:
    settings: dict[str, Any] = {name: getattr(defaults, name) for name in attrs.fields_dict(kind)}
    settings.update(overrides)
    return kind(**settings)


def spell(settings: Overrides) -> Overrides:
    """As operators write them."""
    return {name: values.format_duration(v) if isinstance(v, float) else v for name, v in settings.items()}


def parse_overrides(kind: type[TopicSettings | ChannelSettings], spelled: Mapping[str, object]) -> Overrides:
    """The reverse. Each is read as text, so a duration must have its unit. Raises ValueError."""
    overrides: dict[str, Any] = {}
    for name, value in spelled.items():
        if name not in (known := attrs.fields_dict(kind)):
            raise ValueError(f"unknown setting {name}; expected one of {', '.join(known)}")
        try:
            overrides[name] = FLAGS[name].kind.parse(str(value))
        except ValueError as error:
            raise ValueError(f"invalid {name} {value!r}: {error}") from None
    return overrides
