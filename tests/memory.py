"""Memory streams with a socket's non-blocking calls, and a stand-in for epoll, so that tests run production's path."""

import itertools
import math
import operator

import trio

from trio_nsqd.net.stream import RECEIVE_SIZE, PromptStream


class Pipe:
    """One direction. It takes `capacity` bytes ahead of its reader; with 0, only what a waiting reader asks for."""

    def __init__(self, capacity):
        self.data, self.capacity, self.wanted = bytearray(), capacity, 0
        self.ended = self.abandoned = False  # by the writer, and by the reader
        self.on_readable = lambda: None
        self._changed = trio.Event()

    @property
    def room(self):
        return max(self.capacity, self.wanted) - len(self.data)

    @property
    def readable(self):
        return bool(self.data or self.ended)

    def put(self, data):
        """Whether or not there is room."""
        self.data += data
        self.changed()

    def changed(self):
        self._changed.set()
        self._changed = trio.Event()
        if self.readable:
            self.on_readable()

    async def until(self, condition):
        await trio.lowlevel.checkpoint()
        while not condition():
            await self._changed.wait()


class OneAtATime:
    """A block that raises if a second task enters it."""

    def __init__(self, doing):
        self._doing, self._busy = doing, False

    def __enter__(self):
        if self._busy:
            raise trio.BusyResourceError(f"another task is already {self._doing}")
        self._busy = True

    def __exit__(self, *_):
        self._busy = False


class MemoryStream(PromptStream):
    _numbers = itertools.count()

    def __init__(self, incoming, outgoing):
        self.incoming, self.outgoing = incoming, outgoing
        self.shorten = lambda size: size  # how much of a send or a receive to do at once
        self.direct_sends = self.slow_sends = 0  # whole and without waiting, and through `send_all`
        self._number, self._closed = next(self._numbers), False
        self._sending, self._receiving = OneAtATime("sending"), OneAtATime("receiving")

    def fileno(self):
        return self._number

    def _put(self, data):
        pipe = self.outgoing
        size = 0 if pipe.ended or pipe.abandoned else min(len(data), max(pipe.room, 0))
        if size := size and self.shorten(size):
            pipe.put(data[:size])
        return size

    def send_nowait(self, data):
        size = self._put(data)
        self.direct_sends += 0 < size == len(data)
        return size

    def receive_nowait(self, max_bytes):
        pipe = self.incoming
        if not pipe.readable:
            return None
        size = min(max_bytes, len(pipe.data))
        data = bytes(pipe.data[: size and self.shorten(size)])
        del pipe.data[: len(data)]
        pipe.changed()
        return data

    async def _until_writable(self):
        pipe = self.outgoing
        await pipe.until(lambda: pipe.room > 0 or pipe.ended or pipe.abandoned)
        if pipe.ended:
            raise trio.ClosedResourceError
        if pipe.abandoned:
            raise trio.BrokenResourceError

    async def send_all(self, data):
        with self._sending:
            self.slow_sends += 1
            data = memoryview(data)
            if not data and not self.outgoing.ended:
                return await trio.lowlevel.checkpoint()
            await self._until_writable()
            while data := data[self._put(data) :]:
                await self._until_writable()

    async def wait_send_all_might_not_block(self):
        with self._sending:
            await self._until_writable()

    async def receive_some(self, max_bytes=None):
        if (max_bytes := RECEIVE_SIZE if max_bytes is None else operator.index(max_bytes)) < 1:
            raise ValueError("max_bytes must be at least 1")
        with self._receiving:
            pipe = self.incoming
            pipe.wanted = max_bytes
            pipe.changed()
            try:
                await pipe.until(lambda: pipe.readable or self._closed)
            finally:
                pipe.wanted = 0
            if self._closed:
                raise trio.ClosedResourceError
            return self.receive_nowait(max_bytes)

    async def send_eof(self):
        with self._sending:
            await trio.lowlevel.checkpoint()
            if self._closed:
                raise trio.ClosedResourceError
            self.outgoing.ended = True
            self.outgoing.changed()

    async def aclose(self):
        self._closed = self.outgoing.ended = self.incoming.abandoned = True
        self.incoming.changed()
        self.outgoing.changed()
        await trio.lowlevel.checkpoint()


def stream_pair(to_second=math.inf, to_first=math.inf):
    """Two ends, and the capacity of the pipe to each."""
    there, back = Pipe(to_second), Pipe(to_first)
    return MemoryStream(back, there), MemoryStream(there, back)


class MemorySelector:
    """Level-triggered, as epoll is."""

    def __init__(self, busy=False):
        self.is_busy = lambda: busy
        self._pipes, self._armed, self._ready = {}, set(), {}
        self._changed = trio.Event()

    def know(self, stream):
        number, self._pipes[stream.fileno()] = stream.fileno(), stream.incoming
        stream.incoming.on_readable = lambda: self._look(number)

    def _look(self, number):
        if number in self._armed and self._pipes[number].readable:
            self._ready[number] = None
            self._changed.set()

    def add(self, number):
        self._armed.add(number)
        self._look(number)

    def remove(self, number):
        self._armed.remove(number)

    def poll(self, timeout, most):
        ready = [number for number in self._ready if number in self._armed and self._pipes[number].readable]
        self._ready = dict.fromkeys(ready[most:] + ready[:most])
        return [(number, 1) for number in ready[:most]]

    def spin(self, most):
        return []

    async def wait(self):
        self._changed = trio.Event()
        if self.poll(0, len(self._ready)):
            self._changed.set()
        await self._changed.wait()
