"""Query parameters, with nsqd's error for each mistake."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from trio_nsqd import values
from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.topic import Topic
from trio_nsqd.http.messages import HttpError, Request
from trio_nsqd.model.standing import State
from trio_nsqd.protocol import names

T = TypeVar("T")

_EMPTY_BODIES = b"", b"{}", b"null"  # what JSON libraries send when given nothing


def refuse_unused(request: Request, parameters: Sequence[str], takes_body: bool) -> None:
    """To ignore a part of a request could widen it, as from one message to all."""
    takes = f"{request.method} {request.path[:80]} takes {', '.join(parameters) or 'no parameters'}"
    for name in request.query:
        if name not in parameters:
            raise HttpError(400, "UNEXPECTED_ARG", f"unknown parameter {name[:80]!r}: {takes}")
    for name in request.query.repeated():
        raise HttpError(400, "REPEATED_ARG", f"{name} is given more than once")
    if not takes_body and request.body.strip() not in _EMPTY_BODIES:
        raise HttpError(400, "UNEXPECTED_BODY", f"the body would be ignored: {takes}, in the query")


def required(request: Request, name: str) -> str:
    if name not in request.query:
        raise HttpError(400, f"MISSING_ARG_{name.upper()}")
    return request.query[name]


def parsed(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise HttpError(400, f"INVALID_ARG_{name.upper()}", f"invalid {name} {text[:80]!r}: {error}") from None


def optional(request: Request, name: str, parse: Callable[[str], T]) -> T | None:
    return parsed(name, request.query[name], parse) if name in request.query else None


def switch(request: Request, name: str, default: bool) -> bool:
    """As in nsqd, any value but these two is true."""
    return request.query[name] not in ("false", "0") if name in request.query else default


def message_id(text: str) -> int:
    if not re.fullmatch(r"[0-9a-f]{16}", text):
        raise ValueError("expected 16 hex digits")
    return int(text, 16)


def states(request: Request, every: tuple[State, ...], default: tuple[State, ...]) -> tuple[State, ...]:
    """Those of `every` that `state` names."""
    name = optional(request, "state", values.choice(*every, "any"))
    return tuple(state for state in every if name in (state, "any")) or default


def _name(request: Request, kind: str, code: str) -> str:
    if not names.is_valid(name := required(request, kind)):
        raise HttpError(400, code)
    return name


def topic_name(request: Request) -> str:
    return _name(request, "topic", "INVALID_TOPIC")


def topic(broker: Broker, request: Request) -> Topic:
    if not (found := broker.topics.get(required(request, "topic"))):
        raise HttpError(404, "TOPIC_NOT_FOUND")
    return found


def topic_and_channel_name(broker: Broker, request: Request) -> tuple[Topic, str]:
    _name(request, "topic", "INVALID_ARG_TOPIC")
    name = _name(request, "channel", "INVALID_ARG_CHANNEL")
    return topic(broker, request), name


def topic_and_channel(broker: Broker, request: Request) -> tuple[Topic, ChannelDriver]:
    parent, name = topic_and_channel_name(broker, request)
    if name not in parent.channels:
        raise HttpError(404, "CHANNEL_NOT_FOUND")
    return parent, parent.channels[name]


def channel(broker: Broker, request: Request) -> ChannelDriver:
    return topic_and_channel(broker, request)[1]
