"""Snappy's framing format."""

import struct
from functools import lru_cache

import cramjam

from trio_nsqd.net.layer import Layer
from trio_nsqd.protocol.frames import Bytes

_IDENTIFIER = b"\xff\x06\x00\x00sNaPpY"
_LARGEST_CHUNK = 80 << 10  # 64 KiB of data, at its least compressible
_AT_ONCE = 32 << 10  # snappy expands at most 22 times
_read_header = struct.Struct("<I").unpack_from


def _compress(data: Bytes) -> bytes:
    return bytes(cramjam.snappy.compress(data))


_recall = lru_cache(maxsize=16)(_compress)  # each call sets up an encoder, which for an OK is all of the cost


class Snappy(Layer):
    def __init__(self) -> None:
        self._data, self._at = b"", 0

    def feed(self, data: bytes) -> None:
        self._data, self._at = self._data[self._at :] + data, 0

    def read(self) -> bytes:
        data, decoded = self._data, b""
        while not decoded and not self.ended:
            # cramjam takes only whole chunks.
            start = end = self._at
            while end + 4 <= len(data) and end - start < _AT_ONCE:
                size, kind = divmod(_read_header(data, end)[0], 256)
                if size > _LARGEST_CHUNK or 2 <= kind < 0x80:
                    self.ended = True
                if self.ended or end + 4 + size > len(data):
                    break
                end += 4 + size
            if end == start:
                break
            self._at = end
            try:
                decoded = bytes(cramjam.snappy.decompress(_IDENTIFIER + data[start:end]))
            except cramjam.DecompressionError:
                self.ended = True
        return decoded

    def encode(self, data: Bytes) -> bytes:
        return _recall(data) if isinstance(data, bytes) and len(data) < 32 else _compress(data)
