"""Dropping waiting messages: past a channel's TTL, an ephemeral window, or a topic's cap."""

import math
from bisect import bisect_left
from itertools import islice, takewhile
from typing import TYPE_CHECKING

import attrs
import trio

from trio_nsqd.broker.clock import now_ms
from trio_nsqd.broker.queue import SLICE, Queue
from trio_nsqd.storage.entries import READY, position_of, size_of, time_of
from trio_nsqd.storage.run import LANES, LATER, Run

if TYPE_CHECKING:
    from trio_nsqd.broker.channel import Channel

_READ_AHEAD = 128 << 10
_READS_AT_ONCE = 16


@attrs.frozen
class Misdated:
    """A stamp in the future says nothing of a message's age, but all below `end` were waiting at `seen` (ms)."""

    end: int = 0
    seen: int = 0


def _skip(queue: Queue, lane: int, run: Run, start: int, end: int, cause: str) -> None:
    queue.lanes[lane].take(end - start, run.bytes_to(end) - run.bytes_to(start))
    queue.drop(cause, end - start)


def expire(channel: "Channel", now: float) -> bool:
    """Drop what has waited past the TTL. False if an expired message may still be next."""
    ttl, held = round(channel.settings.ttl * 1000), channel.held
    cutoff = now_ms() - ttl
    stale = list(islice(takewhile(lambda entry: time_of(entry) < cutoff, held.ready()), SLICE))
    held.take_ready(stale)
    channel.drop("ttl", len(stale))
    oldest = held.oldest_ready()
    again = math.inf if oldest is None else max(now + (time_of(oldest) - cutoff + 1) / 1000, now)
    channel.wake_at(again)

    cutoff = channel.broker.wall.ms() - ttl
    for _ in range(_READS_AT_ONCE):
        if not (head := channel.head(0, _READ_AHEAD)):
            return again > now and not channel.lanes[0].count
        run, start, end = head
        since = max(run.timestamp(start) // 1_000_000, channel.replayed_at)
        if since > cutoff + ttl and start >= channel.misdated.end:
            channel.misdated = Misdated(channel.logs[0].end, now_ms())
        if start < (misdated := channel.misdated).end:
            if (left := misdated.seen + ttl - now_ms()) < 0:
                _skip(channel, 0, run, start, min(end, misdated.end), "ttl")
                continue
            channel.wake_at(now + (left + 1) / 1000)
        if since >= cutoff:
            channel.wake_at(now + (since - cutoff + 1) / 1000)
            return again > now
        fresh = bisect_left(range(start, end), cutoff * 1_000_000, lo=1, key=run.timestamp)
        _skip(channel, 0, run, start, start + fresh, "ttl")
    channel.wake_at(now)
    return False


def keep_window(queue: Queue, most: int, lanes: int = 1) -> None:
    """Keep the newest `most`, so that an ephemeral queue pins only that much of the log."""
    held = queue.held
    excess = held.counts[READY] + sum(lane.count for lane in queue.lanes[:lanes]) - most
    if excess > 0:
        queue.drop("ephemeral_overflow", excess)
        again = list(islice(held.ready(), excess))
        held.take_ready(again)
        excess -= len(again)
        for lane in queue.lanes[:lanes]:
            lane.take(count := min(excess, lane.count))
            excess -= count


def keep_newest(queue: Queue, allowance: int) -> None:
    """Drop the oldest, in whatever state but in flight, down to `allowance` bytes."""
    for _ in range(_READS_AT_ONCE):
        if (excess := queue.waiting_bytes - allowance) <= 0:
            return
        # The oldest message of each lane, and when it was published.
        oldest = []
        for lane, base in enumerate(LANES):
            start = queue.lanes[lane].start(base + LATER)
            entry = next(queue.held.between(base, start), None)
            if entry is not None or queue.lanes[lane].count:
                position = start if entry is None else position_of(entry)
                if (run := queue.run_at(position)) is None:
                    return
                oldest.append((run.timestamp(position) if isinstance(run, Run) else 0, lane, entry, run))
        oldest.sort(key=lambda candidate: candidate[:2])
        _, lane, entry, found = oldest[0]
        horizon = oldest[1][0] if len(oldest) > 1 else math.inf
        if entry is not None:
            victims: list[int] = []
            for victim in queue.held.between(position_of(entry), queue.lanes[lane].start(found.end)):
                position = position_of(victim)
                if excess <= 0 or position >= found.end or len(victims) == SLICE // 4:
                    break
                if isinstance(found, Run) and found.timestamp(position) > horizon:
                    break
                victims.append(victim)
                excess -= size_of(victim)
            queue.held.remove(victims)
            queue.drop("max_bytes", len(victims))
        elif head := queue.head(lane, _READ_AHEAD):
            run, start, end = head
            enough = bisect_left(range(start, end), run.bytes_to(start) + excess, key=run.bytes_to)
            older = bisect_left(range(start, end), horizon + 1, lo=1, key=run.timestamp)
            _skip(queue, lane, run, start, start + min(enough, older), "max_bytes")
    queue.wake_at(trio.current_time())


def _pinned_by_others(channel: "Channel") -> int:
    """A watcher may lag by any amount, as long as the log has to keep those messages anyway."""
    if not channel.watching:
        return 0
    topic, backlog = channel.topic, channel.lanes[0]
    others = [topic, *(other for other in topic.channels.values() if not other.watching)]
    kept_from = min(other.lanes[0].start(channel.logs[0].end) for other in others)
    return backlog.count - backlog.count_below(kept_from) + topic.lanes[1].count


def trim(channel: "Channel") -> None:
    """Apply whichever of those bounds a channel has."""
    topic = channel.topic
    window = channel.broker.options.mem_queue_size
    if channel.depth > window and (topic.ephemeral or channel.ephemeral):
        # What a consumer has room for is only waiting for the disk or the socket.
        rooms = (max(consumer.ready_count - len(consumer.in_flight), 0) for consumer in channel.consumers)
        keep_window(channel, window + (0 if channel.paused else sum(rooms)) + _pinned_by_others(channel))
    if topic.drops_oldest:
        # What the topic has not handed off is newer than all a channel has.
        allowance = topic.settings.max_bytes - (0 if channel.watching else topic.waiting_bytes)
        keep_newest(channel, max(allowance, 0))
