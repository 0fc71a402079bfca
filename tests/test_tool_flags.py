"""A command refuses a flag that it would not use, before it reaches for any daemon."""

import os
import socket
import sys

import pytest

from trio_nsqd.cli import main
from trio_nsqd.cli.commands import COMMANDS
from trio_nsqd.cli.target import HttpTarget, TcpTarget

OVER_TCP = ["pub t body", "cancel t key", "tail t"]
OVER_HTTP = [
    "stat",
    "peek t",
    "dead t c --empty",
    "discard t c 0123456789abcdef",
    "seek t c --to=latest",
    "dump",
    f"load {os.devnull}",
    "move --to=127.0.0.1:1",
]
OFFLINE = ["check", "export out", "systemd"]


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process, and returns why it was refused."""

    def forbidden(*_):
        pytest.fail("it tried to connect")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["trio-nsqd", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main.main()
        output, error = capsys.readouterr()
        assert (stop.value.code, output) == (2, ""), error
        return error

    monkeypatch.setattr(socket.socket, "connect", forbidden)
    monkeypatch.setattr(main.gc, "freeze", lambda: None)
    monkeypatch.chdir(tmp_path)
    return run


def test_every_command_is_covered():
    assert {line.split()[0] for line in [*OVER_TCP, *OVER_HTTP, *OFFLINE]} == COMMANDS.keys()


@pytest.mark.parametrize("line", OVER_TCP)
def test_a_tcp_command_takes_no_http_address(line, refusal, monkeypatch):
    assert "--nsqd-http-address" in refusal(f"{line} --nsqd-tcp-address=127.0.0.1:1 --nsqd-http-address=127.0.0.1:2")
    monkeypatch.setenv("TRIO_NSQD_NSQD_HTTP_ADDRESS", "127.0.0.1:2")
    assert "give --nsqd-tcp-address" in refusal(line)


@pytest.mark.parametrize("line", OVER_HTTP)
def test_an_http_command_takes_no_tcp_address_and_no_secret(line, refusal, monkeypatch):
    assert "--nsqd-tcp-address" in refusal(f"{line} --nsqd-tcp-address=127.0.0.1:1 --nsqd-http-address=127.0.0.1:2")
    said = refusal(f"{line} --auth-secret=s3cret")
    assert "--auth-secret" in said and "s3cret" not in said
    assert "TLS flags cannot apply" in refusal(f"{line} --tls --nsqd-http-address=http://127.0.0.1:2")
    monkeypatch.setenv("TRIO_NSQD_NSQD_TCP_ADDRESS", "127.0.0.1:1")
    assert "give --nsqd-http-address" in refusal(line)


def test_a_flag_beats_a_variable_beats_the_default(monkeypatch):
    assert (TcpTarget().address, HttpTarget().address) == ("127.0.0.1:4150", "127.0.0.1:4151")
    monkeypatch.setenv("TRIO_NSQD_NSQD_TCP_ADDRESS", "127.0.0.1:4150")
    assert HttpTarget().address == "127.0.0.1:4151"
    monkeypatch.setenv("TRIO_NSQD_NSQD_TCP_ADDRESS", "a:1")
    assert HttpTarget(nsqd_http_address="127.0.0.1:4151").address == "127.0.0.1:4151"
    monkeypatch.setenv("TRIO_NSQD_NSQD_HTTP_ADDRESS", "a:2")
    assert (TcpTarget().address, HttpTarget().address) == ("a:1", "a:2")
    assert TcpTarget(nsqd_tcp_address="b:1").address == "b:1"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("dead t c --empty -n1", "act on all"),
        ("dead t c --empty --json", "act on all"),
        ("dead t c --all -n1", "one of --all and --limit"),
        ("dead t c --id=0123456789abcdef", "one of --requeue and --empty"),
        ("dead t c --empty --id=a --id b", "--id is given more than once"),
        ("dump --topic=a --topic=b", "--topic is given more than once"),
        ("peek t -n1 --limit=2", "--limit is given more than once"),
        ("check --data-path=a --data-path=b", "--data-path is given more than once"),
        ("dead t c --empty --id=", "--id is given an empty value"),
        ("pub t body --key=", "--key is given an empty value"),
        ("tail t --channel=", "--channel is given an empty value"),
        ("pub t body --tls-root-ca-file=", "--tls-root-ca-file is given an empty value"),
        ("stat --nsqd-http-address=", "--nsqd-http-address is given an empty value"),
        ("check --repair --data-path=", "--data-path is given an empty value"),
        ("systemd --socket=", "--socket is given an empty value"),
        ("pub t body --tls-key=alone", "--tls-key needs --tls-cert"),
        ("peek t --state=dead", "--state needs a CHANNEL"),
        ("dump --nsqd-http-address=http://127.0.0.1:2/?topic=a", "no query"),
        ("move --tls --nsqd-http-address=127.0.0.1:2 --to=http://127.0.0.1:1", "URL in --to"),
        ("stat --lookupd-http-address=127.0.0.1:1 --nsqd-http-address=127.0.0.1:4151", "give one of"),
        ("systemd -- --version", "would not serve"),
    ],
)
def test_what_would_be_ignored_is_refused(line, reason, refusal):
    assert reason in refusal(line)
