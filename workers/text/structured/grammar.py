"""What a request demands of its reply, as one grammar: reasoning, then an answer or calls in the model's own format."""

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from llguidance import regex_to_lark

from muster.common import limits
from muster.common.errors import RequestError
from muster.common.protocol.generation import CALL_ID, CallFormat, JsonFormat, OutputFormat, Pattern, Sampling, Tool
from muster.workers.text.parsing.literals import quoted
from muster.workers.text.parsing.markers import first_word, inner_opening, is_tag
from muster.workers.text.structured.lark import ANY, Lark, either, literal
from muster.workers.text.structured.pairs import PairGrammar
from muster.workers.text.structured.schemas import Enforceable, enforceable

ANY_OBJECT = '{"type": "object"}'

_NO_ARGUMENTS = '{"properties": {}}'
_SAY_NOTHING = {"type", "properties", "title", "description", "$schema"}


class Grammar(NamedTuple):
    lark: str
    relaxed: frozenset[str]  # the keywords of its schemas that it does not enforce
    is_rewritten: bool  # a schema needed changes that a worker of release 0.1 does not make


def grammar_of(sampling: Sampling, control_ids: Mapping[str, int]) -> Grammar:
    return _Writer(sampling.markup or OutputFormat(), control_ids).grammar(sampling.json_format or sampling.pattern)


def demands_of(sampling: Sampling) -> Iterator[tuple[str, str, str]]:
    """Each demand that the caller wrote, to find the one at fault: its field, what it is, and a grammar of it alone."""
    format = sampling.markup or OutputFormat()
    if sampling.json_format:
        yield "response_format", "The schema in `response_format`", _alone(sampling.json_format)
    if sampling.pattern:
        yield "structured_outputs", "The pattern in `structured_outputs`", _alone(sampling.pattern)
    for tool in _callable(format):
        yield "tools", f"The schema of {tool.name[:80]!r} in `tools`", _alone(JsonFormat(_held_schema(tool, format)))


def _alone(wanted: JsonFormat | Pattern) -> str:
    return _Writer(OutputFormat(), {}).grammar(wanted).lark


