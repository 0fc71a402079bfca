"""trio_nsqd.client on asyncio and Trio, beside pynsq, all against trio-nsqd with its defaults.

Each measurement is a process of its own, which runs this module and prints its seconds and its CPU seconds.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from .servers import OURS, Daemon

BODY = b"x" * 200
TASKS, BATCH, IN_FLIGHT = 100, 200, 200
LIBRARIES = ("asyncio", "trio")

COUNTS = {"publish": 40_000, "many": 200_000, "consume": 100_000}
PYNSQ_COUNTS = {"publish": 15_000, "callbacks": 15_000, "many": 200_000, "consume": 20_000}

# The title, what we do, what pynsq does beside that, and the target.
ROWS = [
    (f"{TASKS} tasks, each waiting for its publish", "publish", "publish", 2),
    ("The same, beside pynsq with callbacks in place of tasks", "publish", "callbacks", None),
    (f"{TASKS} tasks with `publish_many` of {BATCH}, beside pynsq's single publishes", "many", "publish", 10),
    ("The same, beside pynsq's `mpub`", "many", "many", None),
    (f"A trivial handler, {IN_FLIGHT} in flight", "consume", "consume", 3),
]


class Stopwatch:
    def start(self):
        self._began = time.perf_counter(), time.process_time()

    def stop(self):
        print(json.dumps([time.perf_counter() - self._began[0], time.process_time() - self._began[1]]))


async def _ours(work, address, count, watch):
    import anyio

    from trio_nsqd.client import open_consumer, open_producer

    if work == "consume":

        async def handle(message):
            nonlocal count
            if not (count := count - 1):
                consumer.stop()

        async with open_consumer("t", "c", nsqd=address, max_in_flight=IN_FLIGHT) as consumer:
            watch.start()
            await consumer.run(handle, concurrency=10)
        return watch.stop()

    async def publish(producer):
        for _ in range(count // TASKS // (BATCH if work == "many" else 1)):
            await (producer.publish_many("t", [BODY] * BATCH) if work == "many" else producer.publish("t", BODY))

    async with open_producer(address) as producer:
        await producer.publish("warm", BODY)
        watch.start()
        async with anyio.create_task_group() as tasks:
            for _ in range(TASKS):
                tasks.start_soon(publish, producer)
        watch.stop()


def _pynsq(work, address, count, watch):
    import nsq
    from tornado.ioloop import IOLoop

    loop, left = IOLoop.current(), count

    def counted(messages):
        nonlocal left
        if not (left := left - messages):
            watch.stop()
            loop.stop()

    def handle(message):
        if left == count:
            watch.start()
        counted(1)
        return True

    size = BATCH if work == "many" else 1

    def acknowledged(_, reply):
        assert reply == b"OK", reply
        counted(size)
        if left >= size * TASKS:
            send()

    async def task():
        for _ in range(count // TASKS):
            reply = asyncio.get_running_loop().create_future()
            publish(lambda _, data, reply=reply: reply.set_result(data))
            assert await reply == b"OK"
            counted(1)

    def begin():
        watch.start()
        for _ in range(TASKS):
            loop.spawn_callback(task if work == "publish" else send)

    if work == "consume":
        nsq.Reader("t", "c", handle, nsqd_tcp_addresses=[address], max_in_flight=IN_FLIGHT)
    else:
        writer = nsq.Writer([address])
        publish = partial(writer.mpub, "t", [BODY] * BATCH) if work == "many" else partial(writer.pub, "t", BODY)
        send = partial(publish, acknowledged)
        loop.call_later(0.3, begin)  # it has no way to say that it has connected
    loop.start()


def _measure(server, library, work):
    """Messages a second, and the client's µs of CPU for each."""
    count = (PYNSQ_COUNTS if library == "pynsq" else COUNTS)[work]
    server.create(["t"], ["c"])
    if work == "consume":
        for _ in range(count // 10_000):
            server.request("POST", "/mpub?topic=t", b"\n".join([BODY] * 10_000))
    command = [sys.executable, "-m", __name__, library, work, f"127.0.0.1:{server.tcp}", str(count)]
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, timeout=120)
    topic = server.topic("t")
    done = topic["channels"][0]["message_count"] - topic["channels"][0]["depth"] if work == "consume" else None
    if topic["message_count"] != count or done not in (None, count):
        raise RuntimeError(f"{library} did not {work} {count} messages: {topic}")
    server.request("POST", "/topic/delete?topic=t")
    seconds, cpu = json.loads(output)
    return count / seconds, cpu / count * 1e6


def report(runs):
    results = {("pynsq", work): [] for work in PYNSQ_COUNTS}
    results |= {(library, work): [] for library in LIBRARIES for work in COUNTS}
    with Daemon(OURS) as server:
        for _ in range(runs):
            for case, figures in results.items():
                figures.append(_measure(server, *case))

    def cell(case):
        rate, cpu = map(statistics.median, zip(*results[case], strict=True))
        return rate, f"{rate / 1000:,.1f}k, {cpu:.1f} µs"

    print("\n### The client\n\n| Messages a second, and the client's CPU for each | pynsq | asyncio | Trio | Target |")
    print("|---|--:|--:|--:|--:|")
    for title, work, their_work, target in ROWS:
        base, their_cell = cell(("pynsq", their_work))
        ours = [cell((library, work)) for library in LIBRARIES]
        cells = " | ".join(f"{text}: **{rate / base:.1f}x**" for rate, text in ours)
        verdict = f"{target}x{' missed' * any(rate < target * base for rate, _ in ours)}" if target else "-"
        print(f"| {title} | {their_cell} | {cells} | {verdict} |")


def _main(library, work, address, count):
    if library == "pynsq":
        return _pynsq(work, address, int(count), Stopwatch())
    import anyio

    anyio.run(_ours, work, address, int(count), Stopwatch(), backend=library)


if __name__ == "__main__":
    _main(*sys.argv[1:])
