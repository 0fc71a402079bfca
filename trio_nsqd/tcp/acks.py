"""A connection's publishes that wait for their commit. Replies leave in the order of the commands."""

from collections import deque
from collections.abc import Callable

import msgspec

from trio_nsqd.log.committer import MESSAGE_WEIGHT, Commit
from trio_nsqd.protocol import frames
from trio_nsqd.protocol.commands import Publish
from trio_nsqd.protocol.errors import ClientError
from trio_nsqd.wakeup import Wakeup


def publish_failed(verb: str, reason: object) -> ClientError:
    return ClientError(f"E_{verb}_FAILED", f"{verb} failed {reason}")


class Acks:
    def __init__(self, reply: Callable[[bytes], None], fail: Callable[[ClientError], None]) -> None:
        self.weight = 0  # of all that waits
        self.pub_counts: dict[str, int] = {}
        self._reply, self._fail = reply, fail
        self._waiting: deque[tuple[Commit, Publish, bytes, int]] = deque()  # with its reply and its weight
        self._settled = Wakeup()
        self._watcher = self._answer

    def expect(self, commit: Commit, publish: Publish) -> None:
        weight = publish.size + MESSAGE_WEIGHT * len(publish.bodies)
        self.weight += weight
        self._waiting.append((commit, publish, frames.OK * publish.replies, weight))
        commit.watchers[self._watcher] = None

    def refuse(self, error: ClientError) -> None:
        """Send an error that ends nothing, after the replies to all earlier publishes."""
        if self._waiting:
            frame, (commit, publish, _, _) = frames.error(error), self._waiting[-1]
            self._waiting.append((commit, msgspec.structs.replace(publish, bodies=[]), frame, len(frame)))
            self.weight += len(frame)
        else:
            self._reply(frames.error(error))

    def _answer(self) -> None:
        waiting, answers, counts = self._waiting, [], self.pub_counts
        while waiting and waiting[0][0].done:
            commit, publish, replies, weight = waiting.popleft()
            if commit.error:
                self.abandon()
                self._fail(publish_failed(publish.verb, commit.error))
                break
            self.weight -= weight
            answers.append(replies)
            counts[publish.topic] = counts.get(publish.topic, 0) + len(publish.bodies)
        if answers:
            self._reply(b"".join(answers))
        self._settled.ring()

    def abandon(self) -> None:
        self._waiting.clear()
        self.weight = 0

    async def wait(self) -> None:
        """Until nothing is waiting."""
        while self.weight:
            await self._settled.wait()
