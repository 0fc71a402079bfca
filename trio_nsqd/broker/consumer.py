"""One subscribed connection, as its channel sees it."""

from collections.abc import Callable

import attrs

from trio_nsqd.broker.lease import Lease
from trio_nsqd.broker.mailbox import Mailbox
from trio_nsqd.broker.statistics import ClientStatistics

ZONE, REGION, ANYWHERE = range(3)


@attrs.define(eq=False, kw_only=True)
class Consumer:
    mailbox: Mailbox
    timeout: float
    disconnect: Callable[[], None]
    statistics: Callable[[], ClientStatistics]
    sample_rate: int = 0
    nearness: int = ANYWHERE

    ready_count: int = 0
    leaving: bool = False  # it said CLS, or the daemon is stopping: what it gives back has not failed
    appetite: int = 0  # how many it can be expected to finish in a moment, and so need not share
    in_flight: dict[int, Lease] = attrs.Factory(dict)  # by ID
    message_count: int = 0
    finish_count: int = 0
    requeue_count: int = 0
