"""The fields that chat and text completions share. Null means absent, and unknown fields are ignored."""

import re
import secrets
from typing import Annotated, Any, Literal, overload

from msgspec import Meta, Raw, Struct

from common import limits
from common.errors import RequestError, excerpt
from common.generation import JsonFormat, Prompt, Request, Sampling
from gateway.api.json_input import NULL, decode, json_object
from gateway.api.openai.unsupported import Unsupported

LARGEST_INTEGER = 2**31 - 1

Number = int | float  # for whole numbers, which some clients write as 1.0
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class _JsonSchema(Struct):
    name: str | None = None
    description: str | None = None
    schema: Raw = NULL
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def translate(self) -> JsonFormat | None:
        if self.type != "json_schema":
            return JsonFormat() if self.type == "json_object" else None
        given, param = self.json_schema, "response_format.json_schema.schema"
        if given is None or (schema := json_object(given.schema, param)) is None:
            raise RequestError.invalid(param, f"`{param}` is required.", "missing_required_parameter")
        return JsonFormat(schema, given.name, given.description, given.strict)


class Options(Unsupported, kw_only=True):
    model: str
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Number | None = None
    max_tokens: Number | None = None
    max_completion_tokens: Number | None = None
    seed: Number | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Number | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Raw = NULL
    stop: str | Annotated[list[str], Meta(max_length=limits.STOP_STRINGS)] | None = None
    stop_token_ids: Raw = NULL
    ignore_eos: bool | None = None
    response_format: _ResponseFormat | None = None
    echo: bool | None = None
    logprobs: bool | Number | None = None
    top_logprobs: Number | None = None
    return_tokens_as_token_ids: bool | None = None
    tools: Raw = NULL
    tool_choice: Raw = NULL
    parallel_tool_calls: bool | None = None

    def request(self, request_id: str, prompts: list[Prompt], default_max_tokens: int | None) -> Request:
        self.refuse_unsupported()
        n = whole("n", self.n, 1, limits.CHOICES) or 1
        if len(prompts) * n > limits.SEQUENCES:
            raise too_many_choices()
        return Request(request_id, self.model, prompts, self._sampling(default_max_tokens), n)

    def _sampling(self, default_max_tokens: int | None) -> Sampling:
        seed = whole("seed", self.seed, -(2**63), 2**64 - 1)
        top_k = whole("top_k", self.top_k, -1)
        shortest = 0 if self.echo else 1  # a prompt may be scored without a reply
        lengths = [whole(name, getattr(self, name), shortest) for name in ("max_completion_tokens", "max_tokens")]
        length = next((length for length in lengths if length is not None), default_max_tokens)
        logprobs = self._alternatives()
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        stop_ids = _token_table("stop_token_ids", self.stop_token_ids, list[Number]) or []
        biases = _token_table("logit_bias", self.logit_bias, dict[str, Bias]) or {}
        return Sampling(
            seed=secrets.randbits(64) if seed is None else seed % 2**64,
            max_tokens=length and min(length, LARGEST_INTEGER),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=top_k and min(max(top_k, 0), LARGEST_INTEGER),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias={_token_id(key): bias for key, bias in biases.items()},
            stop=tuple(stop for stop in stops if stop),
            stop_token_ids=tuple(whole("stop_token_ids", id, 0, LARGEST_INTEGER) for id in stop_ids),
            ignore_eos=bool(self.ignore_eos),
            json_format=self.response_format.translate() if self.response_format else None,
            logprobs=logprobs,
            logprob_ids=logprobs is not None and bool(self.return_tokens_as_token_ids),
            echo=bool(self.echo),
        )

    def _alternatives(self) -> int | None:
        """Chat asks with `true` and `top_logprobs`, text with a number. 0 is not false: it scores the chosen token."""
        top = whole("top_logprobs", self.top_logprobs, 0, limits.TOP_LOGPROBS)
        if self.logprobs is None or self.logprobs is False:
            if top:
                raise RequestError.invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true.")
            return None
        count = 0 if self.logprobs is True else whole("logprobs", self.logprobs, 0, limits.TOP_LOGPROBS)
        return count if top is None else top


@overload
def whole(name: str, value: Number, lowest: int, highest: int | None = None) -> int: ...
@overload
def whole(name: str, value: None, lowest: int, highest: int | None = None) -> None: ...
def whole(name: str, value: Number | None, lowest: int, highest: int | None = None) -> int | None:
    if value is None:
        return None
    if value % 1 or value < lowest or (highest is not None and value > highest):
        bounds = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise RequestError.invalid(name, f"`{name}` must be a whole number {bounds}, not {str(value)[:40]}.")
    return int(value)


def _token_table(name: str, raw: Raw, shape: Any) -> Any:
    if len(raw) > limits.TOKEN_TABLE_BYTES:
        raise RequestError.invalid(name, f"`{name}` is over {limits.TOKEN_TABLE_BYTES >> 20} MiB. List fewer tokens.")
    return decode(raw, shape | None, name)


def too_many_choices() -> RequestError:
    message = f"`prompt` times `n` is over the limit of {limits.SEQUENCES} choices. Split the request."
    return RequestError.invalid("prompt", message)


def _token_id(key: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", key):
        raise RequestError.invalid("logit_bias", f"The keys of `logit_bias` must be token ids, not {excerpt(key)}.")
    return int(key)
