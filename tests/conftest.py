import gc
import logging
import math
import os
import ssl

import pytest
import trio
import trio.testing
import trustme
from hypothesis import settings

from .auth_server import AuthServer
from .process import Process
from .rig import Rig

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def no_swallowed_bugs(request, caplog):
    """A bug in a handler only ends its connection, which a test might not notice."""
    caplog.set_level(logging.INFO, "trio_nsqd")
    yield
    if not request.node.get_closest_marker("crashes"):
        assert not [record.exc_text for record in caplog.get_records("call") if record.exc_info]


def pytest_xdist_auto_num_workers():
    return (os.cpu_count() or 1) + 1  # tests on real processes spend part of their time waiting


def pytest_collection_finish():
    gc.set_threshold(20_000)  # a full collection goes through every module and test


def pytest_itemcollected(item):
    """Tests with a rig run on a clock that jumps whenever all tasks wait, unless they must wait for a real server."""
    if "idle_rig" in item.fixturenames:
        threshold = math.inf if "auth_server" in item.fixturenames else 0

        def run(test, clock, instruments):
            clock = trio.testing.MockClock(rate=bool(threshold), autojump_threshold=threshold)
            return trio.run(test, clock=clock, instruments=instruments)

        item.add_marker(pytest.mark.trio(run=run), append=False)


@pytest.fixture
def idle_rig(nursery):
    """For tests that choose the options: `await idle_rig.start(...)`."""
    return Rig(nursery)


@pytest.fixture
async def rig(idle_rig):
    return await idle_rig.start()


@pytest.fixture
def spawn(tmp_path):
    """Starts real daemons, and sees that none outlives the test."""
    processes = []

    def start(*flags, **options):
        processes.append(Process(options.pop("data", tmp_path / "data"), flags, **options))
        return processes[-1].start()

    yield start
    for process in processes:
        process.kill()
        assert "Traceback" not in process.log, process.log


class Certificates:
    def __init__(self, folder):
        self.authority = trustme.CA()
        self.ca, self.server, self.client = (str(folder / f"{name}.pem") for name in ("ca", "server", "client"))
        self.authority.cert_pem.write_to_path(self.ca)
        self.issue(self.server, "localhost", "127.0.0.1")
        self.issue(self.client, "client.test", common_name="billing")
        self.options = {"tls_cert": self.server, "tls_key": self.server, "tls_root_ca_file": self.ca}
        self.flags = [f"--{name.replace('_', '-')}={path}" for name, path in self.options.items()]

    def issue(self, path, *names, **more):
        self.authority.issue_cert(*names, **more).private_key_and_cert_chain_pem.write_to_path(path)

    def context(self, with_certificate=False):
        context = ssl.create_default_context(cafile=self.ca)
        if with_certificate:
            context.load_cert_chain(self.client)
        return context


@pytest.fixture
def certificates(tmp_path):
    return Certificates(tmp_path)


@pytest.fixture
def auth_server():
    with AuthServer() as server:
        yield server
