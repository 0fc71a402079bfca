"""Requests and responses."""

from collections import Counter
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote

import msgspec

from trio_nsqd.log.committer import Commit
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.tls import Tls

TEXT = "text/plain; charset=utf-8"
JSON = "application/json; charset=utf-8"


class Query(dict[str, str]):
    """A query gives the first value of each name, as in nsqd. `pairs` has every value."""

    def __init__(self, text: str) -> None:
        self.pairs = parse_qsl(text, keep_blank_values=True)
        super().__init__(reversed(self.pairs))

    def repeated(self) -> list[str]:
        return [name for name, count in Counter(name for name, _ in self.pairs).items() if count > 1]


class Request(msgspec.Struct, gc=False):
    method: str
    path: str
    query: Query
    headers: dict[bytes, bytes]  # by lower-case name
    peer: Peer
    tls: Tls | None
    keep_alive: bool
    old: bool  # HTTP/1.0
    body: bytes = b""

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1").strip()


def _split_target(target: bytes) -> tuple[str, Query]:
    path, _, query = target.decode(errors="replace").partition("?")
    if not path.startswith("/") and "://" in path:
        path = "/" + path.split("://", 1)[1].partition("/")[2]
    return unquote(path), Query(query)


_recall_target = lru_cache(maxsize=1024)(_split_target)


def split_target(target: bytes) -> tuple[str, Query]:
    return _recall_target(target) if len(target) < 256 else _split_target(target)


class Response(msgspec.Struct, gc=False):
    body: bytes = b""
    content_type: str = TEXT
    status: int = 200
    headers: str = ""  # further lines, each ending in CRLF; a client's text must be quoted
    commit: Commit | None = None  # it may be sent only once this has succeeded

    def encode(self, request: Request | None) -> bytes:
        connection = "close" if not (request and request.keep_alive) else "keep-alive" if request.old else ""
        head = _head(self.status, self.content_type, len(self.body), self.headers, connection)
        return head if request and request.method == "HEAD" else head + self.body


@lru_cache(maxsize=256)
def _head(status: int, content_type: str, length: int, headers: str, connection: str) -> bytes:
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"Content-Type: {content_type}\r\n"
        f"Content-Length: {length}\r\n"
        "X-Nsq-Content-Type: nsq; version=1.0\r\n"
        "X-Content-Type-Options: nosniff\r\n"
        f"{headers}" + (f"Connection: {connection}\r\n" if connection else "") + "\r\n"
    ).encode()


def json_response(value: object, status: int = 200, headers: str = "") -> Response:
    return Response(msgspec.json.encode(value), JSON, status, headers)


class HttpError(Exception):
    """`code` is what programs match, as nsqd's `message`; `detail` is for people."""

    def __init__(self, status: int, code: str, detail: str = "", headers: str = "") -> None:
        super().__init__(code)
        fields = {"message": code, "detail": detail} if detail else {"message": code}
        self.response = json_response(fields, status, headers)
