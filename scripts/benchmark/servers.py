"""A daemon under measurement, on loopback, with a data folder of its own."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

OURS = [sys.executable, "-m", "trio_nsqd"]


def nsq_program(name):
    return shutil.which(name, path=os.environ.get("NSQ_BIN"))


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


class Server:
    def __init__(self, command, *flags):
        self._folder = tempfile.TemporaryDirectory(prefix="nsq-bench-")
        self.path = Path(self._folder.name)
        self.tcp, self.http, https = free_ports(3)
        self._command = [
            *command,
            f"--tcp-address=127.0.0.1:{self.tcp}",
            f"--http-address=127.0.0.1:{self.http}",
            f"--https-address=127.0.0.1:{https}",
            "--broadcast-address=127.0.0.1",
            f"--data-path={self.path}",
            *flags,
        ]
        self.start()

    def start(self):
        """Returns the seconds until it answered."""
        started = time.perf_counter()
        with open(self.path / "log", "ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        while self.process.poll() is None and time.perf_counter() < started + 60:
            try:
                self.request("GET", "/ping")
                return time.perf_counter() - started
            except OSError:
                time.sleep(0.005)
        raise RuntimeError(f"the daemon did not start: {(self.path / 'log').read_text()[-500:]}")

    def stop(self, signal):
        """Returns the seconds until it had gone."""
        started = time.perf_counter()
        self.process.send_signal(signal)
        self.process.wait(60)
        return time.perf_counter() - started

    def request(self, method, target, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.http, timeout=60)) as connection:
            connection.request(method, target, body)
            response = connection.getresponse()
            data = response.read()
        if response.status != 200:
            raise RuntimeError(f"{method} {target}: {response.status} {data!r}")
        return data

    def create(self, topic, *channels):
        self.request("POST", f"/topic/create?topic={topic}")
        for channel in channels:
            self.request("POST", f"/channel/create?topic={topic}&channel={channel}")

    def topic(self, name):
        return json.loads(self.request("GET", f"/stats?format=json&topic={name}&include_clients=false"))["topics"][0]

    def cpu(self):
        """Seconds, in all its threads."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def memory(self, field="VmHWM"):
        """Resident MB: at its peak, or with "VmRSS" now."""
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.process.pid}/status").read_text().splitlines())
        return int(status[field].split()[0]) / 1024

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def disk(self):
        """MB."""
        du = subprocess.run(["du", "-sk", self.path], capture_output=True)  # files may vanish as it counts
        return int(du.stdout.split()[0]) / 1024

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()
        os.sync()  # so that the next run does not pay for this one's writes
