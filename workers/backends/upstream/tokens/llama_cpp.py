"""Token ids through llama-server's `/completion`."""

import math
import random
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import cached_property
from typing import Any

from msgspec import Struct

from muster.common.errors import RequestError
from muster.common.protocol.generation import FinishReason
from muster.workers.backends.upstream.client import Upstream, UpstreamLostError, decode, problem_of, unreadable
from muster.workers.backends.upstream.requests import Json, present
from muster.workers.backends.upstream.servers import Server
from muster.workers.backends.upstream.tokens.api import (
    DECISIVE_BIAS,
    TokenApi,
    TokenOutput,
    TokenRequest,
    sampling_fields,
)
from muster.workers.engine.sequence import Logprobs
from muster.workers.text.tokenizer.detokenizer import TokenBytes

# llama-server parses even a plain completion, and fails one that is not UTF-8. Its wording depends on the build.
_NOT_TEXT = re.compile("Failed to parse input|output that does not match the expected")


class _Scored(Struct):
    id: int
    logprob: float | None = None  # None is minus infinity
    top_logprobs: "list[_Scored]" = []

    def top(self) -> list[tuple[int, float]]:
        return [(each.id, -math.inf if each.logprob is None else each.logprob) for each in self.top_logprobs]


class _Timings(Struct):
    cache_n: int = 0


class _Completion(Struct):
    content: str = ""
    tokens: list[int] = []
    tokens_predicted: int = 0
    stop: bool = False
    stop_type: str = ""
    completion_probabilities: list[_Scored] = []
    timings: _Timings | None = None
    error: Any = None


class LlamaCppApi(TokenApi):
    """llama-server deals in whole characters, and a character may span tokens. The workarounds here are for that."""

    features = frozenset({"logprobs", "logprob_ids"})
    most_biases = math.inf

    _CANDIDATES = 64

    def __init__(self, upstream: Upstream, server: Server, token_bytes: TokenBytes, vocab_size: int) -> None:
        self._upstream = upstream
        self._server = server
        self._token_bytes = token_bytes
        self._vocab_size = vocab_size

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenOutput, None]:
        """It may end early with no finish, and is then asked to go on."""
        has_advanced = False
        if not _ends_within_character(b"".join(self._token_bytes[id] for id in request.token_ids[-3:])):
            try:
                async with aclosing(self._complete(request)) as outputs:
                    async for output in outputs:
                        has_advanced |= bool(output.token_ids)
                        yield output
                return
            except RequestError as error:
                if not _NOT_TEXT.search(error.problem.message):
                    raise
        if not has_advanced:
            yield await self._sample_one(request)

    async def _complete(self, request: TokenRequest) -> AsyncGenerator[TokenOutput, None]:
        top, body = request.sampling.logprobs, self._body(request)
        if not request.streams:
            yield self._output(
                answer := await self._upstream.call("/completion", _Completion, body), answer.tokens, top
            )
            return
        received = 0
        async with self._upstream.stream("/completion", body) as events:
            async for data in events:
                if (chunk := decode(data, _Completion)).error:
                    raise RequestError(problem_of(None, data))
                omitted = chunk.tokens_predicted - received - len(chunk.tokens) if chunk.tokens else 0
                received = chunk.tokens_predicted
                yield self._output(chunk, self._with_omitted(chunk, omitted) if omitted > 0 else chunk.tokens, top)
                if chunk.stop:
                    return
            raise UpstreamLostError("its stream ended without a finish reason")

    def _body(self, request: TokenRequest) -> Json:
        top = request.sampling.logprobs
        own = {
            "n_predict": request.max_tokens,
            "stream": request.streams,
            "return_tokens": True,
            "timings_per_token": True,  # for the cached tokens, which a reply that we end would never learn
            "n_probs": None if top is None else max(top, 1),
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],  # in our order
            "logit_bias": list(request.logit_bias.items()),
            "response_fields": None if request.streams else _Completion.__struct_fields__,
        }
        return present(sampling_fields(request, self._server) | own)

    def _output(self, chunk: _Completion, token_ids: list[int], top: int | None) -> TokenOutput:
        scores, logprobs = list(chunk.completion_probabilities), list[Logprobs | None]()
        for token_id in token_ids:  # one that leaves a character unfinished has no score
            scored = scores.pop(0) if scores and scores[0].id == token_id else None
            logprobs.append(Logprobs(scored.logprob or 0.0, scored.top()[:top]) if scored else None)
        finish: FinishReason = "length" if chunk.stop_type == "limit" else "stop"
        return TokenOutput(token_ids, logprobs, (chunk.timings or _Timings()).cache_n, finish if chunk.stop else None)

    def _with_omitted(self, chunk: _Completion, omitted: int) -> list[int]:
        """A stream leaves out the ids of tokens that end within a character, so they are found from the text."""
        text, last = chunk.content.encode(), self._token_bytes[chunk.tokens[0]]
        if text.endswith(last) and (found := next(self._spellings(text[: len(text) - len(last)], omitted), None)):
            return found + chunk.tokens
        return [self._ids[bytes([byte])] for byte in text if bytes([byte]) in self._ids]  # it was not valid UTF-8

    def _spellings(self, text: bytes, tokens: int, start: int = 0) -> Iterator[list[int]]:
        """The ways to tokenise `text[start:]` in exactly `tokens` tokens, each of which ends within a character."""
        if not tokens:
            yield from [[]] if start == len(text) else []
            return
        for stop in range(min(len(text), start + 32), start, -1):
            if (token_id := self._ids.get(text[start:stop])) is not None and _ends_within_character(text[:stop]):
                yield from ([token_id, *rest] for rest in self._spellings(text, tokens - 1, stop))

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {self._token_bytes[token_id]: token_id for token_id in range(self._vocab_size)}

    async def _sample_one(self, request: TokenRequest) -> TokenOutput:
        """For a token that the server would fail on, as it is no text by itself. The server is made to answer with a
        letter, and the token is sampled here, from the probabilities that come with that.
        """
        forced = {"n_predict": 1, "n_probs": self._CANDIDATES, "logit_bias": [[self._ids[b"a"], 10 * DECISIVE_BIAS]]}
        body = self._body(request._replace(streams=False)) | forced
        answer = await self._upstream.call("/completion", _Completion, body)
        if not answer.completion_probabilities:
            raise unreadable("it gave no probabilities")
        top, bias = answer.completion_probabilities[0].top(), request.logit_bias
        logprobs = {token_id: top[-1][1] for token_id in bias if bias[token_id] > 0} | dict(top)
        noise, temperature = random.Random(request.seed), request.sampling.temperature or 0

        def score(token_id: int) -> float:  # the Gumbel-max trick
            return logprobs[token_id] + bias.get(token_id, 0) - temperature * math.log(noise.expovariate(1) + 1e-30)

        chosen = max(logprobs, key=score)
        scored = None if (most := request.sampling.logprobs) is None else Logprobs(logprobs[chosen], top[:most])
        return TokenOutput([chosen], [scored], (answer.timings or _Timings()).cache_n)


def _ends_within_character(text: bytes) -> bool:
    for length, byte in enumerate(reversed(text[-3:]), start=1):
        if byte >> 6 != 0b10:  # not a continuation byte
            return length < (4 if byte >= 0xF0 else 3 if byte >= 0xE0 else 2 if byte >= 0xC0 else 1)
    return False
