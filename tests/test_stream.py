"""The socket stream, alone and in a crowd."""

import socket

import pytest
import trio
import trio.testing

from trio_nsqd.net import stream
from trio_nsqd.net.poller import Poller


@pytest.fixture(params=["alone", "crowded", "prompt"])
async def pair(request, nursery, monkeypatch):
    """A stream, and the other end of its socket."""
    poller = Poller()
    nursery.start_soon(poller.run)
    poller.count(100 * (request.param == "crowded"))
    monkeypatch.setattr(stream, "_DOUBTS", 1 if request.param == "prompt" else 10**9)
    monkeypatch.setattr(stream, "_PROMPT", 0.01)
    ours, theirs = socket.socketpair()
    with theirs:
        async with stream.SocketStream(ours, poller) as end:
            for _ in range(3):
                theirs.send(b"hello")
                assert await end.receive_some() == b"hello"
            assert bool(poller.armed) == (request.param == "crowded")
            yield end, theirs


async def test_a_cancelled_receive_loses_nothing(pair):
    end, theirs = pair
    theirs.send(b"kept")
    with trio.CancelScope(deadline=-1):
        await end.receive_some()
    theirs.close()
    assert [await end.receive_some(1), await end.receive_some(), await end.receive_some()] == [b"k", b"ept", b""]


async def test_the_loop_goes_idle_whether_or_not_the_socket_is_read(pair, nursery):
    end, theirs = pair
    with trio.fail_after(5):
        async with trio.open_nursery() as receiving:
            receiving.start_soon(end.receive_some)
            await trio.testing.wait_all_tasks_blocked()
            theirs.send(b"read")
        theirs.send(b"unread")
        await trio.testing.wait_all_tasks_blocked()
    assert await end.receive_some() == b"unread"


async def test_a_reset_breaks_the_stream(pair):
    end, theirs = pair
    await end.send_all(b"never read")
    theirs.close()
    with pytest.raises(trio.BrokenResourceError):
        await end.receive_some()


async def test_closing_wakes_the_receiver(pair, nursery):
    end, _ = pair

    async def close():
        await trio.testing.wait_all_tasks_blocked()
        await end.aclose()

    nursery.start_soon(close)
    with pytest.raises(trio.ClosedResourceError):
        await end.receive_some()
