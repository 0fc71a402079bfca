"""Clients that a scenario can script, for the figures that do not depend on the generator's speed."""

import json
import random
import select
import socket
import struct
import time

from trio_nsqd.net.deflate import Deflate
from trio_nsqd.net.snappy import Snappy

from .traffic import NUMBER_SIZE, sized

OK = b"\0\0\0\x06\0\0\0\0OK"
HEARTBEAT = b"\0\0\0\x0f\0\0\0\0_heartbeat_"
_frame = struct.Struct(">II").unpack_from
_buffer = memoryview(bytearray(1 << 20))


def connect(port):
    sock = socket.create_connection(("127.0.0.1", port), 60)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _lost():
    raise RuntimeError("the daemon closed a connection")


def _exactly(sock, size):
    data = b""
    while len(data) < size:
        data += sock.recv(size - len(data)) or _lost()
    return data


def identify(sock, transport):
    """Ask for "tls", "snappy", "deflate", "keys" or "". What follows the reply is left unread."""
    feature = {"tls": "tls_v1", "": "feature_negotiation"}.get(transport, transport)
    sock.sendall(b"  V2IDENTIFY\n" + sized(json.dumps({"feature_negotiation": True, feature: True}).encode()))
    features = json.loads(_exactly(sock, int.from_bytes(_exactly(sock, 4)))[4:])
    assert not transport or features[feature], f"{transport} was declined"


class Compression:
    def __init__(self, layer):
        self._layer, self.encode = layer, layer.encode

    @classmethod
    def named(cls, transport):
        """None for a transport that does not compress. Deflate is at its quickest, to spare the generator."""
        return cls(Snappy()) if transport == "snappy" else cls(Deflate(1)) if transport == "deflate" else None

    def decode(self, data):
        self._layer.feed(data)
        return b"".join(iter(self._layer.read, b""))


class Client:
    """A connection that blocks, except within `drive`."""

    def __init__(self, server, transport="", feature=""):
        self.socket, self._compression, self._unsent = connect(server.tcp), Compression.named(transport), bytearray()
        identify(self.socket, transport or feature)
        if transport:
            self.expect(OK)

    def expect(self, marker):
        data = b""
        while marker not in data:
            data += self.receive()

    def receive(self):
        data = _buffer[: self.socket.recv_into(_buffer) or _lost()].tobytes()
        return self._compression.decode(data) if self._compression else data

    def send(self, data):
        self._unsent += self._compression.encode(data) if self._compression else data
        self.flush()

    def flush(self):
        try:
            while self._unsent:
                del self._unsent[: self.socket.send(self._unsent)]
        except BlockingIOError:
            pass

    @property
    def blocked(self):
        return bool(self._unsent)


class Producer(Client):
    """Sends its commands, and keeps `window` of them unanswered."""

    def __init__(self, server, commands, window=1, feature=""):
        super().__init__(server, feature=feature)
        self._commands, self._window = commands, window
        self._sent = self.acknowledged = 0
        self._rest = b""

    @property
    def done(self):
        return self.acknowledged == len(self._commands)

    def start(self):
        commands = self._commands[self._sent : self.acknowledged + self._window]
        self._sent += len(commands)
        self.send(b"".join(commands))

    def readable(self):
        *answers, self._rest = (self._rest + self.receive()).split(OK)
        self.acknowledged += len(answers)
        if b"E_" in self._rest:
            raise RuntimeError(f"a publish failed: {self._rest!r}")
        self.start()


class Tally:
    """Which messages a channel's consumers have been sent, apart from those that they put back at once."""

    def __init__(self, expected):
        self.expected, self.numbers = expected, []

    def verify(self):
        if sorted(int(number, 16) for number in self.numbers) != list(range(self.expected)):
            raise RuntimeError(f"{len(set(self.numbers))} different messages arrived of {self.expected}")


def finish(message_id):
    return b"FIN %b\n" % message_id


class Consumer(Client):
    """Sends what `answer` makes of each message's ID, in a random order. With `requeue`, first attempts go back."""

    def __init__(self, server, topic, channel, tally, ready, transport="", requeue=False, answer=finish):
        super().__init__(server, transport)
        self.send(f"SUB {topic} {channel}\n".encode())
        self.expect(OK)
        self._tally, self._ready, self._requeue, self._answer = tally, ready, requeue, answer
        self._rest = b""

    @property
    def done(self):
        return len(self._tally.numbers) >= self._tally.expected

    def start(self):
        self.send(b"RDY %d\n" % self._ready)

    def readable(self):
        data, answers, at = self._rest + self.receive(), [], 0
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
                answers.append(self._answer(data[at + 18 : at + 34]))
                self._tally.numbers.append(data[at + 34 : at + 34 + NUMBER_SIZE])
            at += 4 + size
        self._rest = data[at:]
        random.shuffle(answers)
        self.send(b"".join(answers))


def drive(clients, seconds=None):
    """Run until every client is done, or for `seconds` if that comes first. Returns the seconds taken."""
    by_fd = {client.socket.fileno(): client for client in clients}
    started, waiting = time.perf_counter(), list(clients)
    with select.epoll() as poller:
        for client in clients:
            client.socket.setblocking(False)
            poller.register(client.socket, select.EPOLLIN | select.EPOLLOUT)
            client.start()
        while waiting and time.perf_counter() < started + (seconds or 180):
            for fd, events in poller.poll(0.05):
                client = by_fd[fd]
                if events & ~select.EPOLLOUT:
                    client.readable()
                client.flush()
                poller.modify(fd, select.EPOLLIN | select.EPOLLOUT * client.blocked)
            while waiting and waiting[-1].done and not waiting[-1].blocked:
                waiting.pop()
    if waiting and not seconds:
        raise RuntimeError("the clients did not finish in three minutes")
    for client in clients:
        client.socket.settimeout(60)
    return time.perf_counter() - started


def close(clients):
    for client in clients:
        client.socket.close()
