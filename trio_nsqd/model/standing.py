"""How one message stands in one channel, in the words that operators see."""

from typing import Annotated, Literal, get_args

import msgspec

State = Literal["ready", "in_flight", "deferred", "dead", "retained"]
STATES: tuple[State, ...] = get_args(State)
UNFINISHED = STATES[:-1]

_LATEST = 2**63 - 1

# Unix nanoseconds. Tools that hold every number as a double, as older jq does, may write one back with an exponent.
Time = Annotated[int, msgspec.Meta(ge=0, le=_LATEST)] | Annotated[float, msgspec.Meta(ge=0, le=9e18)]


def due_ns(ms: int) -> int:
    """A due time in wall-clock ms, as a `Time`. The longest delays end past the year 2262, where those do."""
    return min(max(ms, 0) * 1_000_000, _LATEST)


def due_ms(due: float | None) -> int:
    """The reverse, rounded up."""
    return -(-int(due or 0) // 1_000_000)


class Standing(msgspec.Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    """Dumps and the journal store these fields by name."""

    state: State
    attempts: Annotated[int, msgspec.Meta(ge=0, le=32767)] = 0  # deliveries so far
    due: Time | None = None  # when a deferred message will be ready, or one in flight will time out


FRESH = Standing("ready")  # as all are in an immediate backlog
RETAINED = Standing("retained")

Survey = list[Standing | None]  # for consecutive positions; None where the message is not held
