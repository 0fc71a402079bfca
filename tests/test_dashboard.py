"""The page, in headless Chromium."""

import os

import pytest
from playwright.sync_api import expect, sync_playwright

from . import wire
from .process import Client, program

MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def browser():
    executable = program(os.environ.get("CHROMIUM", "chromium"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--disable-quic", "--no-pings"])
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    context, errors, urls = browser.new_context(), [], []

    def open_page(daemon, fragment=""):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(f"http://{daemon.http}/") or urls.append(request.url))
        page.goto(f"http://{daemon.http}/{fragment}")
        expect(page.locator("#health")).to_have_text("Healthy")
        return page

    yield open_page
    context.close()
    assert not errors and not urls


def test_an_operator_finds_reads_and_requeues_dead_letters_by_keyboard(spawn, visit):
    daemon = spawn("--max-attempts=1")
    daemon.publish([MARKUP.encode()])
    consumer = Client(daemon.tcp, b"  V2" + wire.identify(client_id=MARKUP) + b"SUB t c\nRDY 1\n")
    consumer.send(wire.req([[consumer.ask() for _ in range(3)][-1]]))
    page = visit(daemon)
    expect(page.locator("td.bad")).to_have_text("1")
    for key in ("/", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#title")).to_be_focused()
    page.get_by_role("button", name="Peek").press("Enter")
    expect(page.locator("#messages pre")).to_have_text(MARKUP)
    expect(page.locator("#consumers b")).to_have_text(MARKUP)
    assert page.locator("main img").count() == 0
    page.get_by_role("button", name="Requeue dead letters").press("Enter")
    assert consumer.ask().body == MARKUP.encode()
    page.keyboard.press("Escape")
    expect(page.get_by_label("channel t:c")).to_be_focused()


def test_publish_pause_and_confirmed_destruction_on_a_phone(spawn, visit):
    daemon = spawn()
    daemon.create("t", "c" * 64)
    page = visit(daemon)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("link", name="c" * 64).click()
    page.get_by_label("Message", exact=True).fill("héllo")
    for button, notice in [("Publish", "Published to t."), ("Pause", "Paused.")]:
        page.get_by_role("button", name=button).click()
        expect(page.locator("#notice")).to_have_text(notice)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.click("#empty")
    page.click("#no")
    assert (daemon.channel("c" * 64)["depth"], daemon.channel("c" * 64)["paused"]) == (1, True)
    page.click("#empty")
    page.click("#yes")
    expect(page.locator("#notice")).to_have_text("Emptied.")
    assert daemon.channel("c" * 64)["depth"] == 0
    page.click("#delete")
    page.click("#yes")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_2000_topics(spawn, visit):
    daemon = spawn("--ack=write")
    producer = Client(
        daemon.tcp, b"  V2" + b"".join(wire.pub(f"t{number:04}", b"x") for number in [*range(2000), 1234])
    )
    assert {producer.ask() for _ in range(2001)} == {"OK"}
    page = visit(daemon)
    expect(page.locator("#range")).to_have_text("1 to 50 of 2,000")
    page.select_option("#sort", "depth")
    expect(page.locator("tbody a").first).to_have_text("t1234")
    page.fill("#filter", "T199")
    expect(page.locator("tbody tr")).to_have_count(10)


def test_it_explains_a_403_and_asks_for_a_secret(spawn, visit, auth_server):
    daemon = spawn(f"--auth-http-address={auth_server.address}")
    producer = Client(daemon.tcp, b"  V2AUTH\n" + wire.sized(b"s3cret") + wire.pub("t", b"x"))
    assert [producer.ask(), producer.ask()][1] == "OK"
    page = visit(daemon, "#t")
    page.click("#pause")
    expect(page.locator("#notice")).to_contain_text("--http-trusted-cidr")
    page.fill("#body", "x")
    page.get_by_role("button", name="Publish").click()
    page.fill("#secret", "s3cret")
    page.get_by_role("button", name="Publish").click()
    expect(page.locator("#notice")).to_have_text("Published to t.")
