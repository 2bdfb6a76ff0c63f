"""The `openai` backend: a running server as a worker, in routing for as long as it answers."""

import asyncio
import logging
import secrets
import weakref
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

from msgspec import Raw
from msgspec.structs import replace

from common import limits
from common.encoding import EmbeddingRequest, Embeddings, RerankRequest, Scores
from common.errors import Problem, RequestError, SetupError
from common.generation import Chat, Choice, Delta, Message, Progress, Request, Sampling
from common.status import Capabilities
from common.tls import trust
from workers.backends.attached import requests
from workers.backends.attached.failures import TOO_LONG, WRONG_KEY
from workers.backends.attached.replies import ChunkReader, EmbeddingAnswer, RerankAnswer, scores_of
from workers.backends.attached.servers import ListedModel, Listing, Server, identify
from workers.backends.attached.upstream import Upstream, UpstreamLostError
from workers.base import BaseModelWorker
from workers.settings import WorkerSettings

logger = logging.getLogger(__name__)

PROBE_SECONDS = 10.0  # a server that answers nothing at all for so long is frozen

_MOST_REFUSALS = 3
_TRIAL = "Tell a long story about a lighthouse, its keeper, a storm, and the ship that came in at dawn. " * 4
_TRIAL_TOKENS = 12
_TRIAL_SECONDS = 60.0


