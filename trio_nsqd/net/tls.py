"""TLS as a layer, with no I/O."""

import ssl
from contextlib import suppress

from trio_nsqd.net.layer import Layer
from trio_nsqd.protocol.frames import Bytes

_RECORD = 16 << 10


class Tls(Layer):
    """Unlike `trio.SSLStream`, it needs no `await`, so the poller can use it, and it yields many records at once."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)

    def handshake(self) -> bool:
        """Whether it is complete. After any outcome, even SSLError, `encode(b"")` has bytes for the peer."""
        try:
            self._ssl.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def feed(self, data: bytes) -> None:
        self._incoming.write(data)

    def read(self) -> bytes:
        records = []
        try:
            while not self.ended and (self._incoming.pending or self._ssl.pending()):
                records.append(self._ssl.read(_RECORD))
                self.ended = not records[-1]
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self.ended = True
        return b"".join(records)

    def encode(self, data: Bytes) -> bytes:
        if data:
            try:
                self._ssl.write(data)
            except ssl.SSLError:
                self.ended = True
        return self._outgoing.read()

    def close_notify(self) -> bytes:
        """The alert by which the peer tells our closing from a cut connection. Empty the second time."""
        with suppress(ssl.SSLError):  # it would go on to wait for the peer's own
            self._ssl.unwrap()
        return self._outgoing.read()

    @property
    def version(self) -> str:
        name = self._ssl.version() or ""
        return "TLS1.0" if name == "TLSv1" else name.replace("v", "")

    @property
    def cipher(self) -> str:
        return (self._ssl.cipher() or ("",))[0]

    @property
    def common_name(self) -> str | None:
        """The name in the peer's verified certificate, or None if it showed none.

        Of several, as in `CN=Users/CN=alice`, the last is the holder's own, and is the one that Go takes.
        """
        if not (certificate := self._ssl.getpeercert()):
            return None
        fields = (field for part in certificate.get("subject", ()) for field in part)
        names = [str(field[1]) for field in fields if field[0] == "commonName"]
        return names[-1] if names else ""
