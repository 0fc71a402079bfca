"""Connects the clients of a workload and hands them to generator.c, which makes the load and checks it."""

import ctypes
import socket
import struct
from ctypes import POINTER, Structure, c_bool, c_char, c_char_p, c_double, c_int, c_long, c_void_p
from functools import cache

from . import clients, traffic
from .native import compile_library

VERBS = ["PUB", "MPUB", "DPUB", "/pub", "/mpub", "XADD"]
LEAD = 8000  # how far producers may be ahead of a channel; nsqd's queues spill to disk at 10,000
SECRET = b"bench"
_Codec = ctypes.CFUNCTYPE(None, c_void_p, c_long, c_void_p)


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class _Plan(Structure):
    _fields_ = (
        *_fields(c_char_p, "text headers"),
        *_fields(c_long, "text_size least most verb"),
        ("batches", c_long * 3),
        *_fields(c_long, "window delay_ms requeue topics lead"),
    )


class Outcome(Structure):
    _fields_ = (*_fields(c_double, "seconds cpu_seconds p99_ms"), *_fields(c_long, "published delivered finished"))


@cache
def _library():
    library = compile_library("generator.c", "-lssl")
    library.adopt.restype = c_void_p
    library.adopt.argtypes = c_int, c_bool, _Codec, _Codec
    library.append.argtypes = library.converse.argtypes = c_void_p, c_char_p, c_long
    library.add_producer.argtypes = (c_void_p,)
    library.add_consumer.argtypes = c_void_p, c_long, c_long
    library.set_ready.argtypes = (c_long,)
    library.run.argtypes = c_double, c_long, c_double, c_double, POINTER(Outcome)
    return library


def _codec(transform):
    def call(data, size, buffer):
        result = transform(ctypes.string_at(data, size))
        _library().append(buffer, result, len(result))

    return _Codec(call)


class Generator:
    """The load of one workload on one server. Only one can exist at a time."""

    def __init__(self, work, server):
        self._work, self._server, self._library = work, server, _library()
        self._verb = server.verb or work.verb
        self._sockets, self._codecs = [], []  # C holds their descriptors and addresses
        headers = b"Host: 127.0.0.1\r\nUser-Agent: bench\r\n" + b"Authorization: Bearer %b\r\n" % SECRET * work.auth
        text, verb, batches = traffic.text(), VERBS.index(self._verb), (work.batches * 3)[:3]
        shape = work.window, work.delay_ms, work.requeue, work.topics, LEAD
        self._plan = _Plan(text, headers, len(text), *work.sizes, verb, batches, *shape)

    def __enter__(self):
        self._library.begin(ctypes.byref(self._plan))
        return self

    def __exit__(self, *_):
        self._library.end()
        for sock in self._sockets:
            sock.close()

    def add_producers(self):
        for _ in range(self._work.producers):
            self._library.add_producer(self._connect(http=self._verb.startswith("/")))

    def add_consumers(self, each, ephemeral=False):
        """They take nothing until `set_ready`."""
        for topic in range(self._work.topics):
            for channel in range(self._work.channels):
                for _ in range(each):
                    client = self._connect(b"SUB t%d c%d%b\n" % (topic, channel, b"#ephemeral" * ephemeral))
                    self._library.add_consumer(client, topic, channel)

    def set_ready(self, count):
        self._library.set_ready(count)

    def run(self, seconds=0, *, limit=2**31, rate=0):
        """Publish for that long, then wait until all is acknowledged and has reached every channel with a consumer."""
        outcome = self._run(seconds, limit, rate, seconds + 60)
        if not outcome.finished:
            raise RuntimeError("after a minute, messages were still unacknowledged or had not arrived")
        return outcome

    def drain(self, seconds):
        """Consume for at most that long."""
        return self._run(0, 0, 0, seconds)

    def _run(self, *arguments):
        self._library.run(*arguments, outcome := Outcome())
        self._check()
        return outcome

    def _check(self):
        if failure := (c_char * 300).in_dll(self._library, "failure").value:
            raise RuntimeError(failure.decode(errors="replace"))

    def _connect(self, *commands, http=False):
        sock = clients.connect(self._server.http if http else self._server.tcp)
        self._sockets.append(sock)
        if http or self._verb == "XADD":
            return self._adopt(sock, "")
        transport = self._work.transport
        clients.identify(sock, transport)
        client = self._adopt(sock, transport)
        upgraded, login = [b""] * bool(transport), [b"AUTH\n" + traffic.sized(SECRET)] * self._work.auth
        for command in (*upgraded, *login, *commands):
            self._library.converse(client, command, len(command))
        self._check()
        return client

    def _adopt(self, sock, transport):
        sock.setblocking(True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 30, 0))
        codecs = _Codec(), _Codec()
        if compression := clients.Compression.named(transport):
            codecs = _codec(compression.encode), _codec(compression.decode)
            self._codecs.append(codecs)
        return self._library.adopt(sock.fileno(), transport == "tls", *codecs)
