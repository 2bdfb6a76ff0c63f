"""The bodies of chat and text completions, translated to the internal request."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from common import limits
from common.errors import RequestError, excerpt
from common.generation import Chat, Message, Prompt, Request, Text, Tokens, ToolCall
from gateway.api.json_input import count_containers, decode
from gateway.api.openai.options import LARGEST_INTEGER, Options, too_many_choices

TokenId = Annotated[int, Meta(ge=0, le=LARGEST_INTEGER)]
Prompts = str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]

_DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(Struct, gc=False):
    name: str
    arguments: str


class _ToolCall(Struct, gc=False):
    id: str
    function: _Function


class _Message(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    function_call: _Function | None = None  # the older spelling of one tool call

    def translate(self, index: int) -> Message:
        if self.content is None and self.role != "assistant":
            param = f"messages[{index}].content"
            raise RequestError.invalid(param, f"`{param}` is required for the role {self.role}.")
        content = self.content or self.refusal or ""
        if isinstance(content, list):
            content = "\n".join(_text_of(part, index, place) for place, part in enumerate(content))
        calls = tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ())
        if self.function_call:
            calls += (ToolCall(f"call{index:05}", self.function_call.name, self.function_call.arguments),)
        return Message(self.role, content, self.name, calls, self.tool_call_id)


def _text_of(part: _Part, message: int, place: int) -> str:
    param = f"messages[{message}].content[{place}]"
    if part.type not in ("text", "refusal"):
        raise RequestError.unsupported(param, f"content of type {excerpt(part.type)} (`{param}`)")
    if (text := part.text if part.type == "text" else part.refusal) is None:
        raise RequestError.invalid(f"{param}.{part.type}", f"`{param}.{part.type}` is required.")
    return text


class ChatBody(Options, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]

    def translate(self, request_id: str) -> Request:
        chat = Chat([message.translate(index) for index, message in enumerate(self.messages)])
        return self.request(request_id, [chat], default_max_tokens=None)


class CompletionBody(Options, kw_only=True):
    prompt: Raw

    def translate(self, request_id: str) -> Request:
        return self.request(request_id, self._prompts(), _DEFAULT_COMPLETION_TOKENS)

    def _prompts(self) -> list[Prompt]:
        if count_containers(bytes(self.prompt)) > limits.SEQUENCES + 1:
            raise too_many_choices()
        given = decode(self.prompt, Prompts, "prompt")
        if isinstance(given, str):
            return [Text(given)]
        if all(isinstance(item, int) for item in given):
            return [Tokens(given)]
        prompts: list[Prompt] = []
        for item in given[: limits.SEQUENCES + 1]:  # one too many is enough to be refused
            if isinstance(item, int):
                message = "`prompt` must be a string, a list of token ids, or a list of either; it mixes them."
                raise RequestError.invalid("prompt", message)
            prompts.append(Text(item) if isinstance(item, str) else Tokens(item))
        return prompts
