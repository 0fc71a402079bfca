"""Conversations recorded from nsqd 1.3.0. Errors compare by code, and we may add keys to an object."""

import json
import re
from pathlib import Path

import pytest
import trio

from trio_nsqd.cli.flags import load

from . import wire

CASES = json.loads((Path(__file__).parent / "data/nsqd-answers.json").read_text())


def decoded(text):
    return json.loads(text) if text[:1] in ("{", "[", '"') else text


def shaped_like(want, got):
    """`got`, less our extra keys, and with the recording's wildcards where their type fits."""
    if isinstance(want, dict) and isinstance(got, dict):
        return {key: shaped_like(want[key], value) for key, value in got.items() if key in want}
    if isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        return list(map(shaped_like, want, got))
    return want if want == f"<{type(got).__name__}>" else got


class Conversation:
    def __init__(self, rig):
        self.rig, self.clients, self.ids = rig, {}, {}

    async def perform(self, step):
        if "conn" in step:
            return await self.exchange(step)
        if "http" in step:
            body = step.get("body", "").encode("latin-1")
            reply = await self.rig.http(step["http"], body, chunked=step.get("chunked", False))
            return {"status": reply.status, "body": decoded(reply.body.decode())}
        if "stats" in step:
            return await self.rig.ok(f"GET /stats?format=json&{step['stats']}")
        if "close" in step:
            await self.clients.pop(step["close"]).close()
        if "restart" in step:
            await self.rig.restart()
        await trio.sleep(step.get("sleep", 0))

    async def exchange(self, step):
        if step["conn"] not in self.clients:
            self.clients[step["conn"]] = await self.rig.connect(b"" if step.get("raw") else b"  V2")
        client = self.clients[step["conn"]]
        client.answers_heartbeats = False
        replies = await client.say(
            re.sub("<id:(.*?)>", lambda match: self.ids[match[1]], step["send"]).encode("latin-1")
        )
        messages = sorted((m.body.decode("latin-1"), m.attempts, m.id.decode()) for m in client.take())
        self.ids |= {body: id for body, _, id in messages}
        return {
            "replies": [{"error": r.code} if isinstance(r, wire.Error) else decoded(r) for r in replies],
            "messages": [{"body": body, "attempts": attempts} for body, attempts, _ in messages],
            "closed": client.closed,
        }


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
async def test_answers_as_nsqd_did(case, idle_rig):
    idle_rig.options = load(case["flags"])
    conversation = Conversation(await idle_rig.start())
    for step in case["steps"]:
        got, want = await conversation.perform(step), step.get("want")
        # As JSON, so that 0 is not false.
        assert json.dumps(shaped_like(want, got), sort_keys=True) == json.dumps(want, sort_keys=True), step
