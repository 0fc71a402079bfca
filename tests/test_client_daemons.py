"""The client against real daemons: ours, and NSQ's if it is in $NSQ_BIN or on PATH."""

import os
import signal
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import anyio
import anyio.to_thread
import pytest

from trio_nsqd.client import (
    BlockingProducer,
    Invalid,
    OutcomeUnknown,
    Refused,
    TopicFull,
    Unavailable,
    open_consumer,
    open_producer,
)

from . import wire
from .process import eventually, nsq_program

LOCAL = "--broadcast-address=127.0.0.1"
KINDS = [("trio-nsqd", "asyncio"), ("trio-nsqd", "trio"), ("nsqd", "asyncio"), ("nsqd", "trio")]


class Bench:
    """Starts daemons of one kind, and runs a test under one library."""

    def __init__(self, spawn, folder, kind, library):
        self.ours, self._spawn, self._folder, self._library = kind == "trio-nsqd", spawn, folder, library

    def start(self, *flags, name="a", **options):
        (data := self._folder / name).mkdir(exist_ok=True)
        options |= {} if self.ours else {"command": [nsq_program("nsqd"), LOCAL]}
        return self._spawn(*flags, data=data, **options)

    def run(self, test):
        async def bounded():
            with anyio.fail_after(60):
                await test()

        anyio.run(bounded, backend=self._library)


@pytest.fixture(params=KINDS, ids="-".join)
def bench(request, spawn, tmp_path):
    return Bench(spawn, tmp_path, *request.param)


def in_thread(function, *arguments, **keywords):
    return anyio.to_thread.run_sync(partial(function, *arguments, **keywords))


def same_addresses(process):
    return [f"--tcp-address={process.tcp}", f"--http-address={process.http}"]


async def until(condition):
    while not condition():
        await anyio.sleep(0.01)


@asynccontextmanager
async def collecting(**options):
    """The set of bodies that a consumer has handled."""
    handled = set()

    async def handle(message):
        await anyio.sleep(0.001)
        handled.add(message.body)

    async with open_consumer("t", "c", **options) as consumer, anyio.create_task_group() as tasks:
        tasks.start_soon(partial(consumer.run, handle, concurrency=20))
        yield handled
        consumer.stop()


@asynccontextmanager
async def publishing(addresses, **options):
    """The set of bodies that ten busy tasks have had acknowledged. None of their publishes may fail."""
    acknowledged, going = set(), True

    async def publish(task):
        while going:
            await producer.publish("t", body := b"%d-%b" % (task, os.urandom(8).hex().encode()))
            acknowledged.add(body)
            await anyio.sleep(0.005)

    async with open_producer(addresses, **options) as producer, anyio.create_task_group() as tasks:
        for task in range(10):
            tasks.start_soon(publish, task)
        yield acknowledged
        going = False


async def some_more(acknowledged):
    goal = len(acknowledged) + 50
    await until(lambda: len(acknowledged) >= goal)


def test_nothing_is_lost_when_the_daemon_is_killed(bench):
    flags = [] if bench.ours else ["--mem-queue-size=0", "--sync-every=1"]
    daemon = bench.start(*flags)
    daemon.create("t", "c")
    if not bench.ours:  # nsqd itself loses what is in flight, so keep the messages on its disk meanwhile
        daemon.ok("POST /topic/pause?topic=t")

    async def test():
        async with collecting(nsqd=daemon.tcp) as handled:
            async with publishing(daemon.tcp) as acknowledged:
                await some_more(acknowledged)
                daemon.kill()
                again = await in_thread(bench.start, *flags, listen=same_addresses(daemon))
                await some_more(acknowledged)
            again.ok("POST /topic/unpause?topic=t")
            await until(lambda: handled >= acknowledged)

    bench.run(test)


def test_nothing_is_lost_to_a_silent_daemon(bench):
    first, second = bench.start("--msg-timeout=1s"), bench.start(name="b")
    addresses = [first.tcp, second.tcp]

    async def test():
        async with collecting(nsqd=addresses, heartbeat=1) as handled:
            async with publishing(addresses, timeout=6, heartbeat=1) as acknowledged:
                await some_more(acknowledged)
                first.process.send_signal(signal.SIGSTOP)
                await some_more(acknowledged)
                await anyio.sleep(1)  # by now the consumer has given it up too
            assert second.topic()["message_count"]
            first.process.send_signal(signal.SIGCONT)
            await in_thread(first.publish, [b"after"])
            await until(lambda: handled >= {*acknowledged, b"after"})

    bench.run(test)


