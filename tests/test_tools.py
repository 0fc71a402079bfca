"""The command-line tools, as a user runs them."""

import json
import os
import pty
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from . import wire
from .process import COMMAND, eventually, run


@pytest.fixture
def daemon(spawn):
    return spawn("--retain=1h", "--max-msg-size=1000", "--max-body-size=3000")


def tool(daemon, *arguments, stdin=b""):
    status, output, error = run(*arguments, daemon.flag_for(arguments[0]), stdin=stdin)
    assert status == 0, error
    return output


def on_terminal(daemon, *arguments, stdin=None):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, *arguments, daemon.flag_for(arguments[0])], stdin=stdin, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    output = b""
    with open(ours, "rb", buffering=0) as screen, suppress(OSError):
        while data := screen.read(4096):
            output += data
    assert process.wait() == 0
    return output


def test_pub_takes_lines_as_people_save_them(daemon):
    many = wire.numbered(5000, 300)
    tool(daemon, "pub", "t", stdin="\ufeffcafé\r\n\r\n \n\na\rb\n".encode() + b"\r\n".join(many))
    assert wire.bodies(daemon.drain()) == ["café".encode(), b" ", b"a\rb", *many]
    tool(daemon, "pub", "t", "two words", "é", "--defer=10ms")
    assert wire.bodies(daemon.drain()) == [b"two words", "é".encode()]


def test_pub_fails_unless_all_were_acknowledged(daemon):
    status, _, error = run("pub", "t", daemon.tcp_flag, stdin=b"a\n\nb\n" + bytes(1001) + b"\nc\n")
    assert status == 1 and "line 4 is longer" in error and "first 2 messages were acknowledged" in error
    status, _, error = run("pub", "t", daemon.tcp_flag, stdin="a\n".encode("utf-16"))
    assert status == 1 and "UTF-16" in error
    assert "CR alone" in run("pub", "t", daemon.tcp_flag, stdin=b"a\rb\r")[2]
    daemon.ok("POST /topic/config?topic=t&max_bytes=5000")
    status, _, error = run("pub", "t", daemon.tcp_flag, stdin=b"\n".join(wire.numbered(20_000, 100)))
    assert status == 1 and "E_MPUB_FAILED" in error and f"first {daemon.topic()['depth'] - 2} messages" in error


def test_a_wrong_address_is_explained(daemon):
    assert "is it the HTTP port?" in run("pub", "t", "x", f"--nsqd-tcp-address={daemon.http}")[2]
    assert run("pub", "t", "x", f"--nsqd-tcp-address=:{daemon.tcp.split(':')[1]}")[0] == 0
    assert run("pub", "t", "x", "--nsqd-tcp-address=a..b:1")[0] == 1
    daemon.kill()
    for arguments, flag in [(("tail", "t"), "--nsqd-tcp-address"), (("stat",), "--nsqd-http-address")]:
        status, _, error = run(*arguments, daemon.flag_for(arguments[0]))
        assert status == 1 and flag in error


def test_tail_watches_or_finishes_exactly_what_it_prints(daemon):
    daemon.publish(wire.numbered(10))
    assert tool(daemon, "tail", "t", "-n", 10).split() == wire.numbered(10)
    assert tool(daemon, "tail", "t", "--channel=c", "-n", 3).split() == wire.numbered(3)
    assert [(m.body, m.attempts) for m in daemon.drain()] == [(body, 1) for body in wire.numbered(7, start=3)]


def test_tail_ends_cleanly_on_a_signal_or_a_closed_pipe(daemon):
    command = [*COMMAND, "tail", "t", "--channel=c", daemon.tcp_flag]
    for printed, ending in enumerate([signal.SIGINT, None], 1):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            daemon.publish([b"printed"])
            assert process.stdout.readline() == b"printed\n"
            if ending:
                process.send_signal(ending)
            else:
                process.stdout.close()
                daemon.publish([b"not printed"])
            assert process.wait(10) == 0
        assert daemon.channel()["finish_count"] == printed
    assert wire.bodies(daemon.drain()) == [b"not printed"]


def test_tail_prints_each_once_to_a_slow_reader(spawn):
    daemon, bodies = spawn("--msg-timeout=200ms"), wire.numbered(1000, 200)
    daemon.publish(bodies)
    command = [*COMMAND, "tail", "t", "--channel=c", "-n1000", daemon.tcp_flag]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        eventually(lambda: daemon.topic()["channels"] and daemon.channel()["finish_count"])
        time.sleep(0.7)
        assert process.stdout.read().split() == bodies
    assert (process.returncode, daemon.channel()["finish_count"], daemon.channel()["timeout_count"]) == (0, 1000, 0)


