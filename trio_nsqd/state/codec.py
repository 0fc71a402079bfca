"""Rows to bytes and back. Each row is JSON, but for pages."""

import struct
from collections.abc import Iterator

import attrs
import msgspec

from trio_nsqd.model import entries, rows, spans
from trio_nsqd.model.cancelled import Cancelled
from trio_nsqd.model.rows import ChannelRow, NodeRow, Page, SavedChannel, SavedPage, SavedTopic, TopicRow

_EPOCH = struct.Struct(">q")


@attrs.frozen
class State:
    node: NodeRow | None  # None in a new folder
    topics: dict[int, SavedTopic]
    orphans: list[str]  # the keys of rows whose topic or channel has none


def encode(changes: rows.Changes) -> Iterator[tuple[str, bytes | None]]:
    return ((key, None if row is None else encode_row(row)) for key, row in changes.items())


def encode_row(row: rows.Row) -> bytes:
    if isinstance(row, bytes):
        return row
    return _EPOCH.pack(row.epoch) + entries.to_bytes(row.entries) if isinstance(row, Page) else msgspec.json.encode(row)


def _page(data: bytes) -> SavedPage:
    return SavedPage(data[_EPOCH.size :], _EPOCH.unpack_from(data)[0])


def _channel(data: bytes, topic: TopicRow) -> SavedChannel:
    row = msgspec.json.decode(data, type=ChannelRow)
    for backlog, log, (end, size) in zip(row.backlog, topic.logs, row.follows or (), strict=False):
        if log.end > end:
            spans.extend(backlog.spans, end, log.end)
            backlog.bytes += log.bytes - size
    row.follows = None
    return SavedChannel(row)


def decode(stored: dict[str, bytes]) -> State:
    node, orphans = None, []
    topics: dict[int, SavedTopic] = {}
    for key in sorted(stored, key=len):  # parents first
        data = stored[key]
        match key.split("/"):
            case [rows.NODE_KEY]:
                node = msgspec.json.decode(data, type=NodeRow)
            case [number]:
                topics[int(number)] = SavedTopic(int(number), msgspec.json.decode(data, type=TopicRow))
            case [number, channel] if topic := topics.get(int(number)):
                topic.channels[channel] = _channel(data, topic.row)
            case [number, rows.KEPT, page] if topic := topics.get(int(number)):
                topic.kept[int(page)] = _page(data)
            case [number, rows.KEYS, page] if topic := topics.get(int(number)):
                topic.keys[int(page)] = data
            case [number, rows.CANCELLED, page] if topic := topics.get(int(number)):
                topic.cancelled[int(page)] = data
            case [number, channel, page] if (topic := topics.get(int(number))) and channel in topic.channels:
                topic.channels[channel].pages[int(page)] = _page(data)
            case _:
                orphans.append(key)
    for topic in topics.values():
        if cancelled := Cancelled(topic.cancelled):
            for backlog in topic.row.backlog:
                backlog.spans = cancelled.subtracted(backlog.spans)
    return State(node, topics, orphans)


def rows_of(topic: SavedTopic, *, pages: bool) -> rows.Changes:
    """The changes that store it as it is."""
    changes: rows.Changes = {rows.key(topic.number): topic.row}
    changes |= {rows.key(topic.number, name): channel.row for name, channel in topic.channels.items()}
    if pages:
        for name, saved in [(rows.KEPT, topic.kept), *((name, c.pages) for name, c in topic.channels.items())]:
            changes |= {rows.key(topic.number, name, number): Page(page.entries()) for number, page in saved.items()}
        for kind, packed in (rows.KEYS, topic.keys), (rows.CANCELLED, topic.cancelled):
            changes |= {rows.key(topic.number, kind, number): page for number, page in packed.items()}
    return changes
