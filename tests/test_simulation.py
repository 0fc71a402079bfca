"""A quick batch of the simulation, and proof that it can fail. `scripts/simulate` is the long run."""

from collections import Counter
from contextlib import suppress

import pytest

from trio_nsqd.broker.keyring import Keyring
from trio_nsqd.channel.channel import Channel
from trio_nsqd.log import recovered_keys
from trio_nsqd.log.journal import Journal
from trio_nsqd.log.journal_file import JournalFile
from trio_nsqd.log.segments import Segments
from trio_nsqd.log.spiller import Spiller

from .fake_disk import FakeDisk
from .simulation.run import simulate

RARE_EVENTS = {
    "bugs",
    "cancelled starts",
    "CLS",
    "crashes in recovery",
    "dead letters requeued",
    "disk faults",
    "freezes",
    "journal files reused",
    "keys used again",
    "kills",
    "messages cancelled",
    "messages replayed",
    "messages skipped",
    "older databases refused",
    "power cuts",
    "publishes to a topic not created",
    "reads that were waited for",
    "retries that were repeats",
    "segments cut down to stragglers",
    "segments made by spills",
    "sends that waited",
    "starts that found a torn write",
    "waits for journal space",
    "waits for memory",
    "writes to a full disk",
}


def test_promises_hold_through_every_kind_of_trouble():
    total = sum(map(simulate, range(20)), Counter())
    assert not RARE_EVENTS - total.keys()
    assert total["sends that went the direct way"] > 5 * total["sends that waited"]


def test_a_seed_repeats_exactly():
    assert simulate(7) == simulate(7)


def ok_before_sync(monkeypatch):
    write = Journal.write

    def sync_first(self, part, chunks):
        if synced := self._synced:
            self._disk.sync(part.file.name)
        self._synced = False
        try:
            return write(self, part, chunks)
        finally:
            self._synced = synced

    monkeypatch.setattr(Journal, "write", sync_first)


def segment_deleted_before_its_checkpoint(monkeypatch):
    plan = Segments.plan

    def hasty(self, below, pins, *, rewrite):
        planned, unjudged = plan(self, below, pins, rewrite=rewrite)
        if unwanted := [segment.name for segment, keep in planned.items() if not keep]:
            with suppress(OSError):
                self._disk.remove_all(unwanted)
        return planned, unjudged

    monkeypatch.setattr(Segments, "plan", hasty)


def no_requeue_on_cancel(monkeypatch):
    detach = Channel.detach

    def unless_cancelled(self, consumer, now, *, interrupted):
        if interrupted:
            self._flight.end(consumer, [*consumer.in_flight])
        detach(self, consumer, now, interrupted=interrupted)

    monkeypatch.setattr(Channel, "detach", unless_cancelled)


def journal_reused_before_its_checkpoint(monkeypatch):
    release = Spiller._release

    async def hasty(self, *, keep_spares):
        parts, self._retired = self._retired, []
        with suppress(OSError):
            await self._journal.release(parts, keep_spares=keep_spares)
        await release(self, keep_spares=keep_spares)

    monkeypatch.setattr(Spiller, "_release", hasty)


def half_a_command_recovered(monkeypatch):
    """Each block has a record of its own, so a crash can come between two."""
    encode, write = JournalFile.encode, Journal.write

    def piecemeal(self, batches, count):
        size, records = self.size, []
        for batch in batches:
            records.append(b"".join((yield from encode(self, [batch], len(batch.sizes)))))
            self.size += len(records[-1])
        self.size = size
        return [records[0], b"".join(records[1:])]

    def in_two_steps(self, part, chunks):
        write(self, part, [chunks[0], b""])
        return write(self, part, chunks)

    monkeypatch.setattr(Journal, "write", in_two_steps)
    monkeypatch.setattr(JournalFile, "encode", piecemeal)


def folder_not_synced(monkeypatch):
    monkeypatch.setattr(FakeDisk, "sync_folder", lambda self: None)


@pytest.mark.parametrize(
    "plant",
    [
        ok_before_sync,
        segment_deleted_before_its_checkpoint,
        no_requeue_on_cancel,
        folder_not_synced,
        journal_reused_before_its_checkpoint,
        half_a_command_recovered,
    ],
)
def test_catches_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"seed \d+: .*(should have|has a gap|were lost|is lost|depth of|is gone)"):
        for seed in range(100):
            simulate(seed)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "complaint"),
    [
        (recovered_keys, "recover", lambda *_: {}, "stored twice|is lost|changed its ID|should have|depth of"),
        (Keyring, "mark_cancelled", lambda *_: None, "not its own|should have|depth of"),
    ],
)
def test_catches_a_planted_bug_in_keys(owner, name, fault, complaint, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(100):
            simulate(seed)
