"""nsqlookupd, nsqadmin and statsd. NSQ's own programs are found through $NSQ_BIN or PATH."""

import json
import re
import socket
import socketserver
import subprocess
import threading
import time

import pytest

from . import wire
from .auth_server import AuthServer, Handler
from .process import eventually, nsq_program, request

LOCAL = "--broadcast-address=127.0.0.1"


@pytest.fixture
def lookupd(spawn):
    def start(tcp="127.0.0.1:0", http="127.0.0.1:0"):
        listen = [f"--tcp-address={tcp}", f"--http-address={http}"]
        return spawn(command=[nsq_program("nsqlookupd"), LOCAL], listen=listen, data=None)

    return start


def ports(lookupd, topic="t"):
    status, body = request(lookupd.http, f"GET /lookup?topic={topic}")
    return {f"127.0.0.1:{node['tcp_port']}" for node in json.loads(body)["producers"]} if status == 200 else set()


def test_a_mixed_cluster(lookupd, spawn, tmp_path):
    directory = lookupd()
    joined = [LOCAL, f"--lookupd-tcp-address={directory.tcp}"]
    (tmp_path / "go").mkdir()
    nodes = [spawn(*joined, data=tmp_path / name) for name in "ab"]
    nodes.append(spawn(*joined, data=tmp_path / "go", command=[nsq_program("nsqd")]))
    directory.ok("POST /channel/create?topic=t&channel=c")
    directory.ok("POST /channel/create?topic=t&channel=known")
    for number, node in enumerate(nodes):
        node.publish(wire.numbered(5, start=5 * number))
    eventually(lambda: ports(directory) == {node.tcp for node in nodes})
    tail = [nsq_program("nsq_tail"), f"--lookupd-http-address={directory.http}", "--topic=t", "--channel=c", "-n=15"]
    assert sorted(subprocess.run(tail, capture_output=True, timeout=30).stdout.split()) == sorted(wire.numbered(15))

    command = [nsq_program("nsqadmin"), f"--lookupd-http-address={directory.http}"]
    admin = spawn(command=command, listen=["--http-address=127.0.0.1:0"], data=None)
    assert [node["out_of_date"] for node in admin.ok("GET /api/nodes")["nodes"]] == [False] * 3
    assert admin.ok("GET /api/topics/t")["message_count"] == admin.ok("GET /api/topics/t/known")["depth"] == 15
    for action in ("pause", "empty"):
        admin.ok("POST /api/topics/t/known", json.dumps({"action": action}))
    assert [(node.channel("known")["paused"], node.channel("known")["depth"]) for node in nodes] == [(True, 0)] * 3


def test_registrations_follow_changes_restarts_and_config(lookupd, spawn):
    first, second = lookupd(), lookupd()
    daemon = spawn(LOCAL, f"--lookupd-tcp-address={first.tcp}")
    daemon.create("t", "c")
    consumer = daemon.consumer("e#ephemeral", "c#ephemeral")
    eventually(lambda: ports(first) and ports(first, "e%23ephemeral"))
    consumer.socket.close()
    eventually(lambda: first.ok("GET /topics")["topics"] == ["t"])

    first.kill()
    first = lookupd(first.tcp, first.http)
    eventually(lambda: ports(first) == {daemon.tcp}, timeout=5)
    assert first.ok("GET /channels?topic=t")["channels"] == ["c"]

    daemon.ok("PUT /config/nsqlookupd_tcp_addresses", json.dumps([second.tcp]))
    eventually(lambda: ports(second) and not ports(first))
    daemon.ok("POST /topic/delete?topic=t")
    eventually(lambda: not ports(second))


