"""`dump`, `load` and `move` between real daemons, and `stat` and `dead` across a cluster."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from xxhash import xxh3_64_hexdigest

from . import wire
from .process import COMMAND, Client, eventually, run

HEADER, END = b'{"type":"dump","version":1}\n', b'{"type":"end"}\n'


def line(body, state="ready"):
    fields = {"type": "message", "topic": "t", "timestamp": 1, "channels": {"c": {"state": state}}, "body": body}
    return json.dumps(fields).encode() + b"\n"


def bodies(daemon):
    status, text, _ = run("dump", daemon.http_flag)
    assert status == 0
    return [record["body"].encode() for record in map(json.loads, text.splitlines()) if "body" in record]


def test_a_load_says_exactly_how_far_it_got(spawn, tmp_path):
    daemon, path = spawn(), tmp_path / "dump.jsonl"
    many = b"".join(line(f"{n:500}") for n in range(3000))
    for text, error in [
        (HEADER + many + b"oops\n" + END, "line 3002: "),
        (HEADER + many, "cut short"),
        (many + END, "line 1: a dump begins with"),
        ((HEADER + END).decode().encode("utf-16"), "UTF-16"),
    ]:
        path.write_bytes(text)
        status, _, said = run("load", path, daemon.http_flag)
        assert status == 1 and error in said and "Nothing was loaded" in said
    assert bodies(daemon) == []
    status, _, said = run("load", daemon.http_flag, stdin=HEADER + many + b"oops\n" + line("last") + END)
    assert status == 1 and "line 3002: " in said and "Loaded 3000 messages: all before line 3002" in said
    status, _, said = run("load", "--from-line=3002", daemon.http_flag, stdin=HEADER + many + line("fixed"))
    assert status == 1 and "cut short" in said and "Loaded 1 messages: all before line 3003" in said
    assert bodies(daemon) == [b"%500d" % n for n in range(3000)] + [b"fixed"]


def test_a_file_is_checked_first_unless_it_is_as_dumped(spawn, tmp_path):
    source, target, path = spawn(), spawn(data=tmp_path / "other"), tmp_path / "dump.jsonl"
    source.publish([b"first", b"second"])
    text = run("dump", source.http_flag)[1]
    *before, last = text.splitlines(keepends=True)
    assert json.loads(last) == {"type": "end", "xxh3": xxh3_64_hexdigest(b"".join(before))}
    path.write_bytes(text.replace(b'"body":"second"', b'"bady":"second"'))
    status, _, said = run("load", path, target.http_flag)
    assert status == 1 and "line 4: " in said and "Nothing was loaded" in said
    for each in text, text.replace(b"first", b"fixed"):
        path.write_bytes(each)
        assert run("load", path, target.http_flag)[0] == 0
    assert bodies(target) == [b"first", b"second", b"fixed", b"second"]


def test_a_backup_a_restore_and_a_move_under_live_traffic(spawn, tmp_path):
    source, restored, target = spawn(), spawn(data=tmp_path / "restored"), spawn(data=tmp_path / "target")
    source.create("t", "c", "idle")
    producer, consumer, acknowledged, finished = Client(source.tcp), source.consumer(ready=5), [], []

    def publish():
        while producer.ask(wire.pub("t", body := b"%d" % len(acknowledged))) == "OK":
            acknowledged.append(body)

    def consume():
        while frames := consumer.frames():
            messages = [frame for frame in frames if isinstance(frame, wire.Message)]
            finished.extend(message.body for message in messages)
            consumer.send(wire.fin(messages))

    with ThreadPoolExecutor() as threads:
        running = [threads.submit(publish), threads.submit(consume)]
        try:
            before = [*eventually(lambda: finished)]
            assert run("load", restored.http_flag, stdin=run("dump", source.http_flag)[1])[0] == 0
            assert run("move", f"--to={target.http}", source.http_flag)[0] == 0
        finally:
            source.kill()
        assert [each.exception() for each in running] == [None, None]
    assert len(acknowledged) > len(before) and {*before} <= {*bodies(restored)}
    assert sorted(message.body for message in target.drain(channel="idle")) == sorted(acknowledged)
    assert {*finished, *(message.body for message in target.drain())} == {*acknowledged}


@pytest.mark.parametrize("victim", ["source", "target", "command"])
def test_a_move_survives_a_kill(spawn, tmp_path, victim):
    source, target, sent = spawn(), spawn(data=tmp_path / "other"), wire.numbered(20_000, 2000)
    source.create("t", "c")
    for at in range(0, len(sent), 2000):
        source.publish(sent[at : at + 2000])
    with subprocess.Popen([*COMMAND, "move", f"--to={target.http}", source.http_flag], stderr=subprocess.PIPE) as mover:
        eventually(lambda: source.channel()["depth"] < len(sent))
        {"source": source, "target": target, "command": mover}[victim].kill()
        assert mover.wait(30) and (victim == "command" or b"Run this again" in mover.stderr.read())
    if victim != "command":
        {"source": source, "target": target}[victim].start()
    assert run("move", f"--to={target.http}", source.http_flag)[0] == 0
    arrived = bodies(target)
    assert bodies(source) == [] and set(arrived) == set(sent)
    assert (len(arrived) - len(sent)) * 2000 < 8 << 20  # three pages of about 2 MB can be stored and not yet released


def test_a_move_waits_for_what_is_in_flight_but_not_for_ever(spawn, tmp_path):
    source, target = spawn(), spawn(data=tmp_path / "other")
    source.publish([b"finished", b"stuck"])
    client = source.consumer()
    finished = client.ask()
    with subprocess.Popen([*COMMAND, "move", f"--to={target.http}", "--wait=2s", source.http_flag]) as mover:
        eventually(lambda: source.ok("GET /info")["draining"])
        client.send(wire.fin([finished]))
    assert mover.returncode == 0 and bodies(target) == [b"stuck"]


def test_a_move_that_cannot_work_changes_nothing(spawn, tmp_path):
    source, target = spawn(), spawn(data=tmp_path / "other")
    target.ok("POST /move/begin")
    for to, error in [(source.http.replace("127.0.0.1", "localhost"), "being moved"), (target.http, "DRAINING")]:
        status, _, said = run("move", f"--to={to}", source.http_flag)
        assert status == 1 and error in said
    source.publish([b"still welcome"])


def test_stat_and_dead_cover_a_cluster(spawn, tmp_path):
    nodes = sorted((spawn(data=tmp_path / name) for name in "abc"), key=lambda node: node.http)
    producers = [
        {"broadcast_address": "127.0.0.1", "http_port": int(n.http.split(":")[1]), "tcp_port": 1} for n in nodes
    ]

    class Lookupd(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/nodes" else 404)
            self.end_headers()
            self.wfile.write(json.dumps({"producers": producers}).encode())

    for node in nodes[:2]:
        node.ok("POST /load", line("poison", "dead"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Lookupd) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flag = f"--lookupd-http-address=127.0.0.1:{server.server_port}"
        status, out, _ = run("dead", "t", "c", flag)
        assert status == 0 and sorted(row.split()[0] for row in out.decode().splitlines()) == [
            n.http for n in nodes[:2]
        ]
        assert run("dead", "t", "typo", flag)[0] == 1
        assert run("dead", "t", "c", flag, nodes[0].http_flag)[0] == 2
        nodes[2].kill()
        status, out, said = run("stat", flag, "--interval=10ms")
        rows = [row.split() for row in out.decode().splitlines()]
        assert [(row[2], row[8]) for row in rows if row[1] == "c"] == [(node.http, "1") for node in nodes[:2]]
        assert status == 1 and f"node {nodes[2].http}: no answer" in said
        assert run("dead", "t", "c", "--requeue", flag)[:2] == (1, b"requeued 2\n")
        server.shutdown()
