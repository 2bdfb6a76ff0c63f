"""A chat's messages."""

from typing import Literal

from msgspec import Struct

from common import limits
from common.errors import RequestError, excerpt
from common.generation import Message, ToolCall
from gateway.api.images import ImageLink


class _ImageUrl(Struct, gc=False):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class _Part(Struct, gc=False):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | _ImageUrl | None = None


class _Function(Struct, gc=False):
    name: str
    arguments: str


class _ToolCall(Struct, gc=False):
    id: str
    function: _Function


class ChatMessage(Struct, gc=False):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: _Function | None = None  # the older spelling of one tool call

    def translate(self, index: int, links: list[ImageLink]) -> Message:
        if self.content is None and self.role != "assistant":
            param = f"messages[{index}].content"
            raise RequestError.invalid(param, f"`{param}` is required for the role {self.role}.")
        content = self.content or self.refusal or ""
        if isinstance(content, list):
            content = _text_of(content, index, links)
        calls = tuple(ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls or ())
        if self.function_call:
            calls += (ToolCall(f"call{index:05}", self.function_call.name, self.function_call.arguments),)
        reasoning = self.reasoning or self.reasoning_content or ""
        return Message(self.role, content, self.name, calls, self.tool_call_id, reasoning=reasoning)


def _text_of(parts: list[_Part], message: int, links: list[ImageLink]) -> str:
    """Neighbouring texts are joined by a newline. Each image is added to `links`, with its place in the result."""
    texts: list[str] = []
    separator = ""
    for place, part in enumerate(parts):
        param = f"messages[{message}].content[{place}]"
        if part.type not in ("text", "refusal", "image_url"):
            raise RequestError.unsupported(param, f"content of type {excerpt(part.type)} (`{param}`)")
        if (value := getattr(part, part.type)) is None:
            raise RequestError.invalid(f"{param}.{part.type}", f"`{param}.{part.type}` is required.")
        if part.type != "image_url":
            texts.append(separator + value)
        elif len(links) == limits.IMAGES:
            raise RequestError.invalid("messages", f"`messages` holds more than {limits.IMAGES} images. Send fewer.")
        else:
            image = _ImageUrl(value) if isinstance(value, str) else value
            links.append(ImageLink(image.url, f"{param}.image_url", message, sum(map(len, texts)), image.detail))
        separator = "" if part.type == "image_url" else "\n"
    return "".join(texts)
