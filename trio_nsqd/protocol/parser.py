"""Bytes in, commands out."""

import re
import struct
from binascii import unhexlify
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from trio_nsqd.protocol import keys, names
from trio_nsqd.protocol.bodies import Limits, MultiBody, check_size, read_size
from trio_nsqd.protocol.commands import Answer, Command, Publish
from trio_nsqd.protocol.errors import BadAnswer, ClientError, shown
from trio_nsqd.protocol.frames import MAGIC, WORTH_A_VIEW, Bytes

MAX_LINE = 16 << 10
MAX_HANDSHAKE = 64 << 10  # of IDENTIFY or AUTH: megabytes of JSON would stall the event loop, before any auth

_FINS = re.compile(rb"(?:FIN [0-9a-f]{16}\n)++").match
# With its digits made zeros, every FIN looks alike. To compare that is three times as quick as the pattern.
_ZEROED, _ZEROED_FIN = bytes.maketrans(b"123456789abcdef", b"0" * 15), b"FIN %016x\n" % 0
_FIN_SIZE = len(_ZEROED_FIN)
_P, _F = b"PF"
_LONGEST_RECALLED = 100
_TOUCHES = re.compile(rb"(?:TOUCH [0-9a-f]{16}\n)++").match
_REQS = re.compile(rb"REQ [0-9a-f]{16}( [0-9]{1,18}\n)(?:REQ [0-9a-f]{16}\1)*+").match
_OUR_ID = re.compile(rb"[0-9a-f]{16}").fullmatch
_PUBLISHES = (b"PUB", b"MPUB", b"DPUB")
_KEYED = ("KPUB", "KMPUB", "CANCEL")


def parse_name(verb: str, kind: str, param: bytes) -> str:
    name = param.decode("latin-1")
    if not names.is_valid(name):
        raise ClientError(f"E_BAD_{kind.upper()}", f'{verb} {kind} name "{shown(param)}" is not valid')
    return name


def parse_number(verb: str, what: str, param: bytes) -> int:
    if not param.isdigit() or len(param) > 20:
        raise ClientError("E_INVALID", f"{verb} could not parse {what} {shown(param)}")
    return int(param)


def _split(line: bytes) -> list[bytes]:
    return line.removesuffix(b"\n").removesuffix(b"\r").split(b" ")


def _parse_publish_line(line: bytes) -> tuple[str, str, int] | None:
    """Verb, topic and delay in ms; None if this is some other command."""
    word, *params = _split(line)
    if word not in _PUBLISHES:
        return None
    verb = word.decode()
    if len(params) < (2 if verb == "DPUB" else 1):
        raise ClientError("E_INVALID", f"{verb} insufficient number of parameters")
    topic = parse_name(verb, "topic", params[0])
    return verb, topic, parse_number(verb, "timeout", params[1]) if verb == "DPUB" else 0


_recall_publish_line = lru_cache(maxsize=4096)(_parse_publish_line)


def _parse_answer(verb: str, params: list[bytes]) -> Answer:
    if len(params) < (2 if verb == "REQ" else 1):
        raise BadAnswer(verb, f"{verb} insufficient number of params")
    if len(params[0]) != 16:
        raise BadAnswer(verb, "invalid message ID")
    delay = parse_number(verb, "timeout", params[1]) / 1000 if verb == "REQ" else 0.0
    if _OUR_ID(params[0]):
        return Answer(verb, (int(params[0], 16),), delay)
    return Answer(verb, (), delay, shown(params[0]))


def _ids(lines: bytes) -> tuple[int, ...]:
    """The IDs in a run of lines, in three C calls: our IDs have no capitals, so all else can be deleted."""
    packed = unhexlify(lines.translate(None, b"FINREQTOUCH \n"))
    return struct.unpack(f">{len(packed) >> 3}Q", packed)


