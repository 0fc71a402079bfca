"""Turning waiting messages into leases."""

import random
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING

import trio

from trio_nsqd.broker import mailbox
from trio_nsqd.broker.clock import now_ms
from trio_nsqd.broker.consumer import Consumer
from trio_nsqd.broker.lease import Lease
from trio_nsqd.protocol.frames import HEAD_SIZE, MAX_ATTEMPTS, Bytes
from trio_nsqd.storage.entries import ATTEMPTS, ATTEMPTS_SHIFT, POSITION, POSITION_SHIFT, SIZE_SHIFT, TIME_SHIFT
from trio_nsqd.storage.run import Gap, Run

if TYPE_CHECKING:
    from trio_nsqd.broker.channel import Channel

TURN = 0.005  # seconds of delivering before other tasks get theirs
_READ_AHEAD = 128 << 10
_MOST_LEASES = 32  # at a time
_BELOW_POSITION = (1 << POSITION_SHIFT) - 1


def from_backlog(channel: "Channel", consumer: Consumer, most: int, now: float) -> bool:
    """Deliver up to `most` from the head of the backlog: one slice of the log. False if it must wait."""
    backlog = channel.lanes[0]
    head = channel.head(0, _READ_AHEAD)
    if head is None:
        return not backlog.count
    run, start, end = head
    if end - start > most:
        end = start + most
    frames = run.frames(start, end)
    if len(frames) > mailbox.CAPACITY:
        end = run.reach(start, end, mailbox.CAPACITY)
        frames = run.frames(start, end)
    size = len(frames) - HEAD_SIZE * (end - start)
    backlog.take(end - start, size)
    if consumer.sample_rate:
        _scatter(channel, consumer, run, range(start, end), 1, now)
    else:
        shift = run.first_id - run.first
        _lease(channel, consumer, run, range(start + shift, end + shift), 1, frames, now)
    return True


def from_held(channel: "Channel", consumer: Consumer, most: int, now: float) -> bool:
    """Deliver up to `most` that are ready again, a lease for each run and attempt count among them."""
    taken: list[int] = []
    groups: dict[tuple[Run | Gap, int], list[int]] = {}
    run: Run | Gap | None = None
    room, arrived = mailbox.CAPACITY, True
    # The ready queue is only nearly in order of time, so `limits.expire` may not have reached every stale entry.
    ttl, stale = round(channel.settings.ttl * 1000), 0
    oldest = now_ms() - ttl << TIME_SHIFT
    for entry in islice(channel.held.ready(), most):
        if ttl and entry < oldest:
            taken.append(entry)
            stale += 1
            continue
        position = entry >> POSITION_SHIFT & POSITION
        if not (run and run.first <= position < run.end):
            if run and trio.current_time() > now + TURN:  # each may cost a read, and a wait for the GIL after it
                break
            if not (run := channel.run_at(position)):
                arrived = False
                break
        taken.append(entry)
        low = entry & _BELOW_POSITION
        groups.setdefault((run, low >> ATTEMPTS_SHIFT & ATTEMPTS), []).append(position)
        room -= (low >> SIZE_SHIFT) + HEAD_SIZE
        if room <= 0 or len(groups) == _MOST_LEASES:
            break
    channel.held.take_ready(taken)
    channel.drop("ttl", stale)
    for (source, attempts), positions in groups.items():
        if isinstance(source, Gap):
            channel.lose(source, len(positions))
        else:
            _scatter(channel, consumer, source, positions, min(attempts + 1, MAX_ATTEMPTS), now)
    return arrived


def _scatter(
    channel: "Channel", consumer: Consumer, run: Run, positions: Sequence[int], attempts: int, now: float
) -> None:
    if consumer.sample_rate:
        sampled = [position for position in positions if random.random() * 100 < consumer.sample_rate]
        channel.drop("sampled", len(positions) - len(sampled))
        if not (positions := sampled):
            return
    ids = list(map((run.first_id - run.first).__add__, positions))
    _lease(channel, consumer, run, ids, attempts, run.gather(positions, attempts), now)


def _lease(
    channel: "Channel",
    consumer: Consumer,
    run: Run,
    ids: Sequence[int],
    attempts: int,
    frames: Bytes,
    now: float,
) -> None:
    timestamps = run.timestamps() if channel.latency else ()
    deadline = now + consumer.timeout
    lease = Lease(consumer, ids, attempts, now, deadline, frames, run.first_id, run.first, run.sizes, timestamps)
    channel.flight.begin(lease, len(frames))
    consumer.mailbox.put(lease, len(frames))
