"""/pub, /mpub and /topic/cancel."""

import re

import trio

from trio_nsqd.broker import cancel as cancelling
from trio_nsqd.broker.broker import Broker
from trio_nsqd.http import guard, params
from trio_nsqd.http.messages import HttpError, Request, Response, json_response
from trio_nsqd.log.committer import Refused
from trio_nsqd.node import Node
from trio_nsqd.protocol import keys
from trio_nsqd.protocol.bodies import Limits, MultiBody
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.frames import Bytes

_MILLISECONDS = re.compile(r"\+?[0-9]{1,18}")
_REPEAT = "X-Nsq-Repeat: true\r\n"
_SLICE = 128 << 10  # of a body, split before other tasks get a turn


async def pub(node: Node, request: Request) -> Response:
    return _stage_body(node.broker, request, await _permitted_topic(node, request))


def pub_nowait(node: Node, request: Request) -> Response | None:
    """The same, or None if that takes a word with an auth server."""
    topic = _topic(node.broker, request)
    if node.authority and not guard.has_grant(node.authority, request, topic):
        return None
    return _stage_body(node.broker, request, topic)


def _stage_body(broker: Broker, request: Request, topic: str) -> Response:
    if not request.body:
        raise HttpError(400, "MSG_EMPTY")
    return _stage(broker, request, topic, [request.body], len(request.body))


async def mpub(node: Node, request: Request) -> Response:
    topic, options = await _permitted_topic(node, request), node.options
    split = _binary_bodies if params.switch(request, "binary", False) else _lines
    bodies, size = await split(request.body, Limits(options.max_msg_size, options.max_body_size, 0))
    if not bodies:
        return await _create_only(node.broker, request, topic)
    return _stage(node.broker, request, topic, bodies, size)


async def _create_only(broker: Broker, request: Request, topic: str) -> Response:
    """As in nsqd, a batch with no messages still makes its topic."""
    if "key" in request.query:
        raise HttpError(400, "MSG_EMPTY")  # there is nothing to store the key with
    await broker.topic(topic).stored()
    return Response(b"OK")


async def cancel(node: Node, request: Request) -> Response:
    topic = await _permitted_topic(node, request)
    try:
        result = await cancelling.cancel(node.broker, topic, _key(request))
    except Refused as refusal:
        raise HttpError(503, refusal.code, str(refusal)) from None
    if not result.found:
        raise HttpError(404, "KEY_NOT_FOUND", f"topic {topic} does not remember that key on this node")
    return json_response(result)


def _key(request: Request) -> bytes:
    if len(request.query.pairs) > len(request.query) and "key" in request.query.repeated():
        raise HttpError(400, "REPEATED_ARG", "key is given more than once")
    return params.parsed("key", params.required(request, "key"), keys.encode)


async def _lines(data: bytes, limits: Limits) -> tuple[list[Bytes], int]:
    bodies: list[Bytes] = []
    at = newlines = 0
    while at < len(data):
        if at:
            await trio.lowlevel.checkpoint()
        start, at = at, data.find(b"\n", at + _SLICE) + 1 or len(data)
        lines = data[start:at].split(b"\n")
        if at - start > limits.message_size and max(map(len, lines)) > limits.message_size:
            raise HttpError(413, "MSG_TOO_BIG")
        bodies += filter(None, lines)
        newlines += len(lines) - 1
    return bodies, len(data) - newlines


async def _binary_bodies(data: bytes, limits: Limits) -> tuple[list[Bytes], int]:
    try:
        body, at = MultiBody(int.from_bytes(data[:4], signed=True) if len(data) >= 4 else 0, limits), 4
        while body.missing and at + body.need <= len(data):
            if body.bodies:
                await trio.lowlevel.checkpoint()
            at += body.read(data[at : at + body.need + _SLICE], 0)
    except ClientError as error:
        raise HttpError(413, error.code.removeprefix("E_")) from None
    if body.missing:
        raise HttpError(413, "BAD_MESSAGE")
    return body.bodies, body.size


def _topic(broker: Broker, request: Request) -> str:
    if (name := request.query.get("topic", "")) not in broker.topics:  # one that exists is valid
        params.topic_name(request)
    return name


async def _permitted_topic(node: Node, request: Request) -> str:
    name = _topic(node.broker, request)
    if node.authority:
        await guard.check_grant(node.authority, request, name)
    return name


def _stage(broker: Broker, request: Request, name: str, bodies: list[Bytes], size: int) -> Response:
    delay = 0.0
    if (defer := request.query.get("defer")) is not None and (
        not _MILLISECONDS.fullmatch(defer) or (delay := int(defer) / 1000) > broker.options.longest_defer
    ):
        longest = round(broker.options.longest_defer * 1000)
        raise HttpError(400, "INVALID_DEFER", f"defer takes 0 to {longest} ms; --max-defer-timeout sets the limit")
    try:
        if "key" in request.query:
            commit, repeat = broker.publish_once(name, _key(request), bodies, size, delay)
            return Response(b"OK", headers=_REPEAT if repeat else "", commit=None if commit.done else commit)
        return Response(b"OK", commit=broker.publish(name, bodies, size, delay))
    except Refused as refusal:
        broker.count_refusal(name, len(bodies))
        raise HttpError(503, refusal.code, str(refusal)) from None
