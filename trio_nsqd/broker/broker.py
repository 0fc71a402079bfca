"""All of a node's topics."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import trio

from trio_nsqd.broker.checkpoints import Checkpoints
from trio_nsqd.broker.clock import WallClock
from trio_nsqd.broker.scanner import Scanner, supervise
from trio_nsqd.broker.statistics import DROP_CAUSES, TopicStatistics
from trio_nsqd.broker.topic import Refused, Topic
from trio_nsqd.logs import logger
from trio_nsqd.options import Options
from trio_nsqd.protocol import names
from trio_nsqd.protocol.frames import Bytes
from trio_nsqd.storage import rows
from trio_nsqd.storage.committer import Commit
from trio_nsqd.storage.store import Store


class Directory(Protocol):
    """The rest of the cluster."""

    @property
    def configured(self) -> bool: ...

    def announce(self, topic: str, channel: str | None, exists: bool) -> None: ...

    async def channels_of(self, topic: str) -> set[str]: ...


class Broker:
    def __init__(self, store: Store, options: Options) -> None:
        self.store, self.options = store, options
        self.nursery = store.volume.nursery
        self.wall = WallClock(store.volume.wall_clock)
        self.scanner = Scanner()
        self.checkpoints = Checkpoints(store, self.nursery)
        self.directory: Directory | None = None
        self.draining = False
        self.dropped = dict.fromkeys(DROP_CAUSES, 0)
        self.topics: dict[str, Topic] = {}
        self._erasing: set[Topic] = set()

    def join(self, directory: Directory) -> None:
        self.directory = directory
        for topic in self.topics.values():
            if topic.awaiting_channels:  # it was stopped before the answer came
                self.nursery.start_soon(self._create_known_channels, topic, directory)

    def announce(self, topic: str, channel: str | None, exists: bool) -> None:
        if self.directory:
            self.directory.announce(topic, channel, exists)

    def topic(self, name: str) -> Topic:
        """Find it or make it."""
        if name not in self.topics:
            self.topics[name] = topic = Topic(self, self.store.new_topic(name))
            if not topic.ephemeral:
                topic.created_in = self.checkpoints.next
                topic.changed()
            logger.info("%s created", topic.label)
            self.announce(name, None, True)
            if self.directory and self.directory.configured:
                topic.awaiting_channels = True
                self.nursery.start_soon(self._create_known_channels, topic, self.directory)
        return self.topics[name]

    def publish(self, name: str, bodies: list[Bytes], size: int, delay: float) -> Commit:
        """Stage `bodies`, all or none. Their OK is due when the result is done, unless it has an error."""
        if self.draining:
            raise Refused("DRAINING", "this node is draining")
        return (self.topics.get(name) or self.topic(name)).publish(bodies, size, delay)

    def count_refusal(self, name: str, messages: int) -> None:
        if topic := self.topics.get(name):
            topic.rejected_count += messages

    async def _create_known_channels(self, topic: Topic, directory: Directory) -> None:
        known = await directory.channels_of(topic.name)
        if not topic.deleted:
            for name in sorted(known):
                if names.is_valid(name) and not names.is_ephemeral(name):
                    topic.channel(name)
            topic.awaiting_channels = False
            topic.changed()
            topic.advance()

    def delete_topic(self, topic: Topic) -> None:
        del self.topics[topic.name]
        topic.deleted = True
        for channel in list(topic.channels.values()):
            topic.delete_channel(channel)
        self.scanner.cancel(topic)
        if not topic.ephemeral:
            self.store.deleted_topics.add(topic.number)
            self.checkpoints.delete([rows.key(topic.number)])
        logger.info("%s deleted", topic.label)
        self.announce(topic.name, None, False)
        self._erasing.add(topic)
        self.nursery.start_soon(self._erase, topic, 0 if topic.ephemeral else self.checkpoints.next)

    async def _erase(self, topic: Topic, tombstone: int) -> None:
        for committer in topic.committers:
            await committer.close()
        self._erasing.discard(topic)
        while True:
            with suppress(OSError):
                await self.checkpoints.reach(tombstone)
                break
            await trio.sleep(1)
        async with topic.retention.lock:
            await self.store.erase(topic.logs)

    async def save(self) -> None:
        """Wait until every change so far is on disk. Raises OSError."""
        await self.checkpoints.reach(self.checkpoints.next)

    def unfinished(self) -> Counter[str]:
        """What a drain waits for, by queue: all that a consumer could still be given, or has yet to answer."""
        counts: Counter[str] = Counter()
        for topic in self.topics.values():
            writing = any(committer.pending_bytes for committer in topic.committers)
            counts[topic.label] = writing + (0 if topic.ephemeral else topic.depth)
            for channel in topic.channels.values():
                if not channel.watching:
                    counts[channel.label] = channel.depth + channel.deferred_count + channel.flight.count
        return +counts

    def dead_letters(self) -> Counter[str]:
        """By `topic:channel`. A drain leaves them on the disk."""
        channels = (channel for topic in self.topics.values() for channel in topic.channels.values() if channel.durable)
        return +Counter({f"{channel.topic.name}:{channel.name}": len(channel.held.dead) for channel in channels})

    def statistics(self, topic: str = "", channel: str = "", include_clients: bool = True) -> list[TopicStatistics]:
        """By name. With `channel`, only the topics that have it."""
        result = []
        for name in [topic] if topic else sorted(self.topics):
            if (found := self.topics.get(name)) and (not channel or channel in found.channels):
                channels = [found.channels[name] for name in ([channel] if channel else sorted(found.channels))]
                result.append(found.statistics(channels, include_clients))
        return result

    def _restore(self) -> None:
        saved = self.store.saved
        while saved:
            topic = Topic(self, saved.pop(next(iter(saved))))
            self.topics[topic.name] = topic
            topic.drop("torn", self.store.torn[topic.number])
            topic.advance_all()
            if any(log.segments for log in topic.logs):
                topic.changed()

    async def _close(self) -> None:
        async with trio.open_nursery() as nursery:
            for topic in [*self.topics.values(), *self._erasing]:
                for committer in topic.committers:
                    nursery.start_soon(committer.close)
                if any(log.active or not log.synced for log in topic.logs):
                    topic.changed()  # to store that no file has a tail to recover
        if not await self.checkpoints.take(last=True):
            logger.error("the last checkpoint failed: messages finished since the one before will come again")


@asynccontextmanager
async def open_broker(store: Store, options: Options) -> AsyncIterator[Broker]:
    """Leave it only after every connection has ended: it then stores all that they did."""
    broker = Broker(store, options)
    broker._restore()
    broker.nursery.start_soon(supervise, "scanner", broker.scanner.run)
    broker.nursery.start_soon(broker.checkpoints.run)
    try:
        yield broker
    finally:
        # If one of those tasks failed, the others are gone and memory is not to be trusted: stop as if killed.
        if not broker.nursery.cancel_scope.cancel_called:
            with trio.CancelScope(shield=True):
                await broker._close()
