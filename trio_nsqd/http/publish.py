"""/pub and /mpub."""

import re

from trio_nsqd.broker.topic import Refused
from trio_nsqd.http import guard, params
from trio_nsqd.http.messages import HttpError, Request, Response
from trio_nsqd.node import Node
from trio_nsqd.protocol.bodies import Limits, MultiBody
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.frames import Bytes

_MILLISECONDS = re.compile(r"\+?[0-9]{1,18}")


async def pub(node: Node, request: Request) -> Response:
    topic = await _permitted_topic(node, request)
    if not request.body:
        raise HttpError(400, "MSG_EMPTY")
    return _stage(node, request, topic, [request.body])


async def mpub(node: Node, request: Request) -> Response:
    topic, options = await _permitted_topic(node, request), node.options
    bodies: list[Bytes]
    if params.switch(request, "binary", False):
        bodies = _binary_bodies(request.body, Limits(options.max_msg_size, options.max_body_size, 0))
    else:
        bodies = list(filter(None, request.body.split(b"\n")))
        if max(map(len, bodies), default=0) > options.max_msg_size:
            raise HttpError(413, "MSG_TOO_BIG")
    if not bodies:
        await node.broker.topic(topic).stored()
        return Response(b"OK")
    return _stage(node, request, topic, bodies)


def _binary_bodies(data: bytes, limits: Limits) -> list[Bytes]:
    try:
        body = MultiBody(int.from_bytes(data[:4], signed=True) if len(data) >= 4 else 0, limits)
        body.read(data, 4)
    except ClientError as error:
        raise HttpError(413, error.code.removeprefix("E_")) from None
    if body.missing:
        raise HttpError(413, "BAD_MESSAGE")
    return body.bodies


async def _permitted_topic(node: Node, request: Request) -> str:
    if (name := request.query.get("topic", "")) not in node.broker.topics:  # one that exists is valid
        params.topic_name(request)
    if node.authority:
        await guard.check_grant(node.authority, request, name)
    return name


def _stage(node: Node, request: Request, name: str, bodies: list[Bytes]) -> Response:
    delay = 0.0
    if (defer := request.query.get("defer")) is not None and (
        not _MILLISECONDS.fullmatch(defer) or (delay := int(defer) / 1000) > node.options.longest_defer
    ):
        raise HttpError(400, "INVALID_DEFER")
    try:
        return Response(b"OK", commit=node.broker.publish(name, bodies, sum(map(len, bodies)), delay))
    except Refused as refusal:
        node.broker.count_refusal(name, len(bodies))
        raise HttpError(503, refusal.code, str(refusal)) from None
