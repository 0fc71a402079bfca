"""A topic: two logs that publishers append to, and the channels that read them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from heapq import merge

import attrs
import trio

from trio_nsqd.broker.checkpoints import Sequel
from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.keyring import Keyring
from trio_nsqd.broker.reclaimer import Reclaimer
from trio_nsqd.broker.retention import Retention
from trio_nsqd.broker.scanner import Alarm
from trio_nsqd.broker.services import Services
from trio_nsqd.channel.backlog import Backlog
from trio_nsqd.channel.latency import summarise
from trio_nsqd.channel.waiting import Waiting
from trio_nsqd.log import loaded
from trio_nsqd.log.committer import Commit, Committer, Refused
from trio_nsqd.log.loaded import LoadedBatch, Parcel
from trio_nsqd.log.reader import Reader
from trio_nsqd.log.store import StoredTopic
from trio_nsqd.logger import logger
from trio_nsqd.model import rows, spans
from trio_nsqd.model.declared import Declared
from trio_nsqd.model.entries import position_of
from trio_nsqd.model.instant import Instant
from trio_nsqd.model.lanes import LANE_LENGTH, Lanes
from trio_nsqd.model.rows import Changes, ChannelRow, Reserved, SavedChannel, TopicRow
from trio_nsqd.model.run import Gap
from trio_nsqd.model.settings import Overrides, TopicSettings, resolve
from trio_nsqd.model.spans import Span
from trio_nsqd.model.standing import Survey
from trio_nsqd.model.statistics import TopicStatistics
from trio_nsqd.protocol import names
from trio_nsqd.protocol.frames import Bytes

_EPHEMERAL_TIDYING = 0.05


@attrs.frozen
class Listener:
    """What a topic tells its broker."""

    channel_exists: Callable[[str, str, bool], None]  # topic, channel, and whether it now does
    deserted: Callable[[str], None]  # an ephemeral topic has lost its last channel
    tidied: Callable[[], None]  # an ephemeral topic has been busy


class Topic:
    """Its own backlog is what it has not handed off: nothing, while it has a channel and is not paused."""

    def __init__(self, services: Services, listener: Listener, committer: Committer, stored: StoredTopic) -> None:
        saved, row = stored.saved, stored.saved.row
        self.number, self.name, self.label = saved.number, row.name, f"topic {row.name}"
        self.ephemeral = names.is_ephemeral(self.name)
        self.logs = stored.logs
        self.paused, self.overrides, self.reserved = row.paused, row.settings, row.reserved
        self.awaiting_channels = row.awaiting_channels  # nsqlookupd may know of some: hold the hand-off
        self.deleted = False
        self.declared = Declared()
        self.settings = resolve(TopicSettings, services.options, self.overrides)
        self.channels: dict[str, ChannelDriver] = {}
        self._services, self._listener, self._committer = services, listener, committer
        self._options, self._clock, self._checkpoints = services.options, services.clock, services.checkpoints
        self._reader = Reader(self.logs, self._on_arrival)
        self._waiting = Waiting(self._reader, self._on_drop, row.backlog)
        self._backlogs, self.first_from = self._waiting.backlogs, self._waiting.first_from
        self._retention = Retention(saved, self._clock.read())
        self.kept_between = self._retention.kept_between
        self._kept_pages = {*saved.kept}
        self.keys = keys = Keyring(services, saved, self.settings, self.changed, self._may_return)
        self.cancelled_between, self.note_repeat = keys.cancelled.between, keys.note_repeat
        self.keys_between, self.key_page_from, self.add_keys = keys.between, keys.page_from, keys.add_alone
        self.cancelling = trio.Lock()  # so that of two cancels of one key, the second does not find it
        self._alarm = Alarm(services.scanner, self._on_alarm)
        self._reclaimer = Reclaimer(services.scanner, self.logs, self._pins, self.changed)
        self._watchers: dict[str, ChannelDriver] = {}
        self._receivers = self._watchers  # the channels that are given each message as it is committed
        self._changed_channels: dict[ChannelDriver, None] = {}
        self._dirty = False
        self._message_count = self._message_bytes = self._rejected_count = 0
        self._created_in: dict[str | None, int] = {}  # the checkpoints that first store it and its channels
        for name, channel in saved.channels.items():
            self._add(name, channel, watching=False)
        self._reconsider()
        self._waiting_since()

    # Publishing

    def publish(self, bodies: list[Bytes], size: int, delay: float) -> Commit:
        if self.settings.max_bytes:
            self._check_cap(bodies, size)
        log = self.logs.deferred if delay else self.logs.immediate
        return self._committer.stage(log, self._committed, bodies, size, delay)

    def publish_new_key(self, digest: bytes, bodies: list[Bytes], size: int, delay: float) -> Commit:
        keys = self.keys
        keys.check_room(1)
        keys.stage(digest, commit := self.publish(bodies, size, delay))
        log = self.logs.deferred if delay else self.logs.immediate
        self._committer.add_key(log, keys.committed, digest, len(bodies), size)
        return commit

    def _check_cap(self, bodies: list[Bytes], size: int) -> None:
        cap, used = self.settings.max_bytes, 0
        if self.settings.drops_oldest:
            size = max(map(len, bodies))  # one that could never be kept is not worth an OK
        else:
            used = max((each.unfinished_bytes for each in self.channels.values() if not each.watching), default=0)
            used += self._waiting.bytes + self.pending_bytes
        if used + size > cap:
            raise Refused("TOPIC_FULL", f"{size} more bytes would take topic {self.name} past its max_bytes of {cap}")

    def count_refusal(self, messages: int) -> None:
        self._rejected_count += messages

    def _committed(self, start: int, end: int, size: int) -> None:
        if not self._dirty:
            self.changed()
        self._message_count += end - start
        self._message_bytes += size
        lane = start >= LANE_LENGTH
        for channel in self._receivers.values():
            channel.add(lane, start, end, size)
        if self._receivers is not self.channels:
            self._backlogs[lane].add(start, end, size)
            if self.ephemeral or self.settings.max_bytes:
                self._trim()

    # Loading

    def load(self, parcel: Parcel) -> Commit:
        """Like `publish`. The channels that it names must be on disk."""
        size = sum(map(len, parcel.bodies))
        if self.settings.max_bytes:
            self._check_cap(parcel.bodies, self._growth_by(parcel) if parcel.placements else size)
        if parcel.keys:
            self.keys.check_room(len({*filter(None, parcel.keys)}))
        log = self.logs.deferred if parcel.dues else self.logs.immediate
        return self._committer.stage_load(log, self._committed, parcel, size, partial(self._loaded, size))

    def _growth_by(self, parcel: Parcel) -> int:
        """A cap counts the channel that has most, so what goes to others may take none of it."""
        held = Counter({name: each.unfinished_bytes for name, each in self.channels.items() if not each.watching})
        before = max(held.values())
        for body, placement in zip(parcel.bodies, parcel.placements, strict=True):
            for name in placement:
                held[name] += len(body)
        return max(held.values()) - before

    def _loaded(self, size: int, batches: list[LoadedBatch]) -> None:
        start, end, now = batches[0].first, batches[-1].end, self._clock.read()
        if records := b"".join([batch.keys for batch in batches if batch.keys]):
            self.keys.committed(records)
        if not (shares := loaded.shares(batches, now.epoch)):
            return self._committed(start, end, size)
        self._message_count += end - start
        self._message_bytes += size
        rows.reserve(self.reserved, loaded.reservation(batches, shares))
        self.changed()
        for name, channel in self.channels.items():
            channel.changed()  # or its row, which follows the log, would take in all of these
            if share := shares.get(name):
                channel.place(Backlog(share.spans, share.bytes), share.entries, now)

    # Its own backlog

    @property
    def depth(self) -> int:
        return self._waiting.unread_count

    @property
    def pending_bytes(self) -> int:
        return sum(map(self._committer.pending_bytes, self.logs))

    def withheld(self, lane: int) -> Backlog:
        """What it has not handed off. It is not the caller's to change."""
        return self._backlogs[lane]

    def survey(self, start: int, end: int, dues: Sequence[int]) -> Survey:
        return self._waiting.survey(start, end, dues, self._clock.read())

    def foreign_to(self, channel: str) -> list[Span]:
        """The positions that a seek must not give to that channel."""
        return [(part.start, part.end) for part in self.reserved if not part.is_for(channel)]

    def _reconsider(self) -> None:
        """Start or stop handing off, after any change to what decides that."""
        flowing = len(self.channels) > len(self._watchers) and not (self.paused or self.awaiting_channels)
        before, self._receivers = self._receivers, self.channels if flowing else self._watchers
        self.changed()
        if self._receivers is not before:
            for channel in self.channels.values():
                if flowing and not channel.watching:
                    channel.add_backlogs(self._backlogs)
                channel.changed()  # whether its row follows the logs has changed
        if flowing:
            for backlog in self._backlogs:
                backlog.clear()
        self._trim()

    def _trim(self) -> None:
        if self.ephemeral and not self.awaiting_channels:
            self._waiting.keep_count(self._options.mem_queue_size, self._backlogs)
        if self.settings.drops_oldest and self.depth:
            if self._waiting.keep_bytes(self.settings.max_bytes):
                self._alarm.set(trio.current_time())
            for channel in self.channels.values():  # which have that much less room
                channel.changed()

    def _waiting_since(self) -> int | None:
        return self._waiting.head_published_at(
            self._backlogs.immediate if self._backlogs.immediate.count else self._backlogs.deferred
        )

    def _on_arrival(self) -> None:
        self._waiting_since()  # which remembers the answer, if this is what it was waiting for
        self._trim()
        self._reader.rest(done=True)

    def _on_drop(self, cause: str, count: int, gap: Gap | None) -> None:
        self._services.count_drop(self.label, cause, count, gap)
        self.changed()

    def count_torn(self, count: int) -> None:
        self._waiting.drop("torn", count)

    # Operators

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._reconsider()

    def set_awaiting_channels(self, awaiting: bool) -> None:
        self.awaiting_channels = awaiting
        self._reconsider()

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Channels made within it all inherit the topic's backlog, not just the first. It must not span an await."""
        if not self.depth:
            yield
            return
        before = self.awaiting_channels
        self.set_awaiting_channels(True)
        try:
            yield
        finally:
            self.set_awaiting_channels(before)

    def declare(self, declared: Declared) -> None:
        """Take what the config file says. A setting that it no longer names keeps its value."""
        self.declared = declared
        if declared.settings:
            self.configure(self.overrides | declared.settings)
        with self.holding_back():
            for name, settings in declared.channels.items():
                channel = self.channel(name)
                channel.configure(channel.overrides | settings)

    def remove(self, sizes: dict[int, int], cause: str) -> int:
        """Drop those it has not handed off of some positions, given in order with their sizes. Returns how many."""
        low, high = spans.around(sizes)
        waiting = self._backlogs.at(low).between(low, high)
        for start, end in spans.subtract(waiting, self.keys.cancelled.spans_between(low, high)):
            for first, last in spans.of_positions(at for at in range(start, end) if at in sizes):
                rows.reserve(self.reserved, Reserved(first, last, sum(map(sizes.__getitem__, range(first, last)))))
        return self._waiting.remove(sizes, cause)

    def configure(self, overrides: Overrides) -> None:
        self.overrides, self.settings = overrides, resolve(TopicSettings, self._options, overrides)
        self.keys.configure(self.settings)
        for channel in self.channels.values():
            channel.configure(channel.overrides)
        self._reconsider()

    def empty(self) -> None:
        """Discard what no channel has been given, for good: a seek will pass over it."""
        self._waiting.drop("emptied", self.depth)
        for backlog in self._backlogs:
            self.reserved += [Reserved(a, b, backlog.bytes * (b - a) // backlog.count) for a, b in backlog.spans]
            backlog.clear()

    def close(self) -> None:
        """The broker has deleted it."""
        self.deleted = True
        self._alarm.cancel()
        for channel in [*self.channels.values()]:
            self.delete_channel(channel)
        for backlog in self._backlogs:
            backlog.clear()
        self._retention.clear()
        key_rows = self.keys.close()
        if not self.ephemeral:
            pages = (rows.key(self.number, rows.KEPT, page) for page in self._kept_pages)
            self._checkpoints.delete([rows.key(self.number), *pages, *key_rows])

    # Its channels

    def channel(self, name: str, *, watching: bool = False) -> ChannelDriver:
        """Find it or make it. The first inherits the topic's backlog."""
        if name not in self.channels:
            since = tuple(backlog.start(log.end) for backlog, log in zip(self._backlogs, self.logs, strict=True))
            saved = SavedChannel(ChannelRow(settings=self.declared.settings_of(name), since=since))
            channel = self._add(name, saved, watching=watching)
            if channel.durable:
                self._created_in[name] = self._checkpoints.next
            logger.info("%s created", channel.label)
            self._listener.channel_exists(self.name, name, True)
            if watching:
                channel.add_backlogs(self._backlogs)
            self._reconsider()
        return self.channels[name]

    def _add(self, name: str, saved: SavedChannel, *, watching: bool) -> ChannelDriver:
        self.channels[name] = channel = ChannelDriver(self._services, self, name, saved, watching=watching)
        if watching:
            self._watchers[name] = channel
        channel.changed()
        return channel

    def delete_channel(self, channel: ChannelDriver) -> None:
        del self.channels[channel.name]
        self._watchers.pop(channel.name, None)
        self._created_in.pop(channel.name, None)
        self._changed_channels.pop(channel, None)
        self.reserved = [part.without(channel.name) for part in self.reserved]
        channel.close()
        logger.info("%s deleted", channel.label)
        self._listener.channel_exists(self.name, channel.name, False)
        if not self.deleted:
            self._reconsider()
            if self.ephemeral and not self.channels and not (channel.watching and self.depth):
                self._listener.deserted(self.name)

    def channel_changed(self, channel: ChannelDriver) -> None:
        self._changed_channels[channel] = None
        self.changed()

    def channel_deserted(self, channel: ChannelDriver) -> None:
        if channel.ephemeral:
            self.delete_channel(channel)

    def window_of(self, channel: ChannelDriver) -> int:
        if not channel.watching:
            return self._options.mem_queue_size
        # A watcher may lag by any amount, as long as the log has to keep those messages anyway.
        end = self.logs.immediate.end
        starts = (other.backlog_start(0, end) for other in self.channels.values() if not other.watching)
        kept_from = min([self._backlogs.immediate.start(end), *starts])
        return self._options.mem_queue_size + channel.count_from(kept_from) + self._backlogs.deferred.count

    def allowance_of(self, channel: ChannelDriver) -> int:
        # What the topic has not handed off is newer than all that a channel has.
        return max(self.settings.max_bytes - (0 if channel.watching else self._waiting.bytes), 0)

    # Checkpoints, and what the logs may forget

    def mark_created(self) -> None:
        self._created_in[None] = self._checkpoints.next

    async def stored(self, channel: str | None = None) -> None:
        """Wait until its creation is on disk, and that channel's. Raises OSError."""
        await self._checkpoints.reach(max(self._created_in.get(name, 0) for name in (None, channel)))

    def changed(self) -> None:
        if not self._dirty and not self.deleted:
            self._dirty = True
            if self.ephemeral:
                self._alarm.set(trio.current_time() + _EPHEMERAL_TIDYING)
            else:
                self._checkpoints.include(self)

    def _on_alarm(self, _: float) -> None:
        self._trim()
        if self.ephemeral:
            self.snapshot({})
            self._listener.tidied()
        else:
            self.changed()  # a checkpoint is what lets space go

    def _pins(self, start: int, end: int) -> Iterator[int]:
        yield from self.kept_between(start, end)
        for channel in self.channels.values():
            yield from channel.pins(start, end)

    def _may_return(self, start: int, end: int) -> bool:
        log = self.logs.at(start)
        return end > log.start or (not self.ephemeral and log.is_on_disk(start, end))

    def _held_between(self, start: int, end: int) -> Iterator[int]:
        if start >= end:
            return iter(())
        return merge(*(channel.held_between(start, end) for channel in self.channels.values()), key=position_of)

    def release(self, *, thorough: bool) -> None:
        """Let each log forget all that no backlog, held or leased message, or retention needs."""
        channels, now = self.channels.values(), self._clock.read()
        starts = Lanes(
            *(
                min(
                    [
                        self._backlogs[lane].start(log.end),
                        *(channel.backlog_start(lane, log.end) for channel in channels),
                    ]
                )
                for lane, log in enumerate(self.logs)
            )
        )
        if self.settings.retain and not (self.ephemeral or self.deleted):
            present, retain = Lanes(*(log.start for log in self.logs)), round(self.settings.retain * 1000)
            starts, again = self._retention.advance(retain, present, starts, self._held_between, now)
            self._alarm.set(again)
        else:
            self._retention.clear()
        for log, start in zip(self.logs, starts, strict=True):
            log.release(start, self._pins, thorough=thorough)
        self.reserved = [part for part in self.reserved if part.end > self.logs.at(part.start).start]

    def snapshot(self, changes: Changes) -> Sequel | None:
        """Add its rows that changed. Returns how to give back the space that storing those will free."""
        if self.deleted:
            return None
        self.release(thorough=False)
        self._dirty, now = False, self._clock.now
        self._reader.rest(done=True)
        follows = [(log.end, log.bytes) for log in self.logs] if self._receivers is self.channels else None
        changed, self._changed_channels = self._changed_channels, {}
        for channel in changed:
            channel.snapshot(changes, follows)
        for number, page in self._retention.take_changes(now).items():
            changes[rows.key(self.number, rows.KEPT, number)] = page
            (self._kept_pages.add if page else self._kept_pages.discard)(number)
        self.keys.snapshot(changes)
        channel_rows = sum(channel.row_count for channel in self.channels.values())
        changes[rows.key(self.number)] = TopicRow(
            name=self.name,
            logs=[log.row() for log in self.logs],
            backlog=[*map(self.keys.cancelled.bridged, self._waiting.rows())],
            paused=self.paused,
            awaiting_channels=self.awaiting_channels,
            settings=self.overrides,
            reserved=[*self.reserved],
            history=[*self._retention.history],
            children=len(self._kept_pages) + self.keys.row_count + channel_rows,
        )
        return self._reclaimer.plan(now.seconds)

    # Figures

    @property
    def segment_bytes(self) -> int:
        return sum(log.segment_bytes for log in self.logs)

    def statistics(self, channels: list[ChannelDriver], include_clients: bool, now: Instant) -> TopicStatistics:
        since, settings = self._waiting_since(), self.settings
        windows = (channel.latency for channel in self.channels.values())
        return TopicStatistics(
            topic_name=self.name,
            channels=[channel.statistics(include_clients, now) for channel in channels],
            depth=self.depth,
            backend_depth=0 if self.ephemeral else self.depth,
            message_count=self._message_count,
            message_bytes=self._message_bytes,
            paused=self.paused,
            e2e_processing_latency=summarise(windows, self._options.e2e_processing_latency_percentiles, now),
            disk_bytes=0 if self.ephemeral else self.segment_bytes + sum(log.tail_bytes for log in self.logs),
            rejected_count=self._rejected_count,
            dropped=dict(self._waiting.dropped),
            oldest_age_seconds=max(now.wall_ms - since, 0) / 1000 if since else 0.0,
            max_bytes=settings.max_bytes,
            overflow=settings.overflow,
            retain_seconds=settings.retain,
            key_count=self.keys.count,
            repeat_count=self.keys.repeat_count,
            key_window_seconds=settings.key_window,
            max_keys=settings.max_keys,
        )

    def check_invariants(self) -> None:
        """Raises AssertionError if a channel is at odds with itself, or needs what a log may have let go."""
        for lane, log in enumerate(self.logs):
            self._backlogs[lane].check_invariants()
            assert not spans.subtract(self._backlogs[lane].spans, [(log.start, log.end)])
            assert all(channel.backlog_start(lane, log.end) >= log.start for channel in self.channels.values())
        for channel in self.channels.values():
            channel.check_invariants()
