import os

import pytest
from playwright.sync_api import sync_playwright

from ..process import Process, program
from .page import Dashboard


@pytest.fixture(scope="package")
def tab():
    """One tab serves all the tests, since opening another takes longer than most of them."""
    executable = program(os.environ.get("CHROMIUM", "chromium"))
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--no-pings", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        page = browser.new_page()
        page.set_default_timeout(15_000)
        yield page
        browser.close()


@pytest.fixture(scope="package")
def shared_daemon(tmp_path_factory):
    process = Process(tmp_path_factory.mktemp("dashboard"), ["--ack=write", "--max-msg-size=10000"]).start()
    yield process
    process.kill()
    assert "Traceback" not in process.log, process.log


@pytest.fixture
def daemon(shared_daemon):
    """A daemon with no topics. Most tests share one, since starting it takes longer than they do."""
    yield shared_daemon
    for topic in shared_daemon.ok("GET /stats?format=json")["topics"]:
        shared_daemon.ok(f"POST /topic/delete?topic={topic['topic_name']}")


@pytest.fixture
def visit(tab):
    """Opens the page, and sees that it throws nothing, keeps to its policy and asks no other host for anything."""
    faults, bases = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Content Security" in message.text and faults.append(message.text),
        "request": lambda request: request.url.startswith(tuple(bases)) or faults.append(request.url),
    }

    def open_page(daemon, fragment="", *, phone=False, health="Healthy"):
        bases.append(f"http://{daemon.http}/")
        tab.set_viewport_size({"width": 360 if phone else 1200, "height": 700})
        tab.goto(bases[-1] + fragment)
        dashboard = Dashboard(tab)
        dashboard.says("health", health)
        return dashboard

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    tab.goto("about:blank")
    tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults
