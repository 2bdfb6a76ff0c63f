"""The streaming parser for a whole reply: it sorts reasoning, text and tool calls as an `OutputFormat` says."""

from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct
from msgspec.structs import astuple

from muster.common.protocol.generation import OutputFormat
from muster.workers.text.parsing.calls import CallParser
from muster.workers.text.parsing.cursor import Cursor, Sink, Waiting
from muster.workers.text.parsing.markers import first_word, inner_opening, is_tag
from muster.workers.text.parsing.parts import Parts


class FormatParser:
    """What it makes of a text does not depend on how that is cut into pieces."""

    def __init__(
        self, parts: Parts, format: OutputFormat, *, is_formatted: bool = False, calls_may_end_reasoning: bool = True
    ) -> None:
        """A text that `is_formatted`, by a schema or a pattern, is passed on exactly, whatever markers it holds."""
        self._parts = parts
        self._format = format
        self._is_formatted = is_formatted
        self._calls_may_end_reasoning = calls_may_end_reasoning
        self._call_formats = (format.calls or ()) if format.tools else ()
        self._call_starts = {
            first_word(opening)
            for each in self._call_formats
            for opening in (each.opening, inner_opening(each) or each.opening)
        }
        self._must_call = format.tools is not None and format.tools.choice == "required"
        self._control_tokens: set[str] = set()
        self._cursor = Cursor()
        self._reading = self._read()

    def feed(self, text: str) -> None:
        self._cursor.text += text
        next(self._reading, None)

    def feed_control_token(self, name: str) -> None:
        """A control token counts only as a part of a marker. It never shows in the text or the reasoning."""
        if name and any(name in marker for marker in self._markers):
            self._control_tokens.add(name)
            self.feed(name)

    def finish(self, *, is_cut_short: bool) -> None:
        self._cursor.has_ended, self._cursor.is_cut_short = True, is_cut_short
        next(self._reading, None)

    @cached_property
    def _markers(self) -> list[str]:
        return list(_strings_in((self._format.reasoning_tags, self._format.text_tags, self._call_formats)))

    def _read(self) -> Waiting[None]:
        if self._format.opens_in_reasoning:
            yield from self._reasoning()
        has_called = False
        while True:
            # Beside a formatted answer, bare JSON is the answer.
            if (yield from self._take_calls(may_be_bare=self._must_call or has_called or not self._is_formatted)):
                has_called = True
            elif not ((yield from self._take_reasoning()) or (yield from self._take_text_tag())):
                break
        if self._must_call:  # what is left is a call that was cut short
            return
        if self._is_formatted:
            yield from self._cursor.pass_until((), self._parts.add_text)
        else:
            yield from self._text()

    def _text(self) -> Waiting[None]:
        starts = self._call_starts | set(filter(is_tag, map(first_word, self._format.text_tags)))
        while start := (yield from self._cursor.pass_before(starts, self._add_text)):
            if not ((yield from self._take_calls()) or (yield from self._take_text_tag())):
                yield from self._pass_through(start, self._add_text)

    def _take_text_tag(self) -> Waiting[bool]:
        for tag in self._format.text_tags:
            if (yield from self._cursor.take_marker(tag)):
                yield from self._cursor.take(tag[len(tag.rstrip()) :])
                return True
        return False

    def _take_calls(self, *, may_be_bare: bool = False, parts: Parts | None = None) -> Waiting[bool]:
        for format in self._call_formats:
            assert self._format.tools
            parser = CallParser(self._cursor, parts, self._format.tools) if parts else self._call_parser
            if (yield from parser.read(format, may_be_bare=may_be_bare)):
                yield from self._cursor.skip_space()
                return True
        return False

    @cached_property
    def _call_parser(self) -> CallParser:
        assert self._format.tools
        return CallParser(self._cursor, self._parts, self._format.tools)

    def _take_reasoning(self) -> Waiting[bool]:
        tags = self._format.reasoning_tags
        if is_opened := tags is not None and (yield from self._cursor.take_marker(tags[0])):
            yield from self._reasoning()
        return is_opened

    def _reasoning(self) -> Waiting[None]:
        assert self._format.reasoning_tags
        cursor, closing = self._cursor, self._format.reasoning_tags[1]
        call_starts = set(filter(is_tag, self._call_starts)) if self._calls_may_end_reasoning else set()
        yield from cursor.skip_space()
        while start := (yield from cursor.pass_before({first_word(closing), *call_starts}, self._add_reasoning)):
            if (yield from cursor.take_marker(closing)):
                break
            if start in call_starts and (yield from self._sees_final_call(first_word(closing))):
                return
            yield from self._pass_through(start, self._add_reasoning)
        if not self._is_formatted:
            yield from cursor.skip_space()
        elif (yield from cursor.take("\n")):
            yield from cursor.take("\n")

    def _sees_final_call(self, closing: str) -> Waiting[bool]:
        """A call inside reasoning is only a draft, unless the model ends its reply without closing the reasoning."""
        cursor, start = self._cursor, self._cursor.at
        is_call = yield from self._take_calls(parts=Parts())
        cursor.at = start
        is_final = is_call and (yield from cursor.read_until(closing)) is None and not cursor.is_cut_short
        cursor.at = start
        return is_final

    def _pass_through(self, word: str, sink: Sink) -> Waiting[None]:
        """Passes on, as text, the first word of a marker whose rest did not follow."""
        yield from self._cursor.pass_until((word,), sink)
        sink(word)

    def _add_text(self, text: str) -> None:
        self._parts.add_text(self._without_control_tokens(text))

    def _add_reasoning(self, text: str) -> None:
        self._parts.add_reasoning(self._without_control_tokens(text))

    def _without_control_tokens(self, text: str) -> str:
        for name in self._control_tokens:
            text = text.replace(name, "")
        return text


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _strings_in(item)
    elif isinstance(value, Struct):
        yield from _strings_in(astuple(value))
