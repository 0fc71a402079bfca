"""Requeueing and discarding a channel's dead letters."""

from collections.abc import Callable

import trio

from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.topic import Topic
from trio_nsqd.broker.walk import find_id
from trio_nsqd.model.lanes import END
from trio_nsqd.model.standing import State

_DEAD: list[State] = ["dead"]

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
    position = await find_id(topic.logs, channel, _DEAD, id)
    return 0 if position is None else action(position, position + 1)[0]
