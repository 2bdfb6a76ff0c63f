"""The streaming parser for tool calls, in any `CallFormat`."""

import json
import re
from typing import Any

import msgspec

from muster.common.protocol.generation import CallFormat, Tools
from muster.workers.text.parsing.cursor import NAME_CHARACTER, Cursor, Waiting
from muster.workers.text.parsing.markers import first_word, inner_opening, is_tag, words
from muster.workers.text.parsing.pairs import PairParser
from muster.workers.text.parsing.parts import Parts

_NAME = re.compile(r"[^\s<>]{1,256}")
_PLAIN_NAME = re.compile(f"{NAME_CHARACTER.pattern}+")
_ARGUMENT_KEYS = ("arguments", "parameters")
_LONGEST_DETOUR = 80  # characters between a name and the tag that opens its arguments


class CallParser:
    def __init__(self, cursor: Cursor, parts: Parts, tools: Tools) -> None:
        self._cursor = cursor
        self._parts = parts
        self._is_constrained = tools.are_binding
        self._schemas = {tool.name: tool.parameters for tool in tools.offered}
        self._odd_names = sorted((name for name in self._schemas if not _PLAIN_NAME.fullmatch(name)), reverse=True)

    def read(self, format: CallFormat, *, may_be_bare: bool = False) -> Waiting[bool]:
        """Reads the calls at the cursor. False, having taken and passed on nothing, if there is none."""
        cursor, start = self._cursor, self._cursor.at
        is_opened = (yield from cursor.take_marker(format.opening)) or (may_be_bare and format.is_bare)
        if not (yield from self._call(format) if is_opened else self._unwrapped_call(format)):
            cursor.at = start
            return False
        start = cursor.at
        while format.between is not None and (yield from cursor.take_marker(format.between)):
            if not (yield from self._call(format)):
                break
            start = cursor.at
        cursor.at = start
        for word in words(format.closing):  # a model may leave out any of them
            yield from cursor.take_marker(word)
        return True

    def _call(self, format: CallFormat) -> Waiting[bool]:
        """After a tag, a name that was not offered still makes a call: the caller's error teaches the model."""
        must_be_offered = format.is_bare or not is_tag(first_word(format.opening))
        return self._object(format, must_be_offered) if format.keys else self._named(format, must_be_offered)

    def _unwrapped_call(self, format: CallFormat) -> Waiting[bool]:
        """Without the outer tag, only the name of an offered tool tells a call from text."""
        if not (inner := inner_opening(format)) or not (yield from self._cursor.take_marker(inner)):
            return False
        return (yield from self._named(format, must_be_offered=True))

    def _named(self, format: CallFormat, must_be_offered: bool) -> Waiting[bool]:
        cursor, parts = self._cursor, self._parts
        yield from cursor.skip_space()
        name = yield from self._name()
        if not name or (must_be_offered and name not in self._schemas) or not (yield from self._take_infix(format)):
            return False
        parts.open_call(name)
        if format.pairs:
            schema, sink = self._schemas.get(name), parts.add_arguments
            yield from PairParser(cursor, format, schema, sink, is_constrained=self._is_constrained).read()
        elif (yield from cursor.take_marker("null")) or (yield from self._sees_next_call(format)):
            parts.add_arguments("{}")
        else:
            yield from cursor.skip_space()
            yield from cursor.pass_json(parts.add_arguments)
        parts.close_call()
        return True

    def _sees_next_call(self, format: CallFormat) -> Waiting[bool]:
        return is_tag(first_word(format.between)) and (yield from self._cursor.sees_marker(format.between or ""))

    def _name(self) -> Waiting[str]:
        for name in self._odd_names:
            if (yield from self._cursor.take(name)):
                return name
        return (yield from self._cursor.take_name())

    def _take_infix(self, format: CallFormat) -> Waiting[bool]:
        """Whether the arguments begin after it."""
        cursor, last = self._cursor, ("", *words(format.infix))[-1]
        is_taken = yield from cursor.take_marker(format.infix)
        if is_tag(last):  # what comes before it varies: an id, or a channel and a content type
            farthest = cursor.at + _LONGEST_DETOUR
            while not is_taken and cursor.at < farthest and (yield from cursor.peek()):
                is_taken = yield from cursor.take(last)
                cursor.at += not is_taken
            return is_taken
        if not is_taken or (format.pairs and last):
            return is_taken
        for sign in (format.pairs.key_start, first_word(format.closing)) if format.pairs else ("{",):
            if (yield from cursor.sees_marker(sign)):
                return True
        return False

    def _object(self, format: CallFormat, must_be_offered: bool) -> Waiting[bool]:
        """The arguments stream if the name comes before them, as it nearly always does."""
        cursor, parts = self._cursor, self._parts
        argument_keys = (format.arguments_key, *_ARGUMENT_KEYS)
        name: Any = None
        arguments: Any = None if must_be_offered else {}
        has_opened = False
        has_member = yield from cursor.take_marker("{")
        while has_member:
            yield from cursor.skip_space()
            key = (yield from self._value()) if (yield from cursor.sees('"')) else None
            if not (yield from cursor.take_marker(":")):
                break
            yield from cursor.skip_space()
            if key in argument_keys and name and not has_opened and (yield from cursor.sees("{")):
                has_opened = True
                parts.open_call(name)
                yield from cursor.pass_json(parts.add_arguments)
            elif has_opened:
                yield from self._value()
            elif key == format.name_key:
                name = yield from self._value()
                if not isinstance(name, str):
                    return False
                if name not in self._schemas and (must_be_offered or not _NAME.fullmatch(name)):
                    return False
            elif key in argument_keys:
                arguments = {} if (yield from cursor.take("null")) else (yield from self._value())
            elif must_be_offered and key not in ("type", *format.keys):
                return False
            else:
                yield from self._value()
            has_member = yield from cursor.take_marker(",")
        is_closed = (has_opened or name) and (yield from cursor.take_marker("}"))
        if not has_opened:
            if not is_closed or not isinstance(arguments, dict | str):
                return False
            parts.open_call(name)
            parts.add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        parts.close_call()
        return True

    def _value(self) -> Waiting[Any]:
        """Reads one JSON value. Returns None if it is not valid."""
        pieces: list[str] = []
        yield from self._cursor.pass_json(pieces.append)
        try:
            return msgspec.json.decode("".join(pieces))
        except (ValueError, RecursionError):
            return None
