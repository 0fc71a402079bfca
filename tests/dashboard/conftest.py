import os

import pytest
from playwright.sync_api import sync_playwright

from ..process import Process, program
from .page import Dashboard


@pytest.fixture(scope="package")
def browser():
    executable = program(os.environ.get("CHROMIUM", "chromium"))
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--no-pings", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=executable, args=flags)
        yield browser.new_context()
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
def visit(browser):
    """Opens the page, and sees that it throws nothing, keeps to its policy and asks no other host for anything."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(10_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))

    def open_page(daemon, fragment="", *, phone=False, health="Healthy", before=""):
        base = f"http://{daemon.http}/"
        page.on("request", lambda request: request.url.startswith(base) or faults.append(request.url))
        if phone:
            page.set_viewport_size({"width": 360, "height": 700})
        page.add_init_script(before)
        page.goto(base + fragment)
        dashboard = Dashboard(page)
        dashboard.says("health", health)
        return dashboard

    yield open_page
    page.close()
    assert not faults
