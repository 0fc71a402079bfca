"""Requeueing and discarding a channel's dead letters."""

from collections.abc import Callable
from functools import partial

from trio_nsqd.broker.channel import Channel
from trio_nsqd.broker.clock import now_ms
from trio_nsqd.storage.entries import READY, pack, position_of, size_of
from trio_nsqd.storage.run import LANES, LATER
from trio_nsqd.storage.search import position_of_id

Action = Callable[[Channel, list[int]], None]


def requeue(channel: Channel, entries: list[int]) -> None:
    now = now_ms()
    channel.held.add(pack(now, position_of(entry), size_of(entry), 0, READY) for entry in entries)
    channel.changed()
    channel.advance()


def discard(channel: Channel, entries: list[int]) -> None:
    channel.drop("dead_emptied", len(entries))


async def release(channel: Channel, action: Action, id: int | None = None) -> int:
    """Apply `action` to the dead letter with that ID, or to all that are dead now. Returns how many."""
    if id is None:
        chosen = list(channel.held.dead.values())
    else:
        chosen = []
        for log, base in zip(channel.logs, LANES, strict=True):
            dead = sorted(position for position in channel.held.dead if base <= position < base + LATER)
            if (position := await position_of_id(log, id, dead)) in channel.held.dead:
                chosen.append(channel.held.dead[position])
    return await channel.release(chosen, partial(action, channel))
