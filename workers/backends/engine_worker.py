"""The worker for any runner under our engine: it joins the text frontend to the engine."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, NamedTuple

from muster.common.errors import Problem, RequestError, SetupError
from muster.common.process.startup import gc_frozen_imports
from muster.common.protocol.generation import Chat, Choice, Delta, Prompt, Request, Tokens
from muster.common.protocol.status import Activity, Capabilities, ModelInfo
from muster.common.protocol.tokenizing import CountRequest, Detokenized, DetokenizeRequest, Tokenized, TokenizeRequest
from muster.workers.backends.device_names import device_name
from muster.workers.base import BaseModelWorker
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.checkpoints.sources import tokenizer_checkpoint
from muster.workers.engine.cache.prompt_cache import PromptCache
from muster.workers.engine.engine import Engine
from muster.workers.engine.runner import Runner
from muster.workers.engine.sequence import Media, Sequence
from muster.workers.engine.speculation.ngram import NgramDrafter
from muster.workers.engine.speculation.speculator import Drafter
from muster.workers.engine.warmup import Warmup
from muster.workers.settings import WorkerSettings
from muster.workers.text.defaults import ModelDefaults

if TYPE_CHECKING:
    from muster.workers.text.frontend import TextFrontend
    from muster.workers.text.tokenizer.model_tokenizer import ModelTokenizer

logger = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 4096


class ModelLimits(NamedTuple):
    vocab_size: int
    context_length: int | None  # None for a model that has no positions to run out of
    needs_snapshots: bool = False  # whether the prefix cache can resume only where it left one


class EngineWorker(BaseModelWorker):
    """Heavy libraries are imported late, on loading threads, so that heartbeats start at once."""

    # Set by `load`.
    _text: "TextFrontend"
    _vocab_size: int
    _context_length: int  # as asked for; `_text.context_length` is less if the cache holds less
    _precision: str
    _device: str | None
    _model_info: ModelInfo
    _device_kind = "cpu"  # as torch names it

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        super().__init__(settings)
        self._checkpoint = checkpoint
        self._features: frozenset[str] = frozenset()  # beyond those of the text frontend
        self._engine = Engine(settings.engine.max_prefill_tokens)
        self._warmup = Warmup(self._engine, settings.engine.limit)

    @abstractmethod
    def inspect(self) -> ModelLimits:
        """Refuses a model that this backend cannot run, before its weights are downloaded."""

    @abstractmethod
    def load_runner(self, context_length: int) -> Runner[Any]:
        """Called on the engine's thread. It also sets `_precision`."""

    def load_drafter(self, runner: Any) -> Drafter | None:
        """Called on the engine's thread, with what `load_runner` returned."""
        return NgramDrafter() if self.settings.engine.speculation else None

    def load_prompt_cache(self, runner: Any) -> PromptCache | None:
        """Called on the engine's thread, with what `load_runner` returned."""
        return None

    def load_tokenizer(self) -> "ModelTokenizer":
        from muster.workers.text.tokenizer.loading import load_tokenizer

        model = self.settings.model
        source = tokenizer_checkpoint(model, self._checkpoint)
        return load_tokenizer(source, model.chat_template, trust_remote_code=model.trust_remote_code)

    async def load(self) -> Capabilities:
        await asyncio.to_thread(self._open_model)
        await self._engine.start(
            lambda: self.load_runner(self._context_length), self.load_drafter, self.load_prompt_cache
        )
        await self._wait_for_stages()
        self._device, self._model_info, _ = await asyncio.gather(
            asyncio.to_thread(device_name, self._device_kind, self.settings),
            asyncio.to_thread(self._checkpoint.info),
            self._warmup.run(self._vocab_size, self._context_length),
        )
        return self._capabilities()

    async def watch(self) -> None:
        await asyncio.gather(self._engine.watch(), self._warmup.repeat_while_idle())

    def activity(self) -> Activity:
        return self._engine.activity

    async def prepare(self, request: Request) -> Request:
        return await self._text.prepare(request)

    async def count_tokens(self, request: CountRequest) -> int:
        return len(await self._text.count(request.prompt))

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        return await self._text.tokenize(request)

    async def detokenize(self, request: DetokenizeRequest) -> Detokenized:
        return await self._text.detokenize(request)

    def render(self, chat: Chat) -> str | None:
        return self._text.processor.as_text(chat)

    async def ids_with_images(self, chat: Chat) -> list[int]:
        """The token ids of a chat with images, for a backend that declares `images`."""
        raise NotImplementedError

    async def model_input(self, resolved: Prompt) -> tuple[list[int], Media | None]:
        assert isinstance(resolved, Tokens)
        return resolved.ids, None

    async def generate_stream(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        (prompt, media), sampling, progress = await self.model_input(choice.prompt), choice.sampling, choice.progress
        pipeline, constraint = await self._text.begin(choice, prompt)
        owes_echo = sampling.echo and not progress.echoed
        context_length = self._text.context_length
        most = context_length if sampling.max_tokens is None else max(sampling.max_tokens, 1)
        sequence = Sequence(
            token_ids=prompt + progress.token_ids,
            prompt_length=len(prompt),
            max_length=min(context_length, len(prompt) + most),
            sampling=sampling,
            choice=choice.number,
            turn_start=choice.prompt.turn_start if isinstance(choice.prompt, Tokens) else 0,
            media=media,
            constraint=constraint,
            prompt_logprobs=[] if owes_echo and sampling.logprobs is not None else None,
        )
        async with aclosing(self._engine.generate(sequence)) as advances:
            async for advance in advances:
                if constraint and constraint.failure:
                    raise constraint.failure
                if advance.fault:
                    raise RequestError(Problem(500, "generation_failed", advance.fault))
                if owes_echo:
                    owes_echo = False
                    yield await asyncio.to_thread(pipeline.echo, sequence.prompt_logprobs)
                cached = sequence.cached_tokens or 0
                if sampling.max_tokens == 0:  # the engine always makes a token
                    yield pipeline.push([], "length", cached)
                else:
                    yield pipeline.push(advance.token_ids, advance.finish_reason, cached, advance.logprobs)

    async def _wait_for_stages(self) -> None:
        """Waits until a split model's head has all its stages. Other workers return at once."""

    def _capabilities(self) -> Capabilities:
        capacity = self._engine.capacity
        before, self._text.context_length = self._text.context_length, min(self._context_length, capacity)
        if capacity < before:
            logger.warning(
                "The cache holds %d tokens, so the context is that and not %d. --max-total-tokens sets its size.",
                capacity,
                self._context_length,
            )
        return Capabilities(
            context_length=self._text.context_length,
            features=self._text.features | self._features,
            precision=self._precision,
            max_total_tokens=capacity,
            vocabulary=self._text.tokenizer.fingerprint,
            reasons=self._text.processor.reasons,
            device=self._device,
            model_info=self._model_info,
        )

    @gc_frozen_imports()
    def _open_model(self) -> None:
        from muster.workers.text.frontend import TextFrontend

        self._vocab_size, longest, needs_snapshots = self.inspect()
        self._context_length = self.settings.model.context_length or longest or _UNSTATED_CONTEXT
        if longest and self._context_length > longest:
            raise SetupError(
                f"--context-length {self._context_length} is more than the model's {longest}. Use less, or "
                "stretch the model's context with a `yarn` `rope_scaling` in --json-model-override-args."
            )
        tokenizer, checkpoint = self.load_tokenizer(), self._checkpoint
        defaults = ModelDefaults(checkpoint.generation_config, checkpoint.config, tokenizer.end_token_id)
        self._text = TextFrontend(
            tokenizer,
            defaults,
            self._vocab_size,
            self._context_length,
            self.ids_with_images,
            finds_turn_start=needs_snapshots,
        )
