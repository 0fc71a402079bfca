"""This node's side of a move: it offers pages of a dump, and drops a page's messages once told that they are stored."""

import math
import secrets
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

import trio

from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.dump import Cursor, Dump, Page, Surveys
from trio_nsqd.broker.topic import Topic
from trio_nsqd.broker.walk import Window
from trio_nsqd.model.run import Run
from trio_nsqd.model.standing import State

# A message that is delivered here while it is on its way would come twice. But if the mover dies, consumers must go on.
_HOLD = 10.0
_MOST_OFFERS = 8


class _Offered(NamedTuple):
    """Messages that a page gives as one holder's."""

    holder: Topic | ChannelDriver
    sizes: dict[int, int]  # by position


class Move:
    """Offers are kept in memory alone. After a restart no receipt is known, so the messages are offered again."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._offers: dict[str, list[_Offered]] = {}  # by receipt
        self._renew_at = -math.inf

    def begin(self) -> int:
        """Refuse publishes, and deliver nothing for a while. Returns how many are left, counted in each channel."""
        self._hold()
        topics = self._durable_topics()
        channels = (channel for topic in topics for channel in topic.channels.values() if channel.durable)
        left = sum(topic.depth + bool(topic.pending_bytes) for topic in topics)
        return left + sum(channel.unfinished_count + channel.dead_count for channel in channels)

    def _durable_topics(self) -> list[Topic]:
        return [topic for topic in self._broker.topics.values() if not topic.ephemeral]

    def _hold(self) -> None:
        self._broker.begin_move()
        if (now := trio.current_time()) >= self._renew_at:
            self._renew_at = now + _HOLD / 4
            for topic in self._durable_topics():
                for channel in topic.channels.values():
                    if channel.durable:
                        channel.hold_back(now + _HOLD)

    async def offer(self, states: Collection[State], after: Cursor | None) -> tuple[Page, str]:
        """A page, and its receipt. Raises OSError."""
        offered: list[_Offered] = []

        def observe(topic: Topic, window: Window, surveys: Surveys) -> None:
            for survey, same in groupby(surveys, surveys.__getitem__):  # channels mostly stand alike
                for holder in same if (sizes := window.sizes(survey)) else ():
                    if isinstance(window.found, Run):
                        offered.append(_Offered(holder, sizes))
                    else:  # as a delivery would have found
                        holder.remove(sizes, "damaged")

        self._hold()
        page = await Dump(self._broker.topics, states=states, observe=observe).page(after)
        self._offers[receipt := secrets.token_hex(8)] = offered
        if len(self._offers) > _MOST_OFFERS:
            del self._offers[next(iter(self._offers))]
        return page, receipt

    async def release(self, receipt: str) -> int | None:
        """Drop exactly what that page offered. Returns how many, counted in each channel; None if it is not known."""
        if (offered := self._offers.pop(receipt, None)) is None:
            return None
        count = 0
        for holder, sizes in offered:
            # A topic may have handed them off since.
            heirs = [each for each in holder.channels.values() if each.durable] if isinstance(holder, Topic) else []
            count += holder.remove(sizes, "moved") + sum(heir.remove(sizes, "moved") for heir in heirs)
            await trio.lowlevel.checkpoint()
        return count
