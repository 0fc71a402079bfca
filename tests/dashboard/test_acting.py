"""Changing things from the page."""

import re

from playwright.sync_api import expect

from .page import kill


def test_an_empty_daemon_can_be_given_a_message_and_a_channel(daemon, visit):
    board = visit(daemon)
    board.says("example", f"curl -d hello 'http://{daemon.http}/pub?topic=greetings'")
    board.page.get_by_role("link", name="Create or publish").click()
    board.tab("Publish")
    board.field("Topic").last.fill("t")
    board.publish("héllo")
    board.announces("Published 6 B to topic t.")

    board.tab("Create")
    board.part("topic").fill("u")
    board.part("channel").fill("no spaces")
    board.press("Create")
    assert "Use up to 64" in board.part("channel").evaluate("field => field.validationMessage")
    board.part("channel").fill("c#ephemeral")
    board.press("Create")
    board.announces("Created channel c#ephemeral of u.")
    board.says("title", "Channel c#ephemeral of u")
    expect(board.names).to_have_text(["t", "u", "c#ephemeral"])


def test_a_control_fires_once_for_a_double_click_or_a_double_enter(daemon, visit):
    kill(daemon, [b"x"] * 29)
    board, logged = visit(daemon, "#t:c"), len(daemon.log)
    board.button("Pause").dblclick(delay=20)
    board.announces("Paused channel c of t.")
    board.button("Requeue all").dblclick()
    board.announces("Requeued 29 dead letters in channel c of t.")
    board.tab("Publish")
    board.page.fill("textarea", "x")
    board.button("Publish").press("Enter")
    board.page.keyboard.press("Enter")
    board.announces("Published 1 B to topic t.")

    expect(board.button("Unpause")).to_be_enabled()
    board.button("Unpause").hover()
    board.page.mouse.down(click_count=2)  # a slow double click's second half, which comes after the answer
    board.page.mouse.up(click_count=2)
    board.press("Empty")
    expect(board.dialog).to_contain_text("30 messages")
    assert re.findall(r"POST (\S+)", daemon.log[logged:]) == ["/channel/pause", "/channel/dead/requeue"]


def test_confirmations_count_and_results_tell_what_stayed_on_a_phone(daemon, visit):
    name = "c" * 64
    kill(daemon, [b"dead"], channel=name)
    daemon.publish([b"x"] * 3)
    board = visit(daemon, phone=True)
    assert board.fits()
    board.open("topic t")
    board.press("Peek")
    board.says("summary", "The topic has handed every message on. Peek in one of its channels.")
    board.press("Empty")
    board.announces(re.compile("Nothing was dropped: .* Its channels keep their 3 messages"))
    board.press("Pause")
    board.tab("Channels")
    board.page.locator(".panel").get_by_role("link").click()
    expect(board.page.get_by_text("Its topic is paused")).to_be_visible()

    board.press("Empty")
    expect(board.dialog).to_contain_text("drops 3 messages")
    board.answer("Cancel")
    assert daemon.channel(name)["depth"] == 3
    daemon.ok("POST /topic/unpause?topic=t")
    board.press("Empty")
    expect(board.dialog).to_be_visible()
    daemon.publish([b"late"])
    board.answer("Empty")
    board.announces(f"Emptied channel {name} of t, dropping 4 messages. It keeps its 1 dead letter.")
    assert board.fits()

    board.press("Delete")
    expect(board.dialog).to_contain_text("deletes 0 messages and 1 dead letter")
    board.answer("Delete")
    board.announces(f"Deleted channel {name} of t.")
    expect(board.names).to_have_text(["t"])
    expect(board.page.locator("#overview")).to_be_focused()


def test_what_belongs_to_one_queue_does_not_follow_to_another(daemon, visit):
    daemon.create("t", "a", "b")
    daemon.create("u")
    daemon.publish([b"x"])
    board = visit(daemon, "#t:a")
    board.tab("Publish")
    board.page.fill("textarea", "draft")
    release = board.hold("**/channel/delete?*")
    board.press("Delete")
    board.answer("Delete")
    board.open("topic u")
    board.tab("Publish")
    expect(board.page.locator("textarea")).to_have_value("")
    release()
    board.announces("Deleted channel a of t.")
    board.says("title", "Topic u")

    board.open("channel b of t")
    expect(board.page.locator("textarea")).to_have_value("draft")
    board.press("Empty")
    expect(board.dialog).to_be_visible()
    board.page.go_back()
    expect(board.dialog).to_have_count(0)
    assert daemon.channel("b")["depth"] == 1


def test_only_edited_settings_are_sent_and_a_refusal_is_explained(daemon, visit):
    daemon.create("t", "c")
    board = visit(daemon, "#t:c")
    board.tab("Settings")
    board.field("ttl").fill("soon")
    board.press("Save")
    board.announces(re.compile("Could not change the settings of channel c of t: invalid ttl 'soon': expected a"))
    board.field("ttl").fill("2h")
    with board.page.expect_request("**/channel/config?topic=t&channel=c&ttl=2h"):
        board.press("Save")
    board.announces("Set ttl to 2h0m0s for channel c of t.")

    daemon.ok("POST /topic/config?topic=t&retain=1h")
    board.open("topic t")
    board.tab("Settings")
    board.field("max_bytes").fill("1MB")
    board.field("overflow").select_option("drop-oldest")
    board.field("(retain)").fill("")
    board.field("(key_window)").fill("1h")
    board.press("Save")
    expect(board.page.locator("dl")).to_contain_text("1 MB, drop-oldest")
    edited = {"max_bytes": 1 << 20, "overflow": "drop-oldest", "retain": "0s", "key_window": "1h0m0s"}
    assert daemon.ok("GET /topic/config?topic=t") == edited | {"max_keys": 5_000_000}


def test_a_replay_shows_its_dry_run_first(daemon, visit):
    daemon.create("t", "c")
    daemon.ok("POST /topic/config?topic=t&retain=1h")
    daemon.publish([b"x"] * 5)
    daemon.drain()
    board = visit(daemon, "#t:c")
    board.tab("Replay")
    board.press("Preview")
    expect(board.dialog).to_contain_text("deliver 5 finished messages again, and drop 0 waiting messages")
    assert daemon.channel()["depth"] == 0
    board.answer("Replay")
    board.announces("Replayed 5 messages and skipped 0 messages in channel c of t.")
    board.field("Start from").select_option("latest")
    board.press("Preview")
    expect(board.dialog).to_contain_text("drop 5 waiting messages. This cannot be undone.")
    board.page.keyboard.press("Escape")
    expect(board.button("Preview")).to_be_focused()
    assert daemon.channel()["depth"] == 5
