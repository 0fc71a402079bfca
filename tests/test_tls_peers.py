"""Whom TLS trusts, what it calls them, and how it says goodbye."""

import socket
import ssl

import pytest
import trio
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.x509.oid import NameOID

from . import wire
from .auth_server import AuthServer
from .process import Client
from .rig import ClientWire, exchange

BEARER = {"Authorization": "Bearer s3cret"}


def https(rig, context):
    return ClientWire(trio.SSLStream(rig.dial_http(secure=True).stream, context, server_hostname="localhost"))


def issue_with_names(authority, path, names):
    """trustme gives a certificate one common name at most, so sign its key again under several."""
    leaf = authority.issue_cert("client.test")
    model = x509.load_pem_x509_certificate(leaf.cert_chain_pems[0].bytes())
    builder = x509.CertificateBuilder(
        model.issuer,
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name) for name in names]),
        model.public_key(),
        model.serial_number,
        model.not_valid_before_utc.replace(tzinfo=None),
        model.not_valid_after_utc.replace(tzinfo=None),
        list(model.extensions),
    )
    key = serialization.load_pem_private_key(authority.private_key_pem.bytes(), None)
    signed = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    trustme.Blob(leaf.private_key_pem.bytes() + signed).write_to_path(path)


@pytest.mark.parametrize(("names", "told"), [(["Users", "alice"], "alice"), (["bob"], "bob"), ([], "")])
async def test_the_auth_server_is_told_the_last_common_name(idle_rig, certificates, auth_server, names, told):
    issue_with_names(certificates.authority, certificates.client, names)
    rig = await idle_rig.start(
        **certificates.options, tls_client_auth_policy="require", auth_http_addresses=auth_server.address
    )
    reply = await exchange(https(rig, certificates.context(with_certificate=True)), "POST /pub?topic=t", b"x", BEARER)
    assert reply.status == 200
    assert auth_server.requests[0][2]["common_name"] == [told]


async def test_an_intermediate_authority_is_trusted_but_not_its_sibling(idle_rig, certificates, auth_server, tmp_path):
    listed, sibling = (certificates.authority.create_child_ca() for _ in range(2))
    listed.cert_pem.write_to_path(tmp_path / "listed.pem")
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    listed.issue_cert("127.0.0.1").configure_cert(serving)

    async def publish(authority):
        authority.issue_cert("client.test").configure_cert(context := certificates.context())
        return await exchange(https(rig, context), "POST /pub?topic=t", b"x", BEARER)

    with AuthServer(tls=serving) as secure:
        rig = await idle_rig.start(
            **certificates.options | {"tls_root_ca_file": tmp_path / "listed.pem"},
            tls_client_auth_policy="require",
            auth_http_addresses=f"https://{secure.address}/auth",
        )
        assert (await publish(listed)).status == 200
        with pytest.raises(trio.BrokenResourceError):
            await publish(sibling)


def test_every_closing_sends_close_notify(spawn, certificates):
    daemon = spawn(*certificates.flags)

    def secured(plain):
        return certificates.context().wrap_socket(plain, server_hostname="localhost", suppress_ragged_eofs=False)

    def over_tcp(data):
        client = Client(daemon.tcp)
        client.ask(wire.identify(feature_negotiation=True, tls_v1=True))
        client.socket = secured(client.socket)
        assert client.ask(data) == "OK"
        return client.socket

    def over_https(data):
        host, port = daemon.https.split(":")
        (stream := secured(socket.create_connection((host, int(port)), 15))).sendall(data)
        return stream

    def rest(stream):
        """Without close_notify, this raises SSLEOFError."""
        with stream, stream.makefile("rb") as file:
            return file.read()

    assert rest(over_https(b"GET /ping HTTP/1.0\r\n\r\n")).endswith(b"\r\n\r\nOK")
    assert rest(over_https(b"nonsense\r\n\r\n")).startswith(b"HTTP/1.1 400")
    (mistaken := over_tcp(b"")).sendall(b"BOGUS\n")
    assert b"E_INVALID" in rest(mistaken)

    idle = [over_tcp(b""), over_https(b"GET /ping HTTP/1.1\r\n\r\n")]
    assert idle[1].recv(4096).endswith(b"OK")
    assert daemon.stop() == 0
    assert [rest(stream) for stream in idle] == [b"", b""]
