"""Python-like literals, as JSON: `{a: 'x', "b": [True, None]}`, where strings may have a quote of the model's own."""

import json
import re

from muster.common import limits
from muster.workers.text.parsing.cursor import Cursor, Sink, Waiting

_WORDS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = dict(zip("nrtbf\\'\"/", "\n\r\t\b\f\\'\"/", strict=True))
_CODE_DIGITS = {"x": 2, "u": 4, "U": 8}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _pass_raw_string(cursor: Cursor, ends: tuple[str, ...], sink: Sink) -> Waiting[bool]:
    """Text without escapes, up to one of `ends`. False, and without the closing quote, if the reply ends first."""
    sink('"')
    if is_closed := bool((yield from cursor.pass_until(ends, lambda text: sink(quoted(text)[1:-1])))):
        sink('"')
    return is_closed


class LiteralParser:
    """Each method streams JSON to the sink, and returns False if the value breaks off."""

    def __init__(self, cursor: Cursor, quote: str, sink: Sink) -> None:
        self._cursor = cursor
        self._quote = quote
        self._sink = sink

    def value(self, depth: int = 0) -> Waiting[bool]:
        cursor = self._cursor
        yield from cursor.skip_space()
        if (is_closed := (yield from self._string())) is not None:
            return is_closed
        if (opener := (yield from cursor.peek())) in _CLOSERS:
            cursor.at += 1
            return depth < limits.JSON_DEPTH and (yield from self._items(opener, depth + 1))
        if word := (yield from self._bare(",)]}")):
            self._sink(word if _NUMBER.fullmatch(word) else _WORDS.get(word) or quoted(word))
        return bool(word)

    def _items(self, opener: str, depth: int) -> Waiting[bool]:
        cursor, is_object, separator = self._cursor, opener == "{", ""
        self._sink("{" if is_object else "[")
        while not (yield from cursor.take_marker(_CLOSERS[opener])):
            self._sink(separator)
            separator = ", "
            if (is_object and not (yield from self._key())) or not (yield from self.value(depth)):
                return False
            yield from cursor.take_marker(",")
        self._sink("}" if is_object else "]")
        return True

    def _key(self) -> Waiting[bool]:
        yield from self._cursor.skip_space()
        if (yield from self._string()) is None:
            self._sink(quoted((yield from self._bare(":"))))
        self._sink(": ")
        return (yield from self._cursor.take_marker(":"))

    def _bare(self, ends: str) -> Waiting[str]:
        """Empty if the reply ends first, since the word may be incomplete."""
        word = yield from self._cursor.read_until(*ends)
        self._cursor.at -= word is not None
        return (word or "").strip()

    def _string(self) -> Waiting[bool | None]:
        """Reads a string. Returns None if none begins here."""
        cursor = self._cursor
        if len(self._quote) > 1 and (yield from cursor.take(self._quote)):
            return (yield from _pass_raw_string(cursor, (self._quote,), self._sink))
        if (quote := (yield from cursor.peek())) not in ("'", '"'):
            return None
        cursor.at += 1
        self._sink('"')
        while (end := (yield from cursor.pass_until((quote, "\\"), self._pass_text))) == "\\":
            yield from self._escape()
        self._sink('"' if end else "")
        return end is not None

    def _pass_text(self, text: str) -> None:
        self._sink(quoted(text)[1:-1])

    def _escape(self) -> Waiting[None]:
        cursor = self._cursor
        letter, start = (yield from cursor.peek()), cursor.at
        cursor.at += len(letter)
        digits, wanted = "", _CODE_DIGITS.get(letter, 0)
        while len(digits) < wanted and re.fullmatch("[0-9a-fA-F]", digit := (yield from cursor.peek())):
            digits += digit
            cursor.at += 1
        if wanted and len(digits) == wanted and (code := int(digits, 16)) <= 0x10FFFF:
            self._sink(json.dumps(chr(code))[1:-1])  # escaped again, since it may be half of a surrogate pair
        else:
            self._pass_text(_ESCAPES.get(letter) or "\\" + cursor.text[start : cursor.at])
