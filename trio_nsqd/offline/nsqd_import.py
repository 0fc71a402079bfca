"""Taking over nsqd's data.

The new topics count as deleted until one checkpoint stores them all, together with the list of files
they came from. Only then are those files moved aside. So a kill at any point loses and doubles nothing.
"""

import errno
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from trio_nsqd.disk.folder import SUBFOLDER, sync_path
from trio_nsqd.log.batch import Batch
from trio_nsqd.log.block import BLOCK_SIZE
from trio_nsqd.log.journal import FILE_SIZE
from trio_nsqd.log.log import Log
from trio_nsqd.log.spiller import spill
from trio_nsqd.log.store import Store, StoredTopic
from trio_nsqd.logger import logger
from trio_nsqd.model import entries, spans
from trio_nsqd.model.rows import PAGE_SIZE, Reserved, SavedChannel, SavedPage, SpansRow
from trio_nsqd.offline import nsqd_format
from trio_nsqd.offline.nsqd_format import Message
from trio_nsqd.options import StartupError
from trio_nsqd.protocol import frames, names

ORIGINALS = "nsqd-originals"


async def import_nsqd(store: Store, folder: Path, progress: Callable[[str], None]) -> None:
    """Import what nsqd left in `folder`, if anything."""
    run = store.disk.run
    try:
        files = await run(partial(nsqd_format.list_files, folder))
        unknown = {name: size for name, size in files.items() if (store.imported or {}).get(name) != size}
        if unknown and (store.has_topics or store.imported is not None):
            _refuse_queues(folder, unknown)
        elif unknown:
            await _Import(store, folder, files, progress).run()
        if store.imported:
            await run(partial(_set_aside, folder, [name for name in store.imported if name in files]))
            logger.info(
                "nsqd's files are now in %s; delete that folder when you no longer want it",
                folder / ORIGINALS,
            )
            await store.note_import({}, {})
    except OSError as error:
        raise StartupError(f"cannot import nsqd's data from {folder}: {error}. None of it was lost") from None


def _refuse_queues(folder: Path, files: dict[str, int]) -> None:
    """Files with no message in them are harmless: nsqd was started and stopped there."""
    matches = filter(None, (nsqd_format.FILE_NAME.fullmatch(name) for name, size in files.items() if size))
    if queues := sorted(match[0] for match in matches if match["number"]):
        raise StartupError(
            f"{folder} holds both trio-nsqd's data ({folder / SUBFOLDER}) and nsqd queues that were not "
            f"imported ({', '.join(queues[:3])}{', ...' * (len(queues) > 3)}). Move nsqd.dat and *.diskqueue.* "
            "to a folder of their own, and drain that with a second daemon"
        )


def _set_aside(folder: Path, files: list[str]) -> None:
    originals = folder / ORIGINALS
    originals.mkdir(0o700, exist_ok=True)
    for name in files:
        target = originals / name
        while target.exists():  # from an import into a data folder that has since been removed
            target = target.with_name(target.name + "~")
        (folder / name).rename(target)
    sync_path(originals)
    sync_path(folder)


