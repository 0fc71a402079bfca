"""A quick batch of the simulation, and proof that it can fail. `scripts/simulate` is the long run."""

import math
from contextlib import suppress

import pytest
import trio
from trio_nsqd.appender import Appender
from trio_nsqd.broker.flight import Flight

from trio_nsqd.broker.topic import Topic

from .fake_disk import FakeDisk
from .simulation import simulate

SEEDS = range(50)


@pytest.mark.parametrize("seed", SEEDS)
def test_promises_hold(seed):
    assert simulate(seed)["acknowledged"] > 0


def test_a_seed_repeats_exactly():
    assert simulate(7) == simulate(7)


def ok_before_sync(monkeypatch):
    def write_and_sync(self, segment, chunks, end):
        self._volume.disk.sync(segment.name)
        self._volume.disk.write(segment.name, segment.size, chunks)
        return 0

    monkeypatch.setattr(Appender, "write_and_sync", write_and_sync)


def segment_deleted_before_its_checkpoint(monkeypatch):
    snapshot = Topic.snapshot

    def hasty(self, changes):
        plans = snapshot(self, changes)
        for segment in (segment for plan in plans for segment, keep in plan.items() if not keep):
            with suppress(OSError):
                self.logs[0].volume.disk.remove(segment.name)
                self.logs[0].volume.disk.sync_folder()
        return plans

    monkeypatch.setattr(Topic, "snapshot", hasty)


def no_requeue_on_cancel(monkeypatch):
    orphan = Flight.orphan

    def unless_cancelled(self, consumer):
        if trio.current_effective_deadline() == -math.inf:
            consumer.in_flight.clear()
        orphan(self, consumer)

    monkeypatch.setattr(Flight, "orphan", unless_cancelled)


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
