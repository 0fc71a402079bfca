"""All of a node's topics."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import trio

from trio_nsqd.broker.checkpoints import Checkpoints
from trio_nsqd.broker.fuse import Fuse
from trio_nsqd.broker.scanner import Scanner
from trio_nsqd.broker.services import Services
from trio_nsqd.broker.topic import Listener, Topic
from trio_nsqd.broker.turn import Turn
from trio_nsqd.budget import Budget
from trio_nsqd.clock import Clock
from trio_nsqd.log.background_sync import BackgroundSync
from trio_nsqd.log.committer import Commit, Committer, Refused
from trio_nsqd.log.log import Log
from trio_nsqd.log.sink import JournalSink, Sink
from trio_nsqd.log.spiller import Spiller
from trio_nsqd.log.store import Store, StoredTopic
from trio_nsqd.logger import logger
from trio_nsqd.model.declared import Declared
from trio_nsqd.model.keys import digest_of
from trio_nsqd.model.statistics import DROP_CAUSES, DiskStatistics, TopicStatistics
from trio_nsqd.options import Options
from trio_nsqd.protocol import names
from trio_nsqd.protocol.frames import Bytes


class Directory(Protocol):
    """The rest of the cluster."""

    @property
    def configured(self) -> bool: ...

    def announce(self, topic: str, channel: str | None, exists: bool) -> None: ...

    async def channels_of(self, topic: str) -> set[str]: ...


class Broker:
    def __init__(self, store: Store, options: Options, wall_ns: Callable[[], int]) -> None:
        self.options, self.clock, self.budget = options, Clock(wall_ns), Budget()
        self.fuse = Fuse(store.nursery)
        self.turn = Turn(self.clock, self.fuse)
        self.draining = False
        self._moving = False
        self.topics: dict[str, Topic] = {}
        self._store, self._nursery, self._health, self._journal = store, store.nursery, store.health, store.journal
        self._scanner, self._checkpoints = Scanner(self.fuse), Checkpoints(store)
        self._services = Services(
            options=options,
            clock=self.clock,
            nursery=self._nursery,
            turn=self.turn,
            scanner=self._scanner,
            checkpoints=self._checkpoints,
        )
        self._listener = Listener(self._announce, lambda name: self.delete_topic(self.topics[name]), self._watch_ids)
        self._directory: Directory | None = None
        self._declared: dict[str, Declared] = {}
        self._by_number: dict[int, Topic] = {}  # with those that are deleted, until their files are
        self._spiller = Spiller(self._journal, store.files, self)
        self._background = None
        if options.ack == "write":
            self._background = BackgroundSync(
                self._journal, store.disk, self._health, options.sync_every, options.sync_timeout
            )
        self._durable, self._ephemeral = (
            Committer(sink, store.disk, self._health, self.clock, self.budget, self.turn.want)
            for sink in (JournalSink(self._journal, self._spiller, self._health, self._background), Sink())
        )
        self.save = self._checkpoints.save

    def _start(self) -> None:
        for stored in self._store.take_topics():
            self._add(stored).count_torn(self._store.torn[stored.saved.number])
        known = self._services.dropped["torn"]
        self._services.count_drop("", "torn", self._store.torn.total() - known, None)
        tasks = [self.turn.run, self.turn.limit_gathering, self._scanner.supervise]
        tasks += self._checkpoints.run, self._spiller.run, self.budget.watch
        for committer in (self._durable, self._ephemeral):
            self.turn.commit_with(committer)
            tasks.append(committer.run)
        for task in [*tasks, *([self._background.run] if self._background else [])]:
            self._nursery.start_soon(task)

    async def _stop(self, stopped: trio.Event) -> None:
        try:
            await self._durable.close()
            if self._background:
                await self._background.sync()
            await self._spiller.finish()
            if not await self._checkpoints.take(last=True):
                logger.error("the last checkpoint failed: messages finished since the one before will come again")
        finally:
            stopped.set()

    # The cluster

    def join(self, directory: Directory) -> None:
        self._directory = directory
        for topic in self.topics.values():
            if topic.awaiting_channels:  # it was stopped before the answer came
                self._nursery.start_soon(self._create_known_channels, topic, directory)

    def _announce(self, topic: str, channel: str | None, exists: bool) -> None:
        if self._directory:
            self._directory.announce(topic, channel, exists)

    async def _create_known_channels(self, topic: Topic, directory: Directory) -> None:
        known = await directory.channels_of(topic.name)
        if not topic.deleted:
            for name in sorted(known):
                if names.is_valid(name) and not names.is_ephemeral(name):
                    topic.channel(name)
            topic.set_awaiting_channels(False)

    # Topics

    def _add(self, stored: StoredTopic) -> Topic:
        committer = self._ephemeral if names.is_ephemeral(stored.saved.row.name) else self._durable
        topic = Topic(self._services, self._listener, committer, stored)
        self.topics[topic.name] = self._by_number[topic.number] = topic
        return topic

    def topic(self, name: str) -> Topic:
        """Find it or make it."""
        if name not in self.topics:
            topic = self._add(self._store.new_topic(name))
            if not topic.ephemeral:
                topic.mark_created()
            logger.info("%s created", topic.label)
            self._announce(name, None, True)
            if self._directory and self._directory.configured:
                topic.set_awaiting_channels(True)
                self._nursery.start_soon(self._create_known_channels, topic, self._directory)
            if name in self._declared:
                topic.declare(self._declared[name])
        return self.topics[name]

    def declare(self, declared: dict[str, Declared]) -> None:
        """Make and set up what the config file names: now, and again if it is deleted and comes back."""
        before, self._declared = self._declared, declared
        with self.fuse:  # the caller is the embedding program, which passes nothing to the fuse
            for name in [*declared, *(before.keys() & self.topics.keys() - declared.keys())]:
                self.topic(name).declare(declared.get(name, Declared()))

    def check_accepting(self) -> None:
        """Raises Refused if it takes no more messages."""
        if self.draining:
            raise Refused("DRAINING", "this node is draining")

    def publish(self, name: str, bodies: list[Bytes], size: int, delay: float) -> Commit:
        """Stage `bodies`, all or none. Their OK is due when the result is done, unless it has an error."""
        if self.draining:
            self.check_accepting()
        return (self.topics.get(name) or self.topic(name)).publish(bodies, size, delay)

    def publish_once(self, name: str, key: bytes, bodies: list[Bytes], size: int, delay: float) -> tuple[Commit, bool]:
        """The same under a key, and whether it is a repeat. That has the first's fate, which may be done already."""
        digest, topic = digest_of(key), self.topics.get(name)
        if topic and (first := topic.note_repeat(digest)):
            return first, True
        self.check_accepting()
        return (topic or self.topic(name)).publish_new_key(digest, bodies, size, delay), False

    def count_refusal(self, name: str, messages: int) -> None:
        if topic := self.topics.get(name):
            topic.count_refusal(messages)

    def drain(self) -> None:
        self.draining = True

    def begin_move(self) -> None:
        self.draining = self._moving = True

    def check_not_moving(self) -> None:
        """Raises Refused once another node may have copies of its messages, which it could not take back."""
        if self._moving:
            raise Refused("DRAINING", "this node's messages and keys are moving to another")

    def delete_topic(self, topic: Topic) -> None:
        del self.topics[topic.name]
        topic.close()
        logger.info("%s deleted", topic.label)
        self._announce(topic.name, None, False)
        if topic.ephemeral:
            del self._by_number[topic.number]
        else:
            self._store.mark_deleted(topic.number)
            self._nursery.start_soon(self._erase, topic, self._checkpoints.next)

    async def _erase(self, topic: Topic, tombstone: int) -> None:
        while True:
            with suppress(OSError):
                await self._checkpoints.reach(tombstone)
                break
            await trio.sleep(1)
        del self._by_number[topic.number]
        try:
            for log in topic.logs:
                await log.erase()
        except OSError as error:  # the next start deletes them
            self._health.report(f"delete topic {topic.name}", error)
        else:
            self._store.mark_erased(topic.number)

    def _watch_ids(self) -> None:
        """Ephemeral topics use up IDs too, and bring on no checkpoint of their own."""
        if self._store.ids_are_low:
            self._checkpoints.hurry()

    # For the spiller

    async def prepare(self, log: Log) -> None:
        if topic := self._by_number.get(log.topic):
            await topic.stored()  # or recovery would not know whose segment this is
            topic.release(thorough=True)

    def spilled(self, log: Log) -> None:
        if topic := self._by_number.get(log.topic):
            topic.changed()

    # Figures

    @property
    def problem(self) -> str | None:
        """Why the disk cannot take publishes, if it cannot."""
        return self._health.problem

    @property
    def dropped(self) -> dict[str, int]:
        return dict.fromkeys(DROP_CAUSES, 0) | self._services.dropped

    def unfinished(self) -> Counter[str]:
        """What a drain waits for, by queue: all that a consumer could still be given, or has yet to answer."""
        counts: Counter[str] = Counter()
        for topic in self.topics.values():
            counts[topic.label] = bool(topic.pending_bytes) + (0 if topic.ephemeral else topic.depth)
            counts.update({each.label: each.unfinished_count for each in topic.channels.values() if not each.watching})
        return +counts

    def dead_letters(self) -> Counter[str]:
        """By `topic:channel`. A drain leaves them on the disk."""
        channels = ((topic, each) for topic in self.topics.values() for each in topic.channels.values() if each.durable)
        return +Counter({f"{topic.name}:{channel.name}": channel.dead_count for topic, channel in channels})

    def statistics(self, topic: str, channel: str, include_clients: bool) -> Iterator[TopicStatistics]:
        """By name. With `channel`, only the topics that have it. The caller may let other work in between them."""
        for name in [topic] if topic else sorted(self.topics):
            if (found := self.topics.get(name)) and (not channel or channel in found.channels):
                channels = [found.channels[name] for name in ([channel] if channel else sorted(found.channels))]
                yield found.statistics(channels, include_clients, self.clock.read())

    def disk_statistics(self) -> DiskStatistics:
        times = self._journal.sync_times
        return DiskStatistics(
            free_bytes=max(self._health.free, 0),
            used_bytes=self._journal.bytes + sum(topic.segment_bytes for topic in self.topics.values()),
            sync_seconds=times.seconds,
            sync_counts=[*times.counts],
        )

    def check_invariants(self) -> None:
        for topic in self.topics.values():
            topic.check_invariants()


@asynccontextmanager
async def open_broker(store: Store, options: Options, wall_ns: Callable[[], int]) -> AsyncIterator[Broker]:
    """Leave it only after every connection has ended: it then stores all that they did."""
    broker = Broker(store, options, wall_ns)
    broker._start()
    try:
        yield broker
    finally:
        if not broker.fuse.blown:
            store.nursery.start_soon(broker._stop, stopped := trio.Event())
            with trio.CancelScope(shield=True):
                await stopped.wait()
