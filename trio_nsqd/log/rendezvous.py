"""Getting publishers that wait for each OK to share a sync.

Left alone they fall into two groups that take turns, since one always arrives during the other's sync. Each
publish then waits for two syncs. Waiting once for the group that was just answered merges the two.
"""

from collections.abc import Sized

import trio

from trio_nsqd.wakeup import Wakeup

_LONGEST = 0.005
_MOST_SKIPPED = 256


class Rendezvous:
    def __init__(self) -> None:
        self._expected = 0
        self._until = 0.0
        self._skip = self._penalty = 0

    def expect(self, publishers: int, sync_seconds: float) -> None:
        """A sync has just ended. To wait longer than it took would cost more than the next one does."""
        self._skip = max(self._skip - 1, 0)
        self._expected = 0 if self._skip else publishers
        self._until = trio.current_time() + min(sync_seconds, _LONGEST)

    def lacks(self, present: Sized) -> bool:
        """Whether `wait` would."""
        return len(present) < self._expected and trio.current_time() < self._until

    async def wait(self, present: Sized, arrival: Wakeup) -> None:
        """Until those expected are `present`, if that is soon. `arrival` is rung as they come."""
        if not self.lacks(present):
            return
        with trio.move_on_at(self._until):
            while len(present) < self._expected:
                await arrival.wait()
        if trio.current_time() < self._until:
            self._penalty //= 2
        else:  # these publishers keep a pace of their own, so try ever more seldom
            self._skip = self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
