"""Requeueing and discarding a channel's dead letters."""

from collections.abc import Callable

import trio

from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.topic import Topic
from trio_nsqd.log.search import position_of_id
from trio_nsqd.model.entries import position_of
from trio_nsqd.model.lanes import END, STARTS

Action = Callable[[int, int], tuple[int, int]]  # a channel's `revive` or `discard`


async def release_all(action: Action) -> int:
    """Apply `action` to each dead letter once, a slice at a time. Returns how many."""
    total = position = 0
    while position < END:
        count, position = action(position, END)
        total += count
        await trio.lowlevel.checkpoint()
    return total


async def release_one(topic: Topic, channel: ChannelDriver, action: Action, id: int) -> int:
    """Apply it to the one with that ID, if there is one."""

    def first_from(position: int) -> int:
        return next(map(position_of, channel.held_between(position, END)), END)

    for log, start in zip(topic.logs, STARTS, strict=True):
        if (position := await position_of_id(log, id, first_from(start), first_from)) is not None:
            return action(position, position + 1)[0]
    return 0
