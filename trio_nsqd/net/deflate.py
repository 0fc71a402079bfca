"""Raw deflate, flushed after each batch."""

from zlib_ng import zlib_ng as zlib

from trio_nsqd.net.layer import Layer
from trio_nsqd.protocol.frames import Bytes

_RAW = -15
_FLUSH_MARK = b"\x00\x00\xff\xff"
_AT_ONCE = 256 << 10


class Deflate(Layer):
    def __init__(self, level: int) -> None:
        self._compressor = zlib.compressobj(level, zlib.DEFLATED, _RAW)
        self._decompressor = zlib.decompressobj(_RAW)
        self._flushed = self._rest = b""

    def feed(self, data: bytes) -> None:
        # An error costs all of that call's output, and nsqjs follows its last FINs with uncompressed
        # bytes. So what ends in a flush is decoded by itself.
        before, mark, self._rest = data.rpartition(_FLUSH_MARK)
        self._flushed = before + mark

    def read(self) -> bytes:
        while not self.ended:
            try:
                decoded = self._decompressor.decompress(self._flushed, _AT_ONCE)
            except zlib.error:  # type: ignore[misc]  # its stub is wrong
                self.ended = True
                break
            self._flushed, self.ended = self._decompressor.unconsumed_tail, self._decompressor.eof
            if decoded or not self._rest:
                return decoded
            self._flushed, self._rest = self._rest, b""
        return b""

    def encode(self, data: Bytes) -> bytes:
        return self._compressor.compress(data) + self._compressor.flush(zlib.Z_SYNC_FLUSH)
