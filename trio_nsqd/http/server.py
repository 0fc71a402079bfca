"""One HTTP connection's life."""

import math
from collections import deque

import trio

from trio_nsqd.budget import Claim
from trio_nsqd.http import routes
from trio_nsqd.http.messages import HttpError, Request, Response
from trio_nsqd.http.reader import RequestReader
from trio_nsqd.logger import logger
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.poller import Wait
from trio_nsqd.net.stream import PromptStream
from trio_nsqd.net.wire import Wire
from trio_nsqd.node import Node
from trio_nsqd.wakeup import Wakeup

REQUEST_TIMEOUT = 60.0  # to send a whole request, or to read a response
IDLE_TIMEOUT = 120.0  # longer than Go's clients keep a connection, so that they are the ones to close it
_MOST_UNANSWERED = 500
_SEND_SIZE = 128 << 10


async def serve_http(node: Node, stream: PromptStream, peer: Peer, *, secure: bool = False) -> None:
    """Serve one client, and close `stream`. Whatever goes wrong outside the broker ends this connection alone."""
    try:
        with node.timeouts.move_on_after(REQUEST_TIMEOUT) as scope, node.fuse:
            wire = Wire(stream)
            if secure and node.tls:
                await wire.accept_tls(node.tls, peer, node.timeouts)
            await _Connection(node, wire, peer, scope).run()
    except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
        logger.debug("client %s: %s", peer, error)
    except Exception:
        node.report_bug(peer)
    finally:
        await node.close(stream)


class _Connection:
    """A plain publish is staged by `_receive` and answered by its commit, and wakes no task. All else does."""

    def __init__(self, node: Node, wire: Wire, peer: Peer, scope: trio.CancelScope) -> None:
        self._node, self._wire, self._peer, self._scope = node, wire, peer, scope
        self._clock, self._budget, self._fuse, self._timeouts = node.clock, node.budget, node.fuse, node.timeouts
        self._reader = RequestReader(node.options, peer, wire.tls)
        self._claim = Claim(node.budget, self._evict)
        self._unanswered: deque[tuple[Request, Response]] = deque()
        self._parked: trio.CancelScope | None = None  # while the task leaves the sending to commits
        self._committed = Wakeup()
        self._watcher = self._on_commit
        self._closing = False

    async def run(self) -> None:
        reader, wire = self._reader, self._wire
        try:
            while True:
                with trio.CancelScope() as self._parked:
                    ended = not await wire.serve(self._node.inlet, self._receive)
                ended, self._parked = not self._parked.cancelled_caught and ended, None
                await self._catch_up()
                if reader.error and not self._closing:
                    await wire.send(reader.error.response.encode(None))
                if ended or self._closing or reader.error:
                    return await wire.linger() if reader.error or reader.mid_request or reader.requests else None
        finally:
            self._parked = None
            self._unanswered.clear()
            self._claim.hold(0)
            reader.release()
            wire.release()

    def _allow(self, seconds: float) -> None:
        self._timeouts.move(self._scope, self._clock.now.seconds + seconds)

    async def _untimed(self, wait: Wait) -> None:
        """Wait for memory or the disk. The client's time stands still."""
        left = self._timeouts.left(self._scope)
        self._timeouts.move(self._scope, math.inf)
        await wait()
        self._timeouts.move(self._scope, trio.current_time() + left)

    def _evict(self) -> None:
        logger.warning(
            "client %s: dropped, having stalled in a large request or reply while memory was short", self._peer
        )
        self._scope.cancel()

    def _receive(self, data: bytes) -> Wait | None:
        reader = self._reader
        requests, continuing = reader.requests, reader.mid_request
        reader.feed(data)
        if requests:
            continuing = False
            self._allow(IDLE_TIMEOUT)
        try:
            while requests and requests[0].keep_alive and (response := routes.respond_nowait(self._node, requests[0])):
                self._expect(requests.popleft(), response)
        except Exception as error:
            self._fuse.check(error)
            raise
        if reader.mid_request or self._claim.size:
            if reader.mid_request and not continuing:
                self._allow(REQUEST_TIMEOUT)
            self._claim.hold(reader.buffered)
        needs_task = requests or reader.error or reader.expects_continue or len(self._unanswered) > _MOST_UNANSWERED
        return (
            self._catch_up
            if needs_task or (self._budget.exhausted and (self._unanswered or self._claim.size))
            else None
        )

    def _expect(self, request: Request, response: Response) -> None:
        request.body = b""  # a publish is the committer's to keep now
        self._unanswered.append((request, response))
        if response.commit:
            response.commit.watch(self._watcher)
        else:
            self._on_commit()

    def _on_commit(self) -> None:
        if not self._parked:
            self._committed.ring()
        elif (replies := self._take_replies()) and not self._wire.send_nowait(replies):
            self._parked.cancel()

    def _take_replies(self) -> bytes:
        """Those that are due, in order."""
        unanswered, parts = self._unanswered, []
        while unanswered and (not (commit := unanswered[0][1].commit) or commit.done):
            request, response = unanswered.popleft()
            if commit and commit.error:
                response = HttpError(500, "PUB_FAILED", commit.error).response
            parts.append(response.encode(request))
        return b"".join(parts)

    async def _catch_up(self) -> None:
        """Answer every whole request. Pipelined publishes share a commit; any other request waits for them."""
        reader = self._reader
        while reader.requests and not self._closing:
            request = reader.requests.popleft()
            self._closing = not request.keep_alive
            if request.path not in ("/pub", "/mpub") or self._budget.exhausted:
                await self._send_replies()
                await trio.lowlevel.checkpoint()
            if size := routes.expected_size(self._node, request):
                self._claim.hold(0)
                await self._untimed(self._claim.wait)
            self._claim.reserve(size + len(request.body))
            self._expect(request, await routes.respond(self._node, request))
            del request
        await self._send_replies()
        self._claim.hold(reader.buffered)
        if self._claim.size and self._claim.must_wait:
            await self._untimed(self._claim.wait)
        if reader.take_continue():
            await self._wire.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def _send_replies(self) -> None:
        await self._wire.flush()
        while self._unanswered:
            if not (replies := memoryview(self._take_replies())):
                self._claim.reserve(0)  # the committer counts those bodies now
                await self._untimed(self._committed.wait)
            for at in range(0, len(replies), _SEND_SIZE):
                self._claim.hold(len(replies), progress=True)
                await self._wire.send(replies[at : at + _SEND_SIZE])
