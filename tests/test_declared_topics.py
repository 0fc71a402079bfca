"""Topics and channels in the config file."""

import signal

import attrs
import pytest

from trio_nsqd.cli.errors import UsageError
from trio_nsqd.cli.flags import load
from trio_nsqd.options import StartupError

from .process import eventually

C = "topic=t&channel=c"
TOPICS = {"t": {"retain": "1h", "channels": {"c": {"max_attempts": 3}, "d": {}}}}


async def test_every_declared_channel_inherits_the_backlog(rig):
    await rig.publish([b"x"])
    await rig.restart(topics=TOPICS)
    assert (await rig.counts("c"), await rig.counts("d")) == ({"ready": 1}, {"ready": 1})
    assert ((await rig.topic())["retain_seconds"], (await rig.channel())["max_attempts"]) == (3600, 3)


async def test_a_declared_setting_is_the_files_until_it_is_left_out(idle_rig):
    rig = await idle_rig.start(topics=TOPICS)
    for change in ("max_attempts=4&ttl=1s", "max_attempts=default"):
        reply = await rig.http(f"POST /channel/config?{C}&{change}")
        assert reply.status == 409 and "max_attempts, in [topics.t.channels.c]" in reply.json["detail"]
    assert (await rig.http("POST /topic/config?topic=t&retain=0")).status == 409
    assert await rig.ok(f"POST /channel/config?{C}&max_attempts=3&ttl=2s") == {"max_attempts": 3, "ttl": "2s"}
    rig.node.reload(attrs.evolve(rig.options, topics={}))
    assert await rig.ok(f"GET /channel/config?{C}") == {"max_attempts": 3, "ttl": "2s"}
    assert (await rig.ok(f"POST /channel/config?{C}&max_attempts=4"))["max_attempts"] == 4


async def test_what_is_deleted_comes_back_with_its_settings(idle_rig):
    rig = await idle_rig.start(topics=TOPICS)
    await rig.ok(f"POST /channel/delete?{C}")
    await rig.consumer()
    assert (await rig.channel())["max_attempts"] == 3
    await rig.ok("POST /topic/delete?topic=t")
    await rig.publish([b"x"])
    assert await rig.counts("d") == {"ready": 1} and (await rig.topic())["retain_seconds"] == 3600


async def test_a_bad_table_changes_nothing(rig):
    with pytest.raises(StartupError, match=r"\[topics.u\]"):
        rig.node.reload(attrs.evolve(rig.options, topics=TOPICS | {"u": {"retain": "soon"}}))
    assert await rig.topics() == {}


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[topics.t]\nmax_attempts = 3", "[topics.t]: unknown setting max_attempts"),
        ("[topics.t.channels.c]\nttl = 60", "[topics.t.channels.c]: invalid ttl 60: expected a duration"),
        ("[topics.t.c]", "[topics.t.c] is not a topic or a channel"),
        ('[topics."a b"]', "[topics.a b]: a name is"),
        ('[topics.t]\nchannels = ["c"]', "[topics.t.channels] may hold only tables"),
        ("[[topics]]", "[topics] may hold only tables"),
        ("[topic.t]", "did you mean topics?"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, error):
    (tmp_path / "nsqd.cfg").write_text(text)
    with pytest.raises(UsageError) as caught:
        load([f"--config={tmp_path}/nsqd.cfg"])
    assert error in str(caught.value)


def test_sighup_applies_the_file(spawn, tmp_path):
    (config := tmp_path / "nsqd.cfg").write_text("[topics.t.channels.c]\nmax_attempts = 3")
    daemon = spawn(f"--config={config}")
    assert daemon.channel()["max_attempts"] == 3
    config.write_text('[topics."u.v"]\nmax_bytes = "1KB"')
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in daemon.log)
    assert (daemon.topic("u.v")["max_bytes"], daemon.channel()["max_attempts"]) == (1024, 3)
    assert "take a restart" not in daemon.log
