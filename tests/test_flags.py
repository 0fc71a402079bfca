import re
import subprocess
from pathlib import Path

import attrs
import pytest

from trio_nsqd import values
from trio_nsqd.cli.errors import UsageError
from trio_nsqd.cli.flags import load
from trio_nsqd.options import FLAGS, Options, StartupError

from .process import nsq_program, run


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("-snappy=0", "snappy", False),
        ("--snappy=F --snappy", "snappy", True),
        ("-msg-timeout 1h1m0.5s", "msg_timeout", 3660.5),
        ("--retain=7d12h", "retain", 7.5 * 86400),
        ("--sync-timeout=250µs", "sync_timeout", 0.00025),
        ("--max-rdy-count 0x10", "max_rdy_count", 16),
        ("--max-rdy-count=1 --max-rdy-count=010", "max_rdy_count", 8),
        ("--min-free-disk=1GB", "min_free_disk", 1 << 30),
        ("--tls-required", "tls_required", "true"),
        ("--tls-required=TCP-HTTPS", "tls_required", "tcp-https"),
        ("--log-prefix -x", "log_prefix", "-x"),
        ("--verbose --worker-id --http-address=", "http_address", ""),
        ("-lookupd-tcp-address a:1 --lookupd-tcp-address=[::1]:2", "lookupd_tcp_addresses", ("a:1", "[::1]:2")),
        ("--e2e-processing-latency-percentile=1.0,0.5", "e2e_processing_latency_percentiles", (1, 0.5)),
        ("--max-req-timeout=2h", "longest_defer", 7200),
    ],
)
def test_go_spellings(line, name, value):
    assert getattr(load(line.split()), name) == value


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--snapy", "unknown flag --snapy; did you mean --snappy?"),
        ("--snappy false", "'false'; write --snappy=false"),
        ("serve", "unexpected argument 'serve'"),
        ("--msg-timeout=5", "'5' for --msg-timeout"),
        ("--node-id=1024", "--node-id"),
        ("--tcp-address=4150", "--tcp-address"),
        ("--data-path", "--data-path needs a value"),
    ],
)
def test_a_mistake_is_named(line, named):
    with pytest.raises(UsageError, match=re.escape(named)):
        load(line.split())


CONFIG = """\
id = 5
nsqlookupd_tcp_addresses = [
    "127.0.0.1:4160",
]
data_path = "/srv/données"

msg_timeout = 1500
sync_timeout = "3s"
e2e_processing_latency_percentiles = [1.0, 0.99]
tls_required = false
tls_min_version = ""
max_rdy_count = 1
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_flag_beats_a_variable_beats_the_file(tmp_path, monkeypatch, encoding, newline):
    (tmp_path / "nsqd.cfg").write_text(CONFIG, encoding, newline=newline)
    monkeypatch.setenv("TRIO_NSQD_MAX_RDY_COUNT", "2")
    monkeypatch.setenv("TRIO_NSQD_NODE_ID", "6")
    assert load(["-config", str(tmp_path / "nsqd.cfg"), "--node-id=7"]) == Options(
        node_id=7,
        max_rdy_count=2,
        lookupd_tcp_addresses=["127.0.0.1:4160"],
        data_path=Path("/srv/données"),
        msg_timeout=1.5,
        sync_timeout=3,
        e2e_processing_latency_percentiles=[1, 0.99],
    )


@pytest.mark.parametrize(
    ("content", "error", "named"),
    [
        (b"snapy = true", UsageError, "unknown key snapy"),
        (b"tls-required = true", UsageError, "did you mean tls_required?"),
        (b"auth-http-address = ['a:1']", UsageError, "did you mean auth_http_addresses?"),
        (b"auth-http-addresses = ['a:1']", UsageError, "did you mean auth_http_addresses?"),
        (b"node_id = 1", UsageError, "did you mean id?"),
        (b"msg_timeout = 1.5", UsageError, "for msg_timeout in"),
        (b"data_path = 5", UsageError, "for data_path in"),
        (b"id = ", StartupError, "Invalid value"),
        ("id = 1".encode("utf-16"), StartupError, "not UTF-8"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, content, error, named):
    (tmp_path / "nsqd.cfg").write_bytes(content)
    with pytest.raises(error, match=re.escape(named)):
        load([f"--config={tmp_path}/nsqd.cfg"])


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("", "127.0.0.1"),
        ("--lookupd-tcp-address=a:1", "0.0.0.0"),
        ("--broadcast-address=node1", "0.0.0.0"),
        ("--lookupd-tcp-address=a:1 --broadcast-address=localhost", "127.0.0.1"),
        ("--broadcast-address=::1", "127.0.0.1"),
    ],
)
def test_listeners_default_to_loopback_unless_others_must_reach_them(line, host):
    options = load(line.split())
    assert [options.listen_address(name) for name in ("tcp", "https")] == [f"{host}:4150", f"{host}:4152"]


@pytest.mark.parametrize("text", ["0s", "1ns", "1.5µs", "250ms", "2.5s", "1m30s", "100h0m0.001s"])
def test_durations_print_as_they_are_read(text):
    assert values.format_duration(values.duration(text)) == text


def test_options_survive_being_copied():
    assert attrs.evolve(options := Options(tls_required=True, ttl="1m"), ack="sync") == options


def test_exit_statuses_and_help():
    assert run("-bogus")[::2] == (2, "trio-nsqd: unknown flag --bogus\n")
    assert "Did you mean 'peek'?" in run("pek")[2]
    version = rb"nsqd v1\.3\.0-[a-z]+ \(built w/[a-z0-9.]+\): trio-nsqd v[0-9.]+\n"
    assert re.fullmatch(version, run("-version")[1])
    status, text, _ = run("-h")
    assert status == 0 and all(f"--{flag.name} ".encode() in text for flag in FLAGS.values())


def test_every_flag_of_nsqd_is_declared():
    text = subprocess.run([nsq_program("nsqd"), "-help"], capture_output=True, text=True).stderr
    theirs = set(re.findall(r"^  -(\S+)", text, re.MULTILINE))
    assert theirs - {flag.name for flag in FLAGS.values()} == {"config", "version"}
