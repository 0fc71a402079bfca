from . import wire


async def test_what_a_cap_drops_at_a_start_is_not_taken_from_the_count_of_torn_messages(rig):
    await rig.create("t")
    await rig.ok("POST /topic/config?topic=t&max_bytes=100&overflow=drop-oldest")
    await rig.publish(wire.numbered(5, 50))
    await rig.kill()
    dropped = (await rig.ok("GET /stats?format=json"))["dropped"]
    assert (dropped["max_bytes"], dropped["torn"]) == (3, 0)
