"""A disk on virtual time that can be slow, fail, and lose power."""

import copy
import errno
import random
import sqlite3

import trio

from trio_nsqd.disk.disk import Disk

SECTOR = 64  # small, so that small records tear


class File(bytearray):
    """The bytes are the page cache's. `durable` is the platter's, and `dirty` the ranges of sectors in between."""

    def __init__(self, data=b""):
        super().__init__(data)
        self.durable, self.dirty = bytearray(data), []

    def flush(self, ranges, length):
        self.durable += bytes(max(length - len(self.durable), 0))
        for sectors in ranges:
            start = sectors.start * SECTOR
            part = self[start : min(sectors.stop * SECTOR, len(self.durable))]
            self.durable[start : start + len(part)] = part


class FakeDisk(Disk):
    def __init__(self, seed=0):
        self.files = {}
        self.rng = random.Random(seed)
        self.latency = 0.001  # of a job, at most
        self.capacity = 1 << 40
        self.cached = 1.0  # the share of reads that need no waiting
        self.before = lambda call, name: None  # may raise OSError, or take a crash image
        self.calls, self.bytes_read = [], 0
        self._durable_names, self._name_changes = {}, []
        self._sql, self._database = None, b""

    def fail(self, *calls, error=errno.EIO):
        def before(call, name):
            if call in calls:
                raise OSError(error, "planted fault")

        self.before = before

    def _note(self, call, name=""):
        self.calls.append(call)
        self.before(call, name)

    async def run(self, job):
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.CancelScope(shield=True):
            await trio.sleep(self.latency * self.rng.uniform(0.25, 0.5))
            try:
                return job()
            finally:
                await trio.sleep(self.latency * self.rng.uniform(0.25, 0.5))

    def _file(self, name):
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file", name)
        return self.files[name]

    def sizes(self):
        return {name: len(data) for name, data in self.files.items()}

    def create(self, name):
        self._note("create", name)
        self.files[name] = File()
        self._name_changes.append({name: self.files[name]})

    def write(self, name, offset, chunks):
        file, data = self._file(name), b"".join(chunks)
        try:
            self._note("write", name)
        except OSError:
            data = data[: self.rng.randrange(len(data))]
            raise
        finally:
            file += bytes(max(offset - len(file), 0))
            file[offset : offset + len(data)] = data
            if name != "ballast":  # large, and nobody reads it
                file.dirty.append(range(offset // SECTOR, -(-(offset + len(data)) // SECTOR)))

    def read(self, name, offset, size, *, wait=True):
        if not wait and self.rng.random() >= self.cached:
            raise BlockingIOError
        self._note("read", name)
        self.bytes_read += len(data := bytes(self._file(name)[offset : offset + size]))
        return data

    def sync(self, name):
        file = self._file(name)
        try:
            self._note("sync", name)
            file.flush(file.dirty, len(file))
        finally:
            file.dirty = []  # as in Linux, pages count as clean even if writing them failed

    def sync_folder(self):
        self._note("sync_folder")
        self._durable_names, self._name_changes = dict(self.files), []

    def rename(self, name, new_name):
        self._note("rename", name)
        self._name_changes.append({name: None, new_name: self._file(name)})
        self.files[new_name] = self.files.pop(name)

    def remove(self, name):
        self._note("remove", name)
        self._name_changes.append({name: None})
        self.files.pop(name, None)

    def free(self):
        return self.capacity - sum(map(len, self.files.values()))

    def logs(self):
        return sorted(name for name in self.files if name.endswith(".log"))

    def journals(self):
        return sorted(
            (name for name in self.files if name.endswith(".journal")), key=lambda name: int(name.split("-")[0])
        )

    def connect(self, name):
        """SQLite is trusted to commit atomically and durably, so a crash image is all that it has committed."""
        disk = self

        class Connection(sqlite3.Connection):
            def execute(self, statement, *parameters):
                if statement == "BEGIN":
                    try:
                        disk._note("checkpoint")
                    except OSError as error:
                        raise sqlite3.OperationalError(str(error)) from None
                return super().execute(statement, *parameters)

            def __exit__(self, *outcome):
                super().__exit__(*outcome)
                disk._database = self.serialize()
                disk._durable_names[name] = disk.files.setdefault(name, File())

        connection = sqlite3.connect(":memory:", isolation_level=None, factory=Connection)
        if self._database:
            connection.deserialize(self._database)
        return connection

    def after_kill(self):
        """What the next process finds: everything, and what was unsynced still is."""
        image = FakeDisk(self.rng.random())
        image.latency, image.cached, image.capacity = self.latency, self.cached, self.capacity
        state = self.files, self._durable_names, self._name_changes, self._database
        image.files, image._durable_names, image._name_changes, image._database = copy.deepcopy(state)
        return image

    def after_power_cut(self):
        """Any of the unsynced sectors and folder entries, in no order."""
        image, rng = self.after_kill(), self.rng
        names = image._durable_names
        for change in image._name_changes:
            if rng.random() < 0.5:
                names |= change
        image.files = {}
        for name, file in names.items():
            if file is not None:
                share = rng.choice([0, 0.5, 0.9, 1])
                length = rng.choice([len(file), rng.randint(min(len(file.durable), len(file)), len(file))])
                sectors = sorted(set().union(*file.dirty))
                file.flush([range(sector, sector + 1) for sector in sectors if rng.random() < share], length)
                image.files[name] = File(file.durable)
        image._durable_names, image._name_changes = dict(image.files), []
        return image
