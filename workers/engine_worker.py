"""A worker for any runner under our engine: the text pipeline on one side, the device on the other."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from common.errors import Problem, RequestError, SetupError
from common.features import PLAIN_TEXT, SAMPLING_OPTIONS
from common.generation import Choice, Delta, Prompt, Request, Tokens
from common.status import Activity, Capabilities
from workers.base import BaseModelWorker
from workers.defaults import ModelDefaults
from workers.engine.engine import Engine
from workers.engine.runner import Runner
from workers.engine.sequence import Media, Sequence
from workers.engine.trials import Trials
from workers.models.checkpoint import Checkpoint
from workers.settings import WorkerSettings
from workers.sources import tokenizer_folder
from workers.text.pipeline import TextPipeline

if TYPE_CHECKING:
    from workers.text.tokenizer import ModelTokenizer

logger = logging.getLogger(__name__)

_FEATURES = PLAIN_TEXT | SAMPLING_OPTIONS | {"token_ids", "logprobs", "logprob_ids", "echo"}
_UNSTATED_CONTEXT = 4096


class ModelSizes(NamedTuple):
    vocab_size: int
    context_length: int | None  # None for a model that has no positions to run out of


class EngineWorker(BaseModelWorker):
    """Heavy libraries are imported late, on loading threads, so that heartbeats start at once."""

    # Set by `load`.
    _tokenizer: "ModelTokenizer"
    _defaults: ModelDefaults
    _vocab_size: int
    _context_length: int
    _precision: str

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        super().__init__(settings)
        self._checkpoint = checkpoint
        self._features = _FEATURES
        self._engine = Engine(settings.max_prefill_tokens)
        self._trials = Trials(self._engine, settings.limit)

    @abstractmethod
    def inspect(self) -> ModelSizes:
        """Refuses a model that this backend cannot run, before its weights are downloaded."""

    @abstractmethod
    def load_runner(self, context_length: int) -> Runner[Any]:
        """Called on the engine's thread. It also sets `_precision`."""

    def load_tokenizer(self) -> "ModelTokenizer":
        from workers.text.tokenizer import load_tokenizer  # seconds of imports, so not before the checks

        folder, trusted = tokenizer_folder(self.settings, self._checkpoint), self.settings.trust_remote_code
        return load_tokenizer(folder, self.settings.chat_template, trust_remote_code=trusted)

    async def load(self) -> Capabilities:
        await asyncio.to_thread(self._open_model)
        capacity = await self._engine.start(lambda: self.load_runner(self._context_length))
        if capacity < self._context_length:
            logger.warning(
                "The cache holds %d tokens, so the context is that and not %d. --max-total-tokens sets its size.",
                capacity,
                self._context_length,
            )
            self._context_length = capacity
        await self._trials.run(self._vocab_size, self._context_length)
        return Capabilities(
            context_length=self._context_length,
            features=self._features if self._tokenizer.template else self._features - {"chat"},
            precision=self._precision,
            max_total_tokens=capacity,
            vocabulary=self._tokenizer.fingerprint,
        )

    async def watch(self) -> None:
        await asyncio.gather(self._engine.watch(), self._trials.repeat_while_idle())

    def activity(self) -> Activity:
        return self._engine.activity

    async def prepare(self, request: Request) -> Request:
        sampling = self._defaults.resolve(request.sampling)
        self._check_ids("logit_bias", sampling.logit_bias)
        self._check_ids("stop_token_ids", set(sampling.stop_token_ids) - self._defaults.end_tokens)
        # A prompt at a time, so that a hang-up ends the work.
        prompts = [await self.resolve(prompt) for prompt in request.prompts]
        return msgspec.structs.replace(request, prompts=prompts, sampling=sampling)

    async def resolve(self, prompt: Prompt) -> Prompt:
        """Checks a prompt, and returns it as another worker should get it."""
        return await asyncio.to_thread(self._encode, prompt)

    async def model_input(self, resolved: Prompt) -> tuple[list[int], Media | None]:
        assert isinstance(resolved, Tokens)
        return resolved.ids, None

    async def generate_stream(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        (prompt, media), sampling, progress = await self.model_input(choice.prompt), choice.sampling, choice.progress
        self._check_ids("prompt", progress.token_ids)
        if (length := len(prompt) + len(progress.token_ids)) >= self._context_length:
            raise RequestError.too_long("messages", length, self._context_length)
        pipeline = TextPipeline(self._tokenizer.token_bytes, sampling, len(prompt), progress)
        owes_echo = sampling.echo and not progress.echoed
        most = self._context_length if sampling.max_tokens is None else max(sampling.max_tokens, 1)
        sequence = Sequence(
            token_ids=prompt + progress.token_ids,
            prompt_length=len(prompt),
            max_length=min(self._context_length, len(prompt) + most),
            sampling=sampling,
            choice=choice.number,
            media=media,
            prompt_logprobs=[] if owes_echo and sampling.logprobs is not None else None,
        )
        async with aclosing(self._engine.generate(sequence)) as advances:
            async for advance in advances:
                if advance.fault:
                    raise RequestError(Problem(500, "generation_failed", advance.fault))
                if owes_echo:
                    owes_echo = False
                    yield await asyncio.to_thread(pipeline.echo, prompt, sequence.prompt_logprobs)
                cached = sequence.cached_tokens or 0
                if sampling.max_tokens == 0:  # the engine always makes a token
                    yield pipeline.push([], "length", cached)
                else:
                    yield pipeline.push(advance.token_ids, advance.finish_reason, cached, advance.logprobs)

    def _open_model(self) -> None:
        self._vocab_size, longest = self.inspect()
        self._context_length = self.settings.context_length or longest or _UNSTATED_CONTEXT
        if longest and self._context_length > longest:
            raise SetupError(
                f"--context-length {self._context_length} is more than the model's {longest}. Use less, or "
                "stretch the model's context with a `yarn` `rope_scaling` in --json-model-override-args."
            )
        self._tokenizer, checkpoint = self.load_tokenizer(), self._checkpoint
        self._defaults = ModelDefaults(checkpoint.generation_config, checkpoint.config, self._tokenizer.end_token_id)

    def _encode(self, prompt: Prompt) -> Tokens:
        ids = self._tokenizer.encode(prompt, self._context_length)
        if not ids:
            raise RequestError.invalid("prompt", "The prompt has no tokens. Give the model something to continue.")
        self._check_ids("prompt", ids)
        return Tokens(ids)

    def _check_ids(self, param: str, ids: Collection[int]) -> None:
        if ids and (highest := max(ids)) >= self._vocab_size:
            raise RequestError.unknown_token(param, highest, self._vocab_size)