class Impostor(socketserver.ThreadingTCPServer):
    """Says `reply` to each connection, and then nothing."""

    daemon_threads = True

    def __init__(self, reply):
        self.visits, self.heard = 0, b""

        def handle(connection, *_):
            self.visits += 1
            connection.sendall(reply)
            while data := connection.recv(4096):
                self.heard += data
                connection.sendall(wire.sized(b"OK") * (data.count(b"REGISTER") if reply else 0))

        super().__init__(("127.0.0.1", 0), handle)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def test_bad_lookupds_block_nothing_and_are_retried_at_a_pace(spawn):
    with Impostor(b"") as silent, Impostor(b"HTTP/1.1 400 Bad Request\r\n\r\n") as http, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        addresses = silent.address, http.address, f"127.0.0.1:{dead.getsockname()[1]}"
        daemon = spawn(LOCAL, *(f"--lookupd-tcp-address={address}" for address in addresses))
        daemon.publish([b"x"])
        assert "does not answer" not in daemon.log  # so the OK did not wait for that
        assert wire.bodies([daemon.consumer().ask()]) == [b"x"]
        eventually(lambda: daemon.log.count("will keep trying") == 3)
        assert "is this its TCP port?" in daemon.log and http.visits < 8
        assert not any(daemon.ok("GET /stats?format=json")["lookupds"].values())
        assert daemon.stop() == 0


def test_a_new_topic_gets_the_channels_that_lookupd_knows(spawn):
    class Channels(Handler):
        def do_GET(self):
            time.sleep(0.2)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"channels": ["known", "gone#ephemeral"]}')

    with AuthServer(Channels) as web:
        identity = json.dumps({"broadcast_address": "127.0.0.1", "http_port": web.server_port}).encode()
        with Impostor(wire.sized(identity)) as directory:
            daemon = spawn(LOCAL, f"--lookupd-tcp-address={directory.address}")
            consumer = daemon.consumer()
            daemon.publish([b"x"])
            assert consumer.ask().body == b"x"
            assert [(c["channel_name"], c["message_count"]) for c in daemon.topic()["channels"]] == [
                ("c", 1),
                ("known", 1),
            ]
            eventually(lambda: b"REGISTER t\n" in directory.heard and b"REGISTER t known\n" in directory.heard)


def statsd_lines(spawn, **options):
    """The counters' totals and the gauges' last values, after the same traffic."""
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(10)
        flags = f"--statsd-address=127.0.0.1:{server.getsockname()[1]}", "--statsd-mem-stats=false"
        more = "--broadcast-http-port=80", "--statsd-exclude-ephemeral", "--e2e-processing-latency-percentile=0.99"
        daemon = spawn(LOCAL, *flags, *more, "--statsd-interval=1010ms", "--mem-queue-size=0", **options)
        consumer, _watcher = daemon.consumer(ready=3), daemon.consumer(channel="w#ephemeral", ready=0)
        daemon.publish(wire.numbered(10))
        messages = [consumer.ask() for _ in range(3)]
        consumer.send(b"RDY 0\n" + wire.fin(messages[:1]) + wire.req(messages[1:2], 60_000))
        figures = {}
        while figures.get("nsq.127_0_0_1_80.topic.t.channel.c.requeue_count|c") != 1 or len(figures) < 14:
            packet = server.recv(9999)
            assert len(packet) <= 508
            for key, value, kind in re.findall(r"(.+):(\d+)(\|[cg])\n", packet.decode()):
                figures[key + kind] = int(value) + figures.get(key + kind, 0) * (kind == "|c")
        return {key: "a time" if "latency" in key else value for key, value in figures.items()}


def test_statsd(spawn):
    figures = {key.removeprefix("nsq.127_0_0_1_80.topic.t."): value for key, value in statsd_lines(spawn).items()}
    assert figures.items() >= {"message_bytes|c": 20, "channel.c.depth|g": 7, "channel.c.deferred_count|g": 1}.items()


def test_statsd_lines_match_nsqds(spawn, tmp_path):
    (tmp_path / "go").mkdir()
    theirs = statsd_lines(spawn, command=[nsq_program("nsqd")], data=tmp_path / "go")
    assert statsd_lines(spawn) == theirs
