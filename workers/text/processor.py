"""A model's tokenizer together with its chat template: prompts to token ids, and the format of the replies to them."""

import operator
from itertools import takewhile

from msgspec.structs import replace

from muster.common.errors import RequestError
from muster.common.protocol.features import REPLY_FORMATS
from muster.common.protocol.generation import CallFormat, Chat, Choice, OutputFormat, Prompt, Sampling, Tools
from muster.workers.text.chat.template import ChatTemplate
from muster.workers.text.formats.known import HERMES, LLAMA, SYNTAXES, syntax_of
from muster.workers.text.parsing.markers import words
from muster.workers.text.pipeline import TextPipeline
from muster.workers.text.tokenizer.model_tokenizer import ModelTokenizer, refuse_if_too_long

_TAIL_TOKENS = 64  # more than a template writes to open a reply


class TextProcessor:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer) if tokenizer.chat_template else None

    @property
    def reasons(self) -> bool:
        return self.template is not None and self.template.traits.format.reasoning_tags is not None

    def encode(self, prompt: Prompt, context_length: int, *, adds_special_tokens: bool = True) -> list[int]:
        """Refuses a prompt that leaves no room in the context for a reply. It may take long: use a thread."""
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, context_length)
        return self.tokenizer.encode(prompt, context_length, adds_special_tokens=adds_special_tokens)

    def turn_start(self, chat: Chat, ids: list[int]) -> int:
        """`Tokens.turn_start`, given the chat's `ids`. It is 0 outside a tool loop."""
        asked = [index for index, message in enumerate(chat.messages) if message.role == "user"]
        if not asked or asked[-1] == len(chat.messages) - 1:
            return 0
        earlier = replace(chat, messages=chat.messages[: asked[-1] + 1], ending="nothing")
        try:
            earlier_ids = self._encode_chat(earlier, len(ids))
        except RequestError:  # the template takes no such chat, or makes more of it than of the whole
            return 0
        return sum(takewhile(bool, map(operator.eq, earlier_ids, ids)))

    def as_text(self, chat: Chat) -> str | None:
        """A text prompt with the same tokens, if there is a template."""
        if self.template is None:
            return None
        text = self.template.render(self.template.conversation(chat))
        return text.removeprefix(self.tokenizer.token_bytes.spell_out(self.tokenizer.start_ids))

    def with_output_format(self, sampling: Sampling, chat: Chat, prompt: list[int]) -> Sampling:
        """Settles how the reply to this chat marks its reasoning and its calls, unless it is only text."""
        assert self.template, "the chat has been encoded"
        model, tools = self.template.traits.format, chat.tools_in_play
        tags, opens_in_reasoning = self._reasoning_to_come(model.reasoning_tags, chat, prompt, sampling)
        if not (tools or tags or model.text_tags):
            return sampling
        if tools:
            tools = replace(tools, offered=tuple(replace(tool, description=None) for tool in tools.offered))
        format = OutputFormat(
            tools=tools,
            calls=_readable(model.calls, is_bound=_is_bound(tools, sampling)) if tools else (),
            reasoning_tags=tags,
            opens_in_reasoning=opens_in_reasoning,
            reasoning_budget=chat.reasoning_budget if tags else None,
            text_tags=model.text_tags,
            syntax=syntax_of(model.calls[0]) or "tagged",
        )
        stops = sampling.stop_token_ids
        if (handover := self.tokenizer.token_bytes.control_ids.get(model.handover or "")) is not None and tools:
            stops = tuple(sorted({*stops, handover}))
        needs = () if _suits_older_workers(format, sampling) else (REPLY_FORMATS,)
        return replace(sampling, markup=format, stop_token_ids=stops, resume_features=needs)

    def output_format(self, sampling: Sampling) -> OutputFormat | None:
        """The request's. A worker of release 0.1 only names its format, which is filled in here."""
        format = sampling.markup
        if format is None or format.calls is not None:
            return format
        if not (format.has_own_parser and self.template):
            return replace(format, calls=SYNTAXES[format.syntax])
        own = self.template.traits.format
        return replace(format, calls=own.calls, reasoning_tags=own.reasoning_tags, text_tags=own.text_tags)

    def pipeline(self, choice: Choice, prompt: list[int]) -> TextPipeline:
        return TextPipeline(self.tokenizer.token_bytes, choice, prompt, self.output_format(choice.sampling))

    def _reasoning_to_come(
        self, tags: tuple[str, str] | None, chat: Chat, prompt: list[int], sampling: Sampling
    ) -> tuple[tuple[str, str] | None, bool]:
        """The tags, if the reply may have reasoning, and whether the prompt has opened it."""
        if tags is None:
            return None, False
        tail = self.tokenizer.token_bytes.spell_out(prompt[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(tags[0]):
            return tags, True
        # gpt-oss ends its reasoning as it ends any message, with a marker of several words.
        is_closed = tail.endswith(tags[1]) and len(words(tags[1])) == 1
        dictated = (sampling.pattern.regex or "", *sampling.pattern.choices) if sampling.pattern else ()
        are_callers_own = any(tags[0] in text for text in dictated)
        return None if is_closed or are_callers_own or chat.ending == "continuation" else tags, False

    def _encode_chat(self, chat: Chat, context_length: int) -> list[int]:
        tokenizer = self.tokenizer
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or start its worker with --chat-template."
            raise RequestError.invalid("messages", message)
        if len(chat.messages) > context_length:  # each takes a token, and rendering so many takes seconds
            raise RequestError.too_long("messages", len(chat.messages), context_length, exact=False)
        # Parsing megabytes of JSON holds the interpreter lock, and so every stream, for seconds.
        json_texts = [f"{call.name} {call.arguments}" for message in chat.messages for call in message.tool_calls]
        json_texts += [tool.parameters or "" for tool in chat.tools.offered] if chat.tools else []
        tokenizer.refuse_if_far_too_long("messages", " ".join(json_texts), context_length)
        conversation = self.template.conversation(chat)
        # The template has written any start token itself.
        text = self.template.render(conversation)
        ids = tokenizer.encode_text("messages", text, context_length, add_special_tokens=False)
        if self.template.holds_control_tokens(chat):
            ids = tokenizer.encode_chat(conversation.entries, **conversation.variables)
            refuse_if_too_long("messages", len(ids), context_length)
        return ids


def _is_bound(tools: Tools, sampling: Sampling) -> bool:
    return bool(tools.are_binding or sampling.json_format or sampling.pattern)


def _readable(own: tuple[CallFormat, ...], *, is_bound: bool) -> tuple[CallFormat, ...]:
    """A grammar holds a model to its own format. Left free, it may stray into a related one."""
    if is_bound:
        return (own[0], *(format for format in own[1:] if not format.is_bare))
    syntax = syntax_of(own[0])
    return tuple(dict.fromkeys((*own, *(SYNTAXES[syntax] if syntax else ()))))


def _suits_older_workers(format: OutputFormat, sampling: Sampling) -> bool:
    """Whether a worker of release 0.1 would go on with the reply alike, from the fields that it knows."""
    if format.text_tags or any(len(words(tag)) > 1 for tag in format.reasoning_tags or ()):
        return False
    if format.reasoning_budget is not None:
        return False
    if not (format.tools and format.calls):
        return True
    return set(format.calls) <= set((HERMES, LLAMA) if _is_bound(format.tools, sampling) else SYNTAXES[format.syntax])
