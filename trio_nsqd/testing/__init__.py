"""The `nsqd` pytest fixture. pytest loads this in every run, so it imports the daemon only when asked for one."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from trio_nsqd.testing.private import PrivateDaemon


def pytest_collection_finish(session: pytest.Session) -> None:
    """If any test wants a daemon, import it now, as its own module would, and not on the first test's time."""
    if any("nsqd" in getattr(item, "fixturenames", ()) for item in session.items):
        import trio_nsqd.testing.private  # noqa: F401


@pytest.fixture
def nsqd_options() -> dict[str, Any]:
    """Override this to give the `nsqd` fixture other `trio_nsqd.Options`."""
    return {}


@pytest.fixture
def nsqd(nsqd_options: dict[str, Any], tmp_path_factory: pytest.TempPathFactory) -> Iterator["PrivateDaemon"]:
    """A private trio-nsqd with `tcp_address` and `http_address`. It has its own thread, so any test can use it."""
    from trio_nsqd.options import Options
    from trio_nsqd.testing.private import PrivateDaemon

    defaults: dict[str, Any] = {
        "data_path": tmp_path_factory.mktemp("nsqd"),
        "retain": "24h",  # which is how `received` sees finished messages
        **dict.fromkeys(("tcp_address", "http_address", "https_address"), "127.0.0.1:0"),
    }
    daemon = PrivateDaemon(Options(**defaults | nsqd_options))
    yield daemon
    daemon.close()
