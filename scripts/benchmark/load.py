"""The load generator: one process, one epoll loop, and numpy wherever messages come in bulk."""

import json
import select
import socket
import ssl
import struct
import time
from collections import deque

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trio_nsqd.net.deflate import Deflate
from trio_nsqd.net.snappy import Snappy
from trio_nsqd.net.tls import Tls

from .traffic import NUMBER_SIZE, sized

OK = b"\0\0\0\x06\0\0\0\0OK"
HEARTBEAT = b"\0\0\0\x0f\0\0\0\0_heartbeat_"
SECRET = b"bench"
_frame = struct.Struct(">II").unpack_from
_rng = np.random.default_rng(1)
_buffer = memoryview(bytearray(1 << 20))


def compressor(transport):
    return {"snappy": Snappy, "deflate": lambda: Deflate(6)}.get(transport, lambda: None)()


class Client:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), 30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.layer = self.poller = None
        self._unsent = b""

    def greet(self, transport="", auth=False):
        """Blocking, and before the clock starts."""
        asked = {"feature_negotiation": True, "tls_v1" if transport == "tls" else transport or "plain": True}
        self.socket.sendall(b"  V2IDENTIFY\n" + sized(json.dumps(asked).encode()))
        features = json.loads(self._exactly(int.from_bytes(self._exactly(4)))[4:])
        if transport:
            assert features["tls_v1" if transport == "tls" else transport], f"{transport} was declined"
            self.layer = self._handshake() if transport == "tls" else compressor(transport)
            self.expect(OK)
        if auth:
            self.send(b"AUTH\n" + sized(SECRET))
            self.expect(b"permission_count")

    def _exactly(self, size):
        data = b""
        while len(data) < size:
            data += self.socket.recv(size - len(data)) or self._lost()
        return data

    def _handshake(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        tls = Tls(context, "localhost")
        while not tls.handshake():
            self.socket.sendall(tls.encode(b""))
            tls.feed(self.socket.recv(1 << 16) or self._lost())
        self.socket.sendall(tls.encode(b""))
        return tls

    def _lost(self):
        raise RuntimeError("the daemon closed a connection")

    def expect(self, marker):
        data = b""
        while marker not in data:
            data += self.receive()

    def receive(self):
        data = _buffer[: self.socket.recv_into(_buffer) or self._lost()].tobytes()
        if self.layer:
            self.layer.feed(data)
            return b"".join(iter(self.layer.read, b""))
        return data

    def send(self, data, encoded=False):
        if self.layer and not encoded:
            data = self.layer.encode(data)
        if self._unsent:
            self._unsent += data
            return
        try:
            sent = self.socket.send(data)
        except BlockingIOError:
            sent = 0
        if sent < len(data):
            self._unsent = bytearray(data[sent:])
            self.poller.modify(self.socket, select.EPOLLIN | select.EPOLLOUT)

    def writable(self):
        del self._unsent[: self.socket.send(self._unsent)]
        if not self._unsent:
            self.poller.modify(self.socket, select.EPOLLIN)


class Producer(Client):
    """Keeps `window` commands unanswered. With compression, `commands` are compressed already."""

    def __init__(self, server, commands, window=1, transport="", auth=False):
        http = commands[0].startswith(b"POST") and not transport
        super().__init__(server.http if http else server.tcp)
        if not http:
            self.greet(transport, auth)
        self._ok, self._http = (b"\r\n\r\nOK" if http else OK), http
        self._commands, self._window, self._compressed = commands, window, transport in ("snappy", "deflate")
        self.sent = self.acknowledged = 0
        self._rest = b""

    @property
    def done(self):
        return self.acknowledged == len(self._commands)

    def start(self):
        self.send_up_to(self.acknowledged + self._window)

    def send_up_to(self, limit):
        if commands := self._commands[self.sent : limit]:
            self.sent += len(commands)
            self.send(b"".join(commands), self._compressed)

    def readable(self):
        *answers, self._rest = (self._rest + self.receive()).split(self._ok)
        self.acknowledged += len(answers)
        if self._rest and (b'"message"' if self._http else b"E_") in self._rest:
            raise RuntimeError(f"a publish failed: {self._rest!r}")
        self.start()


class Tally:
    """Which messages a channel's consumers have finished."""

    def __init__(self, expected):
        self.expected, self.count, self.numbers = expected, 0, []

    def in_order(self):
        return np.frombuffer(bytes.fromhex(b"".join(self.numbers).decode()), ">u4")

    def verify(self):
        numbers = self.in_order()
        if not np.array_equal(np.sort(numbers), np.arange(self.expected)):
            raise RuntimeError(f"{len(np.unique(numbers))} different messages arrived of {self.expected}")


def _lines(verb, ids, ending):
    lines = np.empty((len(ids), len(verb) + 16 + len(ending)), np.uint8)
    lines[:] = np.frombuffer(verb + bytes(16) + ending, np.uint8)
    lines[:, len(verb) : len(verb) + 16] = ids
    return lines.tobytes()


class Consumer(Client):
    """Answers all that each read brings, in a random order: at once, or `lag` seconds later."""

    def __init__(self, server, topic, channel, tally, ready, transport="", auth=False, requeue=False, lag=0):
        super().__init__(server.tcp)
        self.greet(transport, auth)
        self.send(f"SUB {topic} {channel}\n".encode())
        self.expect(OK)
        self._tally, self._ready, self._requeue, self.lag = tally, ready, requeue, lag
        self._rest = b""
        self.late = deque()

    @property
    def done(self):
        return self._tally.count >= self._tally.expected

    def start(self):
        self.send(b"RDY %d\n" % self._ready)

    def readable(self):
        data = self._rest + self.receive()
        bulk = len(data) > 8192 and _frame(data)[0] < 1024
        answers, used = (bulk and self._answer_in_bulk(data)) or self._answer_each(data)
        self._rest = data[used:]
        if answers and self.lag:
            self.late.append((time.perf_counter() + self.lag, answers))
        elif answers:
            self.send(answers)

    def _answer_each(self, data):
        answers, at, tally = [], 0, self._tally
        while at + 8 <= len(data):
            size, kind = _frame(data, at)
            if at + 4 + size > len(data):
                break
            if kind == 1:
                raise RuntimeError(f"a consumer got {data[at + 8 : at + 4 + size]!r}")
            if kind == 0:
                answers.append(b"NOP\n")
            elif self._requeue and data[at + 17] == 1:
                answers.append(b"REQ %b 0\n" % data[at + 18 : at + 34])
            else:
                answers.append(b"FIN %b\n" % data[at + 18 : at + 34])
                tally.numbers.append(data[at + 34 : at + 34 + NUMBER_SIZE])
                tally.count += 1
            at += 4 + size
        if len(answers) > 1:
            _rng.shuffle(answers)
        return b"".join(answers), at

    def _answer_in_bulk(self, data):
        """Find frames by their type field. None if what is found does not chain up, as after a heartbeat."""
        array = np.frombuffer(data, np.uint8)
        starts = np.flatnonzero(array[7 : len(data) - 42] == 2)
        heads = sliding_window_view(array, 34 + NUMBER_SIZE)[starts]
        fields = np.ascontiguousarray(heads[:, :8]).view(">u4")
        real = fields[:, 1] == 2
        starts, heads = starts[real], heads[real]
        ends = starts + 4 + fields[real, 0]
        if len(starts) < 2 or starts[0] or not np.array_equal(ends[:-1], starts[1:]):
            return None
        whole = len(starts) - int(ends[-1] > len(data))
        heads, answers = heads[_rng.permutation(whole)], b""
        if self._requeue:
            answers = _lines(b"REQ ", heads[heads[:, 17] == 1, 18:34], b" 0\n")
            heads = heads[heads[:, 17] != 1]
        self._tally.numbers.append(heads[:, 34:].tobytes())
        self._tally.count += len(heads)
        more, used = self._answer_each(data[ends[whole - 1] :])
        return answers + _lines(b"FIN ", heads[:, 18:34], b"\n") + more, ends[whole - 1] + used


def drive(clients, each_turn=None, timeout=180):
    """Run until every client is done. Returns the seconds taken, and the share of them we spent computing."""
    by_fd, lagging = {}, [client for client in clients if getattr(client, "lag", 0)]
    with select.epoll() as poller:
        for client in clients:
            client.socket.setblocking(False)
            client.poller, by_fd[client.socket.fileno()] = poller, client
            poller.register(client.socket, select.EPOLLIN)
        started, cpu, waiting = time.perf_counter(), time.process_time(), list(clients)
        for client in clients:
            client.start()
        while waiting:
            for fd, events in poller.poll(0.001 if each_turn or lagging else 1):
                if events & select.EPOLLOUT:
                    by_fd[fd].writable()
                if events & ~select.EPOLLOUT:
                    by_fd[fd].readable()
            now = time.perf_counter()
            for client in lagging:
                while client.late and client.late[0][0] < now:
                    client.send(client.late.popleft()[1])
            if each_turn:
                each_turn(now - started)
            if now > started + timeout:
                raise RuntimeError("the run did not finish in time")
            while waiting and waiting[-1].done:
                waiting.pop()
        seconds = time.perf_counter() - started
        return seconds, (time.process_time() - cpu) / seconds


def close(clients):
    for client in clients:
        client.socket.close()
