"""A connection to whichever Redis server is the primary now."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from muster.common.errors import SetupError, first_line
from muster.controller.store.base import StoreAwayError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 2


class RedisPrimary:
    """A demoted primary keeps its connections. So a refused write dials the URL anew, and follows a replica there."""

    def __init__(self, url: str, ca_certs: str | None) -> None:
        self.failovers = 0
        self._options: dict[str, Any] = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
        if url.startswith("rediss:") and ca_certs:
            self._options["ssl_ca_certs"] = ca_certs
        try:
            self._url = urlsplit(url)
            self._given = self._current = self._client(url)
            self._given.connection_pool.make_connection()  # which does not connect, but checks the options
        except (TypeError, ValueError):
            raise SetupError("--redis-url is not valid. Give redis://host:6379/0, or rediss:// for TLS.") from None
        self.address = self._url.netloc.rpartition("@")[2] or self._url.path  # without the password
        self._followed: dict[str, Any] = {}  # by address

    async def run(self, work: Callable[[Any], Awaitable[Result]]) -> Result:
        """`work` is given a client, a second time if the first was a replica's. Raises as a `Store` does."""
        # On a task of its own: under Python 3.11 the client can swallow a cancellation, and our exit would then hang.
        call = asyncio.create_task(self._run(work))
        try:
            return await asyncio.shield(call)
        finally:
            call.cancel()

    async def _run(self, work: Callable[[Any], Awaitable[Result]]) -> Result:
        client = self._current
        try:
            try:
                return await work(client)
            except exceptions.ResponseError as error:
                if "read only replica" not in str(error):  # within a script or a transaction it has no class of its own
                    raise
            await self._find_primary()
            return await work(self._current)
        except (exceptions.AuthenticationError, exceptions.NoPermissionError):
            raise SetupError(f"Redis at {self.address} refuses the user or password. Correct --redis-url.") from None
        except (exceptions.RedisError, OSError, ValueError) as error:  # the last for data that is not ours
            self._current = self._given
            # Idle connections have died with this one, and those deep in the pool would never be tried and closed.
            with contextlib.suppress(exceptions.RedisError, OSError):
                await client.connection_pool.disconnect(inuse_connections=False)
            raise StoreAwayError(f"Cannot use Redis at {self.address} ({first_line(error).rstrip('.')}).") from None

    async def aclose(self) -> None:
        for client in (self._given, *self._followed.values()):
            await client.aclose()

    async def _find_primary(self) -> None:
        self.failovers += 1
        await self._given.connection_pool.disconnect(inuse_connections=False)  # a name or a proxy may lead elsewhere
        role, *primary = await self._given.role()
        if role != "slave" or self._url.scheme == "unix":
            self._current = self._given
            return
        host, port = primary[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if address not in self._followed:
            logger.warning("Redis at %s is now a replica. Its primary, at %s, is used instead.", self.address, address)
            user, at, _ = self._url.netloc.rpartition("@")
            self._followed[address] = self._client(self._url._replace(netloc=f"{user}{at}{address}").geturl())
        self._current = self._followed[address]

    def _client(self, url: str) -> Any:
        return Redis.from_url(url, decode_responses=True, retry=Retry(NoBackoff(), 0), **self._options)
