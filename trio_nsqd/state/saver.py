"""Writing checkpoints."""

import sqlite3
from collections.abc import Callable

from trio_nsqd.disk.health import Health
from trio_nsqd.model.rows import Changes
from trio_nsqd.state import codec
from trio_nsqd.state.database import Database
from trio_nsqd.state.stamp import Stamp


class Saver:
    """Each method blocks, and raises OSError or sqlite3.Error."""

    def __init__(self, database: Database, stamp: Stamp, health: Health) -> None:
        self._database, self._stamp, self._health = database, stamp, health
        self._unwritten: dict[str, bytes | None] = {}

    def prepare(self) -> None:
        self._with_room(self._database.prepare)

    def save(self, changes: Changes, generation: int) -> None:
        """One transaction. If it fails, its changes go out with the next."""
        self._unwritten |= codec.encode(changes)
        self._with_room(lambda: self._database.write(self._unwritten))
        self._unwritten = {}
        self._stamp.advance(generation)

    def _with_room(self, write: Callable[[], None]) -> None:
        try:
            write()
        except sqlite3.OperationalError:
            self._health.release_ballast()
            write()
