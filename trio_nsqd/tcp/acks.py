"""A connection's publishes that wait for their commit. Replies leave in the order of the commands."""

from collections import deque
from collections.abc import Callable

from trio_nsqd.protocol import frames
from trio_nsqd.protocol.commands import Publish
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.storage.committer import MESSAGE_WEIGHT, Commit
from trio_nsqd.tcp.pump import Pump
from trio_nsqd.wakeup import Wakeup


def publish_failed(verb: str, reason: object) -> ClientError:
    return ClientError(f"E_{verb}_FAILED", f"{verb} failed {reason}")


class Acks:
    def __init__(self, pump: Pump, fail: Callable[[ClientError], None]) -> None:
        self.weight = 0
        self.pub_counts: dict[str, int] = {}
        self._pump, self._fail = pump, fail
        self._waiting: deque[tuple[Commit, str, str, int, int, int]] = deque()
        self._settled = Wakeup()

    def expect(self, commit: Commit, publish: Publish) -> None:
        count = len(publish.bodies)
        weight = publish.size + MESSAGE_WEIGHT * count
        self.weight += weight
        self._waiting.append((commit, publish.verb, publish.topic, publish.replies, count, weight))
        commit.watchers[self._answer] = None

    def _answer(self) -> None:
        waiting, oks, failure = self._waiting, 0, None
        while waiting and waiting[0][0].done:
            commit, verb, topic, replies, count, weight = waiting.popleft()
            self.weight -= weight
            if commit.error:
                failure = publish_failed(verb, commit.error)
                self.abandon()
            else:
                oks += replies
                self.pub_counts[topic] = self.pub_counts.get(topic, 0) + count
        if oks:
            self._pump.reply(frames.OK * oks)
        if failure:
            self._fail(failure)
        self._settled.ring()

    def abandon(self) -> None:
        self._waiting.clear()
        self.weight = 0

    async def wait(self, weight: int = 0) -> None:
        """Until no more than that is waiting."""
        while self.weight > weight:
            await self._settled.wait()
