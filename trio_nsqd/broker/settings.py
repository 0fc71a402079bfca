"""What /topic/config and /channel/config set. Each setting's default is the option of the same name."""

from typing import Any, TypeVar

import attrs

from trio_nsqd.options import Options
from trio_nsqd.storage.rows import Settings


@attrs.frozen
class TopicSettings:
    max_bytes: int
    overflow: str
    retain: float


@attrs.frozen
class ChannelSettings:
    max_attempts: int
    ttl: float


S = TypeVar("S", TopicSettings, ChannelSettings)


def resolve(kind: type[S], options: Options, overrides: Settings) -> S:
    values: dict[str, Any] = {name: getattr(options, name) for name in attrs.fields_dict(kind)}
    values.update(overrides)
    return kind(**values)
