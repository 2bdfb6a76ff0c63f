"""The grammar of a call's arguments in key-value pairs, for models that write no JSON there."""

import copy
import json
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from llguidance import regex_to_lark

from muster.common.protocol.generation import PairFormat
from muster.workers.text.parsing.schema_types import Schema, alternatives
from muster.workers.text.structured.lark import ANY, Lark, either, literal
from muster.workers.text.structured.patterns import FORMAT_PATTERNS, whole_match
from muster.workers.text.structured.schemas import subschemas

_PYTHON_WORDS = {True: "True", False: "False", None: "None"}
_KEY = r"/[\w.\-]{1,128}/"
_IMPOSSIBLE = {"type": "null", "enum": []}


class PairGrammar:
    """One tool's grammar. llguidance enforces every JSON value; the strings and brackets of other kinds are here."""

    def __init__(self, lark: Lark, format: PairFormat, root: Schema, name: str) -> None:
        """`name` is a prefix for rules that nothing else in the grammar has."""
        self.relaxed: set[str] = set()
        self._lark = lark
        self._format = format
        self._root = root
        self._new_names = (f"{name}_{number}" for number in count())
        self._literals: dict[str, str] = {}  # rules by schema, which may be recursive

    def arguments(self) -> str:
        format = self._format
        objects = [option for option in self._options(self._root) if option["type"] == "object"]
        members = [self._members(each, format.key_start, format.separator, self._after_key) for each in objects]
        return either(members or [self._lark.json(_IMPOSSIBLE)])

    def _options(self, schema: Any) -> list[Schema]:
        if isinstance(schema, dict):  # these are merged, or taken as `anyOf`, which is nearly always the same
            self.relaxed |= {key for key in ("allOf", "oneOf") if len(schema.get(key, ())) > 1}
        return alternatives(schema, self._root)

    def _members(self, schema: Schema, key_start: str, separator: str, after_key: Callable[[Any], str]) -> str:
        """The listed properties in order, the optional ones perhaps left out, and then any others."""
        lark, required = self._lark, schema.get("required", [])
        self.relaxed |= schema.keys() & {"minProperties", "maxProperties", "patternProperties", "enum"}
        others = schema.get("additionalProperties", True)
        if schema.get("patternProperties"):
            others = {"anyOf": list(schema["patternProperties"].values())}
        properties = schema.get("properties", {})
        properties = properties | {key: others for key in required if key not in properties}
        keys = [key for key in properties if key in required or self._options(properties[key])]
        keys = sorted(keys, key=str.lower) if self._format.is_sorted else keys
        gap = lark.marker(separator)
        first = rest = '""'  # what may come from this key on: before any pair, and after one
        if others is not False:
            free_key = lark.terminal(f"{_KEY} & ~{either(map(literal, properties))}" if properties else _KEY)
            pair = lark.rule(f"{lark.marker(key_start)} {free_key} {after_key(others)}")
            rest = lark.rule(f"({gap} {pair})*")
            first = lark.rule(f"({pair} {rest})?")
        for key in reversed(keys):
            pair = lark.rule(f"{lark.marker(key_start)} {literal(key)} {after_key(properties[key])}")
            if key in required:
                first, rest = lark.rule(f"{pair} {rest}"), lark.rule(f"{gap} {pair} {rest}")
            else:
                first, rest = lark.rule(f"{pair} {rest} | {first}"), lark.rule(f"({gap} {pair})? {rest}")
        return first

    def _after_key(self, schema: Any) -> str:
        lark, format = self._lark, self._format
        key_end, value_end = lark.marker(format.key_end), lark.marker(format.value_end)
        if len(format.quote) > 1:
            return f"{key_end} {self._literal(schema)} {value_end}"
        options = self._options(schema)
        strings = [] if format.quote else [option for option in options if option["type"] == "string"]
        ways = [f"{key_end} {self._raw_string(option, format.value_end)}" for option in strings]
        others = [option for option in options if option not in strings]
        is_any_text = any(not _string_limits(option) for option in strings) and not format.typed_key_end
        if (others and not is_any_text) or not ways:
            ways.append(f"{lark.marker(format.typed_key_end or format.key_end)} {self._json(others)} {value_end}")
        return either(ways)

    def _json(self, options: list[Schema]) -> str:
        """The rule for a JSON value.

        It also takes Python's words for true, false and null, which some templates teach.
        """
        schema: Schema = copy.deepcopy({"anyOf": options} if options else _IMPOSSIBLE)
        if any("$ref" in node for node in subschemas(schema)):
            schema["$defs"] = {"root": copy.deepcopy(self._root)}
            for node in subschemas(schema):
                if isinstance(node.get("$ref"), str):
                    node["$ref"] = node["$ref"].replace("#", "#/$defs/root", 1)
        return either([self._lark.json(schema), *map(literal, _python_words(options))])

    def _raw_string(self, schema: Schema, end: str) -> str:
        lark = self._lark
        if "enum" in schema:
            return lark.until(lark.terminal(" | ".join(map(literal, schema["enum"]))), end)
        body = " & ".join(f"/{regex_to_lark(regex, 'dw')}/" for regex in self._string_patterns(schema))
        return lark.until(lark.without(body or ANY, [end]), end, is_lazy=True)

    def _string_patterns(self, schema: Schema) -> Iterator[str]:
        limits = _string_limits(schema)
        if limits & {"minLength", "maxLength"}:
            yield f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"
        for keyword, regex_of in (("pattern", whole_match), ("format", FORMAT_PATTERNS.get)):
            if keyword in limits and (regex := regex_of(schema[keyword])):
                yield regex
            elif keyword in limits:
                self.relaxed.add(keyword)

    def _literal(self, schema: Any) -> str:
        """A value whose strings stand between a token of the model's own, and whose keys have no quotes."""
        if (text := json.dumps(schema)) not in self._literals:
            name = self._literals[text] = next(self._new_names)
            options = self._options(schema)
            self._lark.define(name, " | ".join(map(self._typed_literal, options)) or self._lark.json(_IMPOSSIBLE))
        return self._literals[text]

    def _typed_literal(self, schema: Schema) -> str:
        match schema["type"]:
            case "string":
                return f"{self._lark.marker(self._format.quote)} {self._raw_string(schema, self._format.quote)}"
            case "object":
                members = self._members(schema, "", ",", lambda value: f'":" {self._literal(value)}')
                return f'"{{" {members} "}}"'
            case "array":
                return f'"[" {self._items(schema)} "]"'
        return self._json([schema])

    def _items(self, schema: Schema) -> str:
        self.relaxed |= schema.keys() & {"enum"}
        leading, others = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(others, list):  # a tuple, as draft 7 has it
            leading, others = others, schema.get("additionalItems", True)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if others is False:
            most = len(leading) if most is None else min(most, len(leading))
        if most == 0:
            return ""
        leading = leading[:most] or [others]
        more = "" if most is None else most - len(leading)
        rest = f'("," {self._literal(others)}){{{max(0, least - len(leading))},{more}}}' if more != 0 else ""
        for index, item in reversed(list(enumerate(leading))):
            comma = '","' if index else ""
            rest = self._lark.rule(f"({comma} {self._literal(item)} {rest}){'?' if index >= least else ''}")
        return rest


def _string_limits(schema: Schema) -> set[str]:
    return schema.keys() & {"enum", "minLength", "maxLength", "pattern", "format"}


def _python_words(options: list[Schema]) -> list[str]:
    values = {"boolean": [True, False], "null": [None]}
    scalars = (option for option in options if option["type"] in values)
    return [_PYTHON_WORDS[value] for option in scalars for value in option.get("enum", values[option["type"]])]
