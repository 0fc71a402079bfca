"""Frames as a client reads them."""

import sys

import attrs

from trio_nsqd.protocol import frames

HEARTBEAT = frames.HEARTBEAT[frames.FRAME.size :]
CLOSE_WAIT = frames.CLOSE_WAIT[frames.FRAME.size :]


class NotNsq(Exception):
    """What was read is not a frame."""


@attrs.frozen
class Failure:
    """An error frame."""

    text: str

    @property
    def code(self) -> str:
        return self.text.partition(" ")[0]


Reply = bytes | Failure
Delivery = tuple[bytes, bytes, int, int]  # ID, body, attempts, and timestamp in ns


@attrs.frozen
class Features:
    """The reply to IDENTIFY. Times are milliseconds."""

    max_rdy_count: int
    msg_timeout: int = 60_000
    tls_v1: bool = False
    snappy: bool = False
    deflate: bool = False
    deflate_level: int = 6
    auth_required: bool = False
    # Only trio-nsqd sends the rest.
    trio_nsqd_version: str = ""
    max_msg_size: int | None = None
    max_body_size: int | None = None
    keep_open_on_refusal: bool = False


class FrameReader:
    """One connection's incoming bytes. `feed` it, then `take` the frames that are whole."""

    def __init__(self) -> None:
        self._arrivals: list[bytes] = []  # joined only once they complete a frame, so time stays linear
        self._lacking = 0

    def feed(self, data: bytes) -> None:
        self._arrivals.append(data)
        self._lacking -= len(data)

    def take_unread(self) -> bytes:
        """Hand back what follows the last frame taken, as an upgrade of the stream requires."""
        unread, self._arrivals, self._lacking = b"".join(self._arrivals), [], 0
        return unread

    def take(self, most: int = sys.maxsize) -> tuple[list[Reply], list[Delivery]]:
        """Up to `most` frames. Raises NotNsq."""
        replies: list[Reply] = []
        deliveries: list[Delivery] = []
        if self._lacking > 0:
            return replies, deliveries
        data = self.take_unread()
        if (count := len(data) // len(frames.OK)) <= most and data.startswith(frames.OK) and data == frames.OK * count:
            return [b"OK"] * count, deliveries  # which is nearly all that a producer ever reads
        read_head, head_size, message = frames.MESSAGE_HEAD.unpack_from, frames.HEAD_SIZE, frames.MESSAGE
        at, available = 0, len(data)
        for _ in range(most):
            if (start := at + head_size) <= available:
                size, kind, timestamp, attempts, id = read_head(data, at)
                if kind == message and start <= (end := at + 4 + size) <= available:
                    deliveries.append((id, data[start:end], attempts, timestamp))
                    at = end
                    continue
            if (start := at + frames.FRAME.size) > available:
                break
            size, kind = frames.FRAME.unpack_from(data, at)
            if kind > message or (end := at + 4 + size) < (at + head_size if kind == message else start):
                raise NotNsq
            if end > available:
                self._lacking = end - available
                break
            text, at = data[start:end], end
            replies.append(Failure(text.decode(errors="replace")) if kind == frames.ERROR else text)
        if at < available:
            self._arrivals.append(data[at:])
        return replies, deliveries
