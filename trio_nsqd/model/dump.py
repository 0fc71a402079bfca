"""The format of a dump: JSON Lines. docs/backups.md describes it.

A reader refuses a key or a type that it does not know, so a later version can add either and lose nothing.
"""

import codecs
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from trio_nsqd.model.settings import ChannelSettings, TopicSettings, parse_overrides
from trio_nsqd.model.standing import Standing, Time

VERSION = 1

Name = Annotated[str, msgspec.Meta(pattern=r"^[.a-zA-Z0-9_-]{1,64}\Z")]  # ephemeral ones are never dumped


class _Record(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class Header(_Record, tag="dump", forbid_unknown_fields=False):
    version: int

    def __post_init__(self) -> None:
        if self.version != VERSION:
            raise ValueError(f"this dump has version {self.version}, and this trio-nsqd reads version {VERSION}")


class Topic(_Record, tag="topic"):
    topic: Name
    paused: bool
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        parse_overrides(TopicSettings, self.settings)


class Channel(_Record, tag="channel"):
    topic: Name
    channel: Name
    paused: bool
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        parse_overrides(ChannelSettings, self.settings)


class Message(_Record, tag="message"):
    topic: Name
    timestamp: Time
    channels: dict[Name, Standing] | None  # None while the topic has yet to hand it to its channels
    id: str | None = None  # on the node that it came from
    due: Time | None = None  # of a deferred publish that is still with the topic
    body: str | None = None
    body_base64: bytes | None = None

    def __post_init__(self) -> None:
        if (not self.body) == (not self.body_base64):
            raise ValueError("a message needs one of `body` and `body_base64`, and it may not be empty")
        if self.channels:
            if self.due is not None:
                raise ValueError("`due` belongs with each channel's `state`")
            for standing in self.channels.values():
                if standing.state == "retained" or (standing.due is None and standing.state == "deferred"):
                    raise ValueError("a `state` is ready, in_flight, dead, or deferred with a `due`")


class End(_Record, tag="end"):
    pass


Record = Header | Topic | Channel | Message | End

encode = msgspec.json.Encoder().encode_lines
_decoder = msgspec.json.Decoder(Record)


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
        try:
            records: list[Record] = _decoder.decode_lines(self.text)
            if len(records) == self.text.count(b"\n{") + self.text.startswith(b"{"):
                return records
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            pass
        records = []
        for line, text in self._numbered():
            try:
                records.append(_decoder.decode(text))
            except UnicodeError:
                raise BadLine(line, "it is not UTF-8 text; save the file as UTF-8", records) from None
            except (msgspec.DecodeError, RecursionError) as error:
                raise BadLine(line, str(error)[:300], records) from None
        return records

    def line_of(self, index: int) -> int:
        """Where the record with that index begins."""
        return [line for line, _ in self._numbered()][index]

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
                raise BadLine(1, "this is not a dump in UTF-8: it may be compressed, or saved as UTF-16", [])
        rest += block
        if cut := rest.rfind(b"\n{") + 1:
            yield Piece(rest[:cut], line)
            line, rest = line + rest.count(b"\n", 0, cut), rest[cut:]
    yield Piece(rest, line)
