"""The committer's task and the turn must never both be writing."""

import pytest
import trio

from . import wire


@pytest.mark.parametrize("lending", [True, False])
async def test_commits_with_and_without_waiting_can_alternate_at_any_pace(idle_rig, lending):
    idle_rig.lending, idle_rig.disk.latency = lending, 0
    rig = await idle_rig.start(ack="write", max_bytes_per_file=1000)
    await rig.create("t", "c")
    publishers = [await rig.connect() for _ in range(3)]

    async def publish(client, pace):
        for body in wire.numbered(300):
            await client.write(wire.pub("t", body))
            for _ in range(pace):
                await trio.lowlevel.checkpoint()

    async with trio.open_nursery() as nursery:
        for client, pace in zip(publishers, (2, 4, 9), strict=True):
            nursery.start_soon(publish, client, pace)
    assert [await client.say() for client in publishers] == [["OK"] * 300] * 3


async def test_steady_publishers_leave_the_slow_way_once_nothing_needs_waiting_for(idle_rig, monkeypatch):
    rig = await idle_rig.start(ack="write", sync_every=10_000)
    await rig.create("t", "c")
    publisher, run, jobs = await rig.connect(), rig.disk.run, []
    monkeypatch.setattr(rig.disk, "run", lambda job: jobs.append(job) or run(job))
    for body in wire.numbered(300):  # the first must wait for a journal file, and the rest come quicker than any job
        await publisher.write(wire.pub("t", body))
        await trio.sleep(rig.disk.latency / 4)
    assert await publisher.say() == ["OK"] * 300
    assert len(jobs) < 10
