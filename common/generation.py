"""The one internal request, and the one stream of events that answers it."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON


class Message(Struct, frozen=True, omit_defaults=True, gc=False):
    role: str
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None


class Chat(Struct, frozen=True, tag=True):
    messages: list[Message]


class Text(Struct, frozen=True, tag=True):
    text: str


class Tokens(Struct, frozen=True, tag=True):
    ids: list[int]


Prompt = Chat | Text | Tokens


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How tokens are drawn and when they end. None leaves an option to the model's own defaults."""

    seed: int  # unsigned, 64 bits
    max_tokens: int | None = None  # None runs to the end of the context
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 keeps every token
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False


class Request(Struct, frozen=True):
    """`n` choices for each prompt. Choice `j` of prompt `i` has the index `i * n + j`."""

    id: str
    model: str
    prompts: list[Prompt]
    sampling: Sampling
    n: int = 1

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    def prompt_of(self, choice: int) -> Prompt:
        return self.prompts[choice // self.n]


class Progress(Struct):
    """How far a choice has come: all that another worker needs to go on with it."""

    token_ids: list[int] = []
    characters: int = 0  # delivered to the caller
    finished: bool = False


class Choice(Struct, frozen=True):
    """One sequence for a worker to generate."""

    request_id: str
    model: str
    prompt: Prompt
    sampling: Sampling
    number: int  # among the choices of its prompt
    progress: Progress


class Finish(Struct, frozen=True, array_like=True):
    reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0


class Delta(Struct, frozen=True, array_like=True):
    """More of a choice. Its text may lag behind its tokens, while a stop string or a character is half done."""

    text: str
    token_ids: list[int] = []
    finish: Finish | None = None
