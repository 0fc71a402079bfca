"""One moment, by both clocks."""

import msgspec


class Instant(msgspec.Struct, frozen=True, gc=False):
    """Timers run on `seconds`, which never steps. What is stored is wall-clock time, which survives a restart."""

    seconds: float
    wall_ns: int

    @property
    def ms(self) -> int:
        return int(self.seconds * 1000)

    @property
    def wall_ms(self) -> int:
        return self.wall_ns // 1_000_000

    @property
    def epoch(self) -> int:
        """The wall-clock ms at which `seconds` read 0, as the two clocks stand now."""
        return round(self.wall_ns / 1e6 - self.seconds * 1000)

    def ms_after(self, delay: float) -> int:
        """The first whole ms that is at least `delay` seconds off."""
        return -int((self.seconds + delay) * -1000 // 1)
