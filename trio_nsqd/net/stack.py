"""A connection's TLS and compression, with no I/O."""

from trio_nsqd.net.layer import Layer
from trio_nsqd.protocol.frames import Bytes


def compression_layer(name: str, level: int) -> Layer:
    """A layer for "snappy" or "deflate". Each is imported on first use: most programs never need them."""
    if name == "snappy":
        from trio_nsqd.net.snappy import Snappy

        return Snappy()
    from trio_nsqd.net.deflate import Deflate

    return Deflate(level)


class Stack:
    """The layers between a stream and what is said on it. With none, bytes pass through unchanged."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []  # from the stream up
        self._plain = b""  # what was fed while there was no layer

    def add(self, layer: Layer) -> None:
        """Put `layer` on top of the others."""
        self.layers.append(layer)

    def feed(self, data: bytes) -> None:
        """Take bytes from the stream. Call it only when `read` has returned None."""
        if self.layers:
            self.layers[0].feed(data)
        else:
            self._plain = data

    def read(self) -> bytes | None:
        """Some of what was fed, decoded: None if more must be fed first, and b"" once a layer has ended."""
        if self.layers:
            return self._decode(len(self.layers) - 1)
        data, self._plain = self._plain, b""
        return data or None

    def _decode(self, depth: int) -> bytes | None:
        layer = self.layers[depth]
        while not (data := layer.read()) and not layer.ended:
            below = self._decode(depth - 1) if depth else None
            if not below:
                return below
            layer.feed(below)
        return data

    def encode(self, data: Bytes) -> Bytes:
        """The bytes to put on the stream, from which the peer can decode all of `data`."""
        for layer in reversed(self.layers):
            data = layer.encode(data)
        return data
