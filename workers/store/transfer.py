"""Getting and giving files through a controller, on connections apart from the links."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import msgspec

from muster.common import limits
from muster.common.errors import SetupError, first_line
from muster.common.protocol.machines import Upload
from muster.common.protocol.manifests import Source
from muster.common.protocol.messages import FILES_PATH
from muster.common.sizes import readable_size
from muster.workers.runtime.identity import Identity
from muster.workers.store.copying import DiskError, OnProgress, Supplier, TransferError
from muster.workers.store.model_store import ModelStore

logger = logging.getLogger(__name__)

_ATTEMPTS = 3


class FileTransfer:
    def __init__(self, identity: Identity, store: ModelStore, controllers: Callable[[], Iterable[str]]) -> None:
        self._identity = identity
        self._store = store
        self._controllers = controllers
        self._clients: dict[str, httpx.AsyncClient] = {}

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for client in self._clients.values():
                await client.aclose()

    async def obtain(
        self, source: Source, on_progress: OnProgress = lambda _: None, layers: range | None = None
    ) -> Path:
        """The path to load. With `layers`, a machine that lacks the model fetches only what they need."""
        if layers is not None and not source.sparse_files:
            layers = None
        for _ in range(_ATTEMPTS - 1):
            try:
                return await self._store.find_layers(source, layers) or await self._fetch(source, layers, on_progress)
            except TransferError as error:
                logger.warning("%s", error)
        return await self._store.find_layers(source, layers) or await self._fetch(source, layers, on_progress)

    async def look_up(self, path: str, revision: str | None) -> Source | None:
        """What the cluster has listed under that path."""
        for url in self._controllers():
            with suppress(TransferError, msgspec.DecodeError):
                query = {"path": path} | ({"revision": revision} if revision else {})
                return msgspec.json.decode(await self._ask(url, "GET", "", params=query), type=Source)
        return None

    async def upload(self, url: str, order: Upload) -> None:
        piece = await asyncio.to_thread(self._store.read_piece, order.digest, order.file, order.offset)
        await self._ask(url, "PUT", f"/{order.transfer}", content=piece)

    async def _find_relay(self, source: Source, **query: str) -> str | None:
        for url in self._controllers():
            with suppress(TransferError):  # a holder first reads it all, or downloads it, which takes its time
                await self._ask(url, "POST", f"/{source.digest}", params=query, timeout=httpx.Timeout(None, connect=5))
                return url
        return None

    async def _fetch(self, source: Source, layers: range | None, on_progress: OnProgress) -> Path:
        """Fetches a model from another machine or the hub, or through a machine that can reach the hub.

        That one downloads all of it, so it is asked only if the hub gives us nothing, and our disk has room.
        """
        has_begun = False

        def note(done: int) -> None:
            nonlocal has_begun
            has_begun = True
            on_progress(done)

        if (relay := await self._find_relay(source)) is None:
            try:
                return await self._store.get_from_hub(source, note, layers)
            except DiskError:
                raise
            except SetupError as error:
                if has_begun:
                    raise TransferError(str(error)) from None
                await self._store.check_room(source, layers)
                if (relay := await self._find_relay(source, download="")) is None:
                    raise
        route = f"/{source.digest}"
        supplier = Supplier(lambda span: self._ask(relay, "GET", f"{route}/{span.file}-{span.start}"))
        logger.info("Getting %s (%s) through the cluster.", source.path, readable_size(source.bytes_for(layers)))
        return await self._store.fetch(source, supplier, on_progress, layers)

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
        response.stream = httpx.ByteStream(b"")  # its own refers back to it, and would keep a piece until a collection
        if response.status_code != 200:
            cause = f"It answered {response.status_code}; check any proxy before it."
            with suppress(ValueError, LookupError, TypeError):
                cause = response.json()["error"]["message"]
            raise TransferError(f"The transfer through {url} failed. {cause}")
        return response.content
