"""Writing checkpoints."""

import sqlite3
import time
from collections.abc import Callable

from trio_nsqd.disk.health import Health
from trio_nsqd.model.rows import Changes
from trio_nsqd.state import codec
from trio_nsqd.state.database import Database
from trio_nsqd.state.stamp import Stamp

_ROWS_BETWEEN_PAUSES = 16


class Saver:
    """Each method blocks, and raises OSError or sqlite3.Error."""

    def __init__(self, database: Database, stamp: Stamp, health: Health) -> None:
        self._database, self._stamp, self._health = database, stamp, health
        self._unwritten: dict[str, bytes | None] = {}

    def prepare(self) -> None:
        self._with_room(self._database.prepare)

    def save(self, changes: Changes, generation: int) -> None:
        """One transaction. If it fails, its changes go out with the next."""
        for done, (key, data) in enumerate(codec.encode(changes), 1):
            self._unwritten[key] = data
            if not done % _ROWS_BETWEEN_PAUSES:
                time.sleep(0)  # lets go of the GIL, or the event loop would wait for it after each system call
        self._with_room(lambda: self._database.write(self._unwritten))
        self._unwritten = {}
        self._stamp.advance(generation)

    def _with_room(self, write: Callable[[], None]) -> None:
        try:
            write()
        except sqlite3.OperationalError:
            self._health.release_ballast()
            write()
