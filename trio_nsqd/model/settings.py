"""What /topic/config and /channel/config set. Each setting's default is the option of the same name."""

from typing import Any, TypeVar

import attrs

Overrides = dict[str, int | float | str]


@attrs.frozen
class TopicSettings:
    max_bytes: int = 0
    overflow: str = "reject"
    retain: float = 0.0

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
    values: dict[str, Any] = {name: getattr(defaults, name) for name in attrs.fields_dict(kind)}
    values.update(overrides)
    return kind(**values)
