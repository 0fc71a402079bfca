"""The state database: checksummed rows by key, changed many at a time in one transaction."""

import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from xxhash import xxh3_64_digest

from trio_nsqd.disk.disk import Disk
from trio_nsqd.model.rows import FORMAT
from trio_nsqd.options import StartupError

NAME = "state.db"
_ROWS_AT_ONCE = 300


class DamagedState(Exception):
    pass


class UnusableState(StartupError):
    def __init__(self, cause: str) -> None:
        self.problem = f"the state database {NAME} {cause}"
        super().__init__(
            f"{self.problem}. Restore it, or run `trio-nsqd check --repair` with this --data-path to "
            "rebuild it from the logs"
        )


def refuse_newer(version: int, where: str) -> None:
    if version > FORMAT:
        raise StartupError(
            f"{where} is in data format {version}, and this trio-nsqd reads up to {FORMAT}: "
            "run a newer trio-nsqd. Nothing was changed."
        )


def _checksum(key: str, data: bytes) -> bytes:
    return xxh3_64_digest(key.encode() + b"\0" + data)  # SQLite checks its structure, but not our values


class Database:
    """Every method blocks, and raises sqlite3.Error."""

    def __init__(self, disk: Disk, name: str = NAME) -> None:
        self._sql = disk.connect(name)
        try:
            self._sql.execute("PRAGMA locking_mode = EXCLUSIVE")  # fewer system calls; the folder is locked anyway
            self.version: int = self._sql.execute("PRAGMA user_version").fetchone()[0]
            refuse_newer(self.version, name)
        except BaseException:
            self._sql.close()
            raise

    def close(self) -> None:
        self._sql.close()

    def prepare(self) -> None:
        """Get ready to write.

        No write-ahead log: SQLite takes damage to one for its end, and silently forgets the later commits.
        """
        self._sql.executescript(
            """
            PRAGMA auto_vacuum = FULL;
            PRAGMA journal_mode = PERSIST;
            PRAGMA synchronous = FULL;
            PRAGMA fullfsync = ON;
            PRAGMA temp_store = MEMORY;
            PRAGMA journal_size_limit = 2097152;
            """
        )

    def _scan(self, order: str) -> Iterator[tuple[str, bytes | None]]:
        query = f"SELECT CAST(key AS BLOB), checksum, CAST(data AS BLOB) FROM state ORDER BY rowid {order}"
        for raw_key, checksum, data in self._sql.execute(query):
            key = (raw_key or b"").decode("latin-1")
            yield key, data if data and checksum == _checksum(key, data) else None

    def read(self) -> dict[str, bytes]:
        if (verdict := self._sql.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise DamagedState(verdict)
        found = {}
        for key, data in self._scan("ASC"):
            if data is None:
                raise DamagedState(f"row {key!r} fails its checksum")
            found[key] = data
        return found

    def salvage(self) -> dict[str, bytes]:
        """Every intact row that can be reached from either end of the table."""
        found = {}
        for order in ("ASC", "DESC"):
            with suppress(sqlite3.Error):
                for key, data in self._scan(order):
                    if data:
                        found[key] = data
        return found

    def write(self, changes: dict[str, bytes | None]) -> None:
        gone = [key for key, data in changes.items() if data is None]
        kept = [(key, _checksum(key, data), data) for key, data in changes.items() if data is not None]
        with self._sql as sql:
            sql.execute("BEGIN")
            if not self.version:
                sql.execute("CREATE TABLE state (key TEXT PRIMARY KEY, checksum BLOB, data BLOB)")
            if self.version != FORMAT:
                sql.execute(f"PRAGMA user_version = {FORMAT}")
            # Many rows to a statement: each gives up the GIL, and a busy event loop is slow to give it back.
            for start in range(0, len(gone), _ROWS_AT_ONCE):
                keys = gone[start : start + _ROWS_AT_ONCE]
                sql.execute(f"DELETE FROM state WHERE key IN ({','.join('?' * len(keys))})", keys)
            for start in range(0, len(kept), _ROWS_AT_ONCE):
                some = kept[start : start + _ROWS_AT_ONCE]
                sql.execute(f"REPLACE INTO state VALUES {','.join(['(?,?,?)'] * len(some))}", [*chain(*some)])
        self.version = FORMAT
