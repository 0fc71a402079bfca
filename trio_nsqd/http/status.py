"""Requests that only look."""

import re

from trio_nsqd import values
from trio_nsqd.broker import peek
from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.topic import Topic
from trio_nsqd.broker.walk import Holder
from trio_nsqd.http import params, stats_text
from trio_nsqd.http.messages import Request, Response, json_response
from trio_nsqd.integrations import prometheus
from trio_nsqd.model.standing import STATES, UNFINISHED, State
from trio_nsqd.node import Node
from trio_nsqd.version import NSQ_VERSION, VERSION

NO_STORE = "Cache-Control: no-store\r\n"
_BYTES_FOR_EACH = 1000  # topic, channel or client, in /stats or /metrics


async def ping(node: Node, _: Request) -> Response:
    health = node.health
    return Response(health.encode(), status=200 if health == "OK" else 500)


async def ready(node: Node, _: Request) -> Response:
    """For a load balancer: it fails while every publish would."""
    health = "NOK - draining" if node.draining else node.health
    return Response(health.encode(), status=200 if health == "OK" else 503)


async def info(node: Node, _: Request) -> Response:
    options, draining = node.options, node.draining
    fields = {
        "version": NSQ_VERSION,
        "broadcast_address": node.broadcast_address,
        "hostname": node.hostname,
        "http_port": node.ports.get("http", -1),
        "tcp_port": node.ports.get("tcp", -1),
        "start_time": node.start_time,
        "max_heartbeat_interval": round(options.max_heartbeat_interval * 1e9),
        "max_output_buffer_size": options.max_output_buffer_size,
        "max_output_buffer_timeout": round(options.max_output_buffer_timeout * 1e9),
        "max_deflate_level": options.max_deflate_level,
        "topology_zone": options.topology_zone,
        "topology_region": options.topology_region,
        "trio_nsqd_version": VERSION,
        "run_id": node.run_id,
        "ack": options.ack,
        "draining": draining,
    }
    if draining:
        dead = node.dead_letters()
        fields |= {"unfinished_count": node.unfinished().total(), "dead_count": dead.total(), "dead": dead}
    return json_response(fields)


def stats_size(node: Node, request: Request) -> int:
    return _BYTES_FOR_EACH * node.size(request.query.get("topic", ""))


def page_size(node: Node, request: Request) -> int:
    return peek.MOST_BYTES * 3 // 2  # in base64


async def stats(node: Node, request: Request) -> Response:
    statistics = await node.statistics(
        request.query.get("topic", ""),
        request.query.get("channel", ""),
        clients=params.switch(request, "include_clients", True),
        memory=params.switch(request, "include_mem", True),
    )
    if request.query.get("format") == "json":
        return json_response(statistics)
    return Response(stats_text.render(statistics, node.clock.read().wall_ms / 1000).encode())


async def metrics(node: Node, _: Request) -> Response:
    return Response(prometheus.render(await node.statistics(clients=False)), prometheus.CONTENT_TYPE)


def _position(cursor: str) -> int:
    if not (match := re.fullmatch(r"at-([0-9a-f]{1,16})", cursor)):
        raise ValueError("expected the value of next in an earlier reply")
    return int(match[1], 16)


async def _peek(request: Request, topic: Topic, holder: Holder, states: tuple[State, ...]) -> Response:
    limit = min(params.optional(request, "limit", values.integer(1)) or 10, peek.MOST_MESSAGES)
    id, contains = params.optional(request, "id", params.message_id), request.query.get("contains", "").encode()
    start = params.optional(request, "after", _position) or 0
    page = await peek.peek(topic, holder, peek.Wanted(states, id, contains), start, limit)
    cursor = None if page.resume is None else f"at-{page.resume:x}"
    return json_response({"messages": page.messages, "next": cursor}, headers=NO_STORE)


async def peek_topic(broker: Broker, request: Request) -> Response:
    topic = params.topic(broker, request)
    return await _peek(request, topic, topic, UNFINISHED)


async def peek_channel(broker: Broker, request: Request) -> Response:
    topic, channel = params.topic_and_channel(broker, request)
    searching = "id" in request.query or "contains" in request.query
    states = params.states(request, STATES, default=STATES if searching else ("ready",))
    return await _peek(request, topic, peek.WithRetained(topic, channel), states)
