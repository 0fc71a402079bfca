"""No setting is dropped or changed without a word."""

import json
import os
import resource
import subprocess

import pytest

from trio_nsqd.cli import flags, serve
from trio_nsqd.cli.errors import UsageError
from trio_nsqd.cli.flags import variable
from trio_nsqd.options import FLAGS, Options

from .process import COMMAND, eventually, run


def load(*arguments, **environ):
    warnings = []
    return flags.load(arguments, warnings.append, environ), warnings


@pytest.mark.parametrize("name", ["TRIO_NSQD_AUTH_HTTP_ADDRESS", "TRIO_NSQD_AUTH_HTTP_ADDRESSES"])
def test_a_variable_is_named_after_the_flag_or_the_key(name):
    assert load(**{name: "a:1,b:2"}) == (Options(auth_http_addresses=["a:1", "b:2"]), [])


def test_two_spellings_of_a_variable_must_agree():
    assert load(TRIO_NSQD_ID="5", TRIO_NSQD_NODE_ID="5")[0].node_id == 5
    with pytest.raises(UsageError, match="TRIO_NSQD_ID and TRIO_NSQD_NODE_ID"):
        load(TRIO_NSQD_ID="5", TRIO_NSQD_NODE_ID="6")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("TRIO_NSQD_AUTH_ADDRESS", "auth-http-address"),
        ("TRIO_NSQD_TLS_REQUIRE", "tls-required"),
        ("TRIO_NSQD_TLS-REQUIRED", "tls-required"),
        ("trio_nsqd_tls_required", "tls-required"),
        ("TRIO_NSQD_CONFIGS", "config"),
    ],
)
def test_a_variable_that_nearly_matches_is_an_error(name, meant):
    with pytest.raises(UsageError, match=f"{name}; did you mean {variable(meant)}\\?"):
        load(**{name: "true"})


@pytest.mark.parametrize(
    "ending", ["PORT", "SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_4150_TCP_ADDR", "HTTP_PORT", "HTTP_SERVICE_HOST"]
)
def test_what_kubernetes_sets_for_a_service_of_our_name_only_warns(ending):
    options, (warning,) = load(**{f"TRIO_NSQD_{ending}": "hidden"})
    assert options == Options() and ending in warning and "hidden" not in warning


def test_the_tools_variables_are_no_mistake():
    names = ("nsqd-tcp-address", "nsqd-http-address", "auth-secret")
    assert load(**dict.fromkeys(map(variable, names), "a:1")) == (Options(), [])


def test_a_dashed_key_is_ignored_aloud(tmp_path):
    (config := tmp_path / "nsqd.cfg").write_text('log-level = "debug"\nnsqlookupd-tcp-addresses = ["a:1"]')
    options, warnings = load(f"--config={config}")
    assert options == Options()
    assert [warning.split("; write ")[1] for warning in warnings] == ["log_level", "nsqlookupd_tcp_addresses"]


@pytest.mark.parametrize(
    ("name", "limit"), [("max_msg_size", 1 << 28), ("max_body_size", 1 << 28), ("max_bytes_per_file", 1 << 38)]
)
def test_a_size_beyond_our_limit_is_lowered_aloud(name, limit):
    options, (warning,) = load(f"-{FLAGS[name].name}", "5000000000000")
    assert getattr(options, name) == limit and f"the limit is {limit} bytes" in warning
    assert load(f"-{FLAGS[name].name}={limit}") == (options, [])


def test_a_leading_zero_is_octal_only_in_a_flag_as_in_nsqd(tmp_path):
    (config := tmp_path / "nsqd.cfg").write_text('max_msg_size = "02000000"')
    expected = Options(max_msg_size=2_000_000), []
    assert load(f"--config={config}") == load(TRIO_NSQD_MAX_MSG_SIZE="02000000") == expected
    options, (warning,) = load("--max-msg-size=02000000", "--log-prefix=010")
    assert (options.max_msg_size, options.log_prefix) == (524288, "010") and "octal: 524288" in warning


@pytest.mark.parametrize(("name", "cause"), [("données", "set LC_ALL"), ("a\\u0000b", "no NUL")])
def test_a_path_that_no_file_can_have_is_named(tmp_path, name, cause):
    (config := tmp_path / "nsqd.cfg").write_text(f'data_path = "{tmp_path}/{name}"', "utf-8")
    status, _, errors = run("systemd", "--", f"--config={config}", env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert status == 2 and "data_path" in errors and cause in errors


def test_warnings_are_logged_in_the_chosen_format_at_start_and_reload(spawn):
    daemon = spawn("--log-format=json", env={"TRIO_NSQD_100%s": "1"})
    daemon.process.send_signal(1)
    eventually(lambda: "reloaded" in daemon.log)
    warnings = [line["message"] for line in map(json.loads, daemon.log.splitlines()) if line["level"] == "warn"]
    assert warnings == ["ignoring the variable TRIO_NSQD_100%s, which names no option"] * 2


def test_on_macos_the_descriptor_limit_stops_at_the_kernels(monkeypatch):
    unlimited, asked = 2**63 - 1, []
    monkeypatch.setattr(serve.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, b"24576\n"))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, unlimited))
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: asked.append(limits))
    serve.raise_descriptor_limit()
    assert asked == [(24576, unlimited)]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_output_to_a_full_disk_is_one_line_of_error(spawn):
    daemon = spawn()
    daemon.publish([bytes(20_000)])
    daemon.publish([b"short"], "small")  # so little that its write fails only at the last flush
    tools = ["stat", "--interval=1ms"], ["peek", "t", "--json"], ["peek", "small"], ["tail", "t", "-n1"]

    def lines_before_the_error(*arguments):
        with open("/dev/full", "wb") as full:
            done = subprocess.run([*COMMAND, *arguments], stdout=full, stderr=subprocess.PIPE, text=True, timeout=30)
        *before, said = done.stderr.splitlines()
        assert done.returncode == 1 and said.startswith("trio-nsqd: ") and said.endswith("No space left on device")
        return before

    for arguments in ["--version"], ["--help"], ["systemd", "--socket=tcp"]:
        assert not lines_before_the_error(*arguments), arguments
    for arguments in tools:
        assert not lines_before_the_error(*arguments, daemon.flag_for(arguments[0])), arguments
    daemon.stop()
    progress = lines_before_the_error("check", f"--data-path={daemon.data}")
    assert all(line.startswith("Reading: ") for line in progress)
