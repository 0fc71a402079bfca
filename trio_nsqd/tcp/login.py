"""A connection's standing with the auth server."""

import random

import trio

from trio_nsqd.integrations.auth import AuthError, Authority, Credentials, Grant
from trio_nsqd.protocol.errors import ClientError

_RETRY = 5, 15


class Login:
    def __init__(self, authority: Authority) -> None:
        self.grant: Grant | None = None
        self._authority = authority

    async def log_in(self, credentials: Credentials) -> Grant:
        if self.grant:
            raise ClientError("E_INVALID", "AUTH already set")
        self._credentials = credentials
        grant = await self._renew()
        if not grant.rules:
            raise ClientError("E_UNAUTHORIZED", "AUTH no authorizations found")
        return grant

    async def _renew(self) -> Grant:
        try:
            self.grant = await self._authority.ask(self._credentials)
        except AuthError:
            raise ClientError("E_AUTH_FAILED", "AUTH failed") from None
        return self.grant

    def allows(self, topic: str, now: float) -> bool:
        """Whether it may publish there, as far as can be told without asking the auth server."""
        return self.grant is not None and now < self.grant.expires and self.grant.allows(topic)

    async def authorise(self, verb: str, topic: str, channel: str = "") -> None:
        if not (grant := self.grant):
            raise ClientError("E_AUTH_FIRST", f"AUTH required before {verb}")
        if grant.expires <= trio.current_time():
            grant = await self._renew()
        if not grant.allows(topic, channel):
            raise ClientError("E_UNAUTHORIZED", f'AUTH failed for {verb} on "{topic}" "{channel}"')

    async def until_revoked(self, topic: str, channel: str) -> None:
        """Check a subscription again at each TTL, which nsqd never does. Ends by raising ClientError.

        An outage revokes nothing: it would stop every consumer, and keep each from coming back.
        """
        while self.grant:
            await trio.sleep_until(self.grant.expires)
            try:
                self.grant = await self._authority.ask(self._credentials)
            except AuthError as error:
                if error.denied:
                    raise ClientError("E_AUTH_FAILED", "AUTH failed") from None
                await trio.sleep(random.uniform(*_RETRY))
            else:
                await self.authorise("SUB", topic, channel)
