"""When to try again."""

import random

import anyio
import attrs

from trio_nsqd.client.errors import Error, logger

_SETTLED = 5.0  # a connection that lasted this long was a success, however it ended


def jittered(seconds: float) -> float:
    """Cut by up to half at random, so that what failed together comes back apart."""
    return seconds * random.uniform(0.5, 1)


@attrs.frozen
class Backoff:
    """Jittered delays that double."""

    first: float
    longest: float

    def delay(self, failures: int) -> float:
        return jittered(min(self.first * 2.0 ** min(failures - 1, 64), self.longest))


RECONNECTING = Backoff(0.1, 5.0)


class Outage:
    """The failures of one server since it last worked. A cause is logged when it changes, and not at each try."""

    def __init__(self, name: str) -> None:
        self.failures = 0
        self._name = name
        self._logged = ""
        self._connected_at: float | None = None

    def ended(self) -> None:
        if self._logged:
            logger.info("%s answers again", self._name)
        self._logged = ""

    def connected(self) -> None:
        """The delays go on growing if it fails again at once."""
        self._connected_at = anyio.current_time()
        self.ended()

    def failed(self, error: Error) -> None:
        if self._connected_at is not None and anyio.current_time() - self._connected_at >= _SETTLED:
            self.failures = 0
        self._connected_at = None
        self.failures += 1
        if str(error) != self._logged:
            self._logged = str(error)
            logger.warning("%s", error)
