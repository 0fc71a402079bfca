"""Finding and reading messages."""

from playwright.sync_api import expect

from .. import wire
from ..process import Client
from .page import MARKUP, kill


def test_an_operator_finds_reads_and_requeues_a_dead_letter_by_keyboard(daemon, visit):
    kill(daemon, [MARKUP.encode(), b"other"])
    consumer = Client(daemon.tcp, b"  V2" + wire.identify(client_id=MARKUP, user_agent=MARKUP) + b"SUB t c\nRDY 1\n")
    board = visit(daemon)
    board.says("dead", "2 dead letters")

    def press(keys):
        for key in keys.split():
            board.page.keyboard.press(key)

    press("/ Tab Tab Tab Tab Enter")
    expect(board.part("title")).to_be_focused()
    press("Tab " * 8 + "ArrowRight")
    expect(board.page.locator("bdi")).to_have_text([MARKUP, MARKUP])
    press("ArrowLeft Tab Tab Enter")
    expect(board.bodies).to_have_text([MARKUP, "other"])
    assert board.page.locator("main img").count() == 0
    press("Tab Tab Tab Tab Enter")
    board.says("dead", "1 dead letter")
    assert [consumer.ask() for _ in range(3)][-1].body == MARKUP.encode()
    expect(board.page.locator(".message").first).to_be_focused()
    press("Escape")
    expect(board.page.get_by_label("channel c of t")).to_be_focused()


def test_paging_searching_and_discarding(daemon, visit):
    kill(daemon, [b"order-%d" % number for number in range(30)])
    daemon.publish([b"order-27 again"])
    board = visit(daemon, "#t:c")
    board.press("Peek")
    board.says("summary", "Showing 20 of 30.")
    board.press("Show more")
    expect(board.bodies).to_have_text([f"order-{number}" for number in range(30)])
    board.says("summary", "30 messages in all.")

    board.field("Body contains").fill("-27")
    board.field("State").select_option("any")
    expect(board.bodies).to_have_text(["order-27", "order-27 again"])
    for id in board.page.locator(".message code").all_text_contents():
        board.press("Discard")
        board.answer("Discard")
        board.announces(f"Discarded message {id} from channel c of t.")
    assert (daemon.channel()["dead_count"], daemon.channel()["depth"]) == (29, 0)

    board.field("Body contains").fill("")
    board.page.fill("[name=id]", daemon.ok("GET /channel/peek?topic=t&channel=c&state=dead")["messages"][3]["id"])
    board.press("Peek")
    expect(board.bodies).to_have_text(["order-3"])
    board.press("Discard all")
    expect(board.dialog).to_contain_text("drops 29 dead letters")
    board.answer("Discard")
    board.says("summary", "No message matches.")


def test_a_search_goes_on_past_empty_pages(daemon, visit):
    daemon.publish([b"x"])
    board = visit(daemon, "#t")
    board.page.route("**/peek?*", lambda route: route.fulfill(json={"messages": [], "next": "at-0"}), times=3)
    board.field("Body contains").fill("x")
    board.press("Peek")
    expect(board.bodies).to_have_text(["x"])


def test_binary_and_long_bodies_can_be_read_and_saved(daemon, visit):
    binary, long = bytes(range(256)), "a" + "é" * 4000
    daemon.publish([binary, long.encode()])
    board = visit(daemon, "#t", phone=True)
    board.press("Peek")
    expect(board.bodies.first).to_contain_text("0040  4041 4243 4445 4647 4849 4a4b 4c4d 4e4f  @ABCDEFGHIJKLMNO")
    expect(board.bodies.last).to_have_text(long[:1000] + "…")
    board.button("Show all").last.click()
    expect(board.bodies.last).to_have_text(long)
    assert board.fits()
    with board.page.expect_download() as download:
        board.press("Save")
    assert download.value.path().read_bytes() == binary


def test_a_late_answer_is_not_shown_for_another_channel_or_state(daemon, visit):
    daemon.create("t", "a")
    daemon.publish([b"of a"])
    daemon.create("t", "b")
    board = visit(daemon, "#t:a")
    for change in (lambda: board.field("State").select_option("dead"), lambda: board.open("channel b of t")):
        release = board.hold("**/peek?*state=ready*")
        board.field("State").select_option("ready")
        with board.page.expect_event("requestfailed", lambda request: "state=ready" in request.url):
            change()
        release()
        expect(board.bodies).to_have_count(0)
    board.says("title", "Channel b of t")
