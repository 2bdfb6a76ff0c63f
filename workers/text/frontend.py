"""The text half of a worker whose backend takes and returns token ids: all that happens before and after the model."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace

from muster.common.errors import RequestError
from muster.common.protocol.features import REPLY_FORMATS, SAMPLING_OPTIONS
from muster.common.protocol.generation import Chat, Choice, Prompt, Request, Sampling, Text, Tokens
from muster.common.protocol.tokenizing import Detokenized, DetokenizeRequest, Tokenized, TokenizeRequest
from muster.workers.text import queries
from muster.workers.text.defaults import ModelDefaults
from muster.workers.text.pipeline import TextPipeline
from muster.workers.text.processor import TextProcessor
from muster.workers.text.structured.budget import ReasoningBudget
from muster.workers.text.structured.constraints import Constraints, GrammarConstraint
from muster.workers.text.structured.validation import StrictCheck
from muster.workers.text.tokenizer.model_tokenizer import ModelTokenizer

logger = logging.getLogger(__name__)

ReplyConstraint = GrammarConstraint | ReasoningBudget

_FEATURES = SAMPLING_OPTIONS | {"completions", "token_ids", "logprobs", "logprob_ids", "echo", "tokenize"}
_FEATURES |= {"grammars", "patterns", REPLY_FORMATS}
_CHAT_FEATURES = {"chat", "tools", "tool_choice", "template_options", "continuation"}


class TextFrontend:
    """Making one renders the chat template many times, so do it before the first stream."""

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        defaults: ModelDefaults,
        vocab_size: int,
        context_length: int,
        ids_with_images: Callable[[Chat], Awaitable[list[int]]] | None = None,
        *,
        finds_turn_start: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.processor = TextProcessor(tokenizer)
        self.context_length = context_length  # a backend lowers it if its cache holds less
        self._defaults = defaults
        self._vocab_size = vocab_size
        self._ids_with_images = ids_with_images
        self._finds_turn_start = finds_turn_start
        self._constraints = Constraints(tokenizer.token_bytes, vocab_size, defaults.end_tokens)
        self._has_logged_generic_prompt = False

    @property
    def features(self) -> frozenset[str]:
        chat = _CHAT_FEATURES if self.processor.template else set()
        return _FEATURES | chat | ({"suffix"} if self.tokenizer.infill else set())

    async def prepare(self, request: Request) -> Request:
        """Checks a request against the model, and leaves nothing in it for another worker to decide."""
        prompts: list[Prompt] = []
        sampling = self._resolved(request)
        for given in request.prompts:  # one at a time, so that a hang-up ends the work
            prompt, ids = await self._encoded(self._defaults.with_system_message(given))
            has_images = isinstance(prompt, Chat) and prompt.images
            prompts.append(prompt if has_images else await self._as_tokens(prompt, ids))  # the next worker needs images
            if isinstance(prompt, Chat) and sampling.markup is None:
                sampling = self._with_output_format(sampling, prompt, ids)
        if sampling.is_constrained:
            sampling = await asyncio.to_thread(self._with_grammar, sampling)
        return replace(request, prompts=prompts, sampling=sampling)

    async def begin(self, choice: Choice, prompt: list[int]) -> tuple[TextPipeline, ReplyConstraint | None]:
        """The pipeline and the constraint of a prepared choice, both as far as it has come."""
        self.check_ids("prompt", choice.progress.token_ids)
        if (length := len(prompt) + len(choice.progress.token_ids)) >= self.context_length:
            raise RequestError.too_long("messages", length, self.context_length)
        if choice.sampling.is_constrained or choice.progress.token_ids:
            return await asyncio.to_thread(self._begin, choice, prompt)
        return self._begin(choice, prompt)

    async def count(self, prompt: Prompt, *, adds_special_tokens: bool = True) -> list[int]:
        """The prompt's ids, even if they do not fit the context."""
        prompt = self._defaults.with_system_message(prompt)
        if isinstance(prompt, Chat) and prompt.images:
            return await self._with_images(prompt)
        return await asyncio.to_thread(
            queries.ids_beyond_context,
            self.processor,
            prompt,
            self.context_length,
            adds_special_tokens=adds_special_tokens,
        )

    async def tokenize(self, request: TokenizeRequest) -> Tokenized:
        ids = await self.count(request.prompt, adds_special_tokens=request.adds_special_tokens)
        return await asyncio.to_thread(queries.tokenized, self.tokenizer, request, ids)

    async def detokenize(self, request: DetokenizeRequest) -> Detokenized:
        return await asyncio.to_thread(queries.detokenized, self.tokenizer, request, self._vocab_size)

    def check_ids(self, param: str, ids: Collection[int]) -> None:
        if ids and (highest := max(ids)) >= self._vocab_size:
            raise RequestError.unknown_token(param, highest, self._vocab_size)

    def _resolved(self, request: Request) -> Sampling:
        asked, first, infill = request.sampling, request.prompts[0], self.tokenizer.infill
        if infill and isinstance(first, Text) and first.fills_gap and not asked.ignore_eos:
            asked = replace(asked, stop_token_ids=(*asked.stop_token_ids, *infill.end_tokens))
        sampling = self._defaults.resolve(asked)
        self.check_ids("logit_bias", sampling.logit_bias)
        self.check_ids("stop_token_ids", set(sampling.stop_token_ids) - self._defaults.end_tokens)
        return sampling

    async def _encoded(self, prompt: Prompt) -> tuple[Prompt, list[int]]:
        """The prompt as the model takes it, and its ids."""
        if not (isinstance(prompt, Chat) and prompt.images):
            return prompt, await asyncio.to_thread(self._ids_of, prompt)
        try:
            return prompt, await self._with_images(prompt)
        except RequestError as error:
            if error.problem.code not in ("invalid_image", "image_too_large"):
                raise
            from muster.workers.text.chat.images import without_bad_images  # a text model never imports Pillow

            if len((lesser := await asyncio.to_thread(without_bad_images, prompt)).images) == len(prompt.images):
                raise
        return await self._encoded(lesser)

    async def _as_tokens(self, prompt: Prompt, ids: list[int]) -> Tokens:
        if self._finds_turn_start and isinstance(prompt, Chat):
            return Tokens(ids, await asyncio.to_thread(self.processor.turn_start, prompt, ids))
        return Tokens(ids)

    async def _with_images(self, chat: Chat) -> list[int]:
        if self._ids_with_images is None:
            raise RequestError.unsupported("messages", "images")
        return await self._ids_with_images(chat)

    def _ids_of(self, prompt: Prompt) -> list[int]:
        ids = self.processor.encode(prompt, self.context_length)
        if not ids:
            raise RequestError.invalid("prompt", "The prompt has no tokens. Give the model something to continue.")
        self.check_ids("prompt", ids)
        return ids

    def _with_output_format(self, sampling: Sampling, chat: Chat, ids: list[int]) -> Sampling:
        if chat.ending == "continuation" and (sampling.json_format or sampling.pattern):
            message = "A format applies to a whole reply, so the last of `messages` cannot be continued. Leave one out."
            raise RequestError.invalid("messages", message)
        template = self.processor.template
        if chat.tools_in_play and template and not template.traits.shows_tools and not self._has_logged_generic_prompt:
            self._has_logged_generic_prompt = True
            logger.info("The chat template has no usable prompt for tools, so Muster's generic one describes them.")
        if chat.reasoning_budget is not None and chat.reasoning_budget >= (sampling.max_tokens or float("inf")):
            chat = replace(chat, reasoning_budget=None)  # it cannot be reached, and a constraint has its cost
        return self.processor.with_output_format(sampling, chat, ids)

    def _with_grammar(self, sampling: Sampling) -> Sampling:
        grammar = self._constraints.check(replace(sampling, markup=self.processor.output_format(sampling)))
        if grammar.relaxed or grammar.is_rewritten:
            sampling = replace(sampling, relaxed=tuple(sorted(grammar.relaxed)), resume_features=(REPLY_FORMATS,))
            StrictCheck(sampling)  # refuses a schema that neither the grammar nor the validator can enforce
        return sampling

    def _begin(self, choice: Choice, prompt: list[int]) -> tuple[TextPipeline, ReplyConstraint | None]:
        format, so_far = self.processor.output_format(choice.sampling), choice.progress.token_ids
        pipeline, sampling = self.processor.pipeline(choice, prompt), replace(choice.sampling, markup=format)
        grammar = self._constraints.after(so_far, sampling) if sampling.is_constrained else None
        if format is None or format.reasoning_budget is None:
            return pipeline, grammar
        token_bytes = self.tokenizer.token_bytes
        return pipeline, ReasoningBudget(format, token_bytes, self._plain_ids, self._vocab_size, grammar, so_far)

    def _plain_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(Text(text), self.context_length, adds_special_tokens=False)
