"""nsqd's data folder: `nsqd.dat`, and a queue of numbered files for each topic and each `topic:channel`."""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs
import msgspec

from trio_nsqd.logger import logger
from trio_nsqd.options import StartupError
from trio_nsqd.protocol.json import decode_like_go

METADATA = "nsqd.dat"
FILE_NAME = re.compile(r"(?P<queue>.+)\.diskqueue\.(?:(?P<number>[0-9]{6,})\.dat(?P<bad>\.bad)?|meta\.dat(?:\..*)?)")

_HEAD = struct.Struct(">IqH16s")  # size, timestamp, attempts, ID
_POSITIONS = re.compile(rb"-?[0-9]+\n([0-9]+),([0-9]+)\n[0-9]+,[0-9]+\n")
_ID = re.compile(rb"[0-9a-f]{16}")
_FILE_SIZE = 100 << 20

Message = tuple[int, int, bytes, bytes]  # timestamp, attempts, ID, body


@attrs.frozen
class Channel:
    name: str
    paused: bool = False


@attrs.frozen
class Topic:
    name: str
    paused: bool = False
    channels: list[Channel] = attrs.Factory(list)


@attrs.frozen
class Metadata:
    topics: list[Topic] = attrs.Factory(list)
    version: str = "1.3.0"


def list_files(folder: Path) -> dict[str, int]:
    """nsqd's files there, with their sizes."""
    with os.scandir(folder) as entries:
        ours = (entry for entry in entries if entry.name == METADATA or FILE_NAME.fullmatch(entry.name))
        return {entry.name: entry.stat().st_size for entry in ours}


def read_metadata(folder: Path) -> Metadata:
    path = folder / METADATA
    try:
        return decode_like_go(path.read_bytes() or b"{}", Metadata) if path.exists() else Metadata()
    except msgspec.MsgspecError as error:
        raise StartupError(f"cannot read {path}: {error}. Move it away to import the queues without it") from None


def read_queue(folder: Path, queue: str, numbers: Iterable[int]) -> Iterator[Message]:
    """From the read position to the end of the last file: after a crash, the write position is too early."""
    meta = folder / f"{queue}.diskqueue.meta.dat"
    match = _POSITIONS.match(meta.read_bytes()) if meta.exists() else None
    first, offset = (int(match[1]), int(match[2])) if match else (0, 0)
    for number in sorted(numbers):
        if number >= first:
            yield from _read_file(folder / f"{queue}.diskqueue.{number:06d}.dat", offset if number == first else 0)


def _read_file(path: Path, offset: int) -> Iterator[Message]:
    with path.open("rb", buffering=1 << 20) as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(offset)
        while offset + _HEAD.size <= end:
            size, timestamp, attempts, id = _HEAD.unpack(file.read(_HEAD.size))
            if not _HEAD.size < size + 4 <= end - offset or not _ID.fullmatch(id):
                break
            yield timestamp, attempts, id, file.read(size + 4 - _HEAD.size)
            offset += size + 4
    if offset < end:
        logger.error(
            "%s: the %d bytes from %d on are no whole message, and stay in that file",
            path,
            end - offset,
            offset,
        )


class QueueWriter:
    def __init__(self, folder: Path, queue: str) -> None:
        self.depth = 0
        self._stem = f"{folder}/{queue}.diskqueue"
        self._number = self._size = 0

    def write(self, messages: Iterable[Message]) -> None:
        records = [_HEAD.pack(_HEAD.size - 4 + len(body), *head) + body for *head, body in messages]
        data = b"".join(records)
        if self._size and self._size + len(data) > _FILE_SIZE:
            self._number, self._size = self._number + 1, 0
        if data:
            append(Path(f"{self._stem}.{self._number:06d}.dat"), data)
        self.depth += len(records)
        self._size += len(data)

    def finish(self) -> None:
        append(Path(f"{self._stem}.meta.dat"), b"%d\n0,0\n%d,%d\n" % (self.depth, self._number, self._size))


def append(path: Path, data: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
