"""Looking at messages without touching them, a page at a time, in order of position."""

from collections.abc import Iterable
from heapq import nsmallest
from itertools import islice

import attrs
import trio

from trio_nsqd.broker.backlog import Backlog
from trio_nsqd.broker.channel import Channel
from trio_nsqd.broker.queue import SLICE
from trio_nsqd.broker.topic import Topic
from trio_nsqd.protocol.frames import HEAD_SIZE, format_id
from trio_nsqd.storage.entries import DEAD, DEFERRED, POSITION, READY, STATE, attempts_of, position_of, time_of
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


@attrs.frozen
class Page:
    messages: list[Message]
    resume: int | None  # the position at which the next page starts, if there is more


Found = tuple[int, int, int | None]  # position, attempts, due in wall-clock ms


def _unread(lanes: Iterable[Backlog], start: int, most: int) -> list[Found]:
    return list(islice(((position, 0, None) for lane in lanes for position in lane.positions(start)), most))


async def _held(channel: Channel, state: int, start: int, most: int) -> list[Found]:
    """Entries in other states may lie between, so it looks through a slice at a time."""
    held, epoch = channel.held, channel.broker.wall.epoch()
    found: list[int] = []
    while len(found) < most and held.counts[state] and (some := list(islice(held.between(start, POSITION), SLICE))):
        found += (entry for entry in some if entry & STATE == state)
        start = position_of(some[-1]) + 1
        if len(some) == SLICE:
            await trio.lowlevel.checkpoint()
    return [(position_of(e), attempts_of(e), time_of(e) + epoch if state == DEFERRED else None) for e in found]


def _in_flight(channel: Channel, start: int) -> Iterable[Found]:
    epoch = channel.broker.wall.epoch()
    for consumer in channel.flight.holders():
        for id, lease in consumer.in_flight.items():
            if (position := id - lease.first_id + lease.first) >= start:
                yield position, lease.attempts, int(lease.deadline * 1000) + epoch


async def peek_topic(topic: Topic, start: int, limit: int) -> Page:
    return await _read(topic, _unread(topic.lanes, start, limit + 1), limit)


async def peek_channel(channel: Channel, state: str, start: int, limit: int) -> Page:
    most = limit + 1  # the extra one says whether there is more
    if state == "in_flight":
        found = nsmallest(most, _in_flight(channel, start))
    elif state == "dead":
        found = await _held(channel, DEAD, start, most)
    else:
        # The backlog first: its deferred messages may be on their way to being held.
        deferred = state == "deferred"
        found = _unread([channel.lanes[deferred]], start, most)
        found += await _held(channel, DEFERRED if deferred else READY, start, most)
    return await _read(channel.topic, found, limit)


async def _read(topic: Topic, found: list[Found], limit: int) -> Page:
    """The first message always fits. One that is finished and deleted meanwhile is left out."""
    messages: list[Message] = []
    room = MOST_BYTES
    by_position = {item[0]: item for item in found}
    for seen, (position, attempts, due) in enumerate(map(by_position.__getitem__, sorted(by_position))):
        if seen == limit:
            return Page(messages, position)
        if isinstance(run := await topic.log_at(position).fetch(position), Run):
            index = position - run.first
            room -= run.sizes[index]
            if room < 0 and messages:
                return Page(messages, position)
            if due is None and run.dues and not attempts:
                due = run.dues[index]
            body = bytes(run.frames(position, position + 1)[HEAD_SIZE:])
            id = format_id(run.first_id + index)
            messages.append(Message(id, run.timestamp(position), attempts, body, due and due * 1_000_000))
    return Page(messages, None)
