"""Real processes, and a blocking client for them."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from . import forked, wire

COMMAND = [sys.executable, "-m", "trio_nsqd"]
ANY_PORT = [f"--{name}-address=127.0.0.1:0" for name in ("tcp", "http", "https")]


def program(name, path=None):
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


def nsq_program(name):
    return shutil.which(name, path=os.environ.get("NSQ_BIN")) or pytest.skip(f"no {name} in $NSQ_BIN or on PATH")


def in_namespace(kind, setup):
    """A prefix that runs a command in a new namespace, after a shell command there."""
    prefix = [program("unshare"), "--map-root-user", kind, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    return prefix


def eventually(check, timeout=15):
    """The first true value that `check` returns."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def run(*arguments, stdin=b"", env=None):
    """`trio-nsqd` to its end: status, output, and errors as text. With `env`, Python itself starts under that."""
    arguments = [*map(str, arguments)]
    if env:
        done = subprocess.run([*COMMAND, *arguments], input=stdin, capture_output=True, timeout=60, env=env)
        status, output, errors = done.returncode, done.stdout, done.stderr
    else:
        status, output, errors = forked.run(arguments, stdin)
    assert b"Traceback" not in errors, errors.decode()
    return status, output, errors.decode()


def request(address, line, body=None, headers=None):
    with closing(http.client.HTTPConnection(address, timeout=15)) as connection:
        connection.request(*line.split(" ", 1), body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


class Client:
    def __init__(self, address, magic=b"  V2"):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host.strip("[]"), int(port)), 15)
        self.socket.sendall(magic)
        self._buffer, self._frames = bytearray(), []

    def send(self, data):
        self.socket.sendall(data)

    def frames(self):
        """At least one; none once the daemon has closed the connection."""
        frames, self._frames = self._frames, []
        with suppress(ConnectionError):
            while not frames and (data := self.socket.recv(1 << 20)):
                self._buffer += data
                frames = [frame for frame in wire.take_frames(self._buffer) if frame != "_heartbeat_"]
        return frames

    def ask(self, data=b""):
        self.send(data)
        first, *self._frames = self.frames() or [None]
        return first


class Process:
    """A daemon: ours, or with `command` one of NSQ's. Its addresses are read from its log."""

    def __init__(self, data, flags=(), command=COMMAND, listen=ANY_PORT, env=None):
        self.data, self.flags = data and Path(data), list(flags)
        self._command, self._env = [*command, *listen, *([f"--data-path={data}"] if data else [])], env

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def launch(self):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command, env = [*self._command, *self.flags], os.environ | (self._env or {})
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, env=env)
        self.pid = self.process.pid
        return self

    def start(self):
        def listening():
            assert self.process.poll() is None, self.log
            found = dict(re.findall(r"(TCP|HTTPS?): listening on ([^\s,\"]+)", self.log))
            return "HTTP" in found and ("TCP" in found or "nsqadmin" in self.log) and found

        self.launch()
        found = eventually(listening, 60)
        self.tcp, self.http = found.get("TCP"), found["HTTP"]
        self.tcp_flag, self.http_flag = f"--nsqd-tcp-address={self.tcp}", f"--nsqd-http-address={self.http}"
        return self

    @property
    def https(self):
        return eventually(lambda: re.search(r"HTTPS: listening on ([^\s\"]+)", self.log))[1]

    def flag_for(self, command):
        return self.tcp_flag if command in ("pub", "cancel", "tail") else self.http_flag

    def stop(self, signal=15):
        self.process.send_signal(signal)
        return self.process.wait(15)

    def kill(self):
        self.stop(9)

    def ok(self, line, body=None):
        status, data = request(self.http, line, body)
        assert status == 200, data
        return json.loads(data) if data.startswith((b"{", b"[")) else data

    def create(self, topic="t", *channels):
        self.ok(f"POST /topic/create?topic={topic}")
        for channel in channels:
            self.ok(f"POST /channel/create?topic={topic}&channel={channel}")

    def topic(self, name="t"):
        return self.ok(f"GET /stats?format=json&topic={name}")["topics"][0]

    def channel(self, name="c", topic="t"):
        return self.ok(f"GET /stats?format=json&topic={topic}&channel={name}")["topics"][0]["channels"][0]

    def publish(self, bodies, topic="t"):
        self.ok(f"POST /mpub?topic={topic}&binary=1", len(bodies).to_bytes(4) + b"".join(map(wire.sized, bodies)))

    def consumer(self, topic="t", channel="c", ready=2500):
        client = Client(self.tcp)
        assert client.ask(wire.identify(output_buffer_timeout=25) + f"SUB {topic} {channel}\n".encode()) == "OK"
        assert client.ask(f"RDY {ready}\n".encode()) == "OK"
        return client

    def drain(self, topic="t", channel="c"):
        """Finish messages until the channel has none left but dead ones."""
        client, messages = self.consumer(topic, channel), []
        client.socket.settimeout(0.05)

        def drained():
            with suppress(TimeoutError):
                while frames := client.frames():
                    messages.extend(frames)
                    client.send(wire.fin(frames))
            figures = self.channel(channel, topic)
            return not any(figures[key] for key in ("depth", "in_flight_count", "deferred_count"))

        eventually(drained, 60)
        client.socket.close()
        return messages

    def cpu(self):
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
