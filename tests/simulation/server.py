"""The daemon's life: all that goes wrong with it, and its restarts."""

import errno
import itertools
import math
from contextlib import suppress
from functools import partial

import h11
import trio

from trio_nsqd.options import StartupError

from .bug import Bug, Planter
from .model import CHECKPOINT

SYNC_TIMEOUT = 0.5
RESERVE = 50_000  # --min-free-disk

_DISK_EVENTS = {
    ("rename", "journal"): "journal files reused",
    ("remove", "journal"): "journal files deleted",
    ("create", "log"): "segments made by spills",
    ("remove", "log"): "segments deleted",
    ("rename", "unfinished"): "segments cut down to stragglers",
}


class Server:
    def __init__(self, rig, rng, model, tally):
        self.rig, self.rng, self.model, self.tally = rig, rng, model, tally
        self.before_restart = []  # callbacks
        self.image = None  # of the disk, once the daemon has crashed; nothing it says after that counts
        self.bug = None  # that it has met, and must now stop for
        self.may_be_damaged = self._may_be_torn = False
        self._planter, self._next_checkpoint = Planter(self._on_bug), 0
        self._countdown, self._counted = math.inf, None  # how many disk calls, and of what kind, until a crash
        self._fault_rate, self._blanking = 0, False
        self._troubled_since, self._last_trouble, self._unsynced_since = math.inf, -math.inf, math.inf
        self._ample = rig.disk.capacity
        self._old_databases = []
        rig.disk.before, rig.expected_errors = self._on_disk_call, Bug

    @property
    def down(self):
        return bool(self.image or self.bug)

    async def http(self, line, body=None):
        """None if the daemon went down."""
        reply = None
        if not self.down:
            with suppress(h11.RemoteProtocolError, trio.BrokenResourceError):
                reply = await self.rig.http(line, body)
        assert reply or self.down, f"{line} was not answered"
        return None if self.down else reply

    def check(self):
        if not self.down:
            with self._planter.paused():
                self.rig.node.broker.check_invariants()
                assert self.may_be_damaged or not self.rig.node.broker.dropped["damaged"], "a log has a gap"

    # The disk

    def _on_disk_call(self, call, name):
        if event := _DISK_EVENTS.get((call, name.rpartition(".")[2])):
            self.tally[event] += 1
        if self._blanking and call == "write" and name.endswith(".journal"):
            self._blanking = False  # to lose the write that blanks an unsynced record too is beyond anyone's help
            return
        self._countdown -= self._counted in (call, None)
        if self._countdown < 0:
            self._crash()
        if call in ("write", "checkpoint") and self.rig.disk.free() < 0:
            self._fail("writes to a full disk", errno.ENOSPC)
        if self.rng.random() < self._fault_rate:
            if call == "sync" and name.endswith(".journal"):
                self._blanking = self.rig.options.ack == "sync"
                self._unsynced_since = min(self._unsynced_since, self._healthy_until() - 2 * SYNC_TIMEOUT)
            self._fail("disk faults", errno.EIO)

    def _fail(self, event, number):
        self.tally[event] += 1
        self._may_be_torn = True
        self._note_trouble(trio.current_time())
        raise OSError(number, "planted fault")

    def _note_trouble(self, since):
        """From then until now, checkpoints and background syncs may have been held up."""
        self._troubled_since, self._last_trouble = min(since, self._healthy_until()), trio.current_time()

    def _healthy_until(self):
        now = trio.current_time()
        return self._troubled_since if self._last_trouble > now - CHECKPOINT else now

    async def toggle_faults(self):
        self._fault_rate = 0 if self._fault_rate else self.rng.choice([0.02, 0.2])

    async def toggle_full_disk(self):
        """Another program leaves a little room, or only the reserve, or none; or gives it all back."""
        disk = self.rig.disk
        if disk.capacity < self._ample:
            self.make_room()
        else:
            self.tally["full disks"] += 1
            disk.capacity -= disk.free() - self.rng.choice([RESERVE + 5000, RESERVE // 2, -1])

    def make_room(self):
        self.rig.disk.capacity = self._ample

    def calm(self):
        self._fault_rate, self._countdown = 0, math.inf
        self._planter.disarm()
        self.make_room()

    def freeze(self, seconds):
        """Time passes, and no task runs."""
        self.tally["freezes"] += 1
        began = self._healthy_until()
        trio.lowlevel.current_clock().jump(seconds)
        self._note_trouble(began)

    # Crashes

    def crash_at(self, call, after=0):
        self._countdown, self._counted = after, call

    async def crash_soon(self):
        """Half the time aim at one kind of call, or the rarer moments would seldom be hit."""
        call = self.rng.choice([None, None, None, "checkpoint", "checkpoint", "remove", "sync", "write", "rename"])
        self.crash_at(call, min(self._countdown, self.rng.randrange(4 if call else 25)))

    async def crash_now(self):
        self._crash()

    def _crash(self):
        if not self.down:
            power, disk = self.rng.random() < 0.7, self.rig.disk
            self.image = disk.after_power_cut() if power else disk.after_kill()
            self.tally["power cuts" if power else "kills"] += 1
            self._note_crash(power)

    def _note_crash(self, power):
        self._planter.disarm()
        at_risk = power and self.rig.options.ack == "write"
        self.may_be_damaged |= at_risk
        self._may_be_torn |= power
        synced = min(self._unsynced_since, self._healthy_until() - 2 * SYNC_TIMEOUT) if at_risk else math.inf
        self.model.crashed(self._healthy_until() - CHECKPOINT, synced)

    async def plant_bug(self):
        self.rig.disk.run = partial(self._run_job, self.rig.disk)
        self._planter.arm(self.rng.randrange(1000))

    async def _run_job(self, disk, job):
        """The daemon meets a bug in a disk job when the job returns. No job changes what a checkpoint stores."""
        try:
            return await type(disk).run(disk, job)
        except Bug:
            self._next_checkpoint = self.rig.node.broker._checkpoints.next
            raise

    def _on_bug(self, bug):
        self.tally["bugs"] += 1
        self.bug, self._next_checkpoint = bug, self.rig.node.broker._checkpoints.next
        self._note_crash(power=False)

    async def _see_it_stop(self):
        with trio.move_on_after(5):
            await self.rig.stopped.wait()
        assert self.rig.error is self.bug, f"the daemon did not stop for the bug {self.bug}"
        if self.rig.node.broker._checkpoints._stored >= self._next_checkpoint:
            raise AssertionError(f"a checkpoint followed the bug {self.bug}") from self.bug

    # Restarts

    async def revive(self):
        """Start again, if there has been a crash."""
        if self.down:
            await self.restart()

    async def restart(self):
        rig, rng = self.rig, self.rng
        if self.bug:
            await self._see_it_stop()
        self.calm()
        self.check()
        for callback in self.before_restart:
            callback()
        self.model.interrupted()
        if rng.random() < 0.3:
            self.crash_at(None, rng.randrange(30))  # in the middle of the stop
        await rig.stop()
        self.calm()
        self.tally["clean stops"] += not self.down
        rig.disk, self.image, self.bug = self.image or rig.disk, None, None
        rig.disk.before, database = lambda call, name: None, rig.disk._database
        for mishap in (self._restore_an_old_database, self._cancel_a_start, self._crash_in_recovery):
            if rng.random() < 0.25:
                await mishap()
        rig.disk.before = self._on_disk_call
        await self._start()
        self._old_databases.append(database)
        torn = rig.node.broker.dropped["torn"]
        assert self._may_be_torn or not torn, "a log that was left whole is said to be torn"
        self.tally["starts that found a torn write"] += bool(torn)
        self._may_be_torn = bool(torn)  # it is found again until a checkpoint has passed it

    async def _start(self):
        """A crash image keeps a full disk full. With the ballast spent too, a start is refused and loses nothing."""
        try:
            await self.rig.start()
        except StartupError as error:
            assert self.rig.disk.free() < 0 and "cannot write to the data folder" in str(error), error
            self.tally["starts refused on a full disk"] += 1
            self.make_room()
            await self.rig.start()

    async def _restore_an_old_database(self):
        if self._old_databases:
            disk = self.rig.disk
            right, files = disk._database, {name: bytes(data) for name, data in disk.files.items()}
            disk._database = self.rng.choice(self._old_databases)
            try:
                await self.rig.start()
            except StartupError as error:
                assert "older than the logs" in str(error), error
            else:
                raise AssertionError("an older state.db was accepted")
            assert disk.files == files, "a start that was refused changed a file"
            disk._database = right
            self.tally["older databases refused"] += 1

    async def _cancel_a_start(self):
        with trio.move_on_after(self.rig.disk.latency * self.rng.uniform(0, 5)) as scope:
            await self.rig.start()
        if scope.cancelled_caught:
            self.tally["cancelled starts"] += 1
        else:
            await self.rig.stop()

    async def _crash_in_recovery(self):
        disk, images, calls = self.rig.disk, [], itertools.count(-self.rng.randrange(20))
        power = self.rig.options.ack == "sync" and self.rng.random() < 0.5
        disk.before = lambda *_: next(calls) or images.append(disk.after_power_cut() if power else disk.after_kill())
        await self.rig.start()
        await self.rig.stop()
        if images:
            self.tally["crashes in recovery"] += 1
            self._may_be_torn |= power
            self.rig.disk = images[0]
