"""The controllers' secrets and addresses, in Redis. Each one writes its part again every second, so Redis may
lose everything."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from common.addresses import is_loopback_url
from common.errors import SetupError, first_line

logger = logging.getLogger(__name__)

_FORMAT_VERSION = "1"
_FORMAT, _SECRETS, _CONTROLLERS = "muster:format", "muster:secrets", "muster:controllers"
_TIMEOUT_SECONDS = 2
_LISTED_SECONDS = 10  # after a controller's last word


class StoreAwayError(Exception):
    """Waiting may mend it."""


class RedisStore:
    _redis: Any

    def __init__(self, url: str, ca_certs: str | None) -> None:
        options: dict[str, Any] = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
        if url.startswith("rediss:") and ca_certs:
            options["ssl_ca_certs"] = ca_certs
        try:
            self._redis = Redis.from_url(url, decode_responses=True, retry=Retry(NoBackoff(), 0), **options)
            self._redis.connection_pool.make_connection()  # which does not connect, but checks the options
            parts = urlsplit(url)
            self.address = parts.netloc.rpartition("@")[2] or parts.path  # without the password
        except (TypeError, ValueError):
            raise SetupError("--redis-url is not valid. Give redis://host:6379/0, or rediss:// for TLS.") from None
        if url.startswith("redis:") and not is_loopback_url(url):
            logger.warning("Secrets go to Redis unencrypted. On a network that you do not trust, use rediss://.")

    async def share_secrets(self, ours: Mapping[str, str]) -> dict[str, str]:
        """Offers these, and returns all that there are. Of two for one name, the first stands."""
        with self._explained():
            await self._redis.set(_FORMAT, _FORMAT_VERSION, nx=True)
            if (version := await self._redis.get(_FORMAT)) != _FORMAT_VERSION:
                raise SetupError(
                    f"Redis at {self.address} holds a cluster in format {version}, and this Muster reads "
                    f"{_FORMAT_VERSION}. Upgrade Muster, or choose another database in --redis-url."
                )
            async with self._redis.pipeline() as batch:
                for name, secret in ours.items():
                    batch.hsetnx(_SECRETS, name, secret)
                *_, shared = await batch.hgetall(_SECRETS).execute()
        return dict(shared)

    async def meet(self, own: str) -> set[str]:
        """Lists this controller, and returns all that are listed."""
        with self._explained():
            now, _ = await self._redis.time()  # one clock for all
            async with self._redis.pipeline() as batch:
                batch.zadd(_CONTROLLERS, {own: now}).zremrangebyscore(_CONTROLLERS, 0, now - _LISTED_SECONDS)
                *_, listed = await batch.zrange(_CONTROLLERS, 0, -1).execute()
        return set(listed)

    async def aclose(self) -> None:
        await self._redis.aclose()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.AuthenticationError, exceptions.NoPermissionError):
            raise SetupError(f"Redis at {self.address} refuses the user or password. Correct --redis-url.") from None
        except (exceptions.RedisError, OSError) as error:
            raise StoreAwayError(first_line(error).rstrip(".")) from None
