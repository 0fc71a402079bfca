"""The TLS contexts that the daemon's options describe."""

import ssl
import warnings

from trio_nsqd.options import Options, StartupError


def _context(options: Options, purpose: ssl.Purpose) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(purpose, cafile=options.tls_root_ca_file or None)
    except OSError as error:
        raise StartupError(f"cannot load --tls-root-ca-file {options.tls_root_ca_file}: {error}") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Go accepts what Python 3.13 would refuse
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # and trusts a listed intermediate without its root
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
