"""`trio-nsqd pub` and `tail` beside to_nsq and nsq_tail, all against trio-nsqd with its defaults.

Then `dump`, `load`, `move` and a search, which NSQ has nothing like.
"""

import os
import statistics
import subprocess
import time
from contextlib import suppress

from . import traffic
from .servers import OURS, Daemon, nsq_program, proc_field

LINES = 1_000_000


def _rate(command, source, sink, count):
    with open(source, "rb") as stdin, open(sink, "wb") as stdout:
        started = time.perf_counter()
        subprocess.run(command, stdin=stdin, stdout=stdout, stderr=subprocess.DEVNULL, check=True, timeout=900)
        return count / (time.perf_counter() - started)


def _once(lines, ours, published):
    with Daemon(OURS) as server:
        source, sink, address = server.path / "in", server.path / "out", f"--nsqd-tcp-address=127.0.0.1:{server.tcp}"
        pub = [*OURS, "pub", "t", address] if ours else [nsq_program("to_nsq"), "--topic=t", address]
        tail = [*OURS, "tail", "t"] if ours else [nsq_program("nsq_tail"), "--topic=t", "--max-in-flight=2500"]
        source.write_bytes(b"".join(lines[:published]))
        publishing = _rate(pub, source, sink, published)
        source.write_bytes(b"".join(lines[published:]))
        _rate([*OURS, "pub", "t", address], source, sink, 0)
        tailing = _rate([*tail, address, "--channel=c", "-n", str(LINES)], source, sink, LINES)
        assert sorted(sink.read_bytes().splitlines(keepends=True)) == lines
        return publishing, tailing


def _watch(arguments, server, others, sink):
    """Run a command that handles every message, while a client asks each node for /ping."""
    servers, longest = [server, *others], 0
    before, started = [each.cpu() for each in servers], time.perf_counter()
    with open(sink, "wb") as stdout:
        command = subprocess.Popen([*OURS, *arguments, f"--nsqd-http-address=127.0.0.1:{server.http}"], stdout=stdout)
    peak = 0
    while not (ended := os.wait4(command.pid, os.WNOHANG))[0]:
        for each in servers:
            asked = time.perf_counter()
            each.request("GET", "/ping")
            longest = max(longest, time.perf_counter() - asked)
        with suppress(KeyError):  # it has just exited
            peak = proc_field(command.pid, "status", "VmHWM") / 1024
        time.sleep(0.01)
    seconds, (_, command.returncode, usage) = time.perf_counter() - started, ended
    assert command.returncode == 0, arguments
    cpu = [usage.ru_utime + usage.ru_stime, *(each.cpu() - was for each, was in zip(servers, before, strict=True))]
    memory = [peak, *(each.memory() for each in servers)]
    cpu_cell, memory_cell = " + ".join(f"{each:.1f}" for each in cpu), " + ".join(f"{each:.0f}" for each in memory)
    return seconds, longest, f"{cpu_cell} | {memory_cell}"


def _transfers(lines):
    """One run of each command, with each message in two channels."""
    with Daemon(OURS) as first, Daemon(OURS) as second, Daemon(OURS) as third, Daemon(OURS) as fourth:
        source, dump, sink = (first.path / name for name in ("in", "dump", "out"))
        first.create(["t"], ["a", "b"])
        source.write_bytes(b"".join(lines[:-1]) + b"needle\n")
        _rate([*OURS, "pub", "t", f"--nsqd-tcp-address=127.0.0.1:{first.tcp}"], source, sink, 0)
        results = {"`peek --contains`": _watch(["peek", "t", "a", "--contains=needle"], first, [], sink)}
        assert sink.read_bytes().endswith(b" needle\n")
        results["`dump`"] = _watch(["dump"], first, [], dump)
        os.sync()  # or the nodes' syncs would wait for the dump's file to be written back
        results["`load`"] = _watch(["load", dump], second, [], sink)
        results["`move`"] = _watch(["move", f"--to=127.0.0.1:{third.http}"], first, [third], sink)
        with open(dump, "ab") as file:
            file.write(b"\n")
        results["`load` of an edited file"] = _watch(["load", dump], fourth, [], sink)
        assert [node.unfinished() for node in (first, second, third, fourth)] == [0, *[2 * LINES] * 3]
    return results


def report_transfers(lines, runs):
    """The median run of each command, but the slowest /ping of all its runs."""
    print("\n| Command | Messages a second | CPU s: command + nodes | Peak MB: the same | Slowest `/ping`, ms |")
    print("|---|--:|--:|--:|--:|")
    turns = [_transfers(lines) for _ in range(runs)]
    for title in turns[0]:
        results = sorted(turn[title] for turn in turns)
        slowest, middle, quickest = (f"{LINES / results[at][0] / 1000:,.0f}" for at in (-1, runs // 2, 0))
        pause = max(result[1] for result in results) * 1000
        print(f"| {title} | {middle}k ({slowest}-{quickest}) | {results[runs // 2][2]} | {pause:.0f} |")


def report(their_lines, runs):
    """to_nsq waits for each OK, so a million lines take it minutes; `tools:50000` gives it only that many."""
    lines = [body + b"\n" for body in traffic.bodies(range(LINES), (100, 300))]
    pairs = [(_once(lines, True, LINES), _once(lines, False, their_lines)) for _ in range(runs)]
    print("\n### Tools\n\n| Lines a second | Ours | NSQ's | Ratio |\n|---|--:|--:|--:|")
    for index, title in enumerate(["`pub` and to_nsq", "`tail` and nsq_tail"]):
        rates = [f"{statistics.median(pair[side][index] for pair in pairs) / 1000:,.1f}k" for side in (0, 1)]
        ratio = statistics.median(ours[index] / theirs[index] for ours, theirs in pairs)
        print(f"| {title} | {' | '.join(rates)} | **{ratio:.1f}x** |")
    report_transfers(lines, runs)
