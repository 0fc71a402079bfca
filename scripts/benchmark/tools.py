"""`trio-nsqd pub` and `tail` beside to_nsq and nsq_tail, all against trio-nsqd with its defaults."""

import statistics
import subprocess
import time

from . import traffic
from .servers import OURS, Daemon, nsq_program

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


def report(their_lines, runs):
    """to_nsq waits for each OK, so a million lines take it minutes; `tools:50000` gives it only that many."""
    lines = [body + b"\n" for body in traffic.bodies(range(LINES), (100, 300))]
    pairs = [(_once(lines, True, LINES), _once(lines, False, their_lines)) for _ in range(runs)]
    print("\n### Tools\n\n| Lines a second | Ours | NSQ's | Ratio |\n|---|--:|--:|--:|")
    for index, title in enumerate(["`pub` and to_nsq", "`tail` and nsq_tail"]):
        rates = [f"{statistics.median(pair[side][index] for pair in pairs) / 1000:,.1f}k" for side in (0, 1)]
        ratio = statistics.median(ours[index] / theirs[index] for ours, theirs in pairs)
        print(f"| {title} | {' | '.join(rates)} | **{ratio:.1f}x** |")
