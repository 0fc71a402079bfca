"""The figures, and the table."""

from playwright.sync_api import expect

from .. import wire
from ..process import Client
from .page import kill

# Each channel takes 10 messages a second, and finishes 4 in one burst. Time moves only when the test sets `now`.
STEADY_TRAFFIC = """() => {
    window.now = 0;
    performance.now = () => now;
    const realFetch = fetch;
    window.fetch = async (...request) => {
        const stats = await (await realFetch(...request)).json();
        stats.start_time = 1; // as after a restart, which clears the history
        stats.topics[0].message_count = now / 100;
        for (const channel of stats.topics[0].channels) {
            channel.message_count = now / 100;
            channel.finish_count = 4 * Math.floor(now / 1000);
        }
        return Response.json(stats);
    };
}"""


def test_rates_are_steady_whenever_it_looks_and_count_each_channel(daemon, visit):
    daemon.create("t", "a", "b", "c")
    board = visit(daemon, "#t:a")
    board.page.evaluate(STEADY_TRAFFIC)
    board.page.evaluate("""async () => {
        const { refresh } = await import("./dashboard/watch.js");
        for (now of [0, 100, 1000, 1990, 2000, 2010, 3000, 3050, 4000]) await refresh();
    }""")
    expect(board.page.locator("#overview figcaption").last).to_have_text("In/s 30 Done/s 12")
    expect(board.page.locator(".panel figcaption").last).to_have_text("In/s 10 Done/s 4")
    expect(board.page.locator("[data-part=ratePeak]")).to_have_text(["peak 30", "peak 10"])


def test_channels_are_sorted_too_and_a_poll_keeps_the_selection(daemon, visit):
    kill(daemon, [b"x"] * 2, "u", "z")
    daemon.create("u", "a")
    daemon.create("t", "c")
    board = visit(daemon, "#t:c")
    board.press("2 dead letters")
    expect(board.names).to_have_text(["u", "z", "a", "t", "c"])

    board.field("Sort").select_option("depth")
    board.open("channel c of t")
    for number, selector in enumerate(["tr.channel [data-part=depth]", "dd", "[data-part=address]"], 1):
        element = board.page.locator(selector).first
        text = element.text_content()
        element.evaluate("element => getSelection().selectAllChildren(element)")
        daemon.publish([b"x"] * 10**number, "tu"[number % 2])  # which reorders the rows
        board.poll()
        expect(board.names.first).to_have_text("tu"[number % 2])
        assert board.page.evaluate("getSelection().toString()") == text


def test_a_link_to_what_is_not_there_says_so(daemon, visit):
    board = visit(daemon, "#t:%3Cb%3E%")
    board.says("title", "Channel <b>% of t")
    board.says("missing", "This channel does not exist. It may have been deleted.")


def test_2000_topics(spawn, visit):
    daemon = spawn("--ack=write")
    producer = Client(
        daemon.tcp, b"  V2" + b"".join(wire.pub(f"t{number:04}", b"x") for number in [*range(2000), 1234])
    )
    assert {producer.ask() for _ in range(2001)} == {"OK"}
    board = visit(daemon)
    board.button("Next").dblclick()
    board.says("range", "101 to 150 of 2,000")
    board.field("Sort").select_option("depth")
    expect(board.names.first).to_have_text("t1234")
    board.field("Filter").fill("T199")
    expect(board.names).to_have_count(10)
