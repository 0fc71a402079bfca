"""Taking over nsqd's data.

The new topics count as deleted until one checkpoint stores them all, together with the list of files
they came from. Only then are those files moved aside. So a kill at any point loses and doubles nothing.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import trio

from trio_nsqd.logs import logger
from trio_nsqd.options import StartupError
from trio_nsqd.protocol import frames, names
from trio_nsqd.storage import entries, nsqd_format, rows
from trio_nsqd.storage.folder import SUBFOLDER, sync_path
from trio_nsqd.storage.nsqd_format import Message
from trio_nsqd.storage.rows import Changes, Era, Page, Reserved, SavedChannel, SavedTopic, SpansRow
from trio_nsqd.storage.run import Run
from trio_nsqd.storage.segment import Segment
from trio_nsqd.storage.store import Store

ORIGINALS = "nsqd-originals"
_RECORD_SIZE = 128 << 10


async def import_nsqd(store: Store, folder: Path, progress: Callable[[str], None]) -> None:
    """Import what nsqd left in `folder`, if anything, into `store.saved`."""
    run = store.volume.disk.run
    try:
        files = await run(partial(nsqd_format.list_files, folder))
        unknown = {name: size for name, size in files.items() if (store.imported or {}).get(name) != size}
        if unknown and (store.saved or store.imported is not None):
            _refuse_queues(folder, unknown)
        elif unknown:
            await _Import(store, folder, files, progress).run()
        if store.imported:
            await run(partial(_set_aside, folder, [name for name in store.imported if name in files]))
            logger.info(
                "nsqd's files are now in %s; delete that folder when you no longer want it",
                folder / ORIGINALS,
            )
            store.imported = {}
            await store.save({})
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
        if size >= _RECORD_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Import:
    def __init__(self, store: Store, folder: Path, files: dict[str, int], progress: Callable[[str], None]) -> None:
        self._store, self._folder, self._files, self._progress = store, folder, files, progress
        self._disk = store.volume.disk
        self._topics: dict[str, SavedTopic] = {}
        self._numbers: defaultdict[str, list[int]] = defaultdict(list)  # of each queue's files
        self._changes: Changes = {}
        self._ids = range(0)
        self._count = self._bytes = 0
        self._reported = 0.0

    async def run(self) -> None:
        store = self._store
        self._survey(await self._disk.run(partial(nsqd_format.read_metadata, self._folder)))
        numbers = {topic.number for topic in self._topics.values()}
        store.deleted_topics |= numbers
        await store.save({})
        for topic in self._topics.values():
            # The topic's own queue is newest, and must lie past all that its channels were given.
            for channel in [*topic.channels, None]:
                await self._copy(topic, channel)
            for segment in store.segments[topic.number, 0]:
                await self._disk.run(partial(self._disk.sync, segment.name))
            self._changes[rows.key(topic.number)] = topic.row
        await self._disk.run(self._disk.sync_folder)
        store.deleted_topics -= numbers
        store.imported = self._files
        await store.save(self._changes)
        store.saved |= {topic.number: topic for topic in self._topics.values()}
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
        topic = self._topics[name]
        row = topic.channels.setdefault(channels[0], SavedChannel()).row if channels else topic.row
        row.paused |= paused

    async def _copy(self, topic: SavedTopic, channel: str | None) -> None:
        """Append one queue to its topic's log, as a range that is that queue's alone."""
        log, queue = topic.row.logs[0], f"{topic.row.name}:{channel}" if channel else topic.row.name
        start, bytes_before = log.end, log.bytes
        backlog, pages = SpansRow(), defaultdict(list)
        now = self._store.volume.wall_clock() // 1_000_000
        latest, ordered = 0, True
        batches = _batches(nsqd_format.read_queue(self._folder, queue, self._numbers[queue]))
        while batch := await self._disk.run(partial(next, batches, None)):
            for position, (timestamp, attempts, _, body) in enumerate(batch, log.end):
                latest, ordered = max(latest, timestamp), ordered and timestamp >= latest
                if attempts and channel:
                    entry = entries.pack(now, position, len(body), min(attempts, frames.MAX_ATTEMPTS), entries.READY)
                    pages[position >> entries.PAGE_BITS].append(entry)
                else:
                    joined = backlog.spans and backlog.spans[-1][1] == position
                    backlog.spans.append((backlog.spans.pop()[0] if joined else position, position + 1))
                    backlog.bytes += len(body)
            await self._disk.run(partial(self._append, topic, batch))
            self._report(queue)
            await trio.lowlevel.checkpoint()
        if log.end > start:
            log.eras.append(Era(log.end, latest, ordered))
        if channel is None:
            topic.row.backlog[0] = backlog
            return
        saved = topic.channels[channel]
        saved.row.backlog[0] = backlog
        self._changes[rows.key(topic.number, channel)] = saved.row
        for number, page in pages.items():
            self._changes[rows.key(topic.number, channel, number)] = Page(page)
            saved.pages[number] = rows.encode(Page(page))
        if log.end > start:
            topic.row.reserved.append(Reserved(start, log.end, log.bytes - bytes_before, channel))

    def _append(self, topic: SavedTopic, batch: list[Message]) -> None:
        volume, log, segments = self._store.volume, topic.row.logs[0], self._store.segments[topic.number, 0]
        if not segments or segments[-1].size >= volume.segment_size:
            segments.append(Segment(topic.number, log.end, len(segments)))
            self._disk.create(segments[-1].name)
            self._disk.write(segments[-1].name, 0, [Segment.header(topic.row.name)])
            log.serial = len(segments)
        if len(self._ids) < len(batch):
            self._ids = volume.ids.block(len(batch))
        ids, self._ids = self._ids[: len(batch)], self._ids[len(batch) :]
        data = b"".join(frames.message(m[3], id, m[0]) for m, id in zip(batch, ids, strict=True))
        sizes = [len(message[3]) for message in batch]
        segment = segments[-1]
        chunks, size = segment.encode([Run(log.end, log.end + len(batch), ids[0], log.bytes, sizes, (), data)])
        self._disk.write(segment.name, segment.size, chunks)
        log.end += len(batch)
        log.bytes += sum(sizes)
        segment.end, segment.size = log.end, size
        self._count += len(batch)
        self._bytes += len(data)

    def _report(self, queue: str) -> None:
        if time.monotonic() > self._reported + 1:
            self._reported = time.monotonic()
            percent = min(100 * self._bytes // sum(self._files.values()), 99)
            status = f"Importing nsqd's data: {percent}%, {self._count} messages, now {queue}"
            logger.info("%s", status)
            self._progress(status)
