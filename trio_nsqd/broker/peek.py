"""Looking at messages without touching them."""

from collections.abc import Iterable
from itertools import chain, islice

import attrs

from trio_nsqd.broker.channel import Channel
from trio_nsqd.broker.topic import Topic
from trio_nsqd.protocol.frames import HEAD_SIZE, format_id
from trio_nsqd.storage.entries import attempts_of, position_of, time_of
from trio_nsqd.storage.run import Run

STATES = ("ready", "in_flight", "deferred", "dead")
MOST_MESSAGES = 1000
MOST_BYTES = 4 << 20


@attrs.frozen
class Message:
    id: str
    timestamp: int  # ns, as is `due`
    attempts: int  # deliveries so far
    body_base64: bytes
    due: int | None  # when a deferred message will be ready, or one in flight will time out


Found = tuple[int, int, int | None]  # position, attempts, due in wall-clock ms


def _unread(positions: Iterable[int]) -> Iterable[Found]:
    return ((position, 0, None) for position in positions)


async def peek_topic(topic: Topic, limit: int) -> list[Message]:
    return await _read(topic, _unread(chain.from_iterable(lane.positions() for lane in topic.lanes)), limit)


async def peek_channel(channel: Channel, state: str, limit: int) -> list[Message]:
    held, epoch = channel.held, channel.broker.wall.epoch()
    found: Iterable[Found]
    if state == "in_flight":
        found = (
            (id - lease.first_id + lease.first, lease.attempts, int(lease.deadline * 1000) + epoch)
            for consumer in channel.flight.holders()
            for id, lease in consumer.in_flight.items()
        )
    elif state == "deferred":
        found = ((position_of(entry), attempts_of(entry), time_of(entry) + epoch) for entry in held.deferred())
    else:
        entries = held.dead.values() if state == "dead" else held.ready()
        found = ((position_of(entry), attempts_of(entry), None) for entry in entries)
    if state in ("ready", "deferred"):
        found = chain(found, _unread(channel.lanes[state == "deferred"].positions()))
    return await _read(channel.topic, found, limit)


async def _read(topic: Topic, found: Iterable[Found], limit: int) -> list[Message]:
    """The first message always fits. One that is finished and deleted meanwhile is left out."""
    messages: list[Message] = []
    room = MOST_BYTES
    for position, attempts, due in list(islice(found, limit)):
        if isinstance(run := await topic.log_at(position).fetch(position), Run):
            index = position - run.first
            room -= run.sizes[index]
            if room < 0 and messages:
                break
            if due is None and run.dues and not attempts:
                due = run.dues[index]
            body = bytes(run.frames(position, position + 1)[HEAD_SIZE:])
            id = format_id(run.first_id + index)
            messages.append(Message(id, run.timestamp(position), attempts, body, due and due * 1_000_000))
    return messages
