"""The keys that one topic remembers.

A key is known by its digest, in a record of 40 bytes that is the same in the journal, in the state database and in
memory. Records stay packed: in pages by position, and again in buckets by digest. So a million keys are no
objects for the garbage collector, and no table that has to be copied as it grows.
"""

import math
import struct
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from hashlib import blake2b
from heapq import heappop, heappush
from itertools import repeat
from operator import and_, iadd
from typing import Any, NamedTuple

from trio_nsqd.model.instant import Instant
from trio_nsqd.model.lanes import END, lane_of

DIGEST_SIZE = 16
RECORD = struct.Struct(">16sqqII")  # a Key
_BUCKET = 0x0FFF  # these bits of a digest's first two bytes choose its bucket
_WHOLE, _PREFIX, _DUE = "40s", "H38x", "16xq16x"  # of a record
_PAGE_BYTES = 128 * RECORD.size
_PAGES_AT_ONCE = 16
_STEP = 100  # ms. If the clocks move further apart than this, the wall clock was set.


def digest_of(key: bytes) -> bytes:
    """Keys may come from strangers, so nobody must be able to make two that collide."""
    return blake2b(key, digest_size=DIGEST_SIZE).digest()


class Key(NamedTuple):
    """A key, and consecutive messages of its publish. A load can leave it with several such records, or no messages."""

    digest: bytes
    due: int  # wall-clock ms, from which its window is counted
    start: int  # with no messages, a number past every position
    messages: int
    size: int  # of their bodies

    @property
    def end(self) -> int:
        return self.start + self.messages


def unpack(records: bytes) -> Iterator[Key]:
    return map(Key._make, RECORD.iter_unpack(records))


def pack(keys: Iterable[Key]) -> bytes:
    return b"".join([RECORD.pack(*key) for key in keys])


@cache
def _layout(field: str, count: int) -> struct.Struct:
    return struct.Struct(">" + field * count)


