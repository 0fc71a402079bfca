"""The socket stream, its stand-in, and the two ways to serve one, on real sockets."""

import socket
import sys
from contextlib import closing

import pytest
import trio
import trio.testing
from trio.testing import wait_all_tasks_blocked

from trio_nsqd.budget import Budget
from trio_nsqd.net.poller import Epoll, Inlet, Poller
from trio_nsqd.net.stream import SocketStream
from trio_nsqd.wakeup import Wakeup

from .memory import stream_pair


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


@pytest.mark.parametrize("connect", [socket.socketpair, tcp_pair])
async def test_the_socket_stream_is_a_trio_stream(connect):
    async def pair():
        return tuple(map(SocketStream, connect()))

    async def clogged_pair():
        ends = await pair()
        while sum(end.send_nowait(bytes(1 << 16)) for end in ends):
            pass
        return ends

    # TCP does not stay clogged: the kernel's own timers move some on to the receiver's buffer.
    await trio.testing.check_half_closeable_stream(pair, None if connect is tcp_pair else clogged_pair)


@pytest.mark.parametrize("capacity", [0, 1, 4096])
async def test_the_memory_stream_is_a_trio_stream(capacity):
    async def pair():
        return stream_pair()

    async def clogged_pair():
        ends = stream_pair(capacity, capacity)
        assert [end.send_nowait(bytes(capacity + 1)) for end in ends] == [capacity, capacity]
        return ends

    await trio.testing.check_half_closeable_stream(pair, clogged_pair)


class Turns:
    def __init__(self):
        self.ended = []  # whether the poller was saturated, for each

    def judge_load_by(self, is_busy):
        pass

    def end(self, saturated):
        self.ended.append(saturated)
        return saturated

    begin = note_input = is_long = lambda self: False


@pytest.fixture
def turns():
    return Turns()


@pytest.fixture
async def poller(nursery, turns):
    if sys.platform != "linux":
        pytest.skip("the poller needs epoll")
    with closing(Epoll()) as selector:
        poller = Poller(turns, Budget(), selector)
        async with trio.open_nursery() as running:
            running.start_soon(poller.run)
            yield poller
            running.cancel_scope.cancel()


@pytest.fixture(params=["lending", "alone"])
async def inlet(request, poller, turns):
    return poller if request.param == "lending" else Inlet(turns, Budget())


@pytest.fixture
async def pair():
    """A stream, and the other end of its socket."""
    ours, theirs = socket.socketpair()
    with theirs:
        async with SocketStream(ours) as end:
            yield end, theirs


async def read_all(inlet, stream):
    parts = []
    with trio.fail_after(5):
        assert await inlet.serve(stream, parts.append) is None
    return b"".join(parts)


@pytest.mark.parametrize("passes", range(6))
async def test_a_cancelled_reader_loses_nothing(inlet, pair, passes):
    (end, theirs), parts = pair, []
    async with trio.open_nursery() as reading:
        reading.start_soon(inlet.serve, end, parts.append)
        await wait_all_tasks_blocked()
        theirs.send(b"before ")
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        reading.cancel_scope.cancel()
    theirs.send(b"after")
    theirs.close()
    assert b"".join(parts) + await read_all(inlet, end) == b"before after"


@pytest.mark.parametrize("result", [None, trio.sleep_forever])
async def test_a_handler_may_cancel_its_own_reader(inlet, pair, result):
    end, theirs = pair
    theirs.send(b"first")
    with trio.CancelScope() as scope:
        await inlet.serve(end, lambda data: scope.cancel() or result)
    theirs.send(b"second")
    theirs.close()
    assert await read_all(inlet, end) == b"second"


async def test_the_loop_goes_idle_whether_or_not_the_socket_is_read(inlet, pair):
    end, theirs = pair
    with trio.fail_after(5):
        theirs.send(b"read")
        assert await inlet.serve(end, lambda data: trio.sleep_forever) is trio.sleep_forever
        theirs.send(b"unread")
        theirs.close()
        await wait_all_tasks_blocked(0.01)
    assert await read_all(inlet, end) == b"unread"


async def test_a_poller_that_goes_idle_says_so(poller, turns, pair, nursery):
    end, theirs = pair
    nursery.start_soon(poller.serve, end, lambda data: None)
    theirs.send(b"read")
    await wait_all_tasks_blocked(0.01)
    assert turns.ended == [False, True, False]


async def test_a_reset_lands_in_the_reader(inlet, pair):
    end, theirs = pair
    await end.send_all(b"never read")
    theirs.close()
    with pytest.raises(trio.BrokenResourceError):
        await read_all(inlet, end)


async def test_a_handlers_error_lands_in_its_own_reader(inlet, pair):
    end, theirs = pair
    theirs.send(b"not a number")
    with pytest.raises(ValueError, match="not a number"):
        await inlet.serve(end, int)
    theirs.send(b"still served")
    theirs.close()
    assert await read_all(inlet, end) == b"still served"


async def test_a_descriptor_number_can_be_used_again(inlet):
    numbers = set()
    for text in (b"one", b"two", b"three"):
        ours, theirs = socket.socketpair()
        numbers.add(ours.fileno())
        async with SocketStream(ours) as end:
            with theirs:
                theirs.send(text)
            assert await read_all(inlet, end) == text
            inlet.forget(end)
    assert len(numbers) == 1


async def test_a_second_reader_raises(inlet, pair, nursery):
    end, _ = pair
    with trio.fail_after(5):
        async with trio.open_nursery() as reading:
            reading.start_soon(inlet.serve, end, print)
            await wait_all_tasks_blocked()
            with pytest.raises(trio.BusyResourceError):
                await inlet.serve(end, print)
            reading.cancel_scope.cancel()


@pytest.mark.parametrize("rung", [False, True])
async def test_a_second_waiter_on_a_wakeup_raises(rung):
    wakeup, outcomes = Wakeup(), []

    async def wait():
        try:
            await wakeup.wait()
            outcomes.append("woken")
        except trio.BusyResourceError:
            outcomes.append("refused")

    if rung:
        wakeup.ring()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        nursery.start_soon(wait)
        await wait_all_tasks_blocked()
        wakeup.ring()
    assert sorted(outcomes) == ["refused", "woken"]


async def test_a_cancelled_wait_keeps_the_ring():
    wakeup = Wakeup()
    wakeup.ring()
    with trio.CancelScope(deadline=-1):
        await wakeup.wait()
    with trio.fail_after(1):
        await wakeup.wait()