class _Writer:
    def __init__(self, format: OutputFormat, control_ids: Mapping[str, int]) -> None:
        self._format = format
        self._lark = Lark(control_ids)
        self._relaxed: set[str] = set()
        self._is_rewritten = False
        self._pair_grammars = 0
        self._after_heads: dict[CallFormat, str] = {}

    def grammar(self, wanted: JsonFormat | Pattern | None) -> Grammar:
        tools, formats = self._format.tools, self._format.calls or ()
        if tools is None:
            replies = [self._answer(wanted)] if wanted else [ANY]
        elif tools.choice == "required":
            replies = [self._calls(format, may_be_bare=True) for format in formats]
        elif wanted:  # a bare call could not be told from an answer
            tagged = [format for format in formats if is_tag(first_word(format.opening))]
            replies = [*map(self._calls, tagged or formats), self._answer(wanted)]
        else:
            replies = list(self._text_or_calls(formats))
        start = f"{self._reasoning(is_exact=isinstance(wanted, Pattern))} {either(replies)}"
        return Grammar(self._lark.grammar(start), frozenset(self._relaxed), self._is_rewritten)

    def _reasoning(self, *, is_exact: bool) -> str:
        """The parser takes up to two newlines after it. A pattern may begin with its own, so it gets just two."""
        lark = self._lark
        if not (tags := self._format.reasoning_tags):
            return ""
        gap = r'"\n\n"' if is_exact else r'("\n" "\n"?)?'
        rest = f"{lark.until(lark.without(ANY, tags[1:]), tags[1])} {gap}"
        if self._format.opens_in_reasoning:
            return rest
        opening = lark.marker(tags[0])
        if opening == literal(tags[0]):
            opening = lark.rule(opening, "[lazy]")  # so that it wins over free text
        return f"({opening} {rest})?"

    def _answer(self, wanted: JsonFormat | Pattern) -> str:
        lark = self._lark
        if isinstance(wanted, JsonFormat):
            answer = lark.json(self._enforceable(_bounded(wanted.schema or ANY_OBJECT, "response_format")).schema)
        elif wanted.regex is None:  # as one lexeme: the parser could not follow thousands at once
            answer = lark.terminal(" | ".join(map(literal, wanted.choices)))
        else:
            answer = f"/(?:{regex_to_lark(wanted.regex, 'dw')})/"
        return f"({lark.marker(self._format.text_tags[0])})? {answer}" if self._format.text_tags else answer

    def _text_or_calls(self, formats: tuple[CallFormat, ...]) -> Iterator[str]:
        """Free text, in which nothing that the parser would take for a call can begin unless it is a valid one."""
        lark, tags = self._lark, self._format.text_tags
        openings = [(format.opening + _head(format), format) for format in formats]
        openings += [(inner, format) for format in formats if (inner := inner_opening(format))]
        text = lark.without(ANY, (marker for marker, _ in openings))
        for format in formats:
            if format.is_bare:
                names = [tool.name + format.infix[:1] for tool in _callable(self._format)]
                text = lark.terminal(
                    rf"{text} & ~(/\s*/ {either(map(literal, ['{'] if format.keys else names))} {ANY})"
                )
                yield f"{lark.marker(_head(format))} {self._after_head(format)}"
        # Tags that are plain text are a part of free text anyway.
        opening = f"({lark.marker(tags[0])})?" if tags and not lark.starts_with_text(tags[0]) else ""
        closing = f"({lark.marker(tags[1])})?" if len(tags) == 2 and not lark.starts_with_text(tags[1]) else ""
        yield f"{opening} {text} {closing}"
        for marker, format in openings:
            yield f"{opening} {lark.lead_in(text, marker)} {self._after_head(format)}"

    def _calls(self, format: CallFormat, *, may_be_bare: bool = False) -> str:
        lark, opening = self._lark, format.opening.lstrip()
        space = f"{literal(format.opening.removesuffix(opening))}?" if opening != format.opening else ""
        optional = "?" if may_be_bare and format.is_bare else ""
        return f"{space} ({lark.marker(opening)}){optional} {lark.marker(_head(format))} {self._after_head(format)}"

    def _after_head(self, format: CallFormat) -> str:
        """The rule from the first call's name to the end of the last call."""
        lark, tools = self._lark, self._format.tools
        assert tools
        if format in self._after_heads:
            return self._after_heads[format]
        call = lark.rule(" | ".join(self._call(format, tool) for tool in _callable(self._format)))
        is_single = format.between is None or tools.named or tools.parallel is False
        more = "" if is_single else f"({lark.marker(f'{format.between}{_head(format)}')} {call})*"
        return self._after_heads.setdefault(format, lark.rule(f"{call} {more} {lark.marker(format.closing)}"))

    def _call(self, format: CallFormat, tool: Tool) -> str:
        lark, held = self._lark, self._enforceable(_held_schema(tool, self._format))
        schema = held.schema
        if format.keys:
            name = literal(f'{quoted(tool.name)[1:]}, "{format.arguments_key}": ')
            trailing = format.keys[max(map(format.keys.index, (format.name_key, format.arguments_key))) + 1 :]
            ids = " ".join(f"({lark.marker(f', {_id_member(key)}')})?" for key in trailing)
            return f'{name} {lark.json(schema)} {ids} "}}"'
        if format.pairs is None or not held.is_sound:  # as JSON, the compiler says what is wrong with it
            return f"{literal(tool.name)} {lark.marker(format.infix)} {lark.json(schema)}"
        self._pair_grammars += 1
        pairs = PairGrammar(lark, format.pairs, schema, f"pairs_{self._pair_grammars}")
        arguments = pairs.arguments()
        self._relaxed |= pairs.relaxed
        return f"{literal(tool.name)} {lark.marker(format.infix)} {arguments}"

    def _enforceable(self, text: str) -> Enforceable:
        held = enforceable(text)
        self._relaxed |= held.relaxed
        self._is_rewritten |= held.is_rewritten
        return held


def _head(format: CallFormat) -> str:
    """What a call has before its name."""
    if not format.keys:
        return ""
    leading = format.keys[: min(map(format.keys.index, (format.name_key, format.arguments_key)))]
    return "{" + "".join(f"{_id_member(key)}, " for key in leading) + f'"{format.name_key}": "'


def _id_member(key: str) -> str:
    return f'"{key}": "{CALL_ID}"'


def _callable(format: OutputFormat) -> list[Tool]:
    return [tool for tool in format.tools.offered if format.tools.named in (None, tool.name)] if format.tools else []


def _held_schema(tool: Tool, format: OutputFormat) -> str:
    """The schema that the tool's arguments are held to."""
    if not tool.strict and not (format.tools and format.tools.choice == "required"):
        return ANY_OBJECT
    schema = {"type": "object"} | json.loads(_bounded(tool.parameters or _NO_ARGUMENTS, "tools"))
    if schema["type"] != "object":
        message = f"The schema of {tool.name[:80]!r} in `tools` must have the type object, as arguments do."
        raise RequestError.invalid("tools", message, "invalid_schema")
    if schema.get("properties") == {} and not any(schema[key] for key in schema.keys() - _SAY_NOTHING):
        schema["additionalProperties"] = False
    return json.dumps(schema)


def _bounded(schema: str, param: str) -> str:
    if len(schema) > limits.GRAMMAR_BYTES:
        message = f"A schema in `{param}` is over {limits.GRAMMAR_BYTES >> 20} MiB. Shorten it."
        raise RequestError.invalid(param, message)
    return schema
