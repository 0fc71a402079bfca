"""Bringing a topic's stored keys into step with the journal, so that no crash keeps a key or its message alone."""

from trio_nsqd.log.loaded import LoadedBatch
from trio_nsqd.model import keys, rows, spans
from trio_nsqd.model.rows import Changes, LogRow, SavedTopic


def recover(topic: SavedTopic, log: LogRow, batches: list[LoadedBatch]) -> Changes:
    """`batches` are all that the journal has of that log. Returns the pages that this changes."""
    pages = topic.keys
    changed = keys.paginate(b"".join([batch.keys for batch in batches if batch.keys and batch.first >= log.end]))
    before = len(pages)
    pages |= changed
    # Under --ack=write a checkpoint can be ahead of the journal. A key that lost its message must not refuse a retry.
    for lost in spans.subtract([(log.stored or 0, log.end)], [(b.first, b.end) for b in batches]) if pages else ():
        changed |= (left := keys.without(pages, *lost))
        pages |= left
        for number in [number for number, page in left.items() if not page]:
            del pages[number]
    if topic.row.children is not None:
        topic.row.children += len(pages) - before
    return {rows.key(topic.number, rows.KEYS, number): page or None for number, page in changed.items()}
