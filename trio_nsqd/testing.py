"""The `nsqd` pytest fixture. pytest loads this in every run, so it imports the daemon only when asked for one."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from trio_nsqd.daemon import Daemon


def pytest_collection_finish(session: pytest.Session) -> None:
    """If any test wants a daemon, import it now, as its own module would, and not on the first test's time."""
    if any("nsqd" in getattr(item, "fixturenames", ()) for item in session.items):
        import trio_nsqd.daemon  # noqa: F401


@pytest.fixture
def nsqd_options() -> dict[str, Any]:
    """Override this to give the `nsqd` fixture other `trio_nsqd.Options`."""
    return {}


@pytest.fixture
def nsqd(nsqd_options: dict[str, Any], tmp_path_factory: pytest.TempPathFactory) -> Iterator["Daemon"]:
    """A private trio-nsqd with `tcp_address` and `http_address`. It has its own thread, so any test can use it."""
    from concurrent.futures import Future, ThreadPoolExecutor, wait

    import trio

    from trio_nsqd.daemon import Options, open_daemon

    private = dict.fromkeys(("tcp_address", "http_address", "https_address"), "127.0.0.1:0")
    options = Options(**{"data_path": tmp_path_factory.mktemp("nsqd"), **private, **nsqd_options})
    started: Future[Any] = Future()

    async def serve() -> None:
        stop = trio.Event()
        async with open_daemon(options) as daemon:
            started.set_result((daemon, trio.lowlevel.current_trio_token(), stop))
            await stop.wait()

    with ThreadPoolExecutor(1, "trio-nsqd") as thread:
        ended = thread.submit(trio.run, serve)
        wait([started, ended], return_when="FIRST_COMPLETED")
        if started.done():
            daemon, token, stop = started.result()
            yield daemon
            if not ended.done():
                token.run_sync_soon(stop.set)
        ended.result()
