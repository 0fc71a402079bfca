"""Messages from a dump, on their way into a log. Unlike a publish, each has its own timestamp and its own channels."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

import attrs

from trio_nsqd.log.batch import Batch
from trio_nsqd.model import entries, rows, spans
from trio_nsqd.model.entries import DEAD, DEFERRED, READY, pack, position_of
from trio_nsqd.model.keys import RECORD
from trio_nsqd.model.rows import PAGE_SIZE, Changes, Page, Reserved, SavedPage, SavedTopic
from trio_nsqd.model.spans import Span
from trio_nsqd.model.standing import Standing, due_ms
from trio_nsqd.protocol.frames import Bytes

Placement = dict[str, Standing]  # by channel


@attrs.frozen
class Parcel:
    """Messages for one log. Each list has an item for each, unless it is empty."""

    bodies: list[Bytes]
    timestamps: list[int]
    dues: list[int]  # in wall-clock ms, for the deferred lane
    placements: list[Placement]  # with none, they are the topic's to hand off, as a publish is
    keys: list[tuple[bytes, int] | None]  # a digest, and when the key's window began


class LoadedBatch(Batch, array_like=True, gc=False):
    """Its `timestamp` is the earliest of its messages'. The journal's other batches end before these fields."""

    latest: int = 0
    ordered: bool = True  # whether its timestamps rise
    loaded_at: int = 0  # wall-clock ms
    placements: tuple[tuple[int, Placement], ...] = ()  # each after the number of consecutive messages that share it


def key_records(keys: list[tuple[bytes, int] | None], first: int, sizes: list[int]) -> bytes:
    """For messages from that position on. Neighbours with one key share a record."""
    records, at = [], 0
    for key, same in groupby(keys):
        count = len([*same])
        if key:
            records.append(RECORD.pack(*key, first + at, count, sum(sizes[at : at + count])))
        at += count
    return b"".join(records)


def counted(placements: list[Placement]) -> tuple[tuple[int, Placement], ...]:
    return tuple([(len([*same]), placement) for placement, same in groupby(placements)])


@attrs.define
class Share:
    """What one channel gets of some batches. Plain ready messages are spans, so they take no memory each."""

    spans: list[Span] = attrs.Factory(list)
    bytes: int = 0  # of those
    entries: list[int] = attrs.Factory(list)


def shares(batches: Iterable[LoadedBatch], epoch: int) -> dict[str, Share]:
    """By channel. The entries' times count from `epoch`, in wall-clock ms."""
    result: defaultdict[str, Share] = defaultdict(Share)
    for batch in batches:
        start, now = batch.first, batch.loaded_at - epoch
        for count, placement in batch.placements:
            sizes = batch.sizes[start - batch.first : start - batch.first + count]
            for name, standing in placement.items():
                share, time, state = result[name], now, DEAD if standing.state == "dead" else READY
                if standing.state == "deferred":
                    time, state = max(due_ms(standing.due) - epoch, now), DEFERRED
                if state == READY and not standing.attempts:
                    spans.extend(share.spans, start, start + count)
                    share.bytes += sum(sizes)
                else:
                    for position, size in enumerate(sizes, start):
                        share.entries.append(pack(time, position, size, standing.attempts, state))
            start += count
    return result


def reservation(batches: list[LoadedBatch], channels: Iterable[str]) -> Reserved:
    """It keeps a seek from giving consecutive batches to a channel that was given none of them."""
    owner, *sharers = sorted(channels)
    size = sum(sum(batch.sizes) for batch in batches)
    return Reserved(batches[0].first, batches[-1].end, size, owner, tuple(sharers))


def recover(topic: SavedTopic, batches: list[LoadedBatch]) -> Changes:
    """Put batches that no checkpoint knew of in their channels' rows. Returns the pages that this changes."""
    changes: Changes = {}
    for batch in batches:
        given = shares([batch], 0)
        rows.reserve(topic.row.reserved, reservation([batch], given))
        for name in given.keys() & topic.channels.keys():
            share, row, pages = given[name], topic.channels[name].row, topic.channels[name].pages
            for span in share.spans:
                spans.extend(row.backlog[0].spans, *span)
                row.replayed_at = batch.loaded_at
            row.backlog[0].bytes += share.bytes
            for number, some in groupby(share.entries, lambda entry: position_of(entry) // PAGE_SIZE):
                if number not in pages and topic.row.children is not None:
                    topic.row.children += 1
                page = [*(pages[number].entries() if number in pages else ()), *some]
                pages[number] = SavedPage(entries.to_bytes(page), 0)
                changes[rows.key(topic.number, name, number)] = Page(page)
    return changes
