"""One publish, from the call to its outcome."""

from collections.abc import Callable, Iterable
from typing import Any

from trio_nsqd.client.errors import Error, Invalid, OutcomeUnknown, Refused
from trio_nsqd.client.settings import check_name, check_seconds
from trio_nsqd.protocol import requests
from trio_nsqd.protocol.replies import Features

Body = bytes | bytearray | memoryview

_PLAIN = frozenset([bytes])
_LARGEST = 2**31 - 1  # what a size field holds


def _frozen(body: Body) -> bytes:
    if not isinstance(body, Body):
        raise TypeError(f"a body is bytes, not {type(body).__name__}")
    return bytes(body)


def several(bodies: Iterable[Body]) -> list[Body]:
    if isinstance(bodies, str | Body):
        raise TypeError(f"expected several bodies, not one {type(bodies).__name__}")
    return list(bodies)


class Publish:
    """It is checked when it is made, so that a mistake is raised to its caller and never reaches a connection."""

    __slots__ = ("_bodies", "_delay", "_doubts", "_notify", "_topic", "done", "error", "size")

    def __init__(self, topic: str, bodies: list[Any], delay: float, notify: Callable[[], object]) -> None:
        """It keeps `bodies`. Only a lone body can have a delay. `notify` is called once there is an outcome."""
        if not _PLAIN.issuperset(map(type, bodies)):
            bodies = [*map(_frozen, bodies)]
        if not all(bodies):
            raise Invalid("a body cannot be empty")
        self._bodies: list[bytes] = bodies
        self._topic = check_name("topic", topic)
        self._delay = 0 if delay == 0 else check_seconds("delay", delay)
        self._notify = notify
        self._doubts = 0  # how often it was sent and may have been stored
        self.size = requests.mpub_size(len(bodies), sum(map(len, bodies)))
        self.done = False
        self.error: Error | None = None
        if not bodies:
            self.settle(None)

    def check_size(self, features: Features) -> None:
        """Raise Invalid if the daemon would close the connection over it."""
        limit = features.max_msg_size or _LARGEST
        if self.size > limit and (largest := max(map(len, self._bodies))) > limit:
            raise Invalid(f"a body of {largest} bytes is over the daemon's --max-msg-size of {limit}")
        if self.size > (limit := features.max_body_size or _LARGEST) and len(self._bodies) > 1:
            raise Invalid(f"a batch of {self.size} bytes is over the daemon's --max-body-size of {limit}")

    def take_command(self) -> bytes:
        """The bytes to send. From now on it may have been stored, until `not_stored` says otherwise."""
        self._doubts += 1
        if len(self._bodies) == 1:
            return requests.pub(self._topic, self._bodies[0], self._delay)
        return requests.mpub(self._topic, self._bodies)

    def not_stored(self) -> None:
        """The latest sending is known to have had no effect."""
        self._doubts -= 1

    def settle(self, reason: Refused | None) -> None:
        """Give it its outcome, unless it has one: acknowledged, or failed for `reason`."""
        if self.done:
            return
        self.done, self._bodies = True, []
        if reason and self._doubts:
            self.error = OutcomeUnknown(f"the publish may or may not have been stored: {reason}")
        elif reason:
            self.error = type(reason)(*reason.args)  # each caller raises its own, with its own traceback
        self._notify()

    def check(self) -> None:
        if self.error:
            raise self.error
