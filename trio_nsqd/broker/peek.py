"""Looking at messages without touching them, a page at a time, in order of position."""

from itertools import chain, islice

import attrs
import trio

from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.topic import Topic
from trio_nsqd.channel.channel import Sighting
from trio_nsqd.model.entries import DEAD, DEFERRED, IN_FLIGHT, READY
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.lanes import END
from trio_nsqd.model.run import Run
from trio_nsqd.protocol.frames import format_id

STATES = {"ready": READY, "in_flight": IN_FLIGHT, "deferred": DEFERRED, "dead": DEAD}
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


async def peek_topic(topic: Topic, start: int, limit: int, now: Instant) -> Page:
    positions = chain.from_iterable(topic.withheld(lane).positions(start) for lane in range(len(topic.logs)))
    return await _read(topic, [Sighting(position, 0, None) for position in islice(positions, limit + 1)], limit, now)


async def peek_channel(topic: Topic, channel: ChannelDriver, state: str, start: int, limit: int, now: Instant) -> Page:
    found: list[Sighting] = []
    while len(found) <= limit and start < END:  # one more says whether there is another page
        some, start = channel.look(STATES[state], start, limit + 1 - len(found))
        found += some
        await trio.lowlevel.checkpoint()
    return await _read(topic, found, limit, now)


async def _read(topic: Topic, found: list[Sighting], limit: int, now: Instant) -> Page:
    """The first message always fits. One that is finished and deleted meanwhile is left out."""
    messages: list[Message] = []
    room, run = MOST_BYTES, None
    for position, attempts, due_ms in found[:limit]:
        if not (run and run.first <= position < run.end):
            run = await topic.logs.at(position).read(position)
        if isinstance(run, Run):
            index = position - run.first
            room -= run.sizes[index]
            if room < 0 and messages:
                return Page(messages, position)
            due = due_ms + now.epoch if due_ms is not None else run.dues[index] if run.dues and not attempts else None
            id, body = format_id(run.first_id + index), run.body(position)
            messages.append(Message(id, run.timestamp(position), attempts, body, due and due * 1_000_000))
    return Page(messages, found[limit].position if len(found) > limit else None)
