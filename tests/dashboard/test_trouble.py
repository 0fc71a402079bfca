"""What the page says when the daemon refuses, or does not answer."""

import re
import signal

from playwright.sync_api import expect

from .. import wire
from ..auth_server import grant
from ..process import Client


def test_it_explains_a_403_and_asks_for_a_secret(spawn, visit, auth_server):
    auth_server.answers["sécret-€"] = grant()
    daemon = spawn(f"--auth-http-address={auth_server.address}")
    producer = Client(daemon.tcp, b"  V2AUTH\n" + wire.sized(b"s3cret") + wire.pub("t", b"x"))
    assert [producer.ask(), producer.ask()][1] == "OK"
    board = visit(daemon, "#t")
    board.press("Peek")
    board.says("summary", re.compile("Could not peek: .*--http-trusted-cidr"))
    board.press("Pause")
    board.announces(re.compile("Could not pause topic t: .*--http-trusted-cidr"))

    board.tab("Publish")
    board.publish("x")
    board.announces(re.compile("Type yours in the Auth secret field.$"))
    expect(board.field("Auth secret")).to_be_focused()
    for secret, outcome in [("wrong", "the auth server refused this secret"), ("sécret-€", "Published 1 B")]:
        board.field("Auth secret").fill(secret)
        board.press("Publish")
        board.announces(re.compile(outcome))


def test_a_freeze_shows_within_seconds_even_when_scrolled_down(daemon, visit):
    daemon.publish([b"x"] * 20)
    board = visit(daemon, "#t", phone=True)
    board.press("Peek")
    board.bodies.nth(19).scroll_into_view_if_needed()
    try:
        daemon.process.send_signal(signal.SIGSTOP)
        board.poll()
        expect(board.part("health")).to_have_text("Not answering", timeout=5000)
        expect(board.part("problem")).to_be_in_viewport()
        assert board.page.evaluate("scrollY") > 700
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    board.says("health", "Healthy")


def test_a_publish_that_is_too_big_refused_by_a_drain_or_unanswered(spawn, visit):
    daemon = spawn("--max-msg-size=10")
    daemon.create("t")
    board = visit(daemon, "#t")
    board.tab("Publish")
    board.publish("x")
    board.announces("Published 1 B to topic t.")
    release = board.hold("**/pub?*")
    board.publish("x" * 11)
    expect(board.notices).to_have_count(0)
    release()
    board.announces("Could not publish to topic t: the message is larger than the daemon's --max-msg-size.")

    daemon.ok("PUT /config/drain")
    board.publish("x")
    board.announces("Could not publish to topic t: the daemon is draining, and takes no new messages.")
    board.says("health", "Draining")

    daemon.kill()
    board.publish("x")
    board.announces(re.compile("Could not publish to topic t: the daemon did not answer. It may have acted"))
    board.says("health", "Not answering")


def test_a_full_disk_and_a_setting_that_the_config_file_declares(spawn, visit, tmp_path):
    config = tmp_path / "nsqd.toml"
    config.write_text('[topics.t]\nretain = "1h"\n')
    board = visit(spawn("--min-free-disk=100000TB", f"--config={config}"), "#t", health="Unhealthy")
    board.says("problem", re.compile("Disk is full: .* Publishes fail"))
    board.tab("Publish")
    board.publish("x")
    board.announces("Could not publish to topic t: the daemon's disk is full.")

    board.tab("Settings")
    board.field("(retain)").fill("2h")
    board.press("Save")
    board.announces(re.compile(r"the config file sets retain, in \[topics.t\]: change it there"))
