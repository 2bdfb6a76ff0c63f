"""The bodies of chat and text completions, translated to the internal request."""

from typing import Annotated

from msgspec import Meta, Raw

from common import limits
from common.errors import RequestError
from common.generation import Chat, Prompt, Request, Text, Tokens
from gateway.api.images import ImageLink
from gateway.api.json_input import count_containers, decode
from gateway.api.openai.messages import ChatMessage
from gateway.api.openai.options import LARGEST_INTEGER, Options, too_many_choices
from gateway.api.openai.tools import read_tools

TokenId = Annotated[int, Meta(ge=0, le=LARGEST_INTEGER)]
Prompts = str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]

_DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI


class ChatBody(Options, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]

    def translate(self, request_id: str, links: list[ImageLink]) -> Request:
        """The images are left out, and added to `links`."""
        if self.echo:
            raise RequestError.unsupported("echo", "`echo` in a chat")
        messages = [message.translate(index, links) for index, message in enumerate(self.messages)]
        tools = read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        return self.request(request_id, [Chat(messages, tools)], default_max_tokens=None)


class CompletionBody(Options, kw_only=True):
    prompt: Raw

    def translate(self, request_id: str, links: list[ImageLink]) -> Request:
        if read_tools(self.tools, self.tool_choice, None):
            raise RequestError.unsupported("tools", "`tools` in a text completion")
        if count_containers(bytes(self.prompt)) > limits.SEQUENCES + 1:
            raise too_many_choices()
        prompts: list[Prompt] = [*read_prompts(self.prompt, "prompt")]
        return self.request(request_id, prompts, _DEFAULT_COMPLETION_TOKENS)


def read_prompts(raw: Raw, field: str) -> list[Text | Tokens]:
    """A string, token ids, or a list of either. Of too long a list, enough is returned for it to be refused."""
    given = decode(raw, Prompts, field)
    if isinstance(given, str):
        return [Text(given)]
    if all(isinstance(item, int) for item in given):
        return [Tokens(given)]
    prompts: list[Text | Tokens] = []
    for item in given[: limits.SEQUENCES + 1]:
        if isinstance(item, int):
            message = f"`{field}` must be a string, a list of token ids, or a list of either; it mixes them."
            raise RequestError.invalid(field, message)
        prompts.append(Text(item) if isinstance(item, str) else Tokens(item))
    return prompts
