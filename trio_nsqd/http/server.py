"""One HTTP connection's life."""

import trio

from trio_nsqd.http import routes
from trio_nsqd.http.messages import HttpError, Request, Response
from trio_nsqd.http.reader import RequestReader
from trio_nsqd.logs import logger
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.wire import Wire
from trio_nsqd.node import Node
from trio_nsqd.wakeup import Wakeup

REQUEST_TIMEOUT = 60.0  # to send a whole request, or to read a response
IDLE_TIMEOUT = 120.0  # longer than Go's clients keep a connection, so that they are the ones to close it


async def serve_http(node: Node, stream: trio.abc.Stream, peer: Peer, *, secure: bool = False) -> None:
    """Serve one client, and close `stream`. Whatever goes wrong ends this connection alone."""
    try:
        with trio.move_on_after(REQUEST_TIMEOUT) as scope:
            wire = Wire(stream)
            if secure and node.tls:
                await wire.accept_tls(node.tls, peer)
            reader = RequestReader(node.options, peer, wire.tls)
            try:
                await _Connection(node, wire, reader, scope).run()
            finally:
                reader.release()
                wire.release()
    except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
        logger.debug("client %s: %s", peer, error)
    except Exception:
        logger.exception("client %s: dropped by a bug in trio-nsqd", peer)
    finally:
        await trio.aclose_forcefully(stream)


class _Connection:
    def __init__(self, node: Node, wire: Wire, reader: RequestReader, scope: trio.CancelScope) -> None:
        self._node, self._wire, self._reader, self._scope = node, wire, reader, scope
        self._deadline = scope.deadline
        self._committed = Wakeup()
        self._unsent: list[tuple[Request, Response]] = []

    def _allow(self, seconds: float) -> None:
        deadline = trio.current_time() + seconds
        if abs(deadline - self._deadline) > 1:  # moving a deadline costs more than a small request
            self._scope.deadline = self._deadline = deadline

    async def run(self) -> None:
        reader, wire = self._reader, self._wire
        while data := await wire.receive():
            continuing = reader.mid_request
            reader.feed(data)
            if reader.requests:
                continuing = False
                self._allow(IDLE_TIMEOUT)
                if not await self._answer():
                    return await wire.linger() if reader.mid_request or reader.requests else None
            if reader.error:
                await wire.send(reader.error.response.encode(None))
                return await wire.linger()
            if reader.mid_request and not continuing:
                self._allow(REQUEST_TIMEOUT)
            if reader.unfinished and reader.unfinished.headers.pop(b"expect", b"").lower() == b"100-continue":
                await wire.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def _answer(self) -> bool:
        """Pipelined publishes share a commit; any other request waits for them. False if that was the last."""
        requests, keep_alive = self._reader.requests, True
        while requests and keep_alive:
            request = requests.popleft()
            keep_alive = request.keep_alive
            if self._unsent and not (self._unsent[-1][1].commit and request.path in ("/pub", "/mpub")):
                await self._send()
                await trio.lowlevel.checkpoint()
            self._unsent.append((request, await routes.respond(self._node, request)))
        await self._send()
        return keep_alive

    async def _send(self) -> None:
        parts = []
        for request, response in self._unsent:
            if commit := response.commit:
                if not commit.done:
                    commit.watchers[self._committed.ring] = None
                    await self._committed.wait()
                if commit.error:
                    response = HttpError(500, "PUB_FAILED", commit.error).response
            parts.append(response.encode(request))
        self._unsent.clear()
        if not self._wire.send_nowait(b"".join(parts)):
            await self._wire.flush()
