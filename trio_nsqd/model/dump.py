"""The format of a dump: JSON Lines. docs/backups.md describes it.

A reader refuses a key or a type that it does not know, so a later version can add either and lose nothing.
"""

import codecs
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Annotated, Any, NamedTuple

import msgspec

from trio_nsqd.model.settings import ChannelSettings, TopicSettings, parse_overrides
from trio_nsqd.model.standing import Standing, Time
from trio_nsqd.protocol import names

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


class Message(_Record, tag="message"):
    topic: str
    timestamp: Time
    channels: dict[str, Standing] | None  # None while the topic has yet to hand it to its channels
    id: str | None = None  # on the node that it came from
    due: Time | None = None  # of a deferred publish that is still with the topic
    body: str | None = None
    body_base64: bytes | None = None
    key: MessageKey | None = None


class End(_Record, tag="end"):
    pass


Record = Header | Topic | Channel | Message | Key | End

encode = msgspec.json.Encoder().encode_lines
_ERRORS = ValueError, msgspec.DecodeError, RecursionError
_decoder = msgspec.json.Decoder(Record)
_skip_value = json.JSONDecoder(parse_int=str).raw_decode  # msgspec does not say where a value ends


def _decode(text: bytes) -> list[Record]:
    """Raises one of `_ERRORS`. Neighbours mostly have the same channels, which are then checked once."""
    records: list[Record] = _decoder.decode_lines(text)
    messages = [record for record in records if type(record) is Message]
    if [each for each in messages if (not each.body) == (not each.body_base64)]:
        raise ValueError("a message needs one of `body` and `body_base64`, and it may not be empty")
    for (topic, channels, due), _ in groupby(messages, attrgetter("topic", "channels", "due")):
        _check_name(topic)
        for name, standing in (channels or {}).items():
            _check_name(name)
            if due is not None:
                raise ValueError("`due` belongs with each channel's `state`")
            if standing.state == "retained" or (standing.due is None and standing.state == "deferred"):
                raise ValueError("a `state` is ready, in_flight, dead, or deferred with a `due`")
    return records


def message(
    topic: str, timestamp: int, channels: dict[str, Standing] | None, id: bytes, due: float | None, body: bytes
) -> Message:
    try:
        return Message(topic, timestamp, channels, id.decode(), due, body.decode())
    except UnicodeError:
        return Message(topic, timestamp, channels, id.decode(), due, None, body)


class BadLine(Exception):
    """`before` is the records of its piece that came ahead of it."""

    def __init__(self, line: int, reason: str, before: list[Record]) -> None:
        super().__init__(reason)
        self.line, self.before = line, before


class Piece(NamedTuple):
    """Some whole records, as text. One takes a line, or several if `jq` has spread it out."""

    text: bytes
    line: int  # the number of its first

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
                reason = str(error).replace("$[0].", "").removesuffix(" - at `$[0]`")  # it is the line's only record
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
            yield Piece(rest[:cut], line)
            line, rest = line + rest.count(b"\n", 0, cut), rest[cut:]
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
