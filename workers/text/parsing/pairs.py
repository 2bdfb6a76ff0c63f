"""A call's arguments in key-value pairs, such as `<parameter=key>value</parameter>` or `key=value`, as JSON."""

import ast
import json
from typing import Any

import msgspec

from muster.common.protocol.generation import CallFormat, PairFormat
from muster.workers.text.parsing.cursor import Cursor, Sink, Waiting
from muster.workers.text.parsing.literals import LiteralParser, quoted
from muster.workers.text.parsing.markers import first_word, inner_opening, is_tag
from muster.workers.text.parsing.schema_types import Schema, alternatives, type_of

_LONGEST_LITERAL = 1 << 20


class PairParser:
    """Streams one call's arguments to the sink. Raw values have no quotes, so the tool's schema gives their types."""

    def __init__(
        self, cursor: Cursor, format: CallFormat, schema: str | None, sink: Sink, *, is_constrained: bool
    ) -> None:
        """Under a grammar no closing tag is ever missing, and a value may hold any other tag."""
        assert format.pairs
        self._cursor = cursor
        self._format = format
        self._may_lack_end = not is_constrained and is_tag(first_word(format.pairs.key_start))
        self._pairs: PairFormat = format.pairs
        self._call_end = first_word(format.closing)
        self._root: Schema = json.loads(schema or "{}")
        self._sink = sink

    def read(self) -> Waiting[None]:
        """Arguments that break off get no closing brace, so that they do not look complete."""
        cursor, pairs, separator = self._cursor, self._pairs, ""
        self._sink("{")
        while (yield from self._take_key_start()):
            if (key := (yield from cursor.read_until(first_word(pairs.key_end)))) is None:
                return
            cursor.at -= len(first_word(pairs.key_end))
            self._sink(f"{separator}{quoted(key := key.strip())}: ")
            separator = ", "
            if not (yield from self._value(key)):
                return
            yield from cursor.take_marker(pairs.separator)
        if (self._call_end and (yield from cursor.sees_marker(self._call_end))) or not cursor.is_cut_short:
            self._sink("}")

    def _take_key_start(self) -> Waiting[bool]:
        cursor = self._cursor
        if first_word(self._pairs.key_start):
            return (yield from cursor.take_marker(self._pairs.key_start))
        yield from cursor.skip_space()
        return bool((yield from cursor.peek())) and not (self._call_end and (yield from cursor.sees(self._call_end)))

    def _value(self, key: str) -> Waiting[bool]:
        cursor, pairs = self._cursor, self._pairs
        is_typed = bool(pairs.typed_key_end) and (yield from cursor.take_marker(pairs.typed_key_end))
        if not is_typed and not (yield from cursor.take_marker(pairs.key_end)):
            return False
        if pairs.quote:
            is_whole = yield from LiteralParser(cursor, pairs.quote, self._sink).value()
            return is_whole and (yield from cursor.take_marker(pairs.value_end))
        yield from cursor.take(pairs.key_end[len(pairs.key_end.rstrip()) :])
        types = self._types_of(key)
        if pairs.typed_key_end:
            types = set() if is_typed else {"string"}
        if types == {"string"}:
            self._sink('"')
            if is_whole := (yield from self._pass_raw(lambda text: self._sink(quoted(text)[1:-1]))):
                self._sink('"')
            return is_whole
        pieces: list[str] = []
        if is_whole := (yield from self._pass_raw(pieces.append)):
            self._sink(_as_json("".join(pieces), types))
        return is_whole

    def _pass_raw(self, sink: Sink) -> Waiting[bool]:
        """A value up to its closing tag, or if the model left that out, up to the next key or the end of the call."""
        cursor, key_start = self._cursor, self._pairs.key_start
        ends, strays = _spellings(self._pairs.value_end), set[str]()
        if self._may_lack_end:
            if (yield from cursor.sees(key_start.lstrip())):
                return True
            strays = {key_start}
            if is_tag(self._call_end):
                strays |= _spellings(self._format.closing.partition(self._call_end)[0] + self._call_end)
        while (found := (yield from cursor.pass_until(ends | strays, sink))) in strays - ends:
            assert found
            cursor.at -= len(found)
            if found == key_start or (yield from self._sees_end_of_call()):
                return True
            cursor.at += len(found)
            sink(found)
        return found is not None

    def _sees_end_of_call(self) -> Waiting[bool]:
        """A tag such as `</function>` may also be a part of a file that the value holds, so what follows decides."""
        cursor, format, start = self._cursor, self._format, self._cursor.at
        for marker in (format.closing, format.between, (inner := inner_opening(format)) and self._call_end + inner):
            if marker and (yield from cursor.sees_marker(marker)):
                return True
        yield from cursor.take_marker(self._call_end)
        yield from cursor.skip_space()
        is_last = not (yield from cursor.peek()) and not cursor.is_cut_short
        cursor.at = start
        return is_last

    def _types_of(self, key: str) -> set[str]:
        tables = (each.get("properties") for each in alternatives({"type": "object"} | self._root, self._root))
        schemas = [table[key] for table in tables if isinstance(table, dict) and key in table]
        return {each["type"] for schema in schemas for each in alternatives(schema, self._root)}


def _spellings(marker: str) -> set[str]:
    """With the whitespace before it, which is then no part of the value, and without."""
    return {marker.rstrip() or marker, marker.strip() or marker}


def _as_json(raw: str, types: set[str]) -> str:
    """A raw value is a string unless it reads as another type, and the schema does not insist on a string."""
    written = raw.strip()
    try:
        value = msgspec.json.decode(written)
    except (ValueError, RecursionError):
        try:
            written = json.dumps(value := _python_literal(written), ensure_ascii=False, allow_nan=False)
            written.encode()  # an escape may have made half of a surrogate pair
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return quoted(raw)
    kind = type_of(value)
    kinds = {"integer", "number"} if kind in ("integer", "number") else {kind}
    return written if kind != "string" and ("string" not in types or kinds & types) else quoted(raw)


def _python_literal(text: str) -> Any:
    """Some templates print values as Python does, and their models learn that."""
    if text not in ("True", "False", "None") and not (text.startswith(("[", "{")) and len(text) < _LONGEST_LITERAL):
        raise ValueError("not a literal")
    value = ast.literal_eval(text)
    return list(value) if isinstance(value, tuple) else value
