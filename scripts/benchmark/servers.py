"""Servers under measurement, each on loopback with a data folder of its own."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import takewhile
from pathlib import Path

from . import clients, slow_disk

OURS = (sys.executable, "-P", "-m", "trio_nsqd")


def nsq_program(name):
    return shutil.which(name, path=os.environ.get("NSQ_BIN"))


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def wait_for(check, what, seconds=120):
    deadline = time.perf_counter() + seconds
    while not check():
        if time.perf_counter() > deadline:
            raise RuntimeError(f"waited {seconds} s for {what}")
        time.sleep(0.02)


def proc_field(pid, file, field):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[field].split()[0])


class Server:
    """A process, and what Linux says that it uses. It runs within a `with` block."""

    verb = None  # the only way to publish to it, if it has just one

    def __init__(self, command, *flags, cloud_disk=False):
        self._folder = tempfile.TemporaryDirectory(prefix="nsq-bench-")
        self.path = Path(self._folder.name)
        self._command = [*command, *self._addresses(), *flags]
        self._popen = slow_disk.popen if cloud_disk else subprocess.Popen

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, kind, error, _):
        self.process.kill()
        self.process.wait()
        if isinstance(error, Exception):
            error.add_note(f"The log of {' '.join(self._command)} ends:\n{self._log_tail()}")
        self._folder.cleanup()
        os.sync()  # so that the next run does not pay for this one's writes

    def _log_tail(self):
        return (self.path / "log").read_text(errors="replace")[-1500:]

    def start(self):
        """Returns the seconds until it answered."""
        with open(self.path / "log", "ab") as log:
            self.process = self._popen(self._command, stdout=log, stderr=log)
        started = time.perf_counter()
        while self.process.poll() is None and time.perf_counter() < started + 60:
            try:
                self._ping()
                return time.perf_counter() - started
            except OSError:
                time.sleep(0.005)
        self.process.kill()
        raise RuntimeError(f"{self._command[0]} did not start: {self._log_tail()}")

    def stop(self, signal):
        """Returns the seconds until it had gone."""
        started = time.perf_counter()
        self.process.send_signal(signal)
        self.process.wait(60)
        return time.perf_counter() - started

    def settle(self, quiet=0.03, longest=20):
        """Wait until it has used under a twentieth of a core for `quiet` seconds, or for `longest` in all."""
        for _ in range(int(longest / quiet)):
            before = self.cpu()
            time.sleep(quiet)
            if self.cpu() - before < quiet / 20:
                return

    def cpu(self):
        """Seconds, in all its threads. This is clock_getcpuclockid's clock, as /proc counts in steps of 10 ms."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def memory(self, field="VmHWM"):
        """Resident MB: at its peak, or with "VmRSS" now."""
        return self._proc("status", field) / 1024

    def bytes_read(self):
        """From files, whether or not they were in the page cache."""
        return self._proc("io", "rchar")

    def bytes_written(self):
        return self._proc("io", "wchar")

    def _proc(self, file, field):
        return proc_field(self.process.pid, file, field)

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def disk(self):
        """MB."""
        du = subprocess.run(["du", "-sk", self.path], capture_output=True)  # files may vanish as it counts
        return int(du.stdout.split()[0]) / 1024


class Daemon(Server):
    """trio-nsqd or nsqd."""

    def _addresses(self):
        self.tcp, self.http, https = free_ports(3)
        return [
            f"--tcp-address=127.0.0.1:{self.tcp}",
            f"--http-address=127.0.0.1:{self.http}",
            f"--https-address=127.0.0.1:{https}",
            "--broadcast-address=127.0.0.1",
            f"--data-path={self.path}",
        ]

    def _ping(self):
        self.request("GET", "/ping")

    def request(self, method, target, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.http, timeout=60)) as connection:
            connection.request(method, target, body)
            response = connection.getresponse()
            data = response.read()
        if response.status != 200:
            raise RuntimeError(f"{method} {target}: {response.status} {data!r}")
        return data

    def create(self, topics, channels=()):
        """Many at a time, so that they share syncs."""
        with ThreadPoolExecutor(32) as pool:
            for targets in (
                [f"/topic/create?topic={topic}" for topic in topics],
                [f"/channel/create?topic={topic}&channel={channel}" for topic in topics for channel in channels],
            ):
                list(pool.map(partial(self.request, "POST"), targets))

    def topics(self, query=""):
        return json.loads(self.request("GET", f"/stats?format=json&include_clients=false{query}"))["topics"]

    def topic(self, name):
        return self.topics(f"&topic={name}")[0]

    def undistributed(self):
        """How many messages its topics have not yet handed to their channels."""
        return sum(topic["depth"] for topic in self.topics())

    def unfinished(self):
        channels = [channel for topic in self.topics() for channel in topic["channels"]]
        return sum(channel[key] for channel in channels for key in ("depth", "in_flight_count", "deferred_count"))


class Redis(Server):
    """A topic is a stream, and a channel is a consumer group."""

    verb = "XADD"

    def _addresses(self):
        [self.tcp], self._groups = free_ports(1), []
        return ["--bind", "127.0.0.1", "--port", str(self.tcp), "--dir", str(self.path)]

    def _ping(self):
        self._ask(["PING"])

    def _ask(self, commands):
        """Returns the lines of each reply. ECHO marks where a reply ends."""
        with clients.connect(self.tcp) as sock, sock.makefile("rb") as lines:
            sock.sendall("".join(f"{command}\r\nECHO end\r\n" for command in commands).encode())
            replies = [list(takewhile(lambda line: line != b"end\r\n", lines)) for _ in commands]
        if errors := [reply for reply in replies if reply[0].startswith(b"-")]:
            raise RuntimeError(f"Redis answered {errors[0][0]!r}")
        return replies

    def create(self, topics, channels=()):
        """A stream comes with its first group or entry."""
        groups = [f"{topic} {channel}" for topic in topics for channel in channels]
        self._ask([f"XGROUP CREATE {group} 0 MKSTREAM" for group in groups])
        self._groups += groups

    def unfinished(self):
        return sum(int(reply[1][1:]) for reply in self._ask([f"XPENDING {group}" for group in self._groups]))