def test_nothing_is_lost_when_lookupd_restarts(bench, spawn):
    lookupd = partial(spawn, command=[nsq_program("nsqlookupd"), LOCAL], data=None)
    directory = lookupd(listen=["--tcp-address=127.0.0.1:0", "--http-address=127.0.0.1:0"])
    flags = [LOCAL, f"--lookupd-tcp-address={directory.tcp}"]
    first = bench.start(*flags)

    async def test():
        async with collecting(lookupd=directory.http, lookupd_interval=0.1) as handled:
            async with publishing(first.tcp) as acknowledged:
                await some_more(handled)
                directory.kill()
                await some_more(handled)
                await in_thread(lookupd, listen=same_addresses(directory))
                second = await in_thread(bench.start, *flags, name="b")
                await in_thread(second.publish, [b"new node"])
                await some_more(handled)
            await until(lambda: handled >= {*acknowledged, b"new node"})

    bench.run(test)


def test_nothing_is_lost_when_a_worker_is_killed(bench):
    daemon = bench.start("--msg-timeout=1s")
    daemon.publish(wire.numbered(50))
    script = f"""if True:
        import anyio, os
        from trio_nsqd.client import open_consumer

        async def main():
            async with open_consumer("t", "c", nsqd="{daemon.tcp}", max_in_flight=20) as consumer:
                await consumer.run(lambda message: os.kill(os.getpid(), 9))

        anyio.run(main)"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == -9

    async def test():
        async with collecting(nsqd=daemon.tcp) as handled:
            await until(lambda: handled == set(wire.numbered(50)))

    bench.run(test)


def test_every_transport(bench, certificates, auth_server, tmp_path):
    guards = ["--tls-client-auth-policy=require-verify", f"--auth-http-address={auth_server.address}"]
    guarded = bench.start(*certificates.flags, *guards)
    local = bench.start(name="b", listen=[f"--tcp-address={tmp_path}/s", "--http-address=127.0.0.1:0"])
    secure = {"tls": certificates.context(with_certificate=True), "auth_secret": "s3cret"}
    bodies = [os.urandom(200_000), bytes(900_000), *wire.numbered(100)]

    async def test():
        for address, options in [(guarded.tcp, secure), (local.tcp, {})]:
            for compression in (None, "snappy", "deflate"):
                async with (
                    collecting(nsqd=address, compression=compression, **options) as handled,
                    open_producer(address, compression=compression, **options) as producer,
                ):
                    await producer.publish_many("t", bodies)
                    await producer.publish("t", b"later", delay=0.01 * bench.ours)  # nsqd is slow to see a new timer
                    await until(lambda: handled == {*bodies, b"later"})
                    if address == local.tcp:
                        (client,) = local.channel()["clients"]
                        assert (client["snappy"], client["deflate"]) == (
                            compression == "snappy",
                            compression == "deflate",
                        )
        for address, options, text in [
            (guarded.tcp, secure | {"auth_secret": "wrong"}, "E_AUTH_FAILED"),
            (guarded.tcp, secure | {"tls": ssl.create_default_context()}, "CERTIFICATE_VERIFY_FAILED"),
            (guarded.tcp, {"auth_secret": "s3cret"}, "TLS required"),
            (local.http, {}, "is it the HTTP port"),
        ]:
            with pytest.raises(Refused, match=text):
                async with open_consumer("t", "c", nsqd=address, **options):
                    pass

    bench.run(test)
    channel = local.channel()
    assert (channel["message_count"], channel["depth"], channel["in_flight_count"]) == (309, 0, 0)


def test_oversize_bodies_harm_no_other_publish(bench):
    daemon, refused = bench.start("--max-msg-size=1000"), []
    bodies = [*wire.numbered(300, 1000), bytes(1001), bytes(100_000), bytes(3_000_000)]
    kinds = Invalid if bench.ours else (Invalid, OutcomeUnknown)  # nsqd's closing can destroy its first refusal

    async def publish(producer, body):
        try:
            await producer.publish("t", body)
        except kinds as error:
            assert "too big" in str(error) or "max-msg-size" in str(error)
            refused.append(len(body))

    async def test():
        async with open_producer(daemon.tcp) as producer, anyio.create_task_group() as tasks:
            for body in sorted(bodies, key=hash):
                tasks.start_soon(publish, producer, body)

    bench.run(test)
    assert sorted(refused) == [1001, 100_000, 3_000_000] and set(wire.bodies(daemon.drain())) == set(bodies[:300])


@pytest.mark.parametrize("nsqd_options", [{"max_bytes": 100}])
async def test_a_full_topic_refuses_and_keeps_the_connection(nsqd, caplog):
    async with open_producer(nsqd.tcp_address) as producer:
        await producer.publish("t", bytes(80))
        with pytest.raises(TopicFull):
            await producer.publish_many("t", [b"fits", bytes(30)])
        await producer.publish("t", b"fits")
    assert nsqd.received("t") == [bytes(80), b"fits"]
    assert not [record for record in caplog.records if "TOPIC_FULL" in record.getMessage()]  # as a close is logged


@pytest.mark.parametrize("nsqd_options", [{"max_attempts": 1}])
async def test_stopping_and_cancelling_cost_no_attempt(nsqd):
    nsqd.publish("t", *wire.numbered(20))
    attempts = []

    async def handle(message):
        attempts.append(message.attempts)
        if len(attempts) % 2:
            return consumer.stop()
        scope.cancel()
        await anyio.sleep_forever()

    for _ in range(6):
        with anyio.CancelScope() as scope:
            async with open_consumer("t", "c", nsqd=nsqd.tcp_address, max_in_flight=20) as consumer:
                await consumer.run(handle)
    async with collecting(nsqd=nsqd.tcp_address) as handled:
        with anyio.fail_after(10):
            await until(lambda: len(handled) == 17)
    assert attempts == [1] * 6


def producer_threads():
    return [thread for thread in threading.enumerate() if thread.name == "trio-nsqd producer"]


def test_the_blocking_producer_serves_many_threads_and_a_restart(nsqd):
    with BlockingProducer(nsqd.tcp_address) as producer, ThreadPoolExecutor(20) as pool:
        assert not producer_threads()
        list(pool.map(partial(producer.publish, "t"), wire.numbered(500)))
        nsqd.restart()
        producer.publish_many("t", [b"a", b"b"])
        with pytest.raises(Invalid):
            producer.publish("t", bytes(2_000_000))
    assert sorted(nsqd.received("t")) == sorted([*wire.numbered(500), b"a", b"b"]) and not producer_threads()
    producer.close()
    with pytest.raises(Unavailable, match="closed"):
        producer.publish("t", b"late")
    with pytest.raises(Invalid):
        BlockingProducer("localhost")


def test_a_blocking_producer_that_is_dropped_ends_its_thread(nsqd):
    BlockingProducer(nsqd.tcp_address).publish("t", b"x")
    eventually(lambda: not producer_threads())


def test_the_blocking_producer_is_safe_across_forks(nsqd):
    """Children publish and exit in every way while the parent's threads publish, on a connection that survives."""
    script = f"""if True:
        import gc, os, sys, threading
        from trio_nsqd.client import BlockingProducer

        producer = BlockingProducer("{nsqd.tcp_address}", fail_fast=True)
        producer.publish("t", b"before")
        busy = threading.Thread(target=lambda: [producer.publish("busy", b"x") for _ in range(200)])
        busy.start()
        for ending in ("close", "drop", "exit", "unused"):
            if not os.fork():
                if ending != "unused":
                    producer.publish("t", ending.encode())
                if ending == "close":
                    producer.close()
                if ending == "drop":
                    del producer
                    gc.collect()
                sys.exit()
            assert os.wait()[1] == 0
        busy.join()
        producer.publish("t", b"after")"""
    done = subprocess.run([sys.executable, "-Wignore", "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert nsqd.received("t") == [b"before", b"close", b"drop", b"exit", b"after"]
    assert len(nsqd.received("busy")) == 200


def test_the_client_and_the_daemon_do_not_load_each_other():
    def loaded(module):
        script = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert not loaded("trio_nsqd.client") & {"trio", "httpx", "sqlite3", "trio_nsqd.options", "trio_nsqd.daemon"}
    assert not loaded("trio_nsqd.cli.main, trio_nsqd.cli.serve") & {"trio_nsqd.client", "typer"}