def _batches(messages: Iterable[Message]) -> Iterator[list[Message]]:
    batch, size = [], 0
    for message in messages:
        batch.append(message)
        size += frames.HEAD_SIZE + len(message[3])
        if size >= BLOCK_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Import:
    def __init__(self, store: Store, folder: Path, files: dict[str, int], progress: Callable[[str], None]) -> None:
        self._store, self._folder, self._files, self._progress = store, folder, files, progress
        self._disk, self._segment_files = store.disk, store.files
        self._topics: dict[str, StoredTopic] = {}
        self._numbers: defaultdict[str, list[int]] = defaultdict(list)  # of each queue's files
        self._count = self._bytes = 0
        self._reported = 0.0

    async def run(self) -> None:
        store = self._store
        self._survey(await self._disk.run(partial(nsqd_format.read_metadata, self._folder)))
        for topic in self._topics.values():
            store.mark_deleted(topic.saved.number)
        await store.save({}, store.begin_checkpoint())
        for topic in self._topics.values():
            # The topic's own queue is newest, and must lie past all that its channels were given.
            for channel in [*topic.saved.channels, None]:
                await self._copy(topic, channel)
            await self._spill(topic.logs.immediate)
        await store.add_imported([*self._topics.values()], self._files)
        logger.info("imported %d messages in %d topics from nsqd", self._count, len(self._topics))

    def _survey(self, metadata: nsqd_format.Metadata) -> None:
        for topic in metadata.topics:
            self._add(topic.name, topic.paused)
            for channel in topic.channels:
                self._add(f"{topic.name}:{channel.name}", channel.paused)
        # A crash can leave queues that the metadata never heard of.
        for match in filter(None, map(nsqd_format.FILE_NAME.fullmatch, sorted(self._files))):
            if match["bad"]:
                logger.warning("%s is not imported: nsqd had set it aside as damaged", match[0])
            elif match["number"]:
                self._numbers[match["queue"]].append(int(match["number"]))
                self._add(match["queue"], False)

    def _add(self, queue: str, paused: bool) -> None:
        name, *channels = parts = queue.split(":", 1)
        if not all(names.is_valid(part) and not names.is_ephemeral(part) for part in parts):
            logger.warning("%s is not imported: it is ephemeral, or its name is not valid", queue)
            return
        if name not in self._topics:
            self._topics[name] = self._store.new_topic(name)
        topic = self._topics[name].saved
        row = topic.channels.setdefault(channels[0], SavedChannel()).row if channels else topic.row
        row.paused |= paused

    async def _copy(self, stored: StoredTopic, channel: str | None) -> None:
        """Append one queue to its topic's log, as a range that is that queue's alone."""
        topic, log = stored.saved, stored.logs.immediate
        queue = f"{topic.row.name}:{channel}" if channel else topic.row.name
        start, bytes_before = log.end, log.bytes
        backlog, pages = SpansRow(), defaultdict(list)
        now = time.time_ns() // 1_000_000
        latest, ordered = 0, True
        batches = _batches(nsqd_format.read_queue(self._folder, queue, self._numbers[queue]))
        while batch := await self._disk.run(partial(next, batches, None)):
            for position, (timestamp, attempts, _, body) in enumerate(batch, log.end):
                latest, ordered = max(latest, timestamp), ordered and timestamp >= latest
                if attempts and channel:
                    entry = entries.pack(now, position, len(body), min(attempts, frames.MAX_ATTEMPTS), entries.READY)
                    pages[position // PAGE_SIZE].append(entry)
                else:
                    spans.extend(backlog.spans, position, position + 1)
                    backlog.bytes += len(body)
            await self._append(log, batch)
            self._report(queue)
        if log.end > start:
            log.end_era(latest, ordered)
        if channel is None:
            topic.row.backlog[0] = backlog
            return
        saved = topic.channels[channel]
        saved.row.backlog[0] = backlog
        saved.pages = {number: SavedPage(entries.to_bytes(page), 0) for number, page in pages.items()}
        if log.end > start:
            topic.row.reserved.append(Reserved(start, log.end, log.bytes - bytes_before, channel))

    async def _append(self, log: Log, batch: list[Message]) -> None:
        first_id, sizes = log.take_ids(len(batch)), [len(body) for *_, body in batch]
        data = b"".join(frames.message(body, id, time) for id, (time, _, _, body) in enumerate(batch, first_id))
        log.append(Batch(log.topic, log.name, log.end, first_id, log.bytes, 0, sizes, [], data))
        self._count += len(batch)
        self._bytes += len(data)
        if log.tail_bytes >= min(FILE_SIZE, self._segment_files.largest):
            await self._spill(log)

    async def _spill(self, log: Log) -> None:
        """No journal is needed: until the import's checkpoint, nsqd's files are the truth."""
        if failed := await spill(self._segment_files, {log: log.cut()}):
            raise OSError(errno.EIO, failed[log])

    def _report(self, queue: str) -> None:
        if time.monotonic() > self._reported + 1:
            self._reported = time.monotonic()
            percent = min(100 * self._bytes // sum(self._files.values()), 99)
            status = f"Importing nsqd's data: {percent}%, {self._count} messages, now {queue}"
            logger.info("%s", status)
            self._progress(status)
