"""A worker for any runner under our engine: the text pipeline on one side, the device on the other."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from common.errors import Problem, RequestError, SetupError
from common.generation import Choice, Delta, Prompt, Request, Sampling, Tokens
from common.status import Activity, Capabilities
from workers.base import BaseModelWorker
from workers.defaults import ModelDefaults
from workers.engine.engine import Engine
from workers.engine.runner import Runner
from workers.engine.sequence import Sequence
from workers.models.checkpoint import Checkpoint
from workers.settings import WorkerSettings
from workers.sources import open_checkpoint
from workers.text.pipeline import TextPipeline

if TYPE_CHECKING:
    from workers.text.tokenizer import ModelTokenizer

logger = logging.getLogger(__name__)

_TRIAL_PROMPT_TOKENS = 48
_TRIAL_REPLY_TOKENS = 4


class ModelSizes(NamedTuple):
    vocab_size: int
    context_length: int


class EngineWorker(BaseModelWorker):
    # Set by `load`.
    _tokenizer: "ModelTokenizer"
    _defaults: ModelDefaults
    _vocab_size: int
    _context_length: int

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings)
        self._engine = Engine(settings.max_prefill_tokens)

    @abstractmethod
    def inspect(self, checkpoint: Checkpoint) -> ModelSizes:
        """Refuses a model that this backend cannot run, before its weights are downloaded."""

    @abstractmethod
    def load_runner(self, checkpoint: Checkpoint, context_length: int) -> Runner[Any]:
        """Called on the engine's thread."""

    async def load(self) -> Capabilities:
        checkpoint = await asyncio.to_thread(self._open_model)
        capacity = await self._engine.start(lambda: self.load_runner(checkpoint, self._context_length))
        if capacity < self._context_length:
            logger.warning(
                "The cache holds %d tokens, so the context is that and not %d. --max-total-tokens sets its size.",
                capacity,
                self._context_length,
            )
            self._context_length = capacity
        await self._measure_speed()
        return Capabilities(
            context_length=self._context_length, max_total_tokens=capacity, vocabulary=self._tokenizer.fingerprint
        )

    async def watch(self) -> None:
        await self._engine.watch()

    def activity(self) -> Activity:
        return self._engine.activity

    async def prepare(self, request: Request) -> Request:
        sampling = self._defaults.resolve(request.sampling)
        self._check_ids("logit_bias", sampling.logit_bias)
        self._check_ids("stop_token_ids", set(sampling.stop_token_ids) - self._defaults.end_tokens)
        # A prompt at a time, so that a hang-up ends the work.
        prompts: list[Prompt] = [await asyncio.to_thread(self._encode, prompt) for prompt in request.prompts]
        return msgspec.structs.replace(request, prompts=prompts, sampling=sampling)

    async def generate_stream(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        assert isinstance(choice.prompt, Tokens), "`prepare` has resolved it"
        prompt, sampling = choice.prompt.ids, choice.sampling
        self._check_ids("prompt", choice.progress.token_ids)
        pipeline = TextPipeline(self._tokenizer.token_bytes, sampling, len(prompt), choice.progress)
        sequence = Sequence(
            token_ids=prompt + choice.progress.token_ids,
            prompt_length=len(prompt),
            max_length=min(self._context_length, len(prompt) + (sampling.max_tokens or self._context_length)),
            sampling=sampling,
            choice=choice.number,
        )
        async with aclosing(self._engine.generate(sequence)) as advances:
            async for advance in advances:
                if advance.fault:
                    raise RequestError(Problem(500, "generation_failed", advance.fault))
                yield pipeline.push(advance.token_ids, advance.finish_reason, sequence.cached_tokens or 0)

    def _open_model(self) -> Checkpoint:
        settings = self.settings
        checkpoint = open_checkpoint(settings.model_path, settings.revision)
        checkpoint.overrides = settings.config_overrides
        self._vocab_size, longest = self.inspect(checkpoint)
        self._context_length = settings.context_length or longest
        if self._context_length > longest:
            raise SetupError(
                f"--context-length {self._context_length} is more than the model's {longest}. Use less, or "
                "stretch the model's context with a `yarn` `rope_scaling` in --json-model-override-args."
            )

        from workers.text.tokenizer import load_tokenizer  # seconds of imports, so not before the checks

        source = open_checkpoint(settings.tokenizer_path) if settings.tokenizer_path else checkpoint
        self._tokenizer = load_tokenizer(source.folder, settings.chat_template)
        self._defaults = ModelDefaults(checkpoint.generation_config, checkpoint.config, self._tokenizer.end_token_id)
        return checkpoint

    async def _measure_speed(self) -> None:
        length = min(self._context_length, _TRIAL_PROMPT_TOKENS + _TRIAL_REPLY_TOKENS)
        prompt = [0] * max(1, length - _TRIAL_REPLY_TOKENS)
        trial = Sequence(token_ids=prompt, prompt_length=len(prompt), max_length=length, sampling=Sampling(seed=0))
        async for advance in self._engine.generate(trial):
            if advance.fault:
                raise SetupError(f"{advance.fault} Download the model again, or try --dtype float32.")

    def _encode(self, prompt: Prompt) -> Tokens:
        ids = self._tokenizer.encode(prompt, self._context_length)
        if not ids:
            raise RequestError.invalid("prompt", "The prompt has no tokens. Give the model something to continue.")
        self._check_ids("prompt", ids)
        return Tokens(ids)

    def _check_ids(self, param: str, ids: Collection[int]) -> None:
        if ids and (highest := max(ids)) >= self._vocab_size:
            message = f"`{param}` holds the token id {highest}; this model's run from 0 to {self._vocab_size - 1}."
            raise RequestError.invalid(param, message)
