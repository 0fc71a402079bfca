"""Going through a topic's messages in order of position, a window at a time, while everything else carries on."""

from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from typing import NamedTuple, Protocol

from trio_nsqd.channel.waiting import READ_AHEAD, SLICE
from trio_nsqd.log.log import Log
from trio_nsqd.log.search import position_of_id
from trio_nsqd.model.lanes import END, LANE_LENGTH, STARTS, Lanes
from trio_nsqd.model.run import Gap, Run
from trio_nsqd.model.standing import State, Survey


class Holder(Protocol):
    """A channel, or a topic as the holder of what it has not handed off."""

    def first_from(self, position: int, states: Collection[State]) -> int:
        """A position from that one on, before which it has nothing in those states. END if it has no more."""

    def survey(self, start: int, end: int, dues: Sequence[int]) -> Survey:
        """How those messages stand now. `dues` are the log's for them."""


class Window(NamedTuple):
    """Consecutive messages that have been read, or found lost. Survey them before the next `await`."""

    found: Run | Gap
    start: int
    end: int

    def survey(self, holder: Holder, states: Collection[State]) -> Survey:
        found, start, end = self
        if isinstance(found, Run):
            dues = found.dues[start - found.first : end - found.first]
        else:
            dues = [0] * (end - start) * (start >= LANE_LENGTH)
        survey = holder.survey(start, end, dues)
        if (first := survey[0]) and first.state in states and survey.count(first) == len(survey):  # as in a backlog
            return survey
        return [each if each and each.state in states else None for each in survey]

    def sizes(self, survey: Iterable[object]) -> dict[int, int]:
        """The size of each message that a survey found, by position, in order."""
        found, start, end = self
        sizes = found.sizes[start - found.first : end - found.first] if isinstance(found, Run) else [0] * (end - start)
        return dict(compress(enumerate(sizes, start), survey))


async def next_window(
    logs: Lanes[Log], holders: Sequence[Holder], states: Collection[State], start: int, end: int
) -> Window | None:
    """The first window between those positions that may have messages in those states. Raises OSError."""
    if (start := min((holder.first_from(start, states) for holder in holders), default=END)) >= end:
        return None
    found = await logs.at(start).read(start, READ_AHEAD if end > start + 1 else 0)
    length = min(SLICE, 4 * SLICE // len(holders) + 1)  # the work is for each message of each holder
    return Window(found, start, min(found.end, start + length, end))


async def find_id(logs: Lanes[Log], holder: Holder, states: Collection[State], id: int) -> int | None:
    """The position of the message with that ID, if the holder may have it. Raises OSError."""
    for log, start in zip(logs, STARTS, strict=True):
        if (position := await position_of_id(log, id, start, lambda at: holder.first_from(at, states))) is not None:
            return position
    return None