class AttachedWorker(BaseModelWorker):
    backend = "openai"

    _server: Server  # set by `load`

    def __init__(self, settings: WorkerSettings) -> None:
        if settings.upstream is None:
            raise SetupError("The openai backend needs a server to attach. Give its URL with --upstream.")
        super().__init__(settings)
        self._upstream = Upstream(settings.upstream, settings.upstream_key, trust(settings.ca_certs))
        self._upstream_names: dict[str, str] = {}  # for each name that we serve under
        self._messages: dict[int, Raw] = {}
        self._offer: Capabilities | None = None
        self._is_up = False
        self._refusals = 0  # of probes, in a row
        self._has_loaded = asyncio.Event()

    async def load(self) -> Capabilities:
        """Waits for the server, so the two may start in any order."""
        has_warned = False
        while True:
            try:
                self._offer = await asyncio.wait_for(self._survey(), PROBE_SECONDS)
            except (RequestError, TimeoutError, UpstreamLostError) as error:
                if isinstance(error, RequestError) and (error.problem.status < 500 or error.problem.code == WRONG_KEY):
                    raise SetupError(f"Cannot list the models at {self._upstream.url}/v1: {error}") from None
                if not has_warned:
                    self.report_waiting(str(error) or "it does not answer")
                has_warned = True
                await asyncio.sleep(limits.HEARTBEAT_SECONDS / 2)
            else:
                logger.info("Attached %s at %s: %s.", self._server.name, self._upstream.url, ", ".join(self.models))
                self._is_up = True
                await self._time_a_trial()
                self._has_loaded.set()
                return self._offer

    def report_waiting(self, cause: str) -> None:
        logger.warning(
            "Cannot use %s (%s). Start it, or correct --upstream; this worker keeps trying.", self._upstream.url, cause
        )

    async def watch(self) -> None:
        await self._has_loaded.wait()
        while True:
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            await self._probe()

    async def prepare(self, request: Request) -> Request:
        if isinstance(chat := request.prompts[0], Chat):
            await self._encode_once(chat)
        return request

    async def generate_stream(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        async with self._explained(), aclosing(self._relay(choice)) as deltas:
            async for delta in deltas:
                yield delta

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        body = requests.embedding_body(request, self._upstream_name(request.model))
        async with self._explained():
            return (await self._upstream.call("/v1/embeddings", EmbeddingAnswer, body)).translate(len(request.inputs))

    async def rerank(self, request: RerankRequest) -> Scores:
        body = requests.rerank_body(request, self._upstream_name(request.model))
        async with self._explained():
            return scores_of(await self._upstream.call("/v1/rerank", RerankAnswer, body), len(request.documents))

    async def _time_a_trial(self) -> None:
        """Only of a lone model: asking for one of many may have the server load it. Requests will tell the rest."""
        if len(set(self._upstream_names.values())) > 1:
            return
        prompt = Chat([Message("user", f"{secrets.token_hex(4)}. {_TRIAL}")])  # which is in no cache
        choice = Choice("trial", self.models[0], prompt, Sampling(seed=0, max_tokens=_TRIAL_TOKENS), 0, Progress())
        with suppress(RequestError, TimeoutError, UpstreamLostError), self.stopwatch.lap() as note:
            async with asyncio.timeout(_TRIAL_SECONDS), aclosing(self._relay(choice)) as deltas:
                async for delta in deltas:
                    note(delta)

    async def _encode_once(self, chat: Chat) -> Raw:
        """For all of its choices, and for as long as the chat is in memory."""
        if id(chat) not in self._messages:
            self._messages[id(chat)] = await asyncio.to_thread(requests.encode_messages, chat)
            weakref.finalize(chat, self._messages.pop, id(chat), None)
        return self._messages[id(chat)]

    async def _relay(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        is_chat, has_begun = isinstance(choice.prompt, Chat), False
        messages = await self._encode_once(choice.prompt) if isinstance(choice.prompt, Chat) else None
        body = requests.completion_body(choice, self._upstream_name(choice.model), self._server, messages)
        while True:
            reader = ChunkReader(choice.sampling.logprobs)
            try:
                async with self._upstream.stream(f"/v1/{'chat/' * is_chat}completions", body) as events:
                    async for data in events:
                        if data == b"[DONE]":
                            break
                        yield reader.read(data)
                        has_begun = True
                yield reader.finish()
                return
            except RequestError as error:
                # Some refuse a `max_tokens` beyond the context, which we clamp. A chat without one runs to its end.
                if has_begun or not is_chat or error.problem.code != TOO_LONG or not body.pop("max_tokens", None):
                    raise

    @asynccontextmanager
    async def _explained(self) -> AsyncIterator[None]:
        try:
            yield
        except UpstreamLostError as loss:
            await self._probe()  # if it is down, the gateway now moves the request, and ignores what follows
            message = f"The attached server broke off ({loss}). Send the request again."
            raise RequestError(Problem(502, "upstream_error", message)) from None
        except RequestError as error:
            if error.problem.code == TOO_LONG and self._offer:  # so that a roomier worker is tried
                raise RequestError(replace(error.problem, prompt_tokens=self._offer.context_length)) from None
            raise

    def _upstream_name(self, served: str) -> str:
        return self._upstream_names.get(served, served)  # it may have gone since the gateway last heard

    async def _probe(self) -> None:
        heard, models = self._upstream.heard, self.models
        try:
            offer = await asyncio.wait_for(self._survey(), PROBE_SECONDS)
        except (RequestError, SetupError, TimeoutError, UpstreamLostError) as error:
            is_only_busy = isinstance(error, TimeoutError) and self._upstream.heard > heard
            if isinstance(error, RequestError):  # something answered, so the streams may well be sound
                self._refusals += error.problem.status != 429
                is_only_busy = self._refusals < _MOST_REFUSALS
            if self._is_up and not is_only_busy:
                cause = str(error) or "it does not answer"
                logger.warning("%s is down (%s); this worker takes no requests meanwhile.", self._upstream.url, cause)
                self._is_up = False
                self.step_aside()
            return
        self._refusals = 0
        if not self._is_up:
            logger.info("%s is back.", self._upstream.url)
        if (self._is_up, self._offer, models) != (True, offer, self.models):
            self._is_up, self._offer = True, offer
            self.declare(offer)

    async def _survey(self) -> Capabilities:
        """Learns its models, which may change while it runs."""
        if not (listed := (await self._upstream.call("/v1/models", Listing)).data):
            raise UpstreamLostError("it lists no model")
        if not self._is_up:  # another may have taken its place
            self._server = await identify(self._upstream, listed)
        chosen = self._choose(listed)
        self._upstream_names, self.models = {name: model.id for name, model in chosen.items()}, tuple(chosen)
        contexts = [model.context or self._server.context_length or 0 for model in chosen.values()]
        return Capabilities(
            context_length=self.settings.context_length or max(contexts) or None,
            features=self.settings.upstream_features or self._server.features,
        )

    def _choose(self, listed: list[ListedModel]) -> dict[str, ListedModel]:
        by_id, path, names = {model.id: model for model in listed}, self.settings.model_path, self.settings.model_names
        if not path and not names:
            return by_id
        lone = list(by_id) if len(by_id) == 1 else []
        candidates = [path, f"{path}:latest"] if path else [*self._upstream_names.values(), *names, *lone]
        if (model := next((by_id[id] for id in candidates if id in by_id), None)) is None:
            raise SetupError(f"{self._upstream.url} has the models {', '.join(by_id)}. Name one with --model-path.")
        return dict.fromkeys(names, model)
