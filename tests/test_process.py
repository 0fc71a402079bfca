"""A real process: signals, sockets, and `kill -9`."""

import itertools
import json
import random
import signal
import socket
import ssl
import stat
import threading
import time
from contextlib import suppress

import pytest
import trustme

from . import wire
from .auth_server import AuthServer
from .process import ANY_PORT, COMMAND, Client, Process, eventually, in_namespace, request, run


def publish_until_killed(daemon, numbers, acknowledged, rng):
    with suppress(OSError):
        client = Client(daemon.tcp)
        while True:
            batches = [[b"%d" % next(numbers) for _ in range(rng.choice([1, 1, 20]))] for _ in range(8)]
            for batch in batches:
                single = rng.choice([wire.pub("t", batch[0]), wire.dpub("t", 20, batch[0])])
                client.send(wire.mpub("t", batch) if len(batch) > 1 else single)
            for batch in batches:
                if client.ask() != "OK":
                    return
                acknowledged.update(batch)


def consume_until_killed(daemon, finished):
    with suppress(OSError, AssertionError):
        client = daemon.consumer(ready=50)
        while messages := client.frames():
            finished.update(wire.bodies(messages))
            client.send(wire.fin(messages))


@pytest.mark.parametrize("ack", ["sync", "write"])
def test_twelve_kills_lose_nothing_acknowledged(spawn, ack):
    acknowledged, finished, numbers, rng = set(), set(), itertools.count(), random.Random(1)
    for _ in range(12):
        daemon, before = spawn(f"--ack={ack}", "--max-bytes-per-file=100KB"), len(acknowledged)
        threads = [
            threading.Thread(target=publish_until_killed, args=(daemon, numbers, acknowledged, rng)) for _ in "ab"
        ]
        threads.append(threading.Thread(target=consume_until_killed, args=(daemon, finished)))
        for thread in threads:
            thread.start()
        eventually(lambda: len(acknowledged) > before)  # noqa: B023
        time.sleep(rng.uniform(0, 0.35))
        daemon.kill()
        for thread in threads:
            thread.join()
    daemon = spawn()
    assert acknowledged <= finished | set(wire.bodies(daemon.drain()))
    assert daemon.channel()["dropped"] == {}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_whatever_clients_do(spawn, number):
    daemon = spawn()
    for _ in range(4):
        daemon.publish([bytes(1 << 20)] * 4, "big")
    daemon.publish(wire.numbered(100))
    stuck = [daemon.consumer("big"), Client(daemon.tcp, b"  V2PUB t\n\0"), Client(daemon.http, b"POST /pub HT")]
    consumer, messages = daemon.consumer(), []
    while len(messages) < 100:
        messages += consumer.frames()
    # The FINs are still in the kernel when the signal is handled.
    daemon.process.send_signal(signal.SIGSTOP)
    consumer.send(wire.fin(messages))
    daemon.process.send_signal(number)
    assert daemon.stop(signal.SIGCONT) == 0
    assert consumer.frames() == stuck[1].frames() == []
    daemon = spawn()
    assert (daemon.channel()["depth"], daemon.channel(topic="big")["depth"]) == (0, 16)


def test_the_folder_is_made_private_and_locked(spawn, tmp_path):
    daemon = spawn(data=tmp_path / "new/deep")
    daemon.publish([b"x"])
    status, _, error = run(*ANY_PORT, f"--data-path={daemon.data}")
    assert status == 1 and f"{daemon.data} is in use" in error
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in daemon.data.rglob("*"))


def test_a_taken_port_is_a_clear_failure(spawn, tmp_path):
    status, _, error = run(*ANY_PORT, f"--tcp-address={spawn().tcp}", f"--data-path={tmp_path}/other")
    assert status == 1 and "(--tcp-address): Address already in use" in error


