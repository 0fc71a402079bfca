"""Keys in the client and in the commands."""

import anyio
import pytest

from trio_nsqd.client import BlockingProducer, Cancellation, Invalid, OutcomeUnknown, open_producer

from .pretend import MOMENT, Link, on_both
from .process import run


@pytest.fixture(autouse=True)
def pretend_keys(monkeypatch):
    async def kpub(link, topic, delay):
        await link._sized()
        link._store(topic, [await link._sized()], int(delay))

    monkeypatch.setattr(Link, "_kpub", kpub, raising=False)


def stored(node):
    return [body for _, body, _ in node.published]


@on_both
async def test_a_daemon_without_keys_is_never_sent_one(world):
    node = world.node()
    async with open_producer(node.address) as producer:
        with pytest.raises(Invalid, match="does not support keys"):
            await producer.publish("t", b"m", key="k")
        with pytest.raises(Invalid, match="does not support keys"):
            await producer.cancel("t", "k")
        for key in ("", "é" * 65, "\udcff"):
            with pytest.raises(Invalid, match="invalid key"):
                await producer.publish("t", b"m", key=key)
        with pytest.raises(Invalid, match="at least one"):
            await producer.publish_many("t", [], key="k")
    assert node.commands == ["IDENTIFY"]


@pytest.mark.parametrize("comes_back", [True, False])
@on_both
async def test_a_keyed_publish_is_retried_only_where_it_may_have_been_stored(world, comes_back):
    first, second = world.node("a", keys=True), world.node("b", keys=True)
    first.answers_publishes = False
    async with open_producer([first.address, second.address]) as producer:
        keyed, plain = world.start(producer.publish, "t", b"keyed", key="k"), world.start(producer.publish, "t", b"m")
        await anyio.sleep(MOMENT)
        first.kill()
        first.published.clear()
        await anyio.sleep(MOMENT)
        await producer.publish("t", b"next", key="other")
        await anyio.sleep(5)
        assert (keyed.outcome, plain.outcome) == (None, "returned")
        first.up = first.answers_publishes = comes_back
    await anyio.sleep(MOMENT)
    assert keyed.outcome == "returned" if comes_back else isinstance(keyed.outcome, OutcomeUnknown)
    assert (stored(first), stored(second)) == ([b"keyed"] * comes_back, [b"m", b"next"])


@on_both
async def test_a_keyed_publish_that_its_caller_gave_up_is_not_retried(world):
    first, second = world.node("a", keys=True), world.node("b", keys=True)
    first.answers_publishes = False
    async with open_producer([first.address, second.address]) as producer:
        call = world.start(producer.publish, "t", b"keyed", key="k")
        await anyio.sleep(MOMENT)
        first.kill()
        await anyio.sleep(1)
        call.scope.cancel()
        await anyio.sleep(MOMENT)
        first.up = True
        await anyio.sleep(20)
    assert (stored(first), stored(second)) == ([b"keyed"], [])


def test_both_producers_on_a_real_daemon(spawn):
    daemon = spawn()
    daemon.create("t", "c")

    async def main():
        async with open_producer(daemon.tcp) as producer:
            assert await producer.publish("t", b"reminder", delay=3600, key="é 1")
            assert not await producer.publish_many("t", [b"a", b"b"], key="é 1")
            assert await producer.cancel("t", "é 1") == Cancellation(True, 1, 0)

    anyio.run(main)
    with BlockingProducer(daemon.tcp) as producer:
        assert producer.cancel("t", "é 1") == Cancellation(False)
        assert producer.publish_many("t", [b"a", b"b"], key="é 1")
        assert not producer.publish("t", b"c", key="é 1")
    assert daemon.channel()["depth"] == 2


def test_the_commands(spawn):
    daemon = spawn()
    daemon.create("t", "c")

    def command(*arguments, **options):
        status, output, errors = run(*arguments, daemon.tcp_flag, **options)
        return status, output.decode() + errors

    assert command("pub", "t", "--key=k", "--defer=1h", stdin=b"a\r\nb\n") == (0, "")
    assert command("pub", "t", "--key=k", "c") == (0, "a repeat: t remembers this key, so nothing was stored\n")
    assert command("cancel", "t", "k") == (0, "dropped 2 messages; too late for 0 channels\n")
    status, text = command("cancel", "t", "k")
    assert status == 1 and "does not remember that key" in text
    status, text = command("pub", "t", "--key=" + "k" * 129, "m")
    assert status == 2 and "1 to 128 bytes" in text
