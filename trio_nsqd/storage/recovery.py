"""From the files in a data folder to the state they describe. Everything here blocks."""

import sqlite3
from collections import defaultdict

import attrs

from trio_nsqd.logs import logger
from trio_nsqd.options import StartupError
from trio_nsqd.storage import database, rows
from trio_nsqd.storage.database import DamagedState, Database, UnusableState
from trio_nsqd.storage.disk import Disk
from trio_nsqd.storage.health import BALLAST
from trio_nsqd.storage.ids import SEQUENCE
from trio_nsqd.storage.reclaim import UNFINISHED
from trio_nsqd.storage.rows import LogRow, NodeRow, SavedTopic, SpansRow
from trio_nsqd.storage.run import lane_of
from trio_nsqd.storage.segment import Segment
from trio_nsqd.storage.tail import Torn, read_tail

# These say nothing against the file, so a repair must not replace it.
_NOT_DAMAGE = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
)

Segments = defaultdict[tuple[int, int], list[Segment]]  # by topic and lane, in order


@attrs.define
class Recovered:
    database: Database
    node: NodeRow | None  # None in a new folder
    topics: dict[int, SavedTopic]
    segments: Segments
    leftovers: list[str]  # files that the state says are of no more use
    torn: list[Torn]
    ballast_size: int


def list_segments(sizes: dict[str, int]) -> tuple[Segments, list[str]]:
    """The segments in force, and the names of those that a later file replaced."""
    found = filter(None, (Segment.from_file(name, size) for name, size in sizes.items()))
    segments: Segments = defaultdict(list)
    replaced = []
    for segment in sorted(found, key=lambda segment: (segment.first, segment.serial)):
        log = segments[segment.topic, lane_of(segment.first)]
        if log and log[-1].first == segment.first:
            replaced.append(log.pop().name)
        log.append(segment)
    return segments, replaced


def is_outdated(node: NodeRow | None, segments: Segments, used: int) -> bool:
    """Whether the logs hold a topic or an ID from after the database's time. Their IDs are below `used`."""
    return node is not None and (used > node.reserved_ids or any(number >= node.next_topic for number, _ in segments))


def recover_log(disk: Disk, row: LogRow, segments: list[Segment], backlog: SpansRow) -> tuple[Torn | None, int]:
    """Add to `row` and `backlog` what was appended after the last checkpoint, and set each segment's end.

    Returns what follows that and cannot be read, which no channel will miss since no checkpoint knows of it.
    Returns too where the sequence of IDs stood after the last record that it read.
    """
    used = 0
    end, size = row.end, row.bytes
    limit = torn = None
    for segment in reversed(segments):
        if segment.serial >= row.serial or not row.synced:
            disk.sync(segment.name)  # what we serve must not vanish in a later power cut
        if segment.serial >= row.serial:
            if limit is None and segment.first > end:
                end = segment.first
            last, broken = read_tail(segment, disk) if size == row.bytes else (None, None)
            if broken and limit is None and broken.positions.stop > row.end:
                unknown = range(max(broken.positions.start, row.end), broken.positions.stop)
                torn = attrs.evolve(broken, positions=unknown)
            if last:
                used = max(used, (last.first_id & SEQUENCE) + last.end - last.first)
            # Records past the next segment's start come from a write that failed.
            if last and last.end > row.end:
                end = max(end, min(last.end, last.end if limit is None else limit))
                row.latest = last.timestamp(last.end - 1)
                size = last.bytes_before + last.bytes_to(max(last.first, min(last.end, end)))
        limit = segment.first
    for segment, following in zip(segments, [*segments[1:], None], strict=False):
        segment.end = following.first if following else end
    if end > row.end:
        backlog.spans.append((row.end, end))
        backlog.bytes += max(size - row.bytes, 0)
        row.end, row.bytes = end, max(size, row.bytes)
    return torn, used


def recover(disk: Disk) -> Recovered:
    """Changes no file. Raises StartupError rather than guess."""
    sizes = disk.sizes()
    segments, leftovers = list_segments(sizes)
    used = bool(segments) or BALLAST in sizes
    if used and database.NAME not in sizes:
        raise UnusableState("is missing")
    state = None
    try:
        state = Database(disk)
        node, topics, orphans = rows.decode_all(state.read() if state.version or used else {})
        if orphans or (state.version and not node):
            raise DamagedState("rows are missing")
        tails = [
            recover_log(disk, log, segments[topic.number, lane], topic.row.backlog[lane])
            for topic in topics.values()
            for lane, log in enumerate(topic.row.logs)
        ]
        if is_outdated(node, segments, max((sequence for _, sequence in tails), default=0)):
            raise DamagedState("it is older than the logs")
    except (sqlite3.Error, DamagedState, UnicodeError) as error:
        if state:
            state.close()
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _NOT_DAMAGE:
            raise StartupError(f"cannot open the state database {database.NAME}: {error}") from None
        raise UnusableState(f"is damaged ({error})") from None

    torn = [torn for torn, _ in tails if torn]
    leftovers += [name for name in sizes if name.endswith(f".log{UNFINISHED}")]
    for (number, _), files in segments.items():
        if node and number in node.deleted_topics:
            leftovers += [segment.name for segment in files]
        elif number not in topics:
            logger.warning("%s belongs to no known topic; `trio-nsqd check --repair` adopts it", files[0].name)
    return Recovered(state, node, topics, segments, leftovers, torn, sizes.get(BALLAST, 0))
