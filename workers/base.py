"""Everything about a worker that is not its backend."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import ClassVar
from urllib.parse import urljoin

from common.encoding import EmbeddingRequest, Embeddings, RerankRequest, Scores
from common.generation import Choice, Delta, Request
from common.link import Link
from common.messages import CONTROLLER_PATH, GATEWAY_PATH, Directory, LinkMessage
from common.status import Activity, Capabilities, State, WorkerStatus
from workers.dialer import Dialer
from workers.session import Session
from workers.settings import WorkerSettings
from workers.slots import Slots


class BaseModelWorker(ABC):
    """Joins the cluster, sends heartbeats, limits concurrency and cancels; a subclass runs the model.

    Every method is called on the event loop that serves the links, and must not block it.
    """

    backend: ClassVar[str] = "custom"

    def __init__(self, settings: WorkerSettings) -> None:
        self.settings = settings
        self.models = settings.model_names  # the names that it serves under
        self._is_reachable = True
        self._slots = Slots(settings.limit)
        self._capabilities: Capabilities | None = None
        self._gateways: set[str] = set()
        self._gateway_links: set[Link] = set()
        self._controller_links: set[Link] = set()
        self._ready = asyncio.Event()

    @abstractmethod
    async def load(self) -> Capabilities:
        """Loads the model. Raise `SetupError` for a fault that the user can mend."""

    async def prepare(self, request: Request) -> Request:
        """Checks a request before it is accepted, raising `RequestError` to refuse it.

        A backend that can resume returns it with prompts as ids and every sampling default filled in.
        """
        return request

    def generate_stream(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        """One choice, from `choice.progress` to a delta with a finish. It is closed if the caller leaves.

        Unless the backend can resume, a `RequestError` before the first delta refuses the request, too.
        """
        raise NotImplementedError

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        """For a worker that declares `embeddings`."""
        raise NotImplementedError

    async def rerank(self, request: RerankRequest) -> Scores:
        """For a worker that declares `rerank`."""
        raise NotImplementedError

    async def watch(self) -> None:  # noqa: B027
        """Runs beside the worker. Raising ends the process, so that a broken backend gets no more requests."""

    def activity(self) -> Activity:
        return Activity()

    @property
    def resumes(self) -> bool:
        return bool(self._capabilities and self._capabilities.vocabulary)

    def declare(self, capabilities: Capabilities) -> None:
        """Replaces what `load` returned, and returns to routing after `step_aside`."""
        self._capabilities, self._is_reachable = capabilities, True
        self._announce()

    def step_aside(self) -> None:
        """Leaves routing, because what it depends on is down. Gateways move its requests elsewhere."""
        self._is_reachable = False
        self._announce()

    def status(self) -> WorkerStatus:
        state: State = "ready" if self._capabilities and self._gateway_links else "loading"
        return WorkerStatus(
            name=self.settings.name,
            backend=self.backend,
            models=self.models,
            state=state if self._is_reachable else "lost",
            running=self._slots.running,
            limit=self._slots.limit,
            capabilities=self._capabilities,
            activity=self.activity(),
        )

    async def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        """Serves until cancelled. It joins while it loads, so a wrong token is found before a long download."""
        try:
            async with asyncio.TaskGroup() as self._tasks:
                for url in self.settings.controllers:
                    self._tasks.create_task(self._join(url))
                self._tasks.create_task(self.watch())
                self.declare(await self.load())
                await self._ready.wait()
                on_ready()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__

    async def _join(self, url: str) -> None:
        def on_message(message: LinkMessage) -> None:
            if isinstance(message, Directory):
                for gateway in {urljoin(url, address) for address in message.gateways} - self._gateways:
                    self._gateways.add(gateway)
                    dialer = self._dialer(gateway, GATEWAY_PATH, peer=None if gateway == url else "gateway")
                    self._tasks.create_task(dialer.keep_linked(self._serve_gateway))

        dialer = self._dialer(url, CONTROLLER_PATH, peer="controller")
        await dialer.keep_linked(lambda link: self._run_link(link, self._controller_links, on_message))

    def _dialer(self, url: str, path: str, peer: str | None) -> Dialer:
        return Dialer(self.settings, url, path, peer=peer, is_member=lambda: bool(self._gateways))

    async def _serve_gateway(self, link: Link) -> None:
        session = Session(link, self, self._slots)
        try:
            await self._run_link(link, self._gateway_links, session.hear)
        finally:
            session.close()

    async def _run_link(self, link: Link, links: set[Link], on_message: Callable[[LinkMessage], None]) -> None:
        links.add(link)
        try:
            self._announce()
            await link.run(on_message, self.status)
        finally:
            links.discard(link)

    def _announce(self) -> None:
        """Tells every peer of a change, ahead of the next heartbeat."""
        status = self.status()
        for link in (*self._gateway_links, *self._controller_links):
            link.send(status)
        if status.state == "ready":
            self._ready.set()
