"""Reading records of a dump into the broker, in order, so that a failure has all before it stored and none after."""

from collections.abc import Iterator, Sequence
from itertools import chain, compress, groupby, islice
from operator import attrgetter
from typing import Any

import attrs
import trio

from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.topic import Topic
from trio_nsqd.channel.waiting import SLICE
from trio_nsqd.log.committer import Refused
from trio_nsqd.log.loaded import Parcel, Placement
from trio_nsqd.model import dump
from trio_nsqd.model.settings import parse_overrides, spell
from trio_nsqd.model.standing import FRESH, due_ms
from trio_nsqd.protocol.frames import Bytes


class Stopped(Exception):
    """A load has stored the records ahead of that index, and no more. `code` is HTTP's name for the reason."""

    def __init__(self, index: int, code: str, reason: str) -> None:
        super().__init__(reason)
        self.index, self.code = index, code


def _steps(records: list[dump.Record]) -> Iterator[list[Any]]:
    """Neighbours that are stored together: messages for one log, or records that are not messages."""

    def kind(record: dump.Record) -> object:
        return isinstance(record, dump.Messages) and (record.topic, record.channels is None, record.due is None)

    return ([*step] for _, step in groupby(records, kind))


@attrs.define
class Load:
    """One request's load. The caller parses, so that no text, however odd, raises an error within the engine."""

    broker: Broker
    requeue: bool  # whether dead letters become ready
    messages: int = 0  # stored so far
    notes: list[str] = attrs.Factory(list)  # for the operator
    _done: int = 0  # records of the present call

    async def store(self, records: list[dump.Record]) -> None:
        """Raises Stopped."""
        self._done = 0
        try:
            for step in _steps(records):
                await trio.lowlevel.checkpoint()
                self.broker.check_accepting()
                await (self._store_messages if isinstance(step[0], dump.Messages) else self._store_definitions)(step)
        except Refused as refusal:
            raise Stopped(self._done, refusal.code, str(refusal)) from None
        except OSError as error:
            raise Stopped(self._done, "LOAD_FAILED", str(error.strerror)) from None

    async def _store_definitions(self, records: list[dump.Record]) -> None:
        if definitions := [record for record in records if isinstance(record, dump.Topic | dump.Channel)]:
            for _, same in groupby(definitions, attrgetter("topic")):
                self._define([*same])
                await trio.lowlevel.checkpoint()
            await self.broker.save()
        if keys := [record for record in records if isinstance(record, dump.Key)]:
            await self._store_keys(keys)
        self._done += len(records)

    async def _store_keys(self, records: list[dump.Key]) -> None:
        for name, same in groupby(records, attrgetter("topic")):
            while keys := [*islice(same, SLICE)]:
                self.broker.topic(name).add_keys({bytes.fromhex(key.digest): due_ms(key.due) for key in keys})
                await trio.lowlevel.checkpoint()
        await self.broker.save()

    def _define(self, records: list[dump.Topic | dump.Channel]) -> None:
        old = self.broker.topics.get(records[0].topic)
        existing = [old, *old.channels.values()] if old else []
        topic = self.broker.topic(records[0].topic)
        with topic.holding_back():
            for record in records:
                queue = topic.channel(record.channel) if isinstance(record, dump.Channel) else topic
                self._set_up(topic, queue, record, is_new=queue not in existing)

    def _set_up(
        self, topic: Topic, queue: Topic | ChannelDriver, record: dump.Topic | dump.Channel, *, is_new: bool
    ) -> None:
        """One that was here keeps its settings, since a limit could drop its messages. A pause can be undone."""
        wanted = parse_overrides(type(queue.settings), record.settings)
        if is_new:
            queue.configure(wanted | topic.declared.settings_of(None if queue is topic else queue.name))
        present = spell(attrs.asdict(queue.settings))
        for name, value in spell(wanted).items():
            if present[name] != value:
                self.notes.append(f"{queue.label} keeps {name}={present[name]}, and does not take {name}={value}")
        if record.paused and not queue.paused:
            queue.set_paused(True)
            self.notes.append(f"{queue.label} is now paused, as it was where it came from")

    async def _store_messages(self, groups: list[dump.Messages]) -> None:
        largest, lines = self.broker.options.max_msg_size, [*chain.from_iterable(group.lines for group in groups)]
        bodies: list[Bytes] = [each.body.encode() if each.body else each.body_base64 or b"" for each in lines]
        count = len(bodies) if max(map(len, bodies)) <= largest else [len(b) > largest for b in bodies].index(True)
        placements: list[Placement] = []
        for group in groups:
            if group.channels is not None:
                placements += [_requeued(group.channels) if self.requeue else group.channels] * len(group.lines)
        # An edit may leave a message with no channel, and then it goes nowhere.
        wanted: Sequence[object] = placements[:count] or [True] * count
        if any(wanted):
            parcel = _parcel([*compress(lines, wanted)], [*compress(bodies, wanted)], [*compress(placements, wanted)])
            await self._commit(self.broker.topic(groups[0].topic), parcel)
        self._done += count
        if count < len(lines):
            raise Refused("MSG_TOO_BIG", f"a body of {len(bodies[count])} bytes is over --max-msg-size, {largest}")

    async def _commit(self, topic: Topic, parcel: Parcel) -> None:
        with topic.holding_back():
            channels = [
                topic.channel(name)
                for name in sorted({name for each, _ in groupby(parcel.placements) for name in each})
            ]
        for channel in channels:
            await topic.stored(channel.name)  # or recovery would not know whose these are
        self.broker.check_accepting()
        if topic.deleted or any(channel.deleted for channel in channels):
            raise Refused("TOPIC_NOT_FOUND", f"{topic.label}, or a channel of it, was deleted meanwhile")
        await (commit := topic.load(parcel)).wait()
        if commit.error:
            raise Refused("LOAD_FAILED", commit.error)
        self.messages += len(parcel.bodies)


def _parcel(lines: list[dump.Message], bodies: list[Bytes], placements: list[Placement]) -> Parcel:
    dues = [due_ms(each.due) for each in lines] if lines[0].due is not None else []
    keys = [each.key for each in lines]
    digests = [(bytes.fromhex(key.digest), due_ms(key.due)) if key else None for key in keys] if any(keys) else []
    return Parcel(bodies, [int(each.timestamp) for each in lines], dues, placements, digests)


def _requeued(placement: Placement) -> Placement:
    return {name: FRESH if standing.state == "dead" else standing for name, standing in placement.items()}
