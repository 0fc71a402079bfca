"""/dump, /load and /move: messages out of a running node, and into one."""

import re

import msgspec

from trio_nsqd import values
from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.dump import PAGE_SIZE, Cursor, Dump, Page
from trio_nsqd.broker.load import Load, Stopped
from trio_nsqd.broker.move import Move
from trio_nsqd.http import params
from trio_nsqd.http.messages import HttpError, Request, Response, json_response
from trio_nsqd.http.status import NO_STORE
from trio_nsqd.log.committer import Refused
from trio_nsqd.model.dump import BadLine, decoded
from trio_nsqd.model.standing import UNFINISHED
from trio_nsqd.node import Node

_BLOCK = 2560 << 10  # of a body, stored together. The commands' requests are mostly one of these
_STATUSES = {"BAD_LINE": 400, "TOPIC_NOT_FOUND": 404, "MSG_TOO_BIG": 413, "LOAD_FAILED": 500}


def page_size(node: Node, request: Request) -> int:
    return 2 * PAGE_SIZE


def _cursor(text: str) -> Cursor:
    if not (match := re.fullmatch(r"(.+):([0-9a-f]{1,16}):([0-9a-f]{1,16})", text)):
        raise ValueError("expected the value of next in an earlier reply")
    return Cursor(match[1], int(match[2], 16), int(match[3], 16))


def _page_response(page: Page, **more: str) -> Response:
    """The body is the dump's own text, so what concerns the page goes in a header."""
    cursor = page.next and "{}:{:x}:{:x}".format(*page.next)
    about = msgspec.json.encode({"next": cursor, "messages": page.messages, "damaged": page.damaged, **more})
    return Response(b"".join(page.parts), "application/jsonl", headers=f"{NO_STORE}X-Nsq-Page: {about.decode()}\r\n")


async def dump(broker: Broker, request: Request) -> Response:
    topics, channel = broker.topics, request.query.get("channel")
    if "topic" in request.query:
        topic = params.topic(broker, request)
        topics = {topic.name: topic}
        if topic.ephemeral:
            raise HttpError(400, "INVALID_ARG_TOPIC", "an ephemeral topic is never dumped")
    if channel is not None and not any(channel in t.channels and t.channels[channel].durable for t in topics.values()):
        raise HttpError(404, "CHANNEL_NOT_FOUND")
    states = params.states(request, UNFINISHED, default=UNFINISHED)
    job = Dump(topics, channel, states, finished_keys=channel is None and states == UNFINISHED)
    return _page_response(await job.page(params.optional(request, "after", _cursor)))


async def load(broker: Broker, request: Request) -> Response:
    job, body = Load(broker, bool(params.optional(request, "requeue", values.boolean))), request.body
    try:
        broker.check_accepting()
        for piece, records in decoded(body[at : at + _BLOCK] for at in range(0, len(body), _BLOCK)):
            try:
                await job.store(records)
            except Stopped as stop:
                return _stopped(job, stop.code, str(stop), piece.line_of(stop.index))
    except Refused as refusal:
        raise HttpError(503, refusal.code, str(refusal)) from None
    except BadLine as bad:
        return _stopped(job, "BAD_LINE", str(bad), bad.line)
    return json_response({"messages": job.messages, "notes": job.notes})


def _stopped(job: Load, code: str, reason: str, line: int) -> Response:
    fields = {"message": code, "detail": reason, "line": line, "messages": job.messages, "notes": job.notes}
    return json_response(fields, _STATUSES.get(code, 503))


async def begin_move(move: Move, request: Request) -> Response:
    return json_response({"left": move.begin()})


async def offer(move: Move, request: Request) -> Response:
    in_flight = params.optional(request, "in_flight", values.boolean)
    states = [state for state in UNFINISHED if in_flight or state != "in_flight"]
    page, receipt = await move.offer(states, params.optional(request, "after", _cursor))
    return _page_response(page, receipt=receipt)


async def release(move: Move, request: Request) -> Response:
    if (count := await move.release(params.required(request, "receipt"))) is None:
        raise HttpError(404, "RECEIPT_NOT_FOUND", "this node has restarted, or another move is running")
    return json_response({"count": count})
