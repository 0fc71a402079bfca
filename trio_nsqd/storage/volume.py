"""What the logs on one disk share."""

from bisect import bisect_left
from collections.abc import Callable

import attrs
import trio

from trio_nsqd.storage.cache import Cache
from trio_nsqd.storage.disk import Disk
from trio_nsqd.storage.health import Health
from trio_nsqd.storage.ids import Ids

SYNC_BUCKETS = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    1.0,
    float("inf"),
)


@attrs.define(eq=False, kw_only=True)
class Volume:
    disk: Disk
    nursery: trio.Nursery
    cache: Cache
    ids: Ids
    health: Health
    wall_clock: Callable[[], int]  # ns
    segment_size: int
    durable: bool = True
    sync_before_ack: bool = False
    sync_every: int = 0
    sync_timeout: float = 0.0

    staged_bytes: int = 0
    sync_counts: list[int] = attrs.Factory(lambda: [0] * len(SYNC_BUCKETS))
    sync_seconds: float = 0.0

    def count_sync(self, seconds: float) -> None:
        self.sync_counts[bisect_left(SYNC_BUCKETS, seconds)] += 1
        self.sync_seconds += seconds
