"""A conversation, as the model's own chat template wants it."""

import contextlib
import json
import re
from typing import Any

import msgspec
from msgspec.structs import replace
from transformers import TokenizersBackend

from common.errors import RequestError, first_line
from common.generation import Message, ToolCall

Conversation = list[dict[str, Any]]

_REASONING_TAG = re.compile(r"</?think(ing)?>")


class ChatTemplate:
    def __init__(self, tokenizer: TokenizersBackend, *, takes_parts: bool = False) -> None:
        """A vision model's template `takes_parts`: content as a list of texts and images."""
        self._tokenizer = tokenizer
        self._takes_parts = takes_parts
        self.prints_parts = False
        if takes_parts:  # a template written for text would print the list
            with contextlib.suppress(RequestError):
                self.prints_parts = "'type'" in self.render([{"role": "user", "content": self._probe(0)}])
        source = tokenizer.get_chat_template()
        self._knows_developer = re.search(r"""["']developer["']""", source) is not None
        self._knows_tool_calls = "tool_calls" in source
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        if tokenizer.chat_control_tokens is None:
            # Replies carry their reasoning tags as text, and templates look for them in the history.
            tokenizer.chat_control_tokens = [t for t in added if t in source and not _REASONING_TAG.fullmatch(t)]
        self._added_token = _any_of(added)
        self._control_token = _any_of([*special, *tokenizer.chat_control_tokens])

    def conversation(self, messages: list[Message]) -> Conversation:
        conversation = [self._entry(message) for message in messages]
        self._refuse_if_dropped(conversation)
        if self._takes_parts:
            for entry, message in zip(conversation, messages, strict=True):
                entry["content"] = _parts(replace(message, content=entry["content"]))
        return conversation

    def render(self, conversation: Conversation) -> str:
        text: str = self._apply(conversation, tokenize=False)
        return text

    def may_hold_control_token(self, value: object) -> bool:
        match value:
            case str():
                return self._added_token.search(value) is not None
            case dict():
                return any(map(self.may_hold_control_token, [*value, *value.values()]))
            case list():
                return any(map(self.may_hold_control_token, value))
        return False

    def defused(self, value: Any) -> Any:
        """With an invisible character inside each control token, for a processor that would parse them all."""
        match value:
            case str():
                return self._control_token.sub(lambda token: f"{token[0][0]}\N{WORD JOINER}{token[0][1:]}", value)
            case dict():
                return {key: self.defused(item) for key, item in value.items()}
            case list():
                return list(map(self.defused, value))
        return value

    def encode_as_text(self, conversation: Conversation) -> list[int]:
        """Only the template makes control tokens: one that is typed in a message stays text."""
        ids: list[int] = self._apply(conversation, sanitize_control_tokens=True, return_dict=False)
        return ids

    def _apply(self, conversation: Conversation, **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(conversation, add_generation_prompt=True, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"The model's chat template refuses these `messages`: {first_line(error)[:300]}"
            raise RequestError.invalid("messages", message) from None

    def _entry(self, message: Message) -> dict[str, Any]:
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        entry: dict[str, Any] = {"role": role, "content": message.content}
        if message.name is not None:
            entry["name"] = message.name
        if message.reasoning:
            entry |= dict.fromkeys(("reasoning", "reasoning_content"), message.reasoning)
        if message.tool_call_id is not None:
            entry["tool_call_id"] = message.tool_call_id
        calls = [{"id": call.id, "type": "function", "function": self._function(call)} for call in message.tool_calls]
        if calls:
            if self._knows_tool_calls:
                entry["tool_calls"] = calls
            else:
                lines = [message.content, *(json.dumps(call["function"], ensure_ascii=False) for call in calls)]
                entry["content"] = "\n".join(filter(None, lines))
        return entry

    def _function(self, call: ToolCall) -> dict[str, Any]:
        """Templates expect arguments as an object. Those that cannot safely be one are replayed as text."""
        try:
            arguments = msgspec.json.decode(call.arguments or "{}")
            # Control tokens are kept out of values, but not out of keys.
            is_safe = not self.may_hold_control_token(arguments)
        except (ValueError, RecursionError):
            is_safe = False
        return {"name": call.name, "arguments": arguments if is_safe else call.arguments}

    def _refuse_if_dropped(self, conversation: Conversation) -> None:
        """Some templates skip a role that they do not expect, so a copy with numbered contents is rendered."""
        numbered = [entry | {"content": self._probe(index)} for index, entry in enumerate(conversation)]
        shown = set(map(int, re.findall(r"message([0-9]{1,9})probe", self.render(numbered))))
        for index, entry in enumerate(conversation):
            if index not in shown and entry["content"] and "tool_calls" not in entry:
                param = f"messages[{index}]"
                message = (
                    f"The model's chat template would leave out `{param}`, with the role {entry['role']}. "
                    "Put its text in a user message."
                )
                raise RequestError.invalid(param, message)

    def _probe(self, index: int) -> object:
        text = f"message{index}probe"
        return _parts(Message("user", text)) if self._takes_parts else text


def _any_of(tokens: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, filter(None, tokens))) or "(?!)")


def _parts(message: Message) -> list[dict[str, str]]:
    parts = message.parts() or [""]
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
