"""One publish or cancel, from the call to its outcome."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from trio_nsqd.client.errors import Error, Invalid, OutcomeUnknown, Refused
from trio_nsqd.client.settings import check_name, check_seconds
from trio_nsqd.protocol import keys, requests
from trio_nsqd.protocol.keys import Cancellation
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


def _checked_key(key: str) -> bytes:
    if not isinstance(key, str):
        raise TypeError(f"a key is a str, not {type(key).__name__}")
    try:
        return keys.encode(key)
    except ValueError as error:
        raise Invalid(f"invalid key {key[:80]!r}: {error}") from None


class Publish:
    """It is checked when it is made, so that a mistake is raised to its caller and never reaches a connection."""

    __slots__ = ("_bodies", "_delay", "_doubts", "_key", "_notify", "_reply", "_topic", "done", "error", "size")
    goes_alone = False  # whether it waits until all before it have been answered

    def __init__(
        self, topic: str, bodies: list[Any], delay: float, notify: Callable[[], object], key: str | None = None
    ) -> None:
        """It keeps `bodies`. Several can have a delay only with a key. `notify` is called once there is an outcome."""
        if not _PLAIN.issuperset(map(type, bodies)):
            bodies = [*map(_frozen, bodies)]
        if not all(bodies):
            raise Invalid("a body cannot be empty")
        self._bodies: list[bytes] = bodies
        self._topic = check_name("topic", topic)
        self._delay = 0 if delay == 0 else check_seconds("delay", delay)
        self._key = b"" if key is None else _checked_key(key)
        self._reply = b""
        self._notify = notify
        self._doubts = 0  # how often it was sent and may have been stored
        self.size = requests.mpub_size(len(bodies), sum(map(len, bodies)))
        self.done = False
        self.error: Error | None = None
        if not bodies:
            if self._key:
                raise Invalid("a key needs at least one message to be stored with")
            self.settle(None)

    @property
    def is_pinned(self) -> bool:
        """Whether only the node that it was last sent to can tell if it is a repeat."""
        return bool(self._key and self._doubts)

    @property
    def repeated(self) -> bool:
        return self._reply == keys.REPEAT

    def check_fit(self, features: Features) -> None:
        """Raise Invalid if the daemon would close the connection over it."""
        if self._key and not features.keys:
            raise Invalid("the daemon does not support keys: it is nsqd, or an older trio-nsqd")
        limit = features.max_msg_size or _LARGEST
        if self.size > limit and (largest := max(map(len, self._bodies))) > limit:
            raise Invalid(f"a body of {largest} bytes is over the daemon's --max-msg-size of {limit}")
        if self.size > (limit := features.max_body_size or _LARGEST) and len(self._bodies) > 1:
            raise Invalid(f"a batch of {self.size} bytes is over the daemon's --max-body-size of {limit}")

    def take_command(self) -> bytes:
        """The bytes to send. From now on it may have been stored, until `not_stored` says otherwise."""
        self._doubts += 1
        if self._key:
            return requests.keyed(self._topic, self._key, self._bodies, self._delay)
        if len(self._bodies) == 1:
            return requests.pub(self._topic, self._bodies[0], self._delay)
        return requests.mpub(self._topic, self._bodies)

    def not_stored(self) -> None:
        """The latest sending is known to have had no effect."""
        self._doubts -= 1

    def settle(self, reason: Refused | None, reply: bytes = b"") -> None:
        """Give it its outcome, unless it has one: acknowledged, or failed for `reason`."""
        if self.done:
            return
        self.done, self._bodies, self._reply = True, [], reply
        if reason and self._doubts:
            self.error = OutcomeUnknown(f"the {type(self).__name__.lower()} may or may not have been stored: {reason}")
        elif reason:
            self.error = type(reason)(*reason.args)  # each caller raises its own, with its own traceback
        self._notify()

    def check(self) -> None:
        if self.error:
            raise self.error


class Cancel(Publish):
    """It travels as a publish does, and so keeps its place among them."""

    __slots__ = ()
    goes_alone = True  # or a publish that it follows could be sent again after it, and find its key free

    def __init__(self, topic: str, key: str, notify: Callable[[], object]) -> None:
        super().__init__(topic, [_checked_key(key)], 0, notify, key)
        self.size = 0

    def take_command(self) -> bytes:
        self._doubts += 1
        return requests.cancel(self._topic, self._key)

    def result(self) -> Cancellation:
        return msgspec.json.decode(self._reply, type=Cancellation)
