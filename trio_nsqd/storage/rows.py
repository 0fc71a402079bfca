"""What a checkpoint stores. Each row is JSON, but for pages of entries."""

import struct
from collections.abc import Iterable

import attrs
import msgspec

from trio_nsqd.storage import entries

Settings = dict[str, int | float | str]

NODE_KEY = "node"


@attrs.frozen
class NodeRow:
    reserved_ids: int
    next_topic: int = 1
    deleted_topics: list[int] = attrs.Factory(list)  # whose files may still exist
    imported: dict[str, int] | None = None  # nsqd's files, with sizes, not yet set aside; None before any import


@attrs.define
class SpansRow:
    spans: list[tuple[int, int]] = attrs.Factory(list)  # start and end
    bytes: int = 0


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
    serial: int = 0  # files from this one on may hold records past `end`
    synced: bool = True  # whether the files before that one are known to be on disk
    latest: int = 0  # the last timestamp
    eras: list[Era] = attrs.Factory(list)


@attrs.frozen
class Reserved:
    """Positions that only one channel, or none, may be given."""

    start: int
    end: int
    bytes: int
    owner: str | None = None


@attrs.define
class TopicRow:
    """Each list has one item for each lane."""

    name: str
    logs: list[LogRow]
    backlog: list[SpansRow] = attrs.Factory(lambda: [SpansRow(), SpansRow()])
    paused: bool = False
    awaiting_channels: bool = False
    settings: Settings = attrs.Factory(dict)
    reserved: list[Reserved] = attrs.Factory(list)
    history: list[tuple[int, int, int]] = attrs.Factory(list)  # wall ms, and where each lane was consumed to
    waiting_since: int = 0  # wall ms
    children: int | None = None  # how many rows its channels have, by which a repair knows that none is lost


@attrs.define
class ChannelRow:
    backlog: list[SpansRow] = attrs.Factory(lambda: [SpansRow(), SpansRow()])
    paused: bool = False
    settings: Settings = attrs.Factory(dict)
    waiting_since: int = 0
    replayed_at: int = 0


@attrs.frozen
class Page:
    entries: Iterable[int]
    epoch: int = 0  # the wall-clock ms at which these entries' times read 0


Row = NodeRow | TopicRow | ChannelRow | Page
Changes = dict[str, Row | None]  # None deletes

_EPOCH = struct.Struct(">q")


def key(topic: int, channel: str | None = None, page: int | None = None) -> str:
    return "/".join(str(part) for part in (topic, channel, page) if part is not None)


def encode(row: Row) -> bytes:
    if isinstance(row, Page):
        packed = [entry.to_bytes(entries.WIDTH, signed=True) for entry in row.entries]
        return _EPOCH.pack(row.epoch) + b"".join(packed)
    return msgspec.json.encode(row)


def decode_page(data: bytes) -> list[int]:
    """Its entries, with wall-clock times."""
    shift = _EPOCH.unpack_from(data)[0] << entries.TIME_SHIFT
    starts = range(_EPOCH.size, len(data), entries.WIDTH)
    return [int.from_bytes(data[at : at + entries.WIDTH], signed=True) + shift for at in starts]


@attrs.define
class SavedChannel:
    row: ChannelRow = attrs.Factory(ChannelRow)
    pages: dict[int, bytes] = attrs.Factory(dict)

    def entries(self) -> Iterable[int]:
        return (entry for page in sorted(self.pages) for entry in decode_page(self.pages[page]))


@attrs.define
class SavedTopic:
    number: int
    row: TopicRow
    channels: dict[str, SavedChannel] = attrs.Factory(dict)


def decode_all(rows: dict[str, bytes]) -> tuple[NodeRow | None, dict[int, SavedTopic], list[str]]:
    """The node's row, each topic by number, and the keys of rows whose topic or channel has none."""
    node, orphans = None, []
    topics: dict[int, SavedTopic] = {}
    for name in sorted(rows, key=len):  # parents first
        data = rows[name]
        match name.split("/"):
            case ["node"]:
                node = msgspec.json.decode(data, type=NodeRow)
            case [number]:
                topics[int(number)] = SavedTopic(int(number), msgspec.json.decode(data, type=TopicRow))
            case [number, channel] if topic := topics.get(int(number)):
                topic.channels[channel] = SavedChannel(msgspec.json.decode(data, type=ChannelRow))
            case [number, channel, page] if (topic := topics.get(int(number))) and channel in topic.channels:
                topic.channels[channel].pages[int(page)] = data
            case _:
                orphans.append(name)
    return node, topics, orphans
