"""A quick batch of the simulation, and proof that it can fail. `scripts/simulate` is the long run."""

from contextlib import suppress

import pytest

from trio_nsqd.channel.channel import Channel
from trio_nsqd.log.journal import Journal
from trio_nsqd.log.segments import Segments

from .fake_disk import FakeDisk
from .simulation import simulate

SEEDS = range(30)


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold(seed):
    assert simulate(seed)["acknowledged"] > 0


def test_a_seed_repeats_exactly():
    assert simulate(7) == simulate(7)


def ok_before_sync(monkeypatch):
    write = Journal.write

    def sync_first(self, part, batches, count):
        if synced := self._synced:
            self._disk.sync(part.file.name)
        self._synced = False
        try:
            return write(self, part, batches, count)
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


def folder_not_synced(monkeypatch):
    monkeypatch.setattr(FakeDisk, "sync_folder", lambda self: None)


@pytest.mark.parametrize(
    "plant", [ok_before_sync, segment_deleted_before_its_checkpoint, no_requeue_on_cancel, folder_not_synced]
)
def test_catches_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"seed \d+: "):
        for seed in SEEDS:
            simulate(seed)
