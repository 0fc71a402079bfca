"""Writing a data folder out in nsqd's format."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

from trio_nsqd.disk.folder import sync_path
from trio_nsqd.log.log import Log
from trio_nsqd.log.store import Store, StoredTopic
from trio_nsqd.model import entries, spans
from trio_nsqd.model.lanes import Lanes
from trio_nsqd.model.rows import ChannelRow, TopicRow
from trio_nsqd.model.run import Run
from trio_nsqd.offline import nsqd_format
from trio_nsqd.offline.nsqd_format import Message, QueueWriter
from trio_nsqd.options import StartupError
from trio_nsqd.protocol.frames import HEAD_SIZE, MESSAGE_HEAD

_READ_AHEAD = 1 << 20
NSQD_MAX_MESSAGE = 1 << 20


class Export:
    """`tally` counts messages: "written", and of those "delayed", "dead" and "large"; "damaged"; and
    the topics and channels with "settings" or "keys".
    """

    def __init__(self, store: Store, out: Path, progress: Callable[[int], None]) -> None:
        self.tally: Counter[str] = Counter()
        self._store, self._out, self._progress = store, out, progress
        self._now = time.time_ns() // 1_000_000

    async def run(self) -> None:
        out = self._out
        out.mkdir(0o700, parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise StartupError(f"{out} is not empty")
        topics = [await self._topic(topic) for topic in self._store.take_topics()]
        for path in out.iterdir():
            sync_path(path)
        # Last, so that nsqd does not take an export that was cut short for a whole one.
        nsqd_format.append(out / nsqd_format.METADATA, msgspec.json.encode(nsqd_format.Metadata(topics)))
        sync_path(out / nsqd_format.METADATA)
        sync_path(out)

    async def _topic(self, stored: StoredTopic) -> nsqd_format.Topic:
        topic, logs = stored.saved, stored.logs
        name = topic.row.name
        self.tally["keys"] += bool(topic.keys)
        await self._queue(name, logs, topic.row, [])
        for channel, saved in topic.channels.items():
            await self._queue(f"{name}:{channel}", logs, saved.row, saved.entries())
        channels = [nsqd_format.Channel(channel, saved.row.paused) for channel, saved in topic.channels.items()]
        return nsqd_format.Topic(name, topic.row.paused, channels)

    async def _queue(self, name: str, logs: Lanes[Log], row: TopicRow | ChannelRow, held: Iterable[int]) -> None:
        writer = QueueWriter(self._out, name)
        self.tally["settings"] += bool(row.settings)
        attempts = {}
        for entry in held:
            state = entries.state_of(entry)
            # With a dead letter's attempts, go-nsq and pynsq would discard it unread.
            attempts[entries.position_of(entry)] = 0 if state == entries.DEAD else entries.attempts_of(entry)
            self.tally["dead"] += state == entries.DEAD
            self.tally["delayed"] += state == entries.DEFERRED and entries.time_of(entry) > self._now
        for start, end in [*spans.of_positions(attempts), *(span for lane in row.backlog for span in lane.spans)]:
            while start < end:
                run = await logs.at(start).read(start, min(_READ_AHEAD, (end - start) << 10))
                positions = range(start, min(end, run.end))
                if isinstance(run, Run):
                    writer.write(self._messages(run, positions, attempts))
                    self._progress(len(positions))
                self.tally["written" if isinstance(run, Run) else "damaged"] += len(positions)
                start = positions.stop
        writer.finish()

    def _messages(self, run: Run, positions: range, attempts: dict[int, int]) -> Iterator[Message]:
        for position in positions:
            frame = run.frames(position, position + 1)
            _, _, timestamp, _, id = MESSAGE_HEAD.unpack_from(frame)
            self.tally["large"] += len(frame) - HEAD_SIZE > NSQD_MAX_MESSAGE
            if run.dues and position not in attempts:
                self.tally["delayed"] += run.dues[position - run.first] > self._now
            yield timestamp, attempts.get(position, 0), id, bytes(frame[HEAD_SIZE:])