def test_pub_and_tail_ask_for_nothing_that_a_daemon_may_forbid(spawn):
    daemon = spawn("--max-heartbeat-interval=2s", "--min-output-buffer-timeout=100ms")
    tool(daemon, "pub", "t", "x")
    assert tool(daemon, "tail", "t", "-n1") == b"x\n"


def test_on_a_terminal(daemon, tmp_path):
    (tmp_path / "lines").write_bytes(b"\x1b]0;title\x07 \xff\n")
    with open(tmp_path / "lines") as lines:
        assert b"1 acknowledged" in on_terminal(daemon, "pub", "t", stdin=lines)
    assert on_terminal(daemon, "tail", "t", "-n1") == b"\\x1b]0;title\\x07 \\xff\r\n"
    assert on_terminal(daemon, "stat", "--count=1", "--interval=10ms").count(b"health: OK") == 2


def test_stat_is_plain_when_piped(daemon):
    daemon.publish(wire.numbered(5))
    consumer = daemon.consumer(ready=2)
    consumer.ask()
    assert tool(daemon, "stat", "--interval=10ms").decode().splitlines() == [
        "TOPIC  CHANNEL  DEPTH  IN/S  OUT/S  IN-FLIGHT  DEFERRED  DEAD  CONSUMERS  STATE",
        "t      -            0     0      -          -         -     -          -  active",
        "t      c            3     0      0          2         0     0          1  active",
    ]


def test_peek_dead_and_seek(daemon):
    daemon.create("t", "c")
    daemon.ok("POST /channel/config?topic=t&channel=c&max_attempts=1")
    daemon.publish([b"good", b"bad\n", b"worse"])
    consumer = daemon.consumer()
    good, bad, worse = (consumer.ask() for _ in range(3))
    assert json.loads(tool(daemon, "peek", "t", "c", "--state=in_flight", "-n1", "--json"))["body_base64"] == "Z29vZA=="
    assert consumer.ask(wire.fin([good]) + wire.req([bad, worse]) + b"CLS\n") == "CLOSE_WAIT"
    assert [line.split()[::3] for line in tool(daemon, "dead", "t", "c").splitlines()] == [
        [bad.id, b"bad\\n"],
        [worse.id, b"worse"],
    ]
    assert tool(daemon, "dead", "t", "c", "--requeue", "--id", bad.id.decode()) == b"requeued 1\n"
    assert tool(daemon, "seek", "t", "c", "--to=10m") == b"replayed 1, skipped 0\n"
    assert tool(daemon, "dead", "t", "c", "--empty") == b"discarded 1\n"
    assert run("seek", "t", "nope", "--to=latest", daemon.http_flag)[::2] == (
        1,
        "trio-nsqd: the daemon said: CHANNEL_NOT_FOUND\n",
    )


def test_with_tls_and_auth(spawn, certificates, auth_server, monkeypatch):
    guards = "--tls-client-auth-policy=require-verify", f"--auth-http-address={auth_server.address}"
    daemon = spawn(*certificates.flags, *guards)
    assert "needs a secret" in run("pub", "t", "x", daemon.tcp_flag)[2]
    assert "requires TLS" in run("stat", daemon.http_flag)[2]
    tls = f"--tls-root-ca-file={certificates.ca}", f"--tls-cert={certificates.client}"
    daemon.http_flag = f"--nsqd-http-address={daemon.https}"
    tool(daemon, "pub", "t", "x", *tls, "--auth-secret=s3cret")
    monkeypatch.setenv("TRIO_NSQD_AUTH_SECRET", "s3cret")
    assert tool(daemon, "tail", "t", "-n1", *tls) == b"x\n"
    assert b"\nt " in tool(daemon, "stat", "--interval=1ms", *tls)
    assert "--http-trusted-cidr" in run("peek", "t", *tls, daemon.http_flag)[2]
    assert auth_server.requests[0][2]["common_name"] == ["billing"] and auth_server.requests[0][2]["tls"] == ["true"]
    assert "s3cret" not in daemon.log


def test_the_tools_trust_an_intermediate_authority_without_its_root(spawn, certificates):
    certificates.authority = certificates.authority.create_child_ca()
    certificates.authority.cert_pem.write_to_path(certificates.ca)
    certificates.issue(certificates.server, "127.0.0.1")
    daemon = spawn(*certificates.flags, "--tls-required")
    tool(daemon, "pub", "t", "x", f"--tls-root-ca-file={certificates.ca}")
    assert tool(daemon, "tail", "t", "-n1", f"--tls-root-ca-file={certificates.ca}") == b"x\n"
