"""TLS."""

import ssl
import warnings

from trio_nsqd.net.layer import Layer
from trio_nsqd.options import Options, StartupError
from trio_nsqd.protocol.frames import Bytes

_RECORD = 16 << 10


class Tls(Layer):
    """`trio.SSLStream` yields one 16 KiB record a read, which would cap every batch at that."""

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

    @property
    def version(self) -> str:
        name = self._ssl.version() or ""
        return "TLS1.0" if name == "TLSv1" else name.replace("v", "")

    @property
    def cipher(self) -> str:
        return (self._ssl.cipher() or ("",))[0]

    @property
    def common_name(self) -> str | None:
        """Of the peer's verified certificate; None if it showed none."""
        if not (certificate := self._ssl.getpeercert()):
            return None
        fields = (field for part in certificate.get("subject", ()) for field in part)
        return next((str(field[1]) for field in fields if field[0] == "commonName"), "")


def _context(options: Options, purpose: ssl.Purpose) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(purpose, cafile=options.tls_root_ca_file or None)
    except OSError as error:
        raise StartupError(f"cannot load --tls-root-ca-file {options.tls_root_ca_file}: {error}") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Go accepts what Python 3.13 would refuse
    context.options |= ssl.OP_NO_RENEGOTIATION
    minor = int(options.tls_min_version[-1])
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        context.minimum_version = ssl.TLSVersion(ssl.TLSVersion.TLSv1 + minor)
    if minor < 2:
        context.set_ciphers("DEFAULT:@SECLEVEL=0")  # OpenSSL has no cipher for these versions otherwise
    return context


def client_context(options: Options) -> ssl.SSLContext:
    return _context(options, ssl.Purpose.SERVER_AUTH)


def server_context(options: Options) -> ssl.SSLContext | None:
    if not options.tls_cert and not options.tls_key:
        if options.tcp_needs_tls:
            raise StartupError("cannot require TLS without --tls-cert and --tls-key")
        return None
    context = _context(options, ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key or None, password="")
    except OSError as error:
        files = f"--tls-cert {options.tls_cert!r} with --tls-key {options.tls_key!r}"
        raise StartupError(f"cannot load {files}: {error}") from None
    if options.tls_client_auth_policy:
        if not options.tls_root_ca_file:
            context.load_default_certs(ssl.Purpose.CLIENT_AUTH)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def check_tls_files(options: Options) -> None:
    server_context(options)
    if options.tls_root_ca_file:
        client_context(options)
