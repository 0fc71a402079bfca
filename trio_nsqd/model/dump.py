"""The format of a dump: JSON Lines. docs/backups.md describes it.

A reader refuses a key or a type that it does not know, so a later version can add either and lose nothing.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Any

import attrs
import msgspec

from trio_nsqd.model.settings import ChannelSettings, TopicSettings, parse_overrides
from trio_nsqd.model.standing import Standing, Time
from trio_nsqd.protocol import names
from trio_nsqd.protocol.frames import HEAD_SIZE, MESSAGE_HEAD

VERSION = 1

Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]  # of a key, which is all that a node keeps of it


@lru_cache(maxsize=1024)
def _check_name(name: str) -> None:
    if not names.is_valid(name) or names.is_ephemeral(name):
        raise ValueError(f"invalid name {name[:80]!r}: expected 1 to 64 of a-z A-Z 0-9 . _ - and not an ephemeral one")


class _Record(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class Header(_Record, tag="dump", forbid_unknown_fields=False):
    version: int

    def __post_init__(self) -> None:
        if self.version != VERSION:
            raise ValueError(f"this dump has version {self.version}, and this trio-nsqd reads version {VERSION}")


class Topic(_Record, tag="topic"):
    topic: str
    paused: bool
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        _check_name(self.topic)
        parse_overrides(TopicSettings, self.settings)


class Channel(_Record, tag="channel"):
    topic: str
    channel: str
    paused: bool
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        _check_name(self.topic)
        _check_name(self.channel)
        parse_overrides(ChannelSettings, self.settings)


class Key(_Record, tag="key"):
    """A key that the topic remembers, whether or not its messages are finished."""

    topic: str
    digest: Digest
    due: Time  # from which its window is counted

    def __post_init__(self) -> None:
        _check_name(self.topic)


class MessageKey(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    digest: Digest
    due: Time


Channels = dict[str, Standing] | None  # None while the topic has yet to hand the message to its channels


class Message(_Record, tag="message"):
    topic: str
    timestamp: Time
    channels: msgspec.Raw  # `Channels` as text. Neighbours mostly have the same, which are converted once for all
    id: str | None = None  # on the node that it came from
    due: Time | None = None  # of a deferred publish that is still with the topic
    body: str | None = None
    body_base64: bytes | None = None
    key: MessageKey | None = None


class Messages(msgspec.Struct, gc=False):
    """Neighbours that stand alike."""

    topic: str
    channels: Channels
    due: float | None
    lines: list[Message]


class _JustChannels(msgspec.Struct):
    channels: Channels


class End(_Record, tag="end"):
    xxh3: str | None = None  # of all the text before it, which tells a file that was edited from one that was not


Record = Header | Topic | Channel | Messages | Key | End

encode = msgspec.json.Encoder().encode_lines
_ERRORS = ValueError, msgspec.DecodeError, RecursionError
_decoder = msgspec.json.Decoder(Header | Topic | Channel | Message | Key | End)
_channels_decoder = msgspec.json.Decoder(_JustChannels)
_OUTER_PATH = re.compile(r"(?<=`)\$(\[0\])?\.| - at `\$\[0\]`$")  # in an error about a line's only record
_skip_value = json.JSONDecoder(parse_int=str).raw_decode  # msgspec does not say where a value ends


def _decode(text: bytes) -> list[Record]:
    """Raises one of `_ERRORS`."""
    records: list[Record] = []
    for kind, same in groupby(_decoder.decode_lines(text), type):
        lines = [*same]
        records += _grouped(lines) if kind is Message else lines
    return records


def _grouped(messages: Iterable[Message]) -> Iterator[Messages]:
    for (topic, raw, due), same in groupby(messages, attrgetter("topic", "channels", "due")):
        lines, channels = [*same], _channels_decoder.decode(b'{"channels":%b}' % raw).channels
        if [each for each in lines if (not each.body) == (not each.body_base64)]:
            raise ValueError("a message needs one of `body` and `body_base64`, and it may not be empty")
        _check_name(topic)
        for name, standing in (channels or {}).items():
            _check_name(name)
            if due is not None:
                raise ValueError("`due` belongs with each channel's `state`")
            if standing.state == "retained" or (standing.due is None and standing.state == "deferred"):
                raise ValueError("a `state` is ready, in_flight, dead, or deferred with a `due`")
        yield Messages(topic, channels, due, lines)


def messages(topic: str, channels: Channels, due: float | None, frames: bytes, sizes: Iterable[int]) -> list[Message]:
    """For `encode`: the messages in those frames, whose bodies have those sizes."""
    lines: list[Message] = []
    raw, at, unpack = msgspec.Raw(msgspec.json.encode(channels)), 0, MESSAGE_HEAD.unpack_from
    for size in sizes:
        _, _, timestamp, _, id = unpack(frames, at)
        at += HEAD_SIZE + size
        try:
            lines.append(Message(topic, timestamp, raw, id.decode(), due, frames[at - size : at].decode()))
        except UnicodeError:
            lines.append(Message(topic, timestamp, raw, id.decode(), due, None, frames[at - size : at]))
    return lines


class BadLine(Exception):
    """`before` is the records of its piece that came ahead of it."""

    def __init__(self, line: int, reason: str, before: list[Record]) -> None:
        super().__init__(reason)
        self.line, self.before = line, before


@attrs.frozen(slots=False)
class Piece:
    """Some whole records, as text. One takes a line, or several if `jq` has spread it out."""

    text: bytes
    line: int  # the number of its first

    @cached_property
    def end(self) -> int:
        """The number of the line after its last."""
        newlines = len(self.text) - len(self.text.replace(b"\n", b""))  # several times as quick as `count`
        return self.line + newlines + (self.text[-1:] not in b"\n")

    def decode(self) -> list[Record]:
        """Raises BadLine."""
        with suppress(*_ERRORS):
            return _decode(self.text)
        records: list[Record] = []
        for line, text in self._numbered():
            try:
                records += _decode(text)
            except UnicodeError:
                raise BadLine(line, "it is not UTF-8 text; save the file as UTF-8", records) from None
            except _ERRORS as error:
                reason = _OUTER_PATH.sub("", str(error))
                raise BadLine(line, reason[:300], records) from None
        return records

    def line_of(self, index: int) -> int:
        """Where the record with that index begins, however records are laid out. Those ahead of it must be sound."""
        text = self.text.decode("latin-1")
        at = text.index("{")
        for _ in range(index):
            at = text.index("{", _skip_value(text, at)[1])
        return self.line + text.count("\n", 0, at)

    def from_line(self, first: int) -> "Piece":
        if first <= self.line:
            return self
        return Piece(b"\n".join(self.text.split(b"\n")[first - self.line :]), first)

    def _numbered(self) -> Iterator[tuple[int, bytes]]:
        lines = enumerate(self.text.split(b"\n"), self.line)
        for number, line in lines:
            parts = [line]
            if line.strip() == b"{":
                while parts[-1].rstrip() != b"}" and (following := next(lines, None)):
                    parts.append(following[1])
            if line.strip():
                yield number, b"\n".join(parts)


def pieces(blocks: Iterable[bytes]) -> Iterator[Piece]:
    """Cut text between records, about once for each block of it. Raises BadLine."""
    line, rest = 1, b""
    for index, block in enumerate(blocks):
        if not index:
            block = block.removeprefix(codecs.BOM_UTF8)
            if block.lstrip()[:1] not in b"{" or b"\0" in block[:4]:
                raise BadLine(1, "a dump is JSON objects, one after another, in UTF-8 (not UTF-16, nor compressed)", [])
        if cut := rest.rfind(b"\n{") + 1:
            piece, rest = Piece(rest[:cut], line), rest[cut:]
            yield piece
            line = piece.end
        rest += block
    yield Piece(rest, line)


def decoded(blocks: Iterable[bytes]) -> Iterator[tuple[Piece, list[Record]]]:
    """Each piece with its records. Raises BadLine, once it has given all that came ahead of that line."""
    for piece in pieces(blocks):
        try:
            records = piece.decode()
        except BadLine as bad:
            yield piece, bad.before
            raise
        yield piece, records
