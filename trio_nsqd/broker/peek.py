"""Looking at messages without touching them, a page at a time, in order of position. And discarding one."""

from collections.abc import Collection, Sequence

import attrs

from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.topic import Topic
from trio_nsqd.broker.walk import Holder, find_id, next_window
from trio_nsqd.model import spans
from trio_nsqd.model.entries import position_of
from trio_nsqd.model.lanes import END, lane_of
from trio_nsqd.model.run import Run
from trio_nsqd.model.standing import RETAINED, UNFINISHED, State, Survey
from trio_nsqd.protocol.frames import format_id

MOST_MESSAGES = 1000
MOST_BYTES = 4 << 20
_MOST_WINDOWS = 500  # for one page, however few messages they yield


@attrs.frozen
class Message:
    id: str
    timestamp: int  # ns, as is `due`
    state: State
    attempts: int  # deliveries so far
    body_base64: bytes
    due: float | None  # when a deferred message will be ready, or one in flight will time out


@attrs.frozen
class Page:
    messages: list[Message]
    resume: int | None  # the position at which the next page starts, if there may be more


@attrs.frozen
class Wanted:
    states: Collection[State]
    id: int | None
    contains: bytes


@attrs.frozen
class WithRetained:
    """A channel, as the holder also of the finished messages that its topic retains for it."""

    topic: Topic
    channel: ChannelDriver

    def first_from(self, position: int, states: Collection[State]) -> int:
        firsts = [self.channel.first_from(position, states)]
        if "retained" in states and self.topic.settings.retain:
            firsts += [start for log in self.topic.logs if (start := max(log.start, position)) < log.end]
            firsts.append(next(map(position_of, self.topic.kept_between(position, END)), END))
        return min(firsts)

    def survey(self, start: int, end: int, dues: Sequence[int]) -> Survey:
        topic, survey = self.topic, self.channel.survey(start, end, dues)
        if topic.settings.retain:
            kept = spans.of_positions(map(position_of, topic.kept_between(start, end)))
            retained = spans.merge([*kept, (max(start, topic.logs.at(start).start), end)])
            others = [*topic.withheld(lane_of(start)).between(start, end), *topic.foreign_to(self.channel.name)]
            others += [(part.start, part.end) for part in topic.cancelled_between(start, end)]
            for low, high in spans.subtract(retained, others):
                part = slice(low - start, high - start)
                survey[part] = [standing or RETAINED for standing in survey[part]]
        return survey


async def peek(topic: Topic, holder: Holder, wanted: Wanted, start: int, limit: int) -> Page:
    """The first message always fits. Raises OSError."""
    messages: list[Message] = []
    room, end = MOST_BYTES, END
    if wanted.id is not None:
        if (position := await find_id(topic.logs, holder, wanted.states, wanted.id)) is None:
            return Page([], None)
        start, end = max(start, position), position + 1
    for _ in range(_MOST_WINDOWS):
        if not (window := await next_window(topic.logs, [holder], wanted.states, start, end)):
            return Page(messages, None)
        run, first, start = window
        if not isinstance(run, Run) or wanted.contains not in bytes(run.frames(first, start)):
            continue
        for position, standing in enumerate(window.survey(holder, wanted.states), first):
            if standing and wanted.contains in (body := run.body(position)):
                room -= len(body)
                if len(messages) == limit or (room < 0 and messages):
                    return Page(messages, position)
                id, timestamp = format_id(run.first_id + position - run.first), run.timestamp(position)
                messages.append(Message(id, timestamp, standing.state, standing.attempts, body, standing.due))
    return Page(messages, start)


async def discard(topic: Topic, channel: ChannelDriver, id: int) -> int:
    """Drop the message with that ID from one channel, in whatever state. Returns how many that was."""
    if (position := await find_id(topic.logs, channel, UNFINISHED, id)) is None:
        return 0
    window = await next_window(topic.logs, [channel], UNFINISHED, position, position + 1)
    return channel.remove(window.sizes([True]), "discarded") if window else 0
