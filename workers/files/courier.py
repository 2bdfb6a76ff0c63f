"""Getting and giving files through a controller, on connections apart from the links."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import msgspec

from common import limits
from common.errors import SetupError, first_line
from common.machines import Upload
from common.manifests import Source
from common.messages import FILES_PATH
from common.sizes import readable_size
from workers.files.copying import TransferError, copy
from workers.files.shelf import Shelf
from workers.identity import Identity

logger = logging.getLogger(__name__)

_ATTEMPTS = 3


class Courier:
    def __init__(self, identity: Identity, shelf: Shelf, controllers: Callable[[], Iterable[str]]) -> None:
        self._identity = identity
        self._shelf = shelf
        self._controllers = controllers
        self._clients: dict[str, httpx.AsyncClient] = {}

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for client in self._clients.values():
                await client.aclose()

    async def obtain(self, source: Source, on_progress: Callable[[int], None] = lambda _: None) -> Path:
        """From this machine, or another, or the hub; or from another that can reach the hub if we cannot."""
        trouble = TransferError(f"{source.path} changed while it was copied.")
        for _ in range(_ATTEMPTS):
            if found := await self._shelf.find(source):
                return found
            if (relay := await self._find_relay(source)) is None:
                try:
                    return await self._shelf.get_from_hub(source, on_progress)
                except SetupError:
                    if (relay := await self._find_relay(source, download="")) is None:
                        raise
            try:
                await self._copy(relay, source, on_progress)
            except TransferError as error:
                logger.warning("%s", trouble := error)
        if found := await self._shelf.find(source):
            return found
        raise trouble

    async def look_up(self, path: str, revision: str | None) -> Source | None:
        """What the cluster has listed under that path."""
        for url in self._controllers():
            with suppress(TransferError, msgspec.DecodeError):
                query = {"path": path} | ({"revision": revision} if revision else {})
                return msgspec.json.decode(await self._ask(url, "GET", "", params=query), type=Source)
        return None

    async def upload(self, url: str, order: Upload) -> None:
        piece = await asyncio.to_thread(self._shelf.read_piece, order.digest, order.file, order.offset)
        await self._ask(url, "PUT", f"/{order.transfer}", content=piece)

    async def _find_relay(self, source: Source, **query: str) -> str | None:
        for url in self._controllers():
            with suppress(TransferError):  # a holder first reads it all, or downloads it, which takes its time
                await self._ask(url, "POST", f"/{source.digest}", params=query, timeout=httpx.Timeout(None, connect=5))
                return url
        return None

    async def _copy(self, url: str, source: Source, on_progress: Callable[[int], None]) -> None:
        digest = source.digest

        async def get_piece(file: int, offset: int) -> bytes:
            return await self._ask(url, "GET", f"/{digest}/{file}-{offset}")

        logger.info("Getting %s (%s) through the cluster.", source.path, readable_size(source.size))
        await copy(source, self._shelf.folder_for_copies(), get_piece, on_progress)

    async def _ask(self, url: str, method: str, path: str, **options: Any) -> bytes:
        if url not in self._clients:  # a transport of our own takes no proxy from the environment
            transport = httpx.AsyncHTTPTransport(self._identity.trust(url))
            self._clients[url] = httpx.AsyncClient(
                transport=transport, timeout=httpx.Timeout(2 * limits.STALL_SECONDS, connect=5)
            )
        try:
            response = await self._clients[url].request(
                method, f"{url}{FILES_PATH}{path}", headers=self._identity.headers(), **options
            )
        except httpx.HTTPError as error:
            raise TransferError(f"The transfer through {url} broke off ({first_line(error)}).") from None
        if response.status_code != 200:
            cause = f"It answered {response.status_code}; check any proxy before it."
            with suppress(ValueError, LookupError, TypeError):
                cause = response.json()["error"]["message"]
            raise TransferError(f"The transfer through {url} failed. {cause}")
        return response.content
