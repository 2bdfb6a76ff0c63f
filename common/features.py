"""What a worker can declare that it does, and which of those things a request needs."""

from common.encoding import EmbeddingRequest, RerankRequest
from common.generation import Chat, Request, Sampling, Tokens

Work = Request | EmbeddingRequest | RerankRequest

# Both take `max_tokens`, `temperature`, `top_p`, `seed`, `stop` and `n`.
PLAIN_TEXT = frozenset({"chat", "completions"})

# Each is named after its option, and needed unless that is absent or has this value, which asks for nothing.
_NEUTRAL_OPTIONS: dict[str, object] = {
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "stop_token_ids": (),
    "ignore_eos": False,
}
SAMPLING_OPTIONS = frozenset(_NEUTRAL_OPTIONS)

FEATURES = (
    PLAIN_TEXT
    | SAMPLING_OPTIONS
    | {"token_ids", "images", "tools", "tool_choice", "grammars", "logprobs", "logprob_ids", "echo"}
    | {"embeddings", "rerank", "dimensions", "truncation"}
)


def needs_of(work: Work) -> dict[str, str]:
    """Each feature that it needs, with the field that asks for it. The most basic comes first."""
    if isinstance(work, Request):
        wanted = _generation_needs(work)
    elif isinstance(work, RerankRequest):
        wanted = [("rerank", "model", True), ("truncation", "truncate_prompt_tokens", work.truncation)]
    else:
        wanted = [
            ("embeddings", "model", True),
            ("token_ids", "input", any(isinstance(item, Tokens) for item in work.inputs)),
            ("dimensions", "dimensions", work.dimensions),
            ("truncation", "truncate_prompt_tokens", work.truncation),
        ]
    return {feature: field for feature, field, is_asked in wanted if is_asked}


def _generation_needs(request: Request) -> list[tuple[str, str, object]]:
    sampling, first = request.sampling, request.prompts[0]
    chat = first if isinstance(first, Chat) else None
    return [
        ("chat", "messages", chat),
        ("completions", "prompt", not chat),
        ("token_ids", "prompt", any(isinstance(prompt, Tokens) for prompt in request.prompts)),
        ("images", "messages", chat and chat.images),
        ("tools", "tools", chat and chat.tools),
        ("tool_choice", "tool_choice", chat and chat.tools and chat.tools.choice != "auto"),
        ("grammars", "response_format", sampling.json_format),
        ("logprobs", "logprobs", sampling.logprobs is not None),
        ("logprob_ids", "return_tokens_as_token_ids", sampling.logprob_ids),
        ("echo", "echo", sampling.echo),
        *((name, name, True) for name in options_asked(sampling)),
    ]


def options_asked(sampling: Sampling) -> list[str]:
    return [name for name, neutral in _NEUTRAL_OPTIONS.items() if getattr(sampling, name) not in (None, neutral)]
