"""JSON as Go reads it, since that is what NSQ's clients and servers were written against."""

from typing import TypeVar

import msgspec

T = TypeVar("T")


def _relaxed(value: object) -> object:
    if isinstance(value, dict):
        return {key.lower(): _relaxed(item) for key, item in value.items() if item is not None}
    return list(map(_relaxed, value)) if isinstance(value, list) else value


def decode_like_go(data: bytes, kind: type[T]) -> T:
    """Keys match in any case, null means unset, and bad UTF-8 is replaced. Raises MsgspecError."""
    try:
        value = _relaxed(msgspec.json.decode(data.decode(errors="replace")))
    except RecursionError:
        raise msgspec.DecodeError("JSON nested too deeply") from None
    return msgspec.convert({} if value is None else value, kind)
