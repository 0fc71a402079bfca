"""Requests that change topics and channels. The router stores each change before it replies."""

import re
from datetime import UTC, datetime, timedelta

import attrs

from trio_nsqd import values
from trio_nsqd.broker import dead, peek
from trio_nsqd.broker.broker import Broker
from trio_nsqd.broker.driver import ChannelDriver
from trio_nsqd.broker.seek import Seek, Target
from trio_nsqd.broker.topic import Topic
from trio_nsqd.http import params
from trio_nsqd.http.messages import HttpError, Request, Response, json_response
from trio_nsqd.model.settings import spell
from trio_nsqd.options import FLAGS


def queue(broker: Broker, request: Request) -> Topic | ChannelDriver:
    """Whichever the path is about."""
    return params.topic(broker, request) if request.path.startswith("/topic/") else params.channel(broker, request)


async def create_topic(broker: Broker, request: Request) -> None:
    broker.topic(params.topic_name(request))


async def create_channel(broker: Broker, request: Request) -> None:
    topic, name = params.topic_and_channel_name(broker, request)
    topic.channel(name)


async def delete_topic(broker: Broker, request: Request) -> None:
    broker.delete_topic(params.topic(broker, request))


async def delete_channel(broker: Broker, request: Request) -> None:
    topic, channel = params.topic_and_channel(broker, request)
    topic.delete_channel(channel)


async def empty_topic(broker: Broker, request: Request) -> None:
    params.topic_name(request)
    params.topic(broker, request).empty()


async def empty_channel(broker: Broker, request: Request) -> None:
    params.channel(broker, request).empty()


async def pause(broker: Broker, request: Request) -> None:
    queue(broker, request).set_paused(True)


async def unpause(broker: Broker, request: Request) -> None:
    queue(broker, request).set_paused(False)


async def show_settings(broker: Broker, request: Request) -> Response:
    return json_response(spell(attrs.asdict(queue(broker, request).settings)))


async def configure(broker: Broker, request: Request) -> Response:
    """All the given settings or none. `default` goes back to the daemon's."""
    target = queue(broker, request)
    overrides, known = dict(target.overrides), attrs.fields_dict(type(target.settings))
    for name, text in request.query.items():
        if name in known and text == "default":
            overrides.pop(name, None)
        elif name in known:
            value = params.parsed(name, text, FLAGS[name].kind.parse)
            assert isinstance(value, int | float | str)
            overrides[name] = value
    topic = params.topic(broker, request)
    for name, declared in topic.declared.settings_of(request.query.get("channel")).items():
        if overrides.get(name) != declared:
            table = f"topics.{topic.name}" + ("" if target is topic else f".channels.{target.name}")
            detail = f"the config file sets {name}, in [{table}]: change it there, and send the daemon SIGHUP"
            raise HttpError(409, "SETTING_DECLARED", detail)
    target.configure(overrides)
    return await show_settings(broker, request)


async def discard(broker: Broker, request: Request) -> Response:
    topic, channel = params.topic_and_channel(broker, request)
    id = params.parsed("id", params.required(request, "id"), params.message_id)
    if not (count := await peek.discard(topic, channel, id)):
        raise HttpError(404, "MESSAGE_NOT_FOUND", "this channel has no unfinished message with that id")
    return json_response({"count": count})


async def _release_dead(broker: Broker, request: Request, *, requeue: bool) -> Response:
    topic, channel = params.topic_and_channel(broker, request)
    action = channel.revive if requeue else channel.discard
    id = params.optional(request, "id", params.message_id)
    count = await (dead.release_all(action) if id is None else dead.release_one(topic, channel, action, id))
    if id is not None and not count:
        raise HttpError(404, "MESSAGE_NOT_FOUND", "this channel has no dead letter with that id")
    return json_response({"count": count})


async def requeue_dead(broker: Broker, request: Request) -> Response:
    return await _release_dead(broker, request, requeue=True)


async def empty_dead(broker: Broker, request: Request) -> Response:
    return await _release_dead(broker, request, requeue=False)


def _seek_target(text: str) -> Target:
    if text == "earliest":
        return "earliest"
    if text == "latest":
        return "latest"
    try:
        # An unescaped + in a query arrives as a space.
        time = datetime.fromisoformat(re.sub(r" (?=[0-9]{2}:[0-9]{2}$)", "+", text.upper()))
        return (time - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000
    except (ValueError, TypeError):  # TypeError: it has no zone
        raise ValueError("expected earliest, latest, or a time such as 2027-01-02T15:04:05Z") from None


async def seek_channel(broker: Broker, request: Request) -> Response:
    topic, channel = params.topic_and_channel(broker, request)
    target = params.parsed("to", params.required(request, "to"), _seek_target)
    skip, dry_run = (params.optional(request, name, values.boolean) for name in ("skip", "dry_run"))
    if (target, skip) in (("latest", False), ("earliest", True)):
        raise HttpError(400, "INVALID_ARG_SKIP", "a seek to latest always skips, and one to earliest never does")
    seek = Seek(topic, channel, broker.clock, target, skip=skip or target == "latest", dry_run=bool(dry_run))
    return json_response(await seek.run())
