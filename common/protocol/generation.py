"""The one internal request, and the one stream of events that answers it."""

from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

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
        """The message's text and images, in order."""
        parts: list[str | Image] = []
        start = 0
        for image in self.images:
            parts += [self.content[start : image.at], image]
            start = image.at
        return [part for part in (*parts, self.content[start:]) if part]

    def with_notes(self, note: str, keeps: Callable[[Image], bool]) -> "Message":
        """The message with a note, on a line of its own, in place of each image that it does not keep."""
        content, images, separator = "", [], ""
        for part in self.parts():
            if isinstance(part, Image) and keeps(part):
                images.append(Image(part.data, len(content), part.detail))
                separator = ""
            else:
                content += separator + (part if isinstance(part, str) else note)
                separator = "\n"
        return replace(self, content=content, images=tuple(images))


def joined(messages: Iterable[Message], separator: str = "\n\n") -> Message:
    """Several messages as one, with the role and the name of the first."""
    first, *_ = every = list(messages)
    texts: list[str] = []
    images: list[Image] = []
    length = 0
    for message in every:
        gap = separator if length and message.content else ""
        images += (Image(image.data, length + len(gap) + image.at, image.detail) for image in message.images)
        texts.append(gap + message.content)
        length += len(texts[-1])
    calls = tuple(call for message in every for call in message.tool_calls)
    reasoning = separator.join(message.reasoning for message in every if message.reasoning)
    return Message(first.role, "".join(texts), first.name, calls, first.tool_call_id, tuple(images), reasoning)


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

    @property
    def are_binding(self) -> bool:
        """Whether a grammar holds the calls to their schemas."""
        return self.choice == "required" or any(tool.strict for tool in self.offered)


class Chat(Struct, frozen=True, tag=True, omit_defaults=True, weakref=True):
    messages: list[Message]
    tools: Tools | None = None
    # After the last message a reply is opened, or that message is continued, or nothing follows.
    ending: Literal["reply", "continuation", "nothing"] = "reply"
    effort: str | None = None  # of reasoning: `none`, `auto`, or a level. It is nothing to a model that has none
    template_options: str | None = None  # variables for the chat template, as a JSON object
    reasoning_budget: int | None = None  # tokens, after which a worker that can do so ends the reasoning

    @property
    def thinks(self) -> bool | None:
        """Whether reasoning is on. None leaves that to the model."""
        return None if self.effort is None else self.effort != "none"

    @property
    def tools_in_play(self) -> Tools | None:
        """A model that must call none is shown none."""
        return self.tools if self.tools and self.tools.choice != "none" else None

    @property
    def is_plain_question(self) -> bool:
        """Whether a fault in the newest message is best refused: a person sent it, and can send it otherwise.

        An agent sends its whole history on every turn, so a refusal would end its conversation for good.
        """
        return self.tools is None and self.messages[-1].role == "user"

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]


class Text(Struct, frozen=True, tag=True, omit_defaults=True):
    text: str
    suffix: str = ""  # the reply fills the gap before it
    is_infill: bool = False  # fill in the middle even if the suffix is empty

    @property
    def fills_gap(self) -> bool:
        return self.is_infill or bool(self.suffix)


class Tokens(Struct, frozen=True, tag=True, omit_defaults=True):
    ids: list[int]
    turn_start: int = 0  # in a tool loop, how many of them reach to the end of the user's last message


Prompt = Chat | Text | Tokens


class JsonFormat(Struct, frozen=True):
    """The reply must be JSON."""

    schema: str | None = None  # as JSON; None allows any object
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class Pattern(Struct, frozen=True):
    """The reply must match the regular expression, or else be one of the choices."""

    regex: str | None = None
    choices: tuple[str, ...] = ()


CALL_ID = "\0"  # in a marker, the place of a call's id or index


class PairFormat(Struct, frozen=True, omit_defaults=True):
    """Arguments as key-value pairs: `key_start KEY key_end VALUE value_end`, joined by `separator`."""

    key_start: str
    key_end: str
    value_end: str = ""
    separator: str = ""
    quote: str = ""  # around strings, if values are Python-like literals; without one, strings are raw text
    typed_key_end: str = ""  # in place of `key_end`, if the model marks the values that are not strings
    is_sorted: bool = False  # the keys come in alphabetical order


class CallFormat(Struct, frozen=True, omit_defaults=True):
    """Tool calls as a model writes them: `opening CALL between CALL closing`.

    With `keys`, a call is a JSON object. Otherwise it is `NAME infix ARGUMENTS`, and the arguments are JSON or `pairs`.
    """

    opening: str
    between: str | None  # None if a reply holds at most one call
    closing: str = ""
    infix: str = ""
    pairs: PairFormat | None = None
    keys: tuple[str, ...] = ()  # of the object, in order; those that are neither of the next two hold an id
    name_key: str = "name"
    arguments_key: str = "arguments"
    is_bare: bool = False  # at the start of a reply, `opening` may be left out


CallSyntax = Literal["tagged", "llama", "mistral_list", "mistral_args"]


class OutputFormat(Struct, frozen=True, omit_defaults=True):
    """How a chat's reply marks its reasoning and its tool calls. The first worker settles it, from the template."""

    tools: Tools | None = None
    calls: tuple[CallFormat, ...] | None = None  # the model's own first; None from a worker of release 0.1
    reasoning_tags: tuple[str, str] | None = None
    opens_in_reasoning: bool = False  # the prompt ends with the first tag
    reasoning_budget: int | None = None
    text_tags: tuple[str, ...] = ()  # markers around the text, which are no part of it; the first opens an answer
    # Workers of release 0.1 know only these two in place of `calls`.
    syntax: CallSyntax = "tagged"
    has_own_parser: bool = False  # the tokenizer's `response_template` reads it


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How tokens are drawn, ended and reported. None leaves an option to the model's own defaults."""

    seed: int  # unsigned, 64 bits
    is_seeded: bool = True  # False if the gateway made the seed up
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
    pattern: Pattern | None = None
    markup: OutputFormat | None = None
    logprobs: int | None = None  # how many alternatives to score beside each token; None scores nothing
    logprob_ids: bool = False  # spell each scored token `token_id:N`
    echo: bool = False  # the prompt comes first, scored like the reply
    is_flex: bool = False  # background work, which yields to all else
    # The worker that accepts the request sets these.
    relaxed: tuple[str, ...] = ()  # the schemas' keywords that the grammar does not enforce
    resume_features: tuple[str, ...] = ()  # that another worker needs to go on with the reply

    @property
    def is_constrained(self) -> bool:
        tools = self.markup and self.markup.tools
        return bool(self.json_format or self.pattern or (tools and tools.are_binding))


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
    stop: str | None = None  # the stop string that ended it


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
