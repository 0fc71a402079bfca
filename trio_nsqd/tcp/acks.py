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
        self._waiting: deque[tuple[Commit, str, str, int, int, int] | bytes] = deque()  # bytes are a refusal
        self._settled = Wakeup()

    def expect(self, commit: Commit, publish: Publish) -> None:
        count = len(publish.bodies)
        weight = publish.size + MESSAGE_WEIGHT * count
        self.weight += weight
        self._waiting.append((commit, publish.verb, publish.topic, publish.replies, count, weight))
        commit.watchers[self._answer] = None

    def refuse(self, error: ClientError) -> None:
        """Send an error that ends nothing, after the replies to all earlier publishes."""
        frame = frames.error(error)
        self.weight += len(frame)
        self._waiting.append(frame)
        self._answer()

    def _answer(self) -> None:
        waiting, answers, failure = self._waiting, bytearray(), None
        while waiting:
            if isinstance(first := waiting[0], bytes):
                waiting.popleft()
                self.weight -= len(first)
                answers += first
                continue
            commit, verb, topic, replies, count, weight = first
            if not commit.done:
                break
            waiting.popleft()
            self.weight -= weight
            if commit.error:
                failure = publish_failed(verb, commit.error)
                self.abandon()
            else:
                answers += frames.OK * replies
                self.pub_counts[topic] = self.pub_counts.get(topic, 0) + count
        if answers:
            self._pump.reply(bytes(answers))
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
