"""The real disk: our subfolder of `--data-path`, under a lock, through a bounded pool of descriptors."""

import errno
import fcntl
import os
import resource
import sqlite3
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from trio_nsqd.disk.disk import UNLIMITED, Disk
from trio_nsqd.disk.workers import Workers
from trio_nsqd.options import StartupError
from trio_nsqd.protocol.frames import Bytes

T = TypeVar("T")

SUBFOLDER = "trio-nsqd.data"
_MOST_CHUNKS = 1024  # IOV_MAX


def pool_size() -> int:
    """How many descriptors storage keeps for its files. Listeners leave that many free."""
    return max(8, min(512, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8))


def _sync(descriptor: int, *, data_only: bool = False) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS, whose fsync stops at the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno != errno.ENOTSUP:  # as on an SMB share; a real failure must not be tried again
                raise
            os.fsync(descriptor)
    elif data_only:
        os.fdatasync(descriptor)
    else:
        os.fsync(descriptor)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


class _Descriptor:
    """Closes with its last reference, so the pool may drop a file that a thread is still using."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.number)


class Folder(Disk):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = _Descriptor(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        status = os.fstat(self._folder.number)
        self._owner = (status.st_uid, status.st_gid) if os.geteuid() == 0 and status.st_uid != 0 else None
        self._capacity = pool_size() // 2  # the other half is for files dropped while in use
        self._open: OrderedDict[str, _Descriptor] = OrderedDict()
        self._lock = threading.Lock()
        self._workers = Workers(min(64, self._capacity))

    def close(self) -> None:
        self._workers.close()
        self._open.clear()
        del self._folder

    def _file(self, name: str, flags: int = 0) -> _Descriptor:
        if not flags and (file := self._open.get(name)):
            return file
        with self._lock:
            while True:
                try:
                    file = _Descriptor(os.open(name, os.O_RDWR | flags, 0o600, dir_fd=self._folder.number))
                    break
                except OSError as error:
                    if error.errno not in (errno.EMFILE, errno.ENFILE) or not self._open:
                        raise
                    self._open.popitem(last=False)  # something else took our share: make do with what we hold
            self._open[name] = file
            if len(self._open) > self._capacity:
                self._open.popitem(last=False)
        return file

    def _forget(self, name: str) -> _Descriptor | None:
        """The caller drops the result, so that closing a large deleted file happens outside the lock."""
        with self._lock:
            return self._open.pop(name, None)

    async def run(self, job: Callable[[], T]) -> T:
        return await self._workers.run(job)

    def sizes(self) -> dict[str, int]:
        with os.scandir(self.path) as entries:
            return {entry.name: entry.stat().st_size for entry in entries}

    def create(self, name: str) -> None:
        self._file(name, os.O_CREAT | os.O_TRUNC)
        self._give_to_owner(name)

    def _give_to_owner(self, name: str) -> None:
        """What root makes in a service's folder, as in a repair, must be the service's to open."""
        if self._owner:
            os.chown(name, *self._owner, dir_fd=self._folder.number, follow_symlinks=False)

    def write(self, name: str, offset: int, chunks: Sequence[Bytes]) -> None:
        file, left = self._file(name), sum(map(len, chunks))
        while (written := os.pwritev(file.number, chunks[:_MOST_CHUNKS], offset)) < left:
            offset, left = offset + written, left - written
            chunks = [memoryview(b"".join(chunks))[written:]]

    def read(self, name: str, offset: int, size: int, *, wait: bool = True) -> bytes | bytearray:
        if wait:
            file = self._file(name)
            return os.pread(file.number, size, offset)
        if (cached := self._open.get(name)) and hasattr(os, "RWF_NOWAIT"):
            buffer = bytearray(size)
            # Some file systems refuse the flag; whatever is wrong, a blocking read will tell.
            with suppress(OSError):
                if os.preadv(cached.number, [buffer], offset, os.RWF_NOWAIT) == size:
                    return buffer
        raise BlockingIOError

    def sync(self, name: str) -> None:
        file = self._file(name)
        _sync(file.number, data_only=True)

    def sync_folder(self) -> None:
        _sync(self._folder.number)

    def rename(self, name: str, new_name: str) -> None:
        os.rename(self.path / name, self.path / new_name)
        self._forget(name)
        self._forget(new_name)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        self._forget(name)

    def free(self) -> int:
        status = os.fstatvfs(self._folder.number)
        # Some FUSE and network file systems report no size. There, a failed write is the only sign of a full disk.
        return status.f_bavail * status.f_frsize if status.f_blocks else UNLIMITED

    def connect(self, name: str) -> sqlite3.Connection:
        os.close(os.open(self.path / name, os.O_CREAT | os.O_RDWR, 0o600))  # SQLite would let others read
        self._give_to_owner(name)  # SQLite gives its journal the same owner
        return sqlite3.connect(self.path / name, timeout=1, isolation_level=None, check_same_thread=False)


@contextmanager
def open_folder(data_path: str | Path, *, create: bool = True) -> Iterator[Folder]:
    """Take the lock that nsqd takes, on `data_path` itself, so neither daemon starts beside the other."""
    root = Path(data_path).absolute()
    path = root / SUBFOLDER
    if not create and not os.path.isdir(path):
        raise StartupError(f"{root} holds no trio-nsqd data: there is no {SUBFOLDER} in it")
    with ExitStack() as stack:
        try:
            missing = [folder for folder in (path, *path.parents) if not folder.exists()]
            root.mkdir(parents=True, exist_ok=True)
            lock = os.open(root, os.O_RDONLY)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.mkdir(0o700, exist_ok=True)
            for made in missing:
                sync_path(made.parent)
            folder = Folder(path)
        except BlockingIOError:
            raise StartupError(f"--data-path {root} is in use: another trio-nsqd or nsqd has it locked") from None
        except OSError as error:
            raise StartupError(f"cannot use --data-path {root}: {error}") from None
        stack.callback(folder.close)
        yield folder
