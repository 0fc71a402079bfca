"""A topic: two logs that publishers append to, and the channels that read them."""

from typing import TYPE_CHECKING

import attrs
import trio

from trio_nsqd.broker import limits
from trio_nsqd.broker.backlog import Backlog
from trio_nsqd.broker.channel import Channel
from trio_nsqd.broker.latency import summarise
from trio_nsqd.broker.queue import Queue
from trio_nsqd.broker.retention import Retention
from trio_nsqd.broker.settings import TopicSettings, resolve
from trio_nsqd.broker.statistics import TopicStatistics
from trio_nsqd.logs import logger
from trio_nsqd.protocol import names
from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.storage import rows
from trio_nsqd.storage.committer import Commit, Committer
from trio_nsqd.storage.log import Log
from trio_nsqd.storage.reclaim import Plan
from trio_nsqd.storage.record import stored_size
from trio_nsqd.storage.rows import Changes, Reserved, SavedChannel, SavedTopic, Settings, TopicRow
from trio_nsqd.storage.run import lane_of

if TYPE_CHECKING:
    from trio_nsqd.broker.broker import Broker

_EPHEMERAL_TIDYING = 0.05


class Refused(Exception):
    """A publish was turned away, and nothing of it was kept. `code` is HTTP's name for the reason."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class Topic(Queue):
    """Its own backlog is what it has not handed off: nothing, while it has a channel and is not paused."""

    def __init__(self, broker: "Broker", saved: SavedTopic) -> None:
        self.number, self.name = saved.number, saved.row.name
        self.ephemeral = names.is_ephemeral(self.name)
        logs = broker.store.open_logs(saved, in_memory=self.ephemeral)
        super().__init__(broker, f"topic {self.name}", logs, saved.row)
        self.committers = [Committer(log, self) for log in self.logs]
        self.reserved = saved.row.reserved
        self.retention = Retention(self, saved.row)
        self.message_bytes = self.rejected_count = 0
        self.awaiting_channels = saved.row.awaiting_channels  # nsqlookupd may know of some: hold the hand-off
        self.dirty = False
        self.channels: dict[str, Channel] = {}
        self._takers = 0
        for name, channel in saved.channels.items():
            self._add(Channel(self, name, channel))
        self._apply_settings()

    def _apply_settings(self) -> None:
        self.settings = settings = resolve(TopicSettings, self.broker.options, self.overrides)
        self.drops_oldest = settings.max_bytes > 0 and settings.overflow == "drop-oldest"
        self.rejects = settings.max_bytes > 0 and not self.drops_oldest
        self.bounded = self.drops_oldest or self.ephemeral
        for channel in self.channels.values():
            channel.flight.meter(self.rejects)

    def log_at(self, position: int) -> Log:
        return self.logs[lane_of(position)]

    @property
    def depth(self) -> int:
        return self.lanes[0].count + self.lanes[1].count

    @property
    def disk_bytes(self) -> int:
        return 0 if self.ephemeral else sum(segment.length for log in self.logs for segment in log.segments)

    @property
    def flowing(self) -> bool:
        return self._takers > 0 and not self.paused and not self.awaiting_channels

    def publish(self, bodies: list[Bytes], size: int, delay: float) -> Commit:
        if self.settings.max_bytes:
            self._check_cap(bodies, size)
        health = self.logs[0].volume.health
        if not health.admit(stored_size(len(bodies), size)):
            raise Refused("DISK_FULL", "the disk is full")
        return self.committers[delay > 0].stage(bodies, size, delay)

    def _check_cap(self, bodies: list[Bytes], size: int) -> None:
        cap, used = self.settings.max_bytes, 0
        if self.drops_oldest:
            size = max(map(len, bodies))  # one that could never be kept is not worth an OK
        else:
            takers = (channel for channel in self.channels.values() if not channel.watching)
            used = max((channel.waiting_bytes + channel.flight.bytes for channel in takers), default=0)
            used += self.waiting_bytes + sum(committer.pending_bytes for committer in self.committers)
        if used + size > cap:
            raise Refused("TOPIC_FULL", f"{size} more bytes would take topic {self.name} past its max_bytes of {cap}")

    def committed(self, start: int, end: int, size: int) -> None:
        self.changed()
        self.message_bytes += size
        flowing = self.flowing
        self.message_count += end - start
        if not flowing:
            self.append(start, end, size)
        for channel in self.channels.values():
            if flowing or channel.watching:
                channel.append(start, end, size)
                channel.message_count += end - start
        self.advance_all()

    def filled_segment(self) -> None:
        if not self.ephemeral and any(channel.consumers for channel in self.channels.values()):
            self.changed()
            self.broker.checkpoints.hurry()

    async def save(self) -> None:
        self.changed()
        await self.broker.save()

    def advance(self) -> None:
        if self.deleted:
            return
        if self.flowing and self.depth:
            lanes, self.lanes = self.lanes, [Backlog(), Backlog()]
            self.changed()
            for channel in self.channels.values():
                if not channel.watching:
                    channel.receive(lanes)
        if self.ephemeral and not self.awaiting_channels:
            limits.keep_window(self, self.broker.options.mem_queue_size, lanes=2)
        if self.drops_oldest:
            limits.keep_newest(self, self.settings.max_bytes)

    def changed(self) -> None:
        if not self.dirty and not self.deleted:
            self.dirty = True
            if self.ephemeral:
                self.wake_at(trio.current_time() + _EPHEMERAL_TIDYING)
            else:
                self.broker.checkpoints.include(self)

    def tick(self, now: float) -> None:
        self.advance()
        if not self.ephemeral:
            self.changed()  # a checkpoint is what lets space go
        elif any(plans := self.snapshot({})):
            self.broker.nursery.start_soon(self.retention.carry_out, plans)

    def snapshot(self, changes: Changes) -> list[Plan]:
        """Add this topic's rows to `changes`. Returns what may be deleted once they are stored."""
        self.dirty = False
        plans, again = self.retention.plan(trio.current_time())
        self.wake_at(again)
        children = sum(channel.snapshot(changes) for channel in self.channels.values())
        changes[rows.key(self.number)] = TopicRow(
            name=self.name,
            logs=[log.row() for log in self.logs],
            backlog=[lane.row() for lane in self.lanes],
            paused=self.paused,
            awaiting_channels=self.awaiting_channels,
            settings=self.overrides,
            reserved=list(self.reserved),
            history=list(self.retention.history),
            waiting_since=self._waiting_since,
            children=children,
        )
        return plans

    def channel(self, name: str, *, watching: bool = False) -> Channel:
        """Find it or make it. The first inherits the topic's backlog."""
        if name not in self.channels:
            channel = Channel(self, name, SavedChannel(), watching=watching)
            channel.flight.meter(self.rejects)
            self._add(channel)
            if channel.durable:
                channel.created_in = self.broker.checkpoints.next
            logger.info("%s created", channel.label)
            self.broker.announce(self.name, name, True)
            self.changed()
            if watching:
                channel.receive(self.lanes)
            self.advance()
        return self.channels[name]

    def _add(self, channel: Channel) -> None:
        self.channels[channel.name] = channel
        self._takers += not channel.watching

    def delete_channel(self, channel: Channel) -> None:
        del self.channels[channel.name]
        self._takers -= not channel.watching
        self.reserved = [attrs.evolve(r, owner=None) if r.owner == channel.name else r for r in self.reserved]
        channel.close()
        logger.info("%s deleted", channel.label)
        self.broker.checkpoints.delete(channel.keys())
        self.broker.announce(self.name, channel.name, False)
        self.changed()
        if self.ephemeral and not self.channels and not self.deleted and not (channel.watching and self.depth):
            self.broker.delete_topic(self)

    def configure(self, overrides: Settings) -> None:
        self.overrides = overrides
        self._apply_settings()
        self.changed()
        self.advance_all()

    def advance_all(self) -> None:
        self.advance()
        for channel in self.channels.values():
            channel.advance()

    def empty(self) -> None:
        """Discard what no channel has been given, for good: a seek will pass over it."""
        self.drop("emptied", self.depth)
        for lane in self.lanes:
            self.reserved += [Reserved(*span, lane.bytes * (span[1] - span[0]) // lane.count) for span in lane.spans]
        self.lanes = [Backlog(), Backlog()]

    def statistics(self, channels: list[Channel], include_clients: bool) -> TopicStatistics:
        since, settings = self.waiting_since(), self.settings
        windows = (channel.latency for channel in self.channels.values())
        return TopicStatistics(
            topic_name=self.name,
            channels=[channel.statistics(include_clients) for channel in channels],
            depth=self.depth,
            backend_depth=0 if self.ephemeral else self.depth,
            message_count=self.message_count,
            message_bytes=self.message_bytes,
            paused=self.paused,
            e2e_processing_latency=summarise(windows, self.broker.options.e2e_processing_latency_percentiles),
            disk_bytes=self.disk_bytes,
            rejected_count=self.rejected_count,
            dropped=dict(self.dropped),
            oldest_age_seconds=max(self.broker.wall.ms() - since, 0) / 1000 if since else 0.0,
            max_bytes=settings.max_bytes,
            overflow=settings.overflow,
            retain_seconds=settings.retain,
        )