class Parser:
    """One connection's incoming bytes. `feed` it, then call `next` until that returns None."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._largest = limits, limits.message_size
        self._data = b""
        self._at = 0
        self._arrivals: list[bytes] = []  # joined only once they complete something, so time stays linear
        self._arrived = self._lacking = 0
        self._multi: MultiBody | None = None  # of an MPUB that has not all arrived
        self._resume: Callable[[], Publish | Answer | Command | None] | None = self._magic
        self._takes_keys = False
        self._remember(b"MPUB -\n", "MPUB", "-", 0)

    @property
    def greeted(self) -> bool:
        return self._resume != self._magic

    @property
    def mid_command(self) -> bool:
        return bool(self._resume or self._arrivals or self._at < len(self._data))

    @property
    def buffered(self) -> int:
        """About how much memory the part of a command that has arrived takes."""
        return len(self._data) - self._at + self._arrived + (self._multi.weight if self._multi else 0)

    def take_keys(self) -> None:
        """From now on it knows the commands that have a key."""
        self._takes_keys = True

    def alone(self, data: bytes) -> Publish | Answer | None:
        """The command, if `data` is all of a PUB or of some FINs and nothing else is pending. If not, `feed` it.

        That is what a client that waits for each reply sends, and it needs no buffer and no loop.
        """
        if self._data or self._resume:
            return None
        if data[0] == _P:
            start = data.find(b"\n", 0, _LONGEST_RECALLED) + 5
            size = len(data) - start
            whole = start > 4 and 0 < size <= self._largest and read_size(data, start - 4)[0] == size
            if whole and (line := _recall_publish_line(data[: start - 4])):
                body = data[start:] if size < WORTH_A_VIEW else memoryview(data)[start:]
                return Publish("PUB", line[1], 0.0, [body], size, 1)
        elif data[0] == _F and data.translate(_ZEROED) == _ZEROED_FIN * (len(data) // _FIN_SIZE):
            return Answer("FIN", (int(data[4:], 16),) if len(data) == _FIN_SIZE else _ids(data))
        return None

    def feed(self, data: bytes) -> bool:
        """Returns whether `data` begins a command, as against carrying one on."""
        if not data:
            return False
        if not self._arrivals and self._at == len(self._data):
            self._data, self._at, self._lacking = data, 0, 0
            return not self._resume
        self._arrivals.append(data)
        self._arrived += len(data)
        self._lacking -= len(data)
        if self._lacking <= 0:
            self._data = b"".join([memoryview(self._data)[self._at :], *self._arrivals])
            self._at = self._arrived = 0
            self._arrivals.clear()
        return False

    def take_unread(self) -> bytes:
        """Hand back what follows the last command, as an upgrade of the stream requires."""
        unread = b"".join([self._data[self._at :], *self._arrivals])
        self._data, self._at, self._arrivals, self._lacking, self._resume = b"", 0, [], 0, None
        self._multi, self._arrived = None, 0
        return unread

    def next(self) -> Publish | Answer | Command | None:
        data, at = self._data, self._at
        if at == len(data):
            self._data, self._at = b"", 0  # an idle connection keeps no buffer
            return None
        if self._lacking > 0:
            return None
        if self._resume:
            return self._resume()
        if data.startswith(self._last_line, at):
            return self._publish(at)
        if run := _FINS(data, at):
            self._at = run.end()
            return Answer("FIN", _ids(run[0]))
        end = data.find(b"\n", at, at + MAX_LINE) + 1
        if not end:
            if len(data) - at >= MAX_LINE:
                raise ClientError("E_INVALID", f"command line longer than {MAX_LINE} bytes")
            return None
        line = data[at:end]
        if line.startswith(_PUBLISHES):
            publish = _recall_publish_line(line) if len(line) < _LONGEST_RECALLED else _parse_publish_line(line)
            if publish:
                self._remember(line, *publish)
                return self._publish(at)
        if run := _REQS(data, at):
            self._at = run.end()
            return Answer("REQ", _ids(run[0].replace(run[1], b"")), int(run[1]) / 1000)
        if run := _TOUCHES(data, at):
            self._at = run.end()
            return Answer("TOUCH", _ids(run[0]))
        return self._other(line, end)

    def _has(self, end: int) -> bool:
        self._lacking = end - len(self._data)
        return self._lacking <= 0

    def _magic(self) -> Publish | Answer | Command | None:
        if not self._has(len(MAGIC)):
            return None
        if not self._data.startswith(MAGIC):
            raise ClientError("E_BAD_PROTOCOL")
        self._at, self._resume = len(MAGIC), None
        return self.next()

    def _check_delay(self, verb: str, delay: int) -> None:
        if delay > (longest := self._limits.defer_ms):
            raise ClientError("E_INVALID", f"{verb} timeout {delay} out of range 0-{longest} (--max-defer-timeout)")

    def _remember(self, line: bytes, verb: str, topic: str, delay: int) -> None:
        """A publisher tends to repeat its line, which then needs no parsing."""
        self._check_delay("DPUB", delay)
        self._last_line = line
        self._publish = (
            partial(self._mpub, len(line), topic, 0.0, ())
            if verb == "MPUB"
            else partial(self._pubs, line, verb, topic, delay / 1000)
        )

    def _pubs(self, line: bytes, verb: str, topic: str, delay: float, at: int) -> Publish | None:
        """Every whole PUB or DPUB in a row that starts with this very line."""
        data, largest = self._data, self._largest
        head, available = len(line) + 4, len(data)
        bodies: list[Bytes] = []
        size = 0
        while (start := at + head) <= available and data.startswith(line, at):
            (size,) = read_size(data, start - 4)
            end = start + size
            if not 0 < size <= largest or end > available:
                break
            bodies.append(data[start:end] if size < WORTH_A_VIEW else memoryview(data)[start:end])
            at = end
        if count := len(bodies):
            size, self._at = at - self._at - head * count, at
            return Publish(verb, topic, delay, bodies, size, count)
        if self._has(start):
            check_size(verb, "message", size, largest)
            self._has(start + size)
        return None

    def _mpub(self, line_length: int, topic: str, delay: float, key: Sequence[bytes], at: int) -> Publish | None:
        at += line_length
        if not self._has(at + 4):
            return None
        check_size("MPUB", "body", read_size(self._data, at)[0], self._limits.body_size)
        if not self._has(at + 8):
            return None
        body = MultiBody(read_size(self._data, at + 4)[0], self._limits)
        self._at = at + 8
        return self._mpub_messages(topic, delay, key, body)

    def _mpub_messages(self, topic: str, delay: float, key: Sequence[bytes], body: MultiBody) -> Publish | None:
        self._at = body.read(self._data, self._at)
        if body.missing:
            self._has(self._at + body.need)
            self._resume, self._multi = partial(self._mpub_messages, topic, delay, key, body), body
            return None
        self._resume = self._multi = None
        return Publish("MPUB", topic, delay, body.bodies, body.size, 1, key)

    def _key(self, verb: str, at: int) -> bytes | None:
        """The key behind its size at that offset, once it has all come."""
        if not self._has(at + 4):
            return None
        (size,) = read_size(self._data, at)
        if 0 < size <= keys.LONGEST:
            if not self._has(at + 4 + size):
                return None
            if keys.is_valid(key := self._data[at + 4 : at + 4 + size]):
                return key
        raise ClientError("E_BAD_KEY", f"{verb} key is not {keys.RULE}")

    def _keyed(self, verb: str, params: list[bytes], line: bytes, end: int) -> Publish | Command | None:
        if len(params) != (1 if verb == "CANCEL" else 2):
            raise ClientError("E_INVALID", f"{verb} invalid number of parameters")
        topic = parse_name(verb, "topic", params[0])
        if (key := self._key(verb, end)) is None:
            return None
        end += 4 + len(key)
        if verb == "CANCEL":
            self._at = end
            return Command(verb, params, key)
        self._check_delay(verb, delay := parse_number(verb, "timeout", params[1]))
        if verb == "KMPUB":
            return self._mpub(0, topic, delay / 1000, [key], end)
        if (run := self._keyed_pubs(line, topic, delay / 1000)) is None and self._has(end + 4):
            check_size(verb, "message", size := read_size(self._data, end)[0], self._largest)
            self._has(end + 4 + size)
        return run

    def _keyed_pubs(self, line: bytes, topic: str, delay: float) -> Publish | None:
        """Every whole and valid KPUB in a row that starts with this very line."""
        data, at, largest = self._data, self._at, self._largest
        head, available = len(line) + 4, len(data)
        bodies: list[Bytes] = []
        found: list[bytes] = []
        while (start := at + head) <= available and data.startswith(line, at):
            (size,) = read_size(data, start - 4)
            key, start = data[start : start + size], start + size + 4
            if size <= 0 or start > available or not keys.is_valid(key):
                break
            (size,) = read_size(data, start - 4)
            if not 0 < size <= largest or start + size > available:
                break
            at = start + size
            found.append(key)
            bodies.append(data[start:at])
        self._at = at
        return Publish("PUB", topic, delay, bodies, sum(map(len, bodies)), len(found), found) if found else None

    def _other(self, line: bytes, end: int) -> Publish | Answer | Command | None:
        word, *params = _split(line)
        verb, body = shown(word), b""
        if verb in ("FIN", "REQ", "TOUCH"):
            self._at = end
            return _parse_answer(verb, params)
        if self._takes_keys and verb in _KEYED:
            return self._keyed(verb, params, line, end)
        if verb == "AUTH" and params:
            raise ClientError("E_INVALID", "AUTH invalid number of parameters")
        if verb in ("IDENTIFY", "AUTH"):
            if not self._has(end + 4):
                return None
            (size,) = read_size(self._data, end)
            check_size(verb, "body", size, min(self._limits.body_size, MAX_HANDSHAKE))
            end += 4 + size
            if not self._has(end):
                return None
            body = self._data[end - size : end]
        self._at = end
        return Command(verb, params, body)
