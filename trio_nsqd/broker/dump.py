"""Writing a dump a page at a time, while the node carries on.

A message keeps its position for life, and all channels are surveyed in one moment. So one pass in order of position
meets each message that stays unfinished exactly once, however it moves between states meanwhile.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import groupby
from typing import NamedTuple

import attrs
import trio

from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.topic import Topic
from trio_nsqd.broker.walk import Window, next_window
from trio_nsqd.model import dump
from trio_nsqd.model.keys import Key
from trio_nsqd.model.lanes import END, LANE_LENGTH, STARTS
from trio_nsqd.model.run import Run
from trio_nsqd.model.settings import spell
from trio_nsqd.model.standing import UNFINISHED, State, Survey, due_ns

PAGE_SIZE = 2 << 20  # it ends with the window that takes it past this
_MOST_WINDOWS = 500
_AMONG_KEYS = END + 1  # as a cursor's end. Its position is then the number of a page of keys.

Surveys = dict[Topic | ChannelDriver, Survey]


class Cursor(NamedTuple):
    """Where a page begins. `end` is the lane's as the dump reached it, so that publishers cannot outrun the dump."""

    topic: str
    position: int
    end: int


@attrs.define
class Page:
    parts: list[bytes] = attrs.Factory(list)
    messages: int = 0
    damaged: int = 0  # messages that are left out, because they cannot be read
    next: Cursor | None = None


@attrs.frozen
class Dump:
    """What to dump. `observe` hears of each window that goes into a page."""

    topics: dict[str, Topic]
    channel: str | None = None
    states: Collection[State] = UNFINISHED
    observe: Callable[[Topic, Window, Surveys], None] = lambda topic, window, surveys: None
    finished_keys: bool = True  # whether to add the keys that no message brings along

    async def page(self, after: Cursor | None) -> Page:
        """Raises OSError."""
        page, size, windows = Page(), 0, 0
        topics = [self.topics[name] for name in sorted(self.topics) if not after or name >= after.topic]
        topics = [topic for topic in topics if not topic.ephemeral and self.channel in (None, *topic.channels)]
        if not after:
            page.parts.append(dump.encode([dump.Header(dump.VERSION)]))
            for topic in topics:
                page.parts.append(dump.encode(self._definitions(topic)))
                await trio.lowlevel.checkpoint()
        for topic in topics:
            for _, start, end in _stretches(topic, after):
                while window := await next_window(topic.logs, self._holders(topic), self.states, start, end):
                    size, windows, start = size + self._add(page, topic, window), windows + 1, window.end
                    if size >= PAGE_SIZE or windows == _MOST_WINDOWS:
                        page.next = Cursor(topic.name, start, end)
                        return page
            number = after.position if after and (after.topic, after.end) == (topic.name, _AMONG_KEYS) else 0
            while self.finished_keys and (found := topic.key_page_from(number)):
                page.parts.append(dump.encode([_key(topic, key) for key in found[1]]))
                size, number = size + len(page.parts[-1]), found[0] + 1
                if size >= PAGE_SIZE:
                    page.next = Cursor(topic.name, number, _AMONG_KEYS)
                    return page
                await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        page.parts.append(dump.encode([dump.End()]))
        return page

    def _channels(self, topic: Topic) -> list[ChannelDriver]:
        return [each for name, each in sorted(topic.channels.items()) if each.durable and self.channel in (None, name)]

    def _holders(self, topic: Topic) -> list[Topic | ChannelDriver]:
        return [*self._channels(topic), *([] if self.channel else [topic])]

    def _definitions(self, topic: Topic) -> list[dump.Record]:
        channels = (dump.Channel(topic.name, c.name, c.paused, spell(c.overrides)) for c in self._channels(topic))
        return [dump.Topic(topic.name, topic.paused, spell(topic.overrides)), *channels]

    def _add(self, page: Page, topic: Topic, window: Window) -> int:
        """Returns how many bytes that took."""
        surveys: Surveys = {holder: window.survey(holder, self.states) for holder in self._holders(topic)}
        self.observe(topic, window, surveys)
        if not isinstance(window.found, Run):
            page.damaged += sum(map(any, zip(*surveys.values(), strict=True)))
            return 0
        messages = _messages(topic, window.found, window.start, surveys, _keys(topic, window))
        page.parts.append(dump.encode(messages))
        page.messages += len(messages)
        return len(page.parts[-1])


def _stretches(topic: Topic, after: Cursor | None) -> Iterator[Cursor]:
    """What is left to go through of each lane."""
    first = after if after and after.topic == topic.name else Cursor(topic.name, 0, topic.logs.immediate.end)
    if first.end != _AMONG_KEYS:
        yield first
    if first.end < LANE_LENGTH:
        yield Cursor(topic.name, STARTS.deferred, topic.logs.deferred.end)


def _key(topic: Topic, key: Key) -> dump.Key:
    return dump.Key(topic.name, key.digest.hex(), due_ns(key.due))


def _keys(topic: Topic, window: Window) -> dict[int, dump.MessageKey]:
    """By position."""
    keys: dict[int, dump.MessageKey] = {}
    for key in topic.keys_between(window.start, window.end):
        positions = range(max(key.start, window.start), min(key.end, window.end))
        keys |= dict.fromkeys(positions, dump.MessageKey(key.digest.hex(), due_ns(key.due)))
    return keys


def _messages(
    topic: Topic, run: Run, start: int, surveys: Surveys, keys: dict[int, dump.MessageKey]
) -> list[dump.Message]:
    """Neighbours mostly stand alike, so their channels are worked out once for all of them."""
    messages: list[dump.Message] = []
    names = [None if holder is topic else holder.name for holder in surveys]
    for standings, same in groupby(zip(*surveys.values(), strict=True)):
        first, start = start, start + len([*same])
        if any(standings):
            channels = {name: standing for name, standing in zip(names, standings, strict=True) if name and standing}
            due = None if channels else next(filter(None, standings)).due
            sizes = run.sizes[first - run.first : start - run.first]
            messages += dump.messages(topic.name, channels or None, due, bytes(run.frames(first, start)), sizes)
            if keys:
                for position, message in enumerate(messages[first - start :], first):
                    message.key = keys.get(position)
    return messages
