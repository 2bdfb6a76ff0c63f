"""The one internal request, and the one stream of events that answers it."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON


class Image(Struct, frozen=True):
    data: bytes  # the file, as the caller gave it
    at: int  # the place in its message's content
    detail: str | None = None


class Message(Struct, frozen=True, omit_defaults=True, gc=False):
    role: str
    content: str
    name: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    images: tuple[Image, ...] = ()
    reasoning: str = ""

    def parts(self) -> list[str | Image]:
        """Its text and images, in order."""
        parts: list[str | Image] = []
        start = 0
        for image in self.images:
            parts += [self.content[start : image.at], image]
            start = image.at
        return [part for part in (*parts, self.content[start:]) if part]


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: str | None = None  # a JSON schema, as JSON
    strict: bool | None = None


class Tools(Struct, frozen=True):
    offered: tuple[Tool, ...]
    choice: Literal["auto", "none", "required"] = "auto"
    named: str | None = None  # the one that is required
    parallel: bool | None = None


class Chat(Struct, frozen=True, tag=True, omit_defaults=True, weakref=True):
    messages: list[Message]
    tools: Tools | None = None

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]


class Text(Struct, frozen=True, tag=True):
    text: str


class Tokens(Struct, frozen=True, tag=True):
    ids: list[int]


Prompt = Chat | Text | Tokens


class JsonFormat(Struct, frozen=True):
    """The reply must be JSON."""

    schema: str | None = None  # as JSON; None allows any object
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How tokens are drawn, ended and reported. None leaves an option to the model's own defaults."""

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
    json_format: JsonFormat | None = None
    logprobs: int | None = None  # how many alternatives to score beside each token; None scores nothing
    logprob_ids: bool = False  # spell each scored token `token_id:N`
    echo: bool = False  # the prompt comes first, scored like the reply


class Request(Struct, frozen=True, tag=True):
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
    echoed: bool = False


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


class Scored(Struct, frozen=True, array_like=True, gc=False):
    """A token's log probability, and the likeliest tokens in its place."""

    token: bytes  # UTF-8, which may begin or end within a character
    logprob: float | None  # None for the first of a prompt
    top: tuple[tuple[bytes, float], ...] = ()


class ToolCallDelta(Struct, frozen=True, array_like=True):
    """More of the call at `index`. The first has its id and name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class Delta(Struct, frozen=True, array_like=True, omit_defaults=True):
    """More of a choice. Its text may lag behind its tokens, while a stop string or a character is half done."""

    text: str
    token_ids: list[int] = []
    finish: Finish | None = None
    logprobs: tuple[Scored, ...] = ()
    tool_calls: tuple[ToolCallDelta, ...] = ()
    reasoning: str = ""
    is_echo: bool = False  # it holds the whole prompt, and none of the reply
