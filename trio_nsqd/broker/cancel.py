"""Taking back a publish by its key."""

from collections import Counter

from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.keyring import Keyring
from trio_nsqd.broker.topic import Topic
from trio_nsqd.broker.walk import next_window
from trio_nsqd.model.keys import Key, digest_of
from trio_nsqd.model.standing import State
from trio_nsqd.protocol.keys import Cancellation

_WAITING: tuple[State, ...] = ("ready", "deferred", "dead")

Holder = Topic | ChannelDriver


async def cancel(broker: Broker, name: str, key: bytes) -> Cancellation:
    """It is on disk when this returns. Raises Refused or OSError."""
    broker.check_not_moving()
    result = Cancellation(found=False)
    if topic := broker.topics.get(name):
        async with topic.cancelling:
            result = await _cancel(broker, topic, topic.keys, digest_of(key))
    if not (topic and topic.ephemeral):
        await broker.save()  # even if the key is not found, which may be the work of a cancel that is not yet stored
    return result


async def _cancel(broker: Broker, topic: Topic, keyring: Keyring, digest: bytes) -> Cancellation:
    while (commit := keyring.commit_of(digest)) and not commit.done:
        await commit.wait()
    if not (keys := keyring.find(digest)):
        return Cancellation(found=False)
    parts = [(key, await _take_back(broker, topic, keyring, key)) for key in keys if key.messages]
    for key in keys:  # last, so that a cancel which was interrupted can be repeated
        keyring.forget(key)

    def was_too_late(channel: ChannelDriver) -> bool:
        given = ((key, taken) for key, taken in parts if channel.was_there_for(key.start))
        return not parts or any(taken[channel] + taken[topic] < key.messages for key, taken in given)

    channels = [channel for channel in topic.channels.values() if not channel.watching]
    dropped = sum(taken[topic] + sum(taken[channel] for channel in channels) for _, taken in parts)
    return Cancellation(True, dropped, sum(map(was_too_late, channels)))


def _holders(topic: Topic) -> list[Holder]:
    return [topic, *topic.channels.values()]


async def _take_back(broker: Broker, topic: Topic, keyring: Keyring, key: Key) -> Counter[Holder]:
    """Drop its messages wherever they wait. Returns how many each holder had."""
    taken = Counter[Holder]()
    window = await next_window(topic.logs, _holders(topic), _WAITING, key.start, key.end)
    broker.check_not_moving()
    keyring.mark_cancelled(key)
    while window:
        for holder in _holders(topic):
            if sizes := window.sizes(window.survey(holder, _WAITING)):
                taken[holder] += holder.remove(sizes, "cancelled")
        window = await next_window(topic.logs, _holders(topic), _WAITING, window.end, key.end)
    return taken
