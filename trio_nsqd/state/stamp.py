"""An empty file whose name says how many checkpoints there have been. It gives away a database restored by itself."""

import re
from collections.abc import Iterable
from contextlib import suppress

from trio_nsqd.disk.disk import Disk

_NAME = re.compile(r"checkpoint-([0-9]+)")


class Stamp:
    def __init__(self, disk: Disk, names: Iterable[str]) -> None:
        found = {int(match[1]): match[0] for match in map(_NAME.fullmatch, names) if match}
        self.generation = max(found, default=0)
        self._disk, self._name = disk, found.pop(self.generation, None)
        self.leftovers = [*found.values()]

    def advance(self, generation: int) -> None:
        """Call it once that checkpoint is on disk. It blocks. A stamp that lags does no harm, so it never fails."""
        name, old, self._name = f"checkpoint-{generation}", self._name, None
        with suppress(OSError):
            if old:
                self._disk.rename(old, name)
            else:
                self._disk.create(name)
            self._name = name
