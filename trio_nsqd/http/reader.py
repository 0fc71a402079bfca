"""Bytes in, requests out, within limits."""

from collections import deque
from io import BytesIO

import httptools

from trio_nsqd.http.messages import HttpError, Request, split_target
from trio_nsqd.net.listeners import Peer
from trio_nsqd.net.tls import Tls
from trio_nsqd.options import Options

MAX_HEAD = 64 << 10
_HEAD_TOO_BIG = 431, "HEAD_TOO_BIG", f"a request's line and headers may take {MAX_HEAD} bytes"


class RequestReader:
    """Whole requests gather in `requests`. After `error` is set, the stream is of no more use.

    The `on_*` methods are httptools' callbacks.
    """

    def __init__(self, options: Options, peer: Peer, tls: Tls | None) -> None:
        self.requests: deque[Request] = deque()
        self.error: HttpError | None = None
        self.unfinished: Request | None = None  # its head is here, its body not yet
        self.mid_request = self.expects_continue = False
        self._options, self._peer, self._tls = options, peer, tls
        self._parser = self._new_parser()
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._head_size = self._fruitless = self._room = 0
        self._body = BytesIO()  # which hands over its buffer, where a bytearray would be copied

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # As in Go, lines may end in a bare LF, which llhttp takes only with both of these.
        parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True, lenient_optional_lf_after_cr=True)
        return parser

    def feed(self, data: bytes) -> None:
        # httptools buffers a header until it ends, so count the bytes that have led to nothing yet.
        self._fruitless += len(data)
        while data and not self.error:
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self.error = self.error or HttpError(400, "BAD_REQUEST", "this is not valid HTTP")
        if self._fruitless > MAX_HEAD:
            self.error = self.error or HttpError(*_HEAD_TOO_BIG)

    @property
    def buffered(self) -> int:
        return self._body.tell()

    def take_continue(self) -> bool:
        """Whether the client is waiting for a `100 Continue`. The caller must then send it."""
        expects, self.expects_continue = self.expects_continue, False
        return expects

    def release(self) -> None:
        """httptools' parser refers back to us, so the garbage collector would be slow to free a part of a body."""
        self._body = BytesIO()
        self.requests.clear()

    def _without_upgrade(self) -> bytes:
        """Java's client offers h2c on a POST, and httptools then skips the body: ask again without the offer."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            self.error = HttpError(405, "METHOD_NOT_ALLOWED")
        headers = b"".join(b"%b: %b\r\n" % header for header in self._headers.items() if header[0] != b"upgrade")
        self._parser = self._new_parser()
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, version, headers)

    def _refuse(self, status: int, code: str, detail: str = "") -> None:
        self.error = HttpError(status, code, detail)
        raise self.error  # which stops the parser

    def _refuse_body(self) -> None:
        assert self.unfinished
        self._refuse(413, "MSG_TOO_BIG" if self.unfinished.path == "/pub" else "BODY_TOO_BIG")

    def on_message_begin(self) -> None:
        self.mid_request, self._target, self._headers, self._head_size = True, b"", {}, 0

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_size += len(name) + len(value)
        if self.unfinished:  # it is a trailer
            return
        name = name.lower()
        if name == b"transfer-encoding" and value.strip().lower() != b"chunked":
            # httptools would undo the chunks alone, and the rest would be stored as if it were the message.
            self._refuse(501, "UNSUPPORTED_TRANSFER_ENCODING", "the only Transfer-Encoding understood is chunked")
        self._headers[name] = value

    def on_headers_complete(self) -> None:
        parser, options = self._parser, self._options
        if self._head_size + len(self._target) > MAX_HEAD:
            self._refuse(*_HEAD_TOO_BIG)
        self._fruitless = 0
        if parser.should_upgrade():
            return
        path, query = split_target(self._target)
        method, old = parser.get_method().decode(), parser.get_http_version() == "1.0"
        keep_alive = parser.should_keep_alive()
        self.unfinished = Request(method, path, query, self._headers, self._peer, self._tls, keep_alive, old)
        self._room = options.max_msg_size if path == "/pub" else options.max_body_size
        if path == "/load":
            self._room = options.max_load_size
        if int(self._headers.get(b"content-length", 0)) > self._room:
            self._refuse_body()
        self.expects_continue = self._headers.get(b"expect", b"").lower() == b"100-continue"

    def on_body(self, part: bytes) -> None:
        self._fruitless = 0
        self._body.write(part)
        if self._body.tell() > self._room:
            self._refuse_body()

    def on_message_complete(self) -> None:
        if request := self.unfinished:
            request.body, self._body = self._body.getvalue(), BytesIO()
            self.requests.append(request)
        self.unfinished, self.mid_request, self.expects_continue, self._fruitless = None, False, False, 0
