import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from trio_nsqd.logger import Formatter, logger

from . import wire
from .process import COMMAND, Client, Process, eventually, program, request, run
from .test_nsqd_data import unpack


def test_notifications_from_import_to_stop(tmp_path, tmp_path_factory):
    unpack("nsqd-data.tar.gz", tmp_path / "data")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(path := f"{tmp_path_factory.mktemp('s')}/notify")
        manager.settimeout(10)

        def until(start):
            heard = [manager.recv(4096).decode()]
            while not heard[-1].startswith(start):
                heard.append(manager.recv(4096).decode())
            return "\n".join(heard)

        daemon = Process(tmp_path / "data", env={"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "300000"}).launch()
        try:
            assert re.search(r"STATUS=Importing.*\nEXTEND_TIMEOUT_USEC=(.|\n)*STATUS=Serving on", until("READY=1"))
            assert "imported 198 messages" in daemon.log
            until("WATCHDOG=1")
            daemon.process.send_signal(signal.SIGHUP)
            assert "RELOADING=1\nMONOTONIC_USEC=" in until("READY=1")
            daemon.process.terminate()
            until("STOPPING=1")
            assert daemon.process.wait(10) == 0
        finally:
            daemon.kill()


@pytest.fixture
def activated(tmp_path):
    """A daemon that its first client will start, and its TCP and HTTP addresses."""
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    tcp, http = (f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes)
    for probe in probes:
        probe.close()
    activate = [program("systemd-socket-activate"), "-l", http, "-l", tcp, "--fdname=http:tcp"]
    daemon = Process(tmp_path, ["--sigterm=drain"], command=activate + COMMAND, listen=()).launch()
    try:
        eventually(lambda: daemon.log.count("Listening on") == 2)
        yield daemon, tcp, http
    finally:
        daemon.kill()


def test_socket_activation(activated):
    daemon, tcp, http = activated
    assert Client(tcp).ask(wire.pub("t", b"queued while it started")) == "OK"
    assert f'"tcp_port":{tcp.split(":")[1]}' in request(http, "GET /info")[1].decode()
    assert request(http, "POST /topic/delete?topic=t")[0] == 200
    assert daemon.stop() == 0


def test_a_drained_node_does_not_exit_only_for_its_sockets_to_start_it_again(activated):
    daemon, _, http = activated
    assert request(http, "PUT /config/drain")[0] < 300
    eventually(lambda: "socket units are stopped" in daemon.log)
    assert request(http, "POST /pub?topic=t", b"x")[0] == 503
    assert daemon.stop() == 0


def write_unit(folder, *arguments):
    status, unit, _ = run("systemd", *arguments)
    assert status == 0
    (path := folder / unit.decode().splitlines()[0].rpartition("/")[2]).write_bytes(unit)
    return path


@pytest.mark.parametrize("template", [[], ["--template"]])
def test_the_units_verify_and_are_hardened(tmp_path, template):
    analyze = program("systemd-analyze")
    service = write_unit(tmp_path, *template, "--", "--log-prefix", "100% $odd ", "-ack", "write")
    sockets = [write_unit(tmp_path, *template, f"--socket={name}") for name in ("tcp", "http")]
    instances = [str(path).replace("@", "@41") for path in (service, *sockets)]
    verdict = subprocess.run([analyze, "verify", "--recursive-errors=no", *instances], capture_output=True)
    assert (verdict.returncode, verdict.stderr) == (0, b"")
    subprocess.run(
        [analyze, "security", "--offline=true", "--threshold=20", instances[0]], check=True, capture_output=True
    )
    assert f'ExecStart={sys.executable} -P -m trio_nsqd "--log-prefix=100%% $$odd " --ack=write' in service.read_text()


def test_it_warns_of_paths_that_the_sandbox_cannot_read(tmp_path):
    (tmp_path / "nsqd.cfg").touch()
    os.chmod(tmp_path, 0o700)
    assert f"cannot read {tmp_path}/nsqd.cfg" in run("systemd", "--", f"--config={tmp_path}/nsqd.cfg")[2]
    assert "cannot see /home/queue" in run("systemd", "--", "--data-path=/home/queue")[2]


def test_a_unit_has_only_what_was_asked_for():
    assert b"/srv" not in run("systemd", env=os.environ | {"TRIO_NSQD_DATA_PATH": "/srv"})[1]
    assert run("systemd", "--template", "--", "--data-path=/srv")[0] == 2
    assert run("systemd", "--socket=http", "--", "--http-address=")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ("-- --http-address=localhost:1", "127.0.0.1:1\nFileDescriptorName"),
        ("-- --http-address=[::1]:1", "[::1]:1\nFileDescriptorName"),
        ("-- --http-address=0.0.0.0:1", "1\nBindIPv6Only=both"),
        ("--template -- --broadcast-address=node1", "%i51\nBindIPv6Only=both"),
        ("-- --http-address=/run/nsq/100%", "/run/nsq/100%%\nSocketMode=0660"),
    ],
)
def test_a_socket_unit_listens_as_the_daemon_would(arguments, lines):
    assert f"\nListenStream={lines}" in run("systemd", "--socket=http", *arguments.split())[1].decode()


def test_a_folder_under_run_is_made_again_after_a_reboot(tmp_path):
    unit = write_unit(tmp_path, "--", "--http-address=/run/nsq/http", "--data-path=/srv/nsq")
    verdict = subprocess.run([program("systemd-analyze"), "verify", "--recursive-errors=no", unit], capture_output=True)
    assert (verdict.returncode, verdict.stderr) == (0, b"")
    assert re.findall(r"ExecStartPre=\+.* install -d -o trio-nsqd .* (\S+)", unit.read_text()) == ["/run/nsq"]
    assert "a reboot empties /run/queue" in run("systemd", "--", "--data-path=/run/queue")[2]


@pytest.mark.parametrize(
    ("form", "journal", "pattern"),
    [
        ("text", False, r"\[nsqd\] \d{4}/\d\d/\d\d [\d:.]+ WARNING: a\\nb"),
        ("text", True, r"<4>a\\nb"),
        ("json", True, r'<4>\{"time": "[^"]+", "level": "warn", "message": "a\\nb"\}'),
    ],
)
def test_log_lines(form, journal, pattern):
    record = logger.makeRecord("trio_nsqd", 30, "", 0, "%s", ("a\nb",), None)
    assert re.fullmatch(pattern, Formatter(form, "[nsqd] ", journal).format(record))
