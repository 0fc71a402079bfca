"""The small TCP client behind `pub` and `tail`."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec
import trio

from trio_nsqd import values
from trio_nsqd.cli.flags import variable
from trio_nsqd.cli.target import TIMEOUT, Target, ToolError, checked
from trio_nsqd.net.stream import SocketStream
from trio_nsqd.net.wire import Wire
from trio_nsqd.protocol import frames
from trio_nsqd.version import VERSION

_SILENCE = 75.0  # two missed heartbeats, and a margin


def sized(body: bytes) -> bytes:
    return len(body).to_bytes(4) + body


class Connection:
    """Protocol V2. `features` is the daemon's reply to IDENTIFY."""

    def __init__(self, wire: Wire) -> None:
        self.features: dict[str, Any] = {}
        self.identity: dict[str, object] = {}
        self.late_fins = 0  # each for a message that timed out, and will come again
        self._wire = wire
        self._data = bytearray()
        self._sending = trio.StrictFIFOLock()
        self._need = 0

    async def send(self, data: bytes) -> None:
        """A failure is left for `receive` to report, since the daemon's reason may be on its way."""
        async with self._sending:
            with suppress(trio.BrokenResourceError):
                await self._wire.send(data)

    async def receive(self) -> tuple[list[bytes], list[bytes]]:
        """The next responses, and the next messages, each as its ID and then its body. Raises an error frame."""
        while True:
            responses, messages = self._take_frames()
            if b"_heartbeat_" in responses:
                responses = [response for response in responses if response != b"_heartbeat_"]
                if not self._sending.locked():
                    await self.send(b"NOP\n")
            if responses or messages:
                return responses, messages
            data = b""
            with trio.move_on_after(_SILENCE), suppress(trio.BrokenResourceError):
                data = await self._wire.receive()
            if not data:
                raise ToolError("the connection to the daemon was lost")
            self._data += data

    def _take_frames(self) -> tuple[list[bytes], list[bytes]]:
        responses: list[bytes] = []
        messages: list[bytes] = []
        if len(self._data) < self._need:
            return responses, messages
        data, at, unpack = bytes(self._data), 0, frames.FRAME.unpack_from
        self._need = 0
        while at + 8 <= len(data):
            size, kind = unpack(data, at)
            end = at + 4 + size
            if kind > frames.MESSAGE:
                raise ToolError("that address does not speak NSQ's TCP protocol; is it the HTTP port?")
            if end > len(data):
                self._need = 4 + size
                break
            if kind == frames.MESSAGE:
                messages.append(data[at + frames.ID_AT : end])
            elif kind == frames.RESPONSE:
                responses.append(data[at + 8 : end])
            elif responses or messages:
                break  # they came before the error, so they count
            elif data.startswith(b"E_FIN_FAILED", at + 8):
                self.late_fins += 1
            else:
                raise ToolError(f"the daemon said: {data[at + 8 : end].decode(errors='replace')}")
            at = end
        del self._data[:at]
        return responses, messages

    async def ask(self, command: bytes) -> bytes:
        await self.send(command)
        return (await self.receive())[0][0]


async def _dial(address: str) -> socket.socket:
    if checked("address", address, values.split_address):
        parts = values.host_and_port(address)
        return await trio.to_thread.run_sync(socket.create_connection, parts, TIMEOUT, abandon_on_cancel=True)
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(address)
    return sock


@asynccontextmanager
async def connect(target: Target, **identify: object) -> AsyncIterator[Connection]:
    address, context = target.nsqd_tcp_address, target.tls_context()
    try:
        stream = SocketStream(await _dial(address))
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ToolError(f"cannot connect to {address} (--nsqd-tcp-address): {reason}") from None
    async with stream:
        wire = Wire(stream)
        connection = Connection(wire)
        hostname = socket.gethostname()
        identify |= {"client_id": hostname, "hostname": hostname, "user_agent": f"trio-nsqd/{VERSION}"}
        connection.identity = dict(identify)
        identify |= {"feature_negotiation": True, "tls_v1": bool(context)}
        try:
            with trio.fail_after(TIMEOUT):
                reply = await connection.ask(frames.MAGIC + b"IDENTIFY\n" + sized(msgspec.json.encode(identify)))
                connection.features = features = msgspec.json.decode(reply)
                if context and not features["tls_v1"]:
                    raise ToolError(f"{address} does not offer TLS")
                if context:
                    await wire.start_tls(context, (values.split_address(address) or ("",))[0] or "localhost")
                    await connection.receive()
                if features["auth_required"] and not target.auth_secret:
                    raise ToolError(f"{address} needs a secret: set --auth-secret or {variable('auth-secret')}")
                if features["auth_required"] and target.auth_secret:
                    await connection.ask(b"AUTH\n" + sized(os.fsencode(target.auth_secret)))
        except (trio.TooSlowError, trio.BrokenResourceError) as error:
            raise ToolError(f"{address}: {str(error) or 'no answer'}") from None
        yield connection