def _column(field: str, page: bytes) -> tuple[Any, ...]:
    """That field of every record, in one call."""
    return _layout(field, len(page) // RECORD.size).unpack(page)


def _bucket_of(digest: bytes) -> int:
    return (digest[0] << 8 | digest[1]) & _BUCKET


def paginate(records: bytes) -> dict[int, bytes]:
    """Records of one lane as new pages. A page's number is the position at which it began."""
    pages = (records[at : at + _PAGE_BYTES] for at in range(0, len(records), _PAGE_BYTES))
    return {next(unpack(page)).start: page for page in pages}


def _concerning(numbers: list[int], start: int, end: int) -> list[int]:
    return numbers[max(bisect_right(numbers, start) - 1, 0) : bisect_left(numbers, end)]


def without(pages: dict[int, bytes], start: int, end: int) -> dict[int, bytes]:
    """The pages that change if the keys of those positions are forgotten."""
    numbers = _concerning(sorted(pages), start, end)
    left = {number: pack(key for key in unpack(pages[number]) if not start <= key.start < end) for number in numbers}
    return {number: page for number, page in left.items() if page != pages[number]}


class KeyTable:
    """`window` is how many ms a key is remembered after it is due."""

    def __init__(self, pages: dict[int, bytes], window: int, now: Instant) -> None:
        self.count = 0  # of records
        self.window = window
        self._pages: dict[int, bytes] = {}
        self._numbers = sorted(pages)
        self._epochs = dict.fromkeys(pages, now.epoch)  # so that setting the wall clock ends no window early
        self._earliest: dict[int, int] = {}  # each page's first due, by the clock that never steps
        self._heap: list[tuple[int, int]] = []  # of those, with the page. An item is stale if they disagree.
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._changed: set[int] = set()
        for number, page in pages.items():
            self._extend(number, page)

    # Finding

    def find(self, digest: bytes, now: Instant) -> list[Key]:
        """Its records, unless its window has ended."""
        bucket, found = self._buckets.get(_bucket_of(digest), b""), []
        at = bucket.find(digest)
        while at >= 0:
            if not (inside := at % RECORD.size):  # a dump may have digests that are anything but random
                key = Key._make(RECORD.unpack_from(bucket, at))
                found += self._live(self._numbers[bisect_right(self._numbers, key.start) - 1], [key], now)
            at = bucket.find(digest, at - inside + RECORD.size)
        return found

    def _live(self, number: int, keys: Iterable[Key], now: Instant) -> list[Key]:
        cutoff = self._cutoff(now) + self._epochs[number]
        return [key for key in keys if key.due > cutoff]

    def _cutoff(self, now: Instant) -> int:
        return now.ms - self.window - _STEP

    def between(self, start: int, end: int, now: Instant) -> list[Key]:
        """The live keys of the messages at those positions."""
        pages = (self._live(n, unpack(self._pages[n]), now) for n in _concerning(self._numbers, start, end))
        return [key for keys in pages for key in keys if key.start < end and key.end > start]

    def page_from(self, number: int, now: Instant) -> tuple[int, list[Key]] | None:
        """The number and the live keys of the first page from that number on."""
        if (index := bisect_left(self._numbers, number)) == len(self._numbers):
            return None
        return (number := self._numbers[index]), self._live(number, unpack(self._pages[number]), now)

    # Remembering

    def add(self, records: bytes, now: Instant) -> None:
        """Take records of one lane, which come after all its others."""
        if (number := self._open_page(RECORD.unpack_from(records)[2], now.epoch)) is not None:
            room = _PAGE_BYTES - len(self._pages[number])
            self._extend(number, records[:room])
            self._changed.add(number)
            records = records[room:]
        for first, page in paginate(records).items():
            insort(self._numbers, first)
            self._epochs[first] = now.epoch
            self._extend(first, page)
            self._changed.add(first)

    def add_alone(self, dues: dict[bytes, int], now: Instant) -> None:
        """Take keys whose messages are not here, by digest."""
        start = END
        if self._numbers:
            start = max(start, *(key.start + 1 for key in unpack(self._pages[self._numbers[-1]])))
        self.add(pack(Key(digest, due, at, 0, 0) for at, (digest, due) in enumerate(dues.items(), start)), now)

    def _open_page(self, position: int, epoch: int) -> int | None:
        """The number of the page that a key at that position may join, if any."""
        if not (index := bisect_right(self._numbers, position)):
            return None
        number = self._numbers[index - 1]
        alike = lane_of(number) == lane_of(position) and abs(self._epochs[number] - epoch) < _STEP
        return number if alike and len(self._pages[number]) < _PAGE_BYTES else None

    def _extend(self, number: int, records: bytes) -> None:
        self._pages[number] = self._pages.get(number, b"") + records
        self.count += len(records) // RECORD.size
        # No bytecode runs for each key, which is what makes a start quick.
        buckets = map(self._buckets.__getitem__, map(and_, _column(_PREFIX, records), repeat(_BUCKET)))
        deque(map(iadd, buckets, _column(_WHOLE, records)), maxlen=0)
        self._note_dues(number, records)

    def _note_dues(self, number: int, records: bytes) -> None:
        earliest = min(_column(_DUE, records)) - self._epochs[number]
        if earliest < self._earliest.get(number, math.inf):
            self._earliest[number] = earliest
            heappush(self._heap, (earliest, number))

    # Forgetting

    def forget(self, key: Key) -> None:
        if index := bisect_right(self._numbers, key.start):
            self._drop(self._numbers[index - 1], key.__eq__)

    def expire(self, now: Instant) -> None:
        """Forget a slice of the keys whose windows have ended."""
        for _ in range(_PAGES_AT_ONCE):
            if not self._heap or self._heap[0][0] > self._cutoff(now):
                return
            earliest, number = heappop(self._heap)
            if self._earliest.get(number) == earliest:
                del self._earliest[number]
                self._drop_expired(number, self._cutoff(now) + self._epochs[number])

    def _drop_expired(self, number: int, cutoff: int) -> None:
        self._drop(number, lambda key: key.due <= cutoff)

    @property
    def next_expiry(self) -> float:
        """When to call `expire`, in seconds."""
        return (self._heap[0][0] + self.window + _STEP + 1) / 1000 if self._heap else math.inf

    def _drop(self, number: int, unwanted: Callable[[Key], bool]) -> None:
        kept = []
        for key in unpack(self._pages[number]):
            if not unwanted(key):
                kept.append(key)
                continue
            bucket = self._buckets[slot := _bucket_of(key.digest)]
            at = bucket.index(RECORD.pack(*key))
            del bucket[at : at + RECORD.size]
            if not bucket:
                del self._buckets[slot]
            self.count -= 1
            self._changed.add(number)
        if kept:
            self._pages[number] = pack(kept)
            self._note_dues(number, self._pages[number])
        else:
            del self._pages[number], self._epochs[number], self._numbers[bisect_left(self._numbers, number)]
            self._earliest.pop(number, None)

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def take_changes(self) -> dict[int, bytes | None]:
        """Each page that changed since the last call. None stands for one that is now empty."""
        changed, self._changed = self._changed, set()
        return {number: self._pages.get(number) for number in changed}
