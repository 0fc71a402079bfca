"""What every topic and channel of a broker works with."""

from collections import Counter

import attrs
import trio

from trio_nsqd.broker.checkpoints import Checkpoints
from trio_nsqd.broker.scanner import Scanner
from trio_nsqd.broker.turn import Turn
from trio_nsqd.clock import Clock
from trio_nsqd.logger import logger
from trio_nsqd.model.run import Gap
from trio_nsqd.options import Options


@attrs.frozen(kw_only=True)
class Services:
    options: Options
    clock: Clock
    nursery: trio.Nursery
    turn: Turn
    scanner: Scanner
    checkpoints: Checkpoints
    dropped: Counter[str] = attrs.Factory(Counter)  # on the whole node, by cause

    def count_drop(self, label: str, cause: str, count: int, gap: Gap | None) -> None:
        self.dropped[cause] += count
        if gap:
            logger.error("%s lost %d messages: %s", label, count, gap.cause)