def test_unix_sockets_and_their_leftovers(spawn, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    listen = [f"--tcp-address={folder}/tcp", f"--http-address={folder}/http"]
    spawn(listen=listen).kill()
    daemon = spawn(listen=listen)
    assert run("pub", "t", "hello", daemon.tcp_flag)[0] == 0
    assert run("peek", "t", daemon.http_flag)[1].endswith(b" hello\n")
    assert daemon.stop() == 0 and not list(folder.iterdir())


def test_ipv6(spawn):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    daemon = spawn(listen=["--tcp-address=[::1]:0", "--http-address=[::1]:0"])
    assert (client := Client(daemon.tcp)).ask(wire.pub("t", b"x")) == "OK"
    assert (
        daemon.ok("GET /stats?format=json")["producers"][0]["remote_address"]
        == f"[::1]:{client.socket.getsockname()[1]}"
    )


def served_names(daemon, certificates):
    host, _, port = daemon.https.rpartition(":")
    with certificates.context().wrap_socket(socket.create_connection((host, port)), server_hostname="localhost") as tls:
        return {name for _, name in tls.getpeercert()["subjectAltName"]}


def test_sighup_reloads_and_a_bad_file_changes_nothing(spawn, certificates, tmp_path):
    config = tmp_path / "nsqd.cfg"
    config.write_text("")
    daemon = spawn(*certificates.flags, f"--config={config}", "--log-format=json")
    consumer = daemon.consumer()

    certificates.issue(certificates.server, "localhost", "renewed.test")
    config.write_text('log_level = "debug"\nnsqlookupd_tcp_addresses = ["127.0.0.1:1"]')
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in daemon.log)

    config.write_text('log_level = "error"')
    with open(certificates.server, "w") as file:
        file.write("half a certificate")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "old settings stay: cannot load --tls-cert" in daemon.log)

    assert "renewed.test" in served_names(daemon, certificates)
    assert daemon.ok("GET /config/log_level") == b"1"
    assert daemon.ok("GET /config/nsqlookupd_tcp_addresses") == ["127.0.0.1:1"]
    daemon.publish([b"still here"])
    assert consumer.ask().body == b"still here"
    assert {json.loads(line)["level"] for line in daemon.log.splitlines()} >= {"info", "error"}


def test_sighup_reloads_the_authority_that_vouches_for_auth_servers(spawn, certificates):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with AuthServer(tls=context) as server:
        daemon = spawn(f"--auth-http-address=https://{server.address}/auth", f"--tls-root-ca-file={certificates.ca}")
        assert Client(daemon.tcp).ask(b"AUTH\n" + wire.sized(b"s3cret")).code == "E_AUTH_FAILED"
        authority.cert_pem.write_to_path(certificates.ca)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reloaded" in daemon.log)
        assert "permission_count" in Client(daemon.tcp).ask(b"AUTH\n" + wire.sized(b"s3cret"))


@pytest.mark.parametrize("how", ["request", "signal"])
def test_a_drain_ends_when_consumers_have_finished(spawn, how):
    daemon = spawn("--sigterm=drain")
    daemon.publish([b"x"])
    message = (consumer := daemon.consumer()).ask()
    daemon.ok("PUT /config/drain") if how == "request" else daemon.process.terminate()
    eventually(lambda: daemon.ok("GET /info")["draining"])
    assert request(daemon.http, "POST /pub?topic=t", b"y")[0] == 503
    time.sleep(0.4)
    assert daemon.process.poll() is None
    consumer.send(wire.fin([message]))
    assert daemon.process.wait(10) == 0


def test_the_log_says_which_interfaces_and_how_to_change_that(tmp_path):
    """In a network namespace of its own, where the default ports are free and no other host exists."""
    for flags, said in [
        ((), "on loopback only; to let"),
        (["--broadcast-address=node1"], "on every interface, because"),
    ]:
        daemon = Process(tmp_path, flags, in_namespace("--net", "true") + COMMAND, listen=()).start()
        try:
            eventually(lambda: said in daemon.log)  # noqa: B023
            assert daemon.tcp == ("0.0.0.0:4150" if flags else "127.0.0.1:4150")
        finally:
            daemon.kill()
