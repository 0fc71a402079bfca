"""One topic's keys, from their staging until their windows end, and the publishes that were cancelled by key."""

import math
from collections.abc import Callable

import trio

from trio_nsqd.broker.scanner import Alarm
from trio_nsqd.broker.services import Services
from trio_nsqd.log.committer import Commit, Refused
from trio_nsqd.model import rows
from trio_nsqd.model.cancelled import Cancelled
from trio_nsqd.model.keys import Key, KeyTable
from trio_nsqd.model.rows import Changes, SavedTopic
from trio_nsqd.model.settings import TopicSettings

_EXPIRING = 1.0  # keys whose windows end within this long of each other go together
_PRUNING = 60.0

STORED = Commit.succeeded()  # the fate of a publish that repeats one which has had its OK


class Keyring:
    """`may_return` says whether a seek or a repair could yet find messages between two positions."""

    def __init__(
        self,
        services: Services,
        saved: SavedTopic,
        settings: TopicSettings,
        changed: Callable[[], None],
        may_return: Callable[[int, int], bool],
    ) -> None:
        self.repeat_count = 0
        self.cancelled = Cancelled(saved.cancelled)
        self._number, self._name = saved.number, saved.row.name
        self._clock, self._changed, self._may_return = services.clock, changed, may_return
        self._table = KeyTable(saved.keys, 0, self._clock.read())
        self._staged: dict[Commit, set[bytes]] = {}  # the digests that each commit will store
        self._stored_rows = {rows.KEYS: {*saved.keys}, rows.CANCELLED: {*saved.cancelled}}
        self._alarm = Alarm(services.scanner, self._tidy)
        self._prune_at = self._clock.now.seconds + _PRUNING if self.cancelled else math.inf
        self._closed = False
        self.configure(settings)

    def configure(self, settings: TopicSettings) -> None:
        self._table.window, self._most = math.ceil(settings.key_window * 1000), settings.max_keys
        self._set_alarm(0)

    @property
    def count(self) -> int:
        return self._table.count

    def find(self, digest: bytes) -> list[Key]:
        return self._table.find(digest, self._clock.read())

    def between(self, start: int, end: int) -> list[Key]:
        return self._table.between(start, end, self._clock.read())

    def page_from(self, number: int) -> tuple[int, list[Key]] | None:
        return self._table.page_from(number, self._clock.read())

    # Publishing

    def commit_of(self, digest: bytes) -> Commit | None:
        """The fate of the publish that has this key, if one has."""
        for commit, digests in self._staged.items():
            if digest in digests and not commit.done:
                return commit
        return STORED if self._table.find(digest, self._clock.now) else None

    def note_repeat(self, digest: bytes) -> Commit | None:
        """The same for a new publish, which is counted as a repeat if there is one."""
        if first := self.commit_of(digest):
            self.repeat_count += 1
        return first

    def check_room(self, more: int) -> None:
        """Raises Refused, since to make room would forget a key early."""
        for commit, digests in self._staged.items():
            more += 0 if commit.done else len(digests)
        if self._table.count + more > self._most:
            raise Refused("TOPIC_FULL", f"topic {self._name} is at its max_keys of {self._most}")

    def stage(self, digest: bytes, commit: Commit) -> None:
        if commit not in self._staged:
            self._forget_settled()
            self._staged[commit] = set()
        self._staged[commit].add(digest)

    def _forget_settled(self) -> None:
        self._staged = {commit: digests for commit, digests in self._staged.items() if not commit.done}

    def committed(self, records: bytes) -> None:
        """The journal has them, and their messages are joining the log."""
        self._forget_settled()
        self._table.add(records, self._clock.now)
        self._set_alarm(_EXPIRING)

    def add_alone(self, dues: dict[bytes, int]) -> None:
        """Take loaded keys whose messages are finished, by digest. A checkpoint stores them. Raises Refused."""
        if new := {digest: due for digest, due in dues.items() if not self.commit_of(digest)}:
            self.check_room(len(new))
            self._table.add_alone(new, self._clock.read())
            self._set_alarm(_EXPIRING)
            self._changed()

    # Cancelling

    def mark_cancelled(self, key: Key) -> None:
        self.cancelled.add(key.start, key.end, key.size)
        self._prune_at = min(self._prune_at, trio.current_time() + _PRUNING)
        self._set_alarm(_EXPIRING)
        self._changed()

    def forget(self, key: Key) -> None:
        self._table.forget(key)
        self._changed()

    # Time passes

    def _set_alarm(self, slack: float) -> None:
        if not self._closed:
            self._alarm.set(min(self._table.next_expiry + slack, self._prune_at))

    def _tidy(self, _: float) -> None:
        self._table.expire(now := self._clock.read())
        if now.seconds >= self._prune_at:
            self.cancelled.prune(self._may_return)
            self._prune_at = now.seconds + _PRUNING if self.cancelled else math.inf
        if self._table.has_changes or self.cancelled.has_changes:
            self._changed()
        self._set_alarm(_EXPIRING if self._table.next_expiry > now.seconds else 0)

    # Checkpoints

    def snapshot(self, changes: Changes) -> None:
        """Add its rows that changed."""
        for kind, pages in (rows.KEYS, self._table.take_changes()), (rows.CANCELLED, self.cancelled.take_changes()):
            for number, page in pages.items():
                changes[rows.key(self._number, kind, number)] = page
                (self._stored_rows[kind].add if page else self._stored_rows[kind].discard)(number)

    @property
    def row_count(self) -> int:
        return sum(map(len, self._stored_rows.values()))

    def close(self) -> list[str]:
        """Its topic is deleted. Returns the rows that must go with that."""
        self._closed = True
        self._alarm.cancel()
        return [rows.key(self._number, kind, number) for kind, some in self._stored_rows.items() for number in some]
