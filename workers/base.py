"""Everything about a worker that is not its backend."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext
from typing import ClassVar

from msgspec.structs import replace

from common.encoding import EmbeddingRequest, Embeddings, RerankRequest, Scores
from common.errors import first_of
from common.generation import Chat, Choice, Delta, Progress, Request, Sampling
from common.status import Activity, Capabilities, State, WorkerStatus
from common.tokenizing import CountRequest, Detokenized, DetokenizeRequest, Tokenized, TokenizeRequest
from workers.membership import Membership
from workers.session import Session
from workers.settings import WorkerSettings
from workers.slots import Slots
from workers.stopwatch import Stopwatch


class BaseModelWorker(ABC):
    """Joins the cluster, sends heartbeats, limits concurrency, cancels and drains; a subclass runs the model.

    Every method is called on the event loop that serves the links, and must not block it.
    """

    backend: ClassVar[str] = "custom"

    def __init__(self, settings: WorkerSettings) -> None:
        self.settings = settings
        self.models = settings.model_names  # the names that it serves under
        self._is_reachable = True
        self._slots = Slots(settings.limit)
        self._capabilities: Capabilities | None = None
        self.stopwatch = Stopwatch()
        self._boot = secrets.token_hex(8)
        self._membership = Membership(settings, self.status, lambda link: Session(link, self, self._slots))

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

    async def count_tokens(self, request: CountRequest) -> int:
        """The prompt's length. A backend that cannot tell it beforehand generates one token, which states it."""
        trial = await self.prepare(Request(request.id, request.model, [request.prompt], Sampling(seed=0, max_tokens=1)))
        choice = Choice(trial.id, trial.model, trial.prompts[0], trial.sampling, 0, Progress())
        async with aclosing(self.generate_stream(choice)) as deltas:
            async for delta in deltas:
                if delta.finish:
                    return delta.finish.prompt_tokens
        raise RuntimeError("generate_stream ended without a finish")

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        """For a worker that declares `tokenize`, as is `detokenize`."""
        raise NotImplementedError

    async def detokenize(self, request: DetokenizeRequest) -> Detokenized:
        raise NotImplementedError

    def render(self, chat: Chat) -> str | None:
        """A short chat as a text prompt, by a backend that has the template. FastChat sends only such prompts."""
        return None

    async def watch(self) -> None:  # noqa: B027
        """Runs beside the worker. Raising ends the process, so that a broken backend gets no more requests."""

    def activity(self) -> Activity:
        """A backend that does not time itself is timed from outside."""
        return self.stopwatch.activity()

    @property
    def resumes(self) -> bool:
        return bool(self._capabilities and self._capabilities.vocabulary)

    def declare(self, capabilities: Capabilities) -> None:
        """Replaces what `load` returned, and returns to routing after `step_aside`."""
        if self.settings.weights_version != "0":
            capabilities = replace(capabilities, weights_version=self.settings.weights_version)
        self._capabilities, self._is_reachable = capabilities, True
        self._membership.announce()

    def step_aside(self) -> None:
        """Leaves routing, because what it depends on is down. Gateways move its requests elsewhere."""
        self._is_reachable = False
        self._membership.announce()

    def drain(self) -> None:
        """Takes no more requests. Gateways move the running ones, or let them finish; then `run` returns."""
        self._membership.drain()

    def status(self) -> WorkerStatus:
        state: State = "ready" if self._capabilities and self._membership.has_callers else "loading"
        return WorkerStatus(
            name=self.settings.name,
            backend=self.backend,
            models=self.models,
            state="draining" if self._membership.is_draining else state if self._is_reachable else "lost",
            running=self._slots.running,
            limit=self._slots.limit,
            capabilities=self._capabilities,
            activity=self.activity(),
            boot=self._boot,
        )

    async def run(self, tell_parent: Callable[[str], None] = lambda _: None) -> None:
        """Serves until drained. It joins while it loads, so a wrong token is found before a long download."""
        port = None
        if self.settings.port is not None:
            from workers.fastchat.port import Port  # a web framework, which other workers do without

            port = Port(self, self._slots)

        async def start() -> None:
            capabilities = await self.load()
            if port:
                port.serve(capabilities)
            self.declare(capabilities)
            await self._membership.was_ready.wait()
            tell_parent("serving")

        try:
            async with asyncio.TaskGroup() as tasks:
                async with port.opened() if port else nullcontext():
                    backend = [tasks.create_task(self.watch()), tasks.create_task(start())]
                    await self._membership.run(tell_parent, port.registration if port else None)
                for task in backend:
                    task.cancel()
        except ExceptionGroup as failures:
            raise first_of(failures) from first_of(failures).__cause__
