"""Reading all that a topic has received, without taking any of it."""

import secrets
from base64 import b64decode
from typing import Any

import httpx

from trio_nsqd.client import ConnectionOptions, open_consumer
from trio_nsqd.client.settings import check_name


async def _call(http: httpx.AsyncClient, method: str, path: str, **query: object) -> Any:
    """The JSON of the reply, or None if the topic does not exist."""
    response = await http.request(method, path, params={name: str(value) for name, value in query.items() if value})
    if response.status_code == 404:
        return None
    if response.status_code != 200:
        raise RuntimeError(f"the daemon refused {method} {path}: {response.text}")
    return response.json()


async def received(tcp_address: str, http_address: str, topic: str, options: ConnectionOptions) -> list[bytes]:
    """A watcher's channel is moved back over what the topic retains, and then peeked at."""
    if not http_address or "/" in http_address:
        raise RuntimeError("this needs the daemon's http_address to be a host and a port")
    channel = f"received-{secrets.token_hex(4)}#ephemeral"
    where = {"topic": check_name("topic", topic), "channel": channel}
    watching: ConnectionOptions = {**options, "identify": {"watch_only": True}, "fail_fast": True}
    bodies: dict[tuple[int, str], bytes] = {}
    # It is plain HTTP, so `verify=False` only spares loading the authorities.
    async with httpx.AsyncClient(base_url=f"http://{http_address}", trust_env=False, verify=False) as http:
        if not await _call(http, "GET", "/topic/peek", topic=topic, limit=1):
            return []
        async with open_consumer(topic, channel, nsqd=tcp_address, **watching):
            await _call(http, "POST", "/channel/seek", to="earliest", **where)
            for state in ("deferred", "ready"):  # in the order in which a message moves, so none slips between
                page: Any = {"next": ""}
                while page["next"] is not None:
                    page = await _call(
                        http, "GET", "/channel/peek", state=state, limit=1000, after=page["next"], **where
                    )
                    for message in page["messages"]:
                        bodies[message["timestamp"], message["id"]] = b64decode(message["body_base64"])
    return [bodies[key] for key in sorted(bodies)]
