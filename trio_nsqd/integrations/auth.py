"""nsqd's auth-server protocol."""

import random
from collections.abc import Callable
from typing import Literal, NamedTuple
from urllib.parse import urlencode

import attrs
import trio

from trio_nsqd.integrations import patterns
from trio_nsqd.integrations.web import Web, WebError, redact
from trio_nsqd.logger import logger
from trio_nsqd.options import Options

_MOST_CACHED = 1024
_LONGEST_TTL = 10**9
_REFUSALS = 401, 403  # any other status, such as 404 or 429, is about the server and not the secret


class AuthError(Exception):
    """No server vouched for a secret. `denied` says that one refused it, not merely that none answered."""

    def __init__(self, denied: bool) -> None:
        self.denied = denied


class Credentials(NamedTuple):
    """A tuple, since each HTTP publish makes one and looks it up."""

    secret: bytes
    remote_ip: str
    tls: bool
    common_name: str

    def __repr__(self) -> str:
        return f"<credentials from {self.remote_ip}>"


@attrs.frozen
class _Authorization:
    topic: str = ""
    channels: list[str] = attrs.Factory(list)
    permissions: list[Literal["publish", "subscribe"]] = attrs.Factory(list)


@attrs.frozen
class _Answer:
    ttl: int = 0
    identity: str = ""
    identity_url: str = ""
    authorizations: list[_Authorization] = attrs.Factory(list)


def _searcher(pattern: str) -> Callable[[str], object]:
    try:
        return patterns.searcher(pattern)
    except ValueError as error:
        raise WebError(f"its pattern {pattern[:200]!r} is not valid: {error}") from None


class Grant:
    def __init__(self, answer: _Answer) -> None:
        if answer.ttl <= 0:
            raise WebError(f"its ttl of {answer.ttl} is not above 0")
        self.identity, self.identity_url = answer.identity, answer.identity_url
        self.expires = trio.current_time() + min(answer.ttl, _LONGEST_TTL)
        self.rules = [
            (rule.permissions, _searcher(rule.topic), [_searcher(channel) for channel in rule.channels])
            for rule in answer.authorizations
        ]
        self._verdicts: dict[tuple[str, str], bool] = {}

    def allows(self, topic: str, channel: str = "") -> bool:
        """Publishing, or with `channel` subscribing. As in nsqd, publishing needs a pattern for channel ""."""
        verdict = self._verdicts.get((topic, channel))
        if verdict is None:
            if len(self._verdicts) > _MOST_CACHED:
                self._verdicts.clear()
            action = "subscribe" if channel else "publish"
            try:
                verdict = self._verdicts[topic, channel] = any(
                    action in permissions and in_topic(topic) and any(match(channel) for match in channels)
                    for permissions, in_topic, channels in self.rules
                )
            except TimeoutError:
                logger.warning("%r may not %s to %s: its patterns take too long to match", self.identity, action, topic)
                return False
        return verdict


class Authority:
    def __init__(self, options: Options, web: Web) -> None:
        self._options, self._web = options, web
        self._grants: dict[Credentials, Grant] = {}
        self._asking: dict[Credentials, trio.Event] = {}
        web.open()

    def recall_nowait(self, credentials: Credentials) -> Grant | None:
        """An earlier answer, if it is within its TTL."""
        grant = self._grants.get(credentials)
        return grant if grant and grant.expires > trio.current_time() else None

    async def recall(self, credentials: Credentials) -> Grant:
        """`ask`, unless an earlier answer is within its TTL, or the same question is being asked just now."""
        if credentials in self._asking:
            await self._asking[credentials].wait()
        if not (grant := self.recall_nowait(credentials)):
            self._grants.pop(credentials, None)
            answered = self._asking.setdefault(credentials, trio.Event())
            try:
                grant = await self.ask(credentials)
            finally:
                if self._asking.get(credentials) is answered:
                    del self._asking[credentials]
                answered.set()
            if len(self._grants) >= _MOST_CACHED:
                del self._grants[next(iter(self._grants))]
            self._grants[credentials] = grant
        return grant

    async def ask(self, credentials: Credentials) -> Grant:
        """Try the servers in a random order, any that lately timed out last, until one vouches."""
        fields: dict[str, str | bytes] = {
            "common_name": credentials.common_name,
            "remote_ip": credentials.remote_ip,
            "secret": credentials.secret,
            "tls": str(credentials.tls).lower(),
        }
        query, post = urlencode(fields), None
        if self._options.auth_http_request_method == "post":
            fields["secret"] = credentials.secret.decode(errors="replace")
            query, post = "", {name: [value] for name, value in fields.items()}
        urls = [server if "://" in server else f"http://{server}/auth" for server in self._options.auth_http_addresses]
        denied = False
        for url in sorted(random.sample(urls, len(urls)), key=self._web.lately_silent):
            try:
                return Grant(await self._web.ask(url, _Answer, query=query, post=post))
            except WebError as error:
                denied |= error.status in _REFUSALS
                client = credentials.remote_ip or "a local client"
                logger.warning("auth server %s did not vouch for %s: %s", redact(url), client, error)
        raise AuthError(denied)
