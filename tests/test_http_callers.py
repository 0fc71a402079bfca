"""Which callers HTTP believes, and what it tells the operator of the others."""

import socket
import tempfile
from pathlib import Path

import pytest

from trio_nsqd.options import OptionError, Options

from .process import COMMAND


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://app.example.test", "Sec-Fetch-Site": "cross-site", "Host": "proxy.example.test"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "http://app.example.test", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "https://app.example.test:8443"}, 403),
        ({"Origin": "https://app.example.test.other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
async def test_a_named_origin_may_publish(idle_rig, caplog, headers, status):
    rig = await idle_rig.start(http_allowed_origin="HTTPS://App.Example.Test:443/, http://localhost:3000")
    assert (await rig.http("POST /pub?topic=t", b"x", headers)).status == status
    assert ("--http-allowed-origin" in caplog.text) == (status == 403)


@pytest.mark.parametrize("origin", ["*", "null", "app.test", "https://*.app.test", "https://a.test/x", "http://é.test"])
def test_what_no_browser_sends_is_no_origin(origin):
    with pytest.raises(OptionError, match="expected an origin"):
        Options(http_allowed_origin=origin)


async def test_a_named_origin_is_not_thereby_trusted_and_the_log_says_so(idle_rig, auth_server, caplog):
    rig = await idle_rig.start(http_allowed_origin="https://app.test", auth_http_addresses=auth_server.address)
    assert (await rig.http("POST /pub?topic=t", b"x", {"Origin": "https://app.test"})).status == 401
    assert (await rig.http("POST /topic/create?topic=t", headers={"Origin": "https://app.test"})).status == 403
    hint = "client 127.0.0.1:50000: refused POST /topic/create: this needs an address within --http-trusted-cidr"
    assert hint in caplog.text


@pytest.fixture
def shared_folder():
    """Unlike `tmp_path`, it has no private folder above it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.mark.parametrize(
    ("umask", "folder_mode", "status"), [("022", 0o755, b"200"), ("000", 0o750, b"200"), ("000", 0o755, b"403")]
)
def test_a_unix_socket_that_any_user_may_open_is_not_trusted(
    spawn, auth_server, shared_folder, umask, folder_mode, status
):
    shared_folder.chmod(folder_mode)
    daemon = spawn(
        f"--http-address={shared_folder}/http",
        f"--auth-http-address={auth_server.address}",
        command=["sh", "-c", f'umask {umask} && exec "$@"', "sh", *COMMAND],
    )
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(daemon.http)
        client.sendall(b"POST /topic/create?topic=t HTTP/1.0\r\n\r\n")
        assert client.recv(4096).split()[1] == status


@pytest.mark.parametrize(
    ("codings", "status"),
    [
        (["Chunked "], 200),
        (["gzip, chunked"], 501),
        (["gzip", "chunked"], 501),
        (["chunked", "chunked"], 400),
        (["identity"], 501),
    ],
)
async def test_a_transfer_encoding_that_we_cannot_undo_is_refused(rig, codings, status):
    fields = "".join(f"Transfer-Encoding: {coding}\r\n" for coding in codings)
    stream = rig.dial_http()
    await stream.send(f"POST /pub?topic=t HTTP/1.1\r\n{fields}Host: a\r\n\r\n1\r\nx\r\n0\r\n\r\n".encode())
    assert int((await stream.receive()).split()[1]) == status
    assert bool(await rig.topics()) == (status == 200)


def test_a_trusted_network_with_no_auth_server_is_not_taken_for_a_guard(spawn, auth_server, tmp_path):
    warning, flag = "callers outside --http-trusted-cidr may also", "--http-trusted-cidr=10.0.0.0/8"
    assert warning in spawn(flag).log
    assert warning not in spawn(flag, f"--auth-http-address={auth_server.address}", data=tmp_path / "other").log
