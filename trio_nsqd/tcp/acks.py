"""A connection's publishes that wait for their commit. Replies leave in the order of the commands."""

from collections import defaultdict, deque
from collections.abc import Callable

import msgspec

from trio_nsqd.log.committer import MESSAGE_WEIGHT, Commit
from trio_nsqd.protocol import frames, keys
from trio_nsqd.protocol.commands import Publish
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.protocol.frames import OK
from trio_nsqd.wakeup import Wakeup

_REPEAT = frames.response(keys.REPEAT)


def publish_failed(verb: str, reason: object) -> ClientError:
    return ClientError(f"E_{verb}_FAILED", f"{verb} failed {reason}")


class _Owed(msgspec.Struct, gc=False):
    """The replies that are due once a commit has succeeded."""

    commit: Commit
    verb: str
    replies: bytes
    weight: int


class Acks:
    def __init__(self, reply: Callable[[bytes], None], fail: Callable[[ClientError], None]) -> None:
        self.weight = 0  # of all that waits
        self.pub_counts: defaultdict[str, int] = defaultdict(int)
        self._reply, self._fail = reply, fail
        self._owed: deque[_Owed] = deque()
        self._settled: Wakeup | None = None
        self._watcher = self._answer

    def expect(self, commit: Commit, publish: Publish) -> None:
        count = len(publish.bodies)
        self.pub_counts[publish.topic] += count
        self.weight += (weight := publish.size + MESSAGE_WEIGHT * count)
        self._owed.append(_Owed(commit, publish.verb, OK * publish.replies, weight))
        commit.watch(self._watcher)

    def expect_keyed(self, commit: Commit, publish: Publish, count: int, size: int, repeat: bool) -> None:
        """For one of its commands, which has that many bodies of that size."""
        owed, reply, weight = self._owed, _REPEAT if repeat else OK, size + MESSAGE_WEIGHT * count
        self.pub_counts[publish.topic] += 0 if repeat else count
        if commit.done and not owed:
            return self._reply(reply)
        self.weight += weight
        owed.append(_Owed(commit, publish.verb, reply, weight))
        if not commit.done:
            commit.watch(self._watcher)

    def refuse(self, error: ClientError) -> None:
        """Send an error that ends nothing, after the replies to all earlier publishes."""
        frame = frames.error(error)
        if self._owed:
            self._owed.append(_Owed(self._owed[-1].commit, "", frame, len(frame)))
            self.weight += len(frame)
        else:
            self._reply(frame)

    def _answer(self) -> None:
        owed, replies = self._owed, []
        while owed and owed[0].commit.done:
            first = owed.popleft()
            if first.commit.error:
                self.abandon()
                self._fail(publish_failed(first.verb, first.commit.error))
            else:
                self.weight -= first.weight
                replies.append(first.replies)
        if replies:
            self._reply(b"".join(replies))
        if self._settled:
            self._settled.ring()

    def abandon(self) -> None:
        self._owed.clear()
        self.weight = 0

    async def wait(self) -> None:
        """Until nothing is waiting."""
        self._settled = settled = Wakeup()
        while self.weight:
            await settled.wait()
        self._settled = None
