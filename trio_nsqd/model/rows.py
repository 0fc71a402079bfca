"""What a checkpoint stores. docs/format.md lists the rows. A list called `logs` or `backlog` has one item a lane."""

from collections.abc import Iterable, Iterator

import attrs

from trio_nsqd.model import entries
from trio_nsqd.model.lanes import STARTS
from trio_nsqd.model.settings import Overrides
from trio_nsqd.model.spans import Span

FORMAT = 2

PAGE_SIZE = 128  # positions
NODE_KEY = "node"
KEPT = ""  # in a key, stands for the channel's name in the pages of messages that a topic keeps for replay
KEYS, CANCELLED = "#keys", "#cancelled"  # and these in the pages of its keys, and of its cancelled publishes


@attrs.frozen
class NodeRow:
    reserved_ids: int
    next_topic: int = 1
    deleted_topics: list[int] = attrs.Factory(list)  # of which files or journal records may remain
    imported: dict[str, int] | None = None  # nsqd's files, with sizes, not yet set aside; None before any import
    generation: int = 0  # rises with each checkpoint
    journal: dict[int, int] = attrs.Factory(dict)  # the size of each journal file that counts, by serial
    open_journal: int = 0  # files from this serial on count too, and may have grown


@attrs.define
class SpansRow:
    spans: list[Span] = attrs.Factory(list)
    bytes: int = 0


def _empty_backlog() -> list[SpansRow]:
    return [SpansRow() for _ in STARTS]


@attrs.frozen
class Era:
    """A stretch of a log after which timestamps fall: the clock stepped back, or an imported queue ended."""

    end: int
    latest: int  # timestamp
    ordered: bool = True  # whether timestamps rise within it


@attrs.define
class LogRow:
    start: int  # no backlog begins below this, and none can be made to
    end: int
    bytes: int = 0  # of all bodies ever appended
    serial: int = 0  # that of the next segment; in format 1, of the first that may hold records past `end`
    latest: int = 0  # the last timestamp
    eras: list[Era] = attrs.Factory(list)
    stored: int | None = None  # segments hold what is needed below this, and the journal the rest; None in format 1


@attrs.frozen
class Reserved:
    """Positions that only some channels, or none, may be given."""

    start: int
    end: int
    bytes: int
    owner: str | None = None
    sharers: tuple[str, ...] = ()  # further owners

    def is_for(self, channel: str) -> bool:
        return channel == self.owner or channel in self.sharers

    def without(self, channel: str) -> "Reserved":
        sharers = tuple(name for name in self.sharers if name != channel)
        return attrs.evolve(self, owner=None if self.owner == channel else self.owner, sharers=sharers)


def reserve(reserved: list[Reserved], part: Reserved) -> None:
    """Add `part`, as one with the last if it carries on from that."""
    if reserved and ((last := reserved[-1]).end, last.owner, last.sharers) == (part.start, part.owner, part.sharers):
        reserved[-1] = attrs.evolve(last, end=part.end, bytes=last.bytes + part.bytes)
    else:
        reserved.append(part)


@attrs.define
class TopicRow:
    name: str
    logs: list[LogRow] = attrs.Factory(lambda: [LogRow(start, start, stored=start) for start in STARTS])
    backlog: list[SpansRow] = attrs.Factory(_empty_backlog)
    paused: bool = False
    awaiting_channels: bool = False
    settings: Overrides = attrs.Factory(dict)
    reserved: list[Reserved] = attrs.Factory(list)
    history: list[tuple[int, int, int]] = attrs.Factory(list)  # wall ms, and where each lane was consumed to
    children: int | None = None  # how many other rows are the topic's, by which a repair knows that none is lost


@attrs.define
class ChannelRow:
    backlog: list[SpansRow] = attrs.Factory(_empty_backlog)
    paused: bool = False
    settings: Overrides = attrs.Factory(dict)
    replayed_at: int = 0
    # Each log's end and bytes, if all that is appended past them joins this backlog. A publish then changes no
    # channel's row. Loading the row adds the difference.
    follows: list[tuple[int, int]] | None = None
    since: tuple[int, ...] = tuple(STARTS)  # in each lane, the first position that its topic could have given it


@attrs.frozen
class Page:
    """The entries of one page. A channel's page n holds those it has held, and page -1-n those in flight."""

    entries: Iterable[int]
    epoch: int = 0  # the wall-clock ms at which these entries' times read 0


Row = NodeRow | TopicRow | ChannelRow | Page | bytes
Changes = dict[str, Row | None]  # None deletes


def key(topic: int, channel: str | None = None, page: int | None = None) -> str:
    return "/".join(str(part) for part in (topic, channel, page) if part is not None)


@attrs.frozen
class SavedPage:
    """A page as it was loaded. Its entries are unpacked only when they are asked for."""

    packed: bytes
    epoch: int

    def entries(self, epoch: int = 0) -> list[int]:
        """With times that count from `epoch`, in wall-clock ms."""
        return entries.from_bytes(self.packed, self.epoch - epoch)


@attrs.define
class SavedChannel:
    row: ChannelRow = attrs.Factory(ChannelRow)
    pages: dict[int, SavedPage] = attrs.Factory(dict)

    def entries(self, epoch: int = 0) -> Iterator[int]:
        return (entry for page in self.pages.values() for entry in page.entries(epoch))


@attrs.define
class SavedTopic:
    number: int
    row: TopicRow
    channels: dict[str, SavedChannel] = attrs.Factory(dict)
    kept: dict[int, SavedPage] = attrs.Factory(dict)
    keys: dict[int, bytes] = attrs.Factory(dict)
    cancelled: dict[int, bytes] = attrs.Factory(dict)
