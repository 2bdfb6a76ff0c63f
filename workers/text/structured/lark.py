"""Building a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from muster.common.protocol.generation import CALL_ID
from muster.workers.text.parsing.markers import first_word, is_tag
from muster.workers.text.parsing.schema_types import Schema

ANY = "ANY"

# Else every step would tokenise all the text that the grammar dictates from there on, while other streams wait.
_PREAMBLE = '%llguidance {"no_forcing": true}'
# Free whitespace would let a weak model write it for ever. These also replace any that would loosen the schema.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_CALL_ID = "/[a-zA-Z0-9_]{1,32}/"


class Lark:
    """Collects definitions. Its methods return expressions."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        """`control_ids` has the tokens that stand for no text, so that a grammar must name them by id."""
        self._control_ids = control_ids
        self._names: dict[tuple[str, str], str] = {}
        self._lines = [f"{ANY}: /(?s:.*)/"]
        self._split: dict[str, list[str]] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([_PREAMBLE, f"start: {start}", *self._lines])

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        return self._named("rule", body, options)

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer is greedy, and never steps back."""
        return self._named("TERMINAL", body)

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}")

    def marker(self, marker: str) -> str:
        """Exactly this text, with its control tokens as tokens."""
        return " ".join(map(self._piece, self._pieces(marker)))

    def starts_with_text(self, marker: str) -> bool:
        return bool(self._pieces(marker)) and self._is_text(self._pieces(marker)[0])

    def without(self, body: str, markers: Iterable[str]) -> str:
        """A terminal for the texts of `body` in which the parser would find none of the markers."""
        signs = " | ".join(dict.fromkeys(literal(self._sign(marker)) for marker in markers))
        return self.terminal(f"{body} & ~({ANY} ({signs}) {ANY})") if signs else body

    def until(self, body: str, marker: str, *, is_lazy: bool = False) -> str:
        """A terminal, which must hold no such marker, and then the marker.

        The marker's first text belongs to the same lexeme, or the lexer would take it for more of the body.
        A lazy lexeme ends there at once. A greedy one must first prove that it cannot go on, and for a body of bounded
        length that takes more than the lexer's limit.
        """
        pieces = self._pieces(marker)
        if pieces and self._is_text(pieces[0]):
            body = self.terminal(f"{body} {literal(pieces.pop(0))}")
            body = self.rule(body, "[lazy]") if is_lazy else body
        return " ".join([body, *map(self._piece, pieces)])

    def lead_in(self, body: str, marker: str) -> str:
        """Like `until`, for a marker that free text may lead to: from its sign on, the rest is dictated."""
        head, sign, rest = marker.lstrip().partition(self._sign(marker))
        return f"{self.until(body, head + sign)} {self.marker(rest)}"

    def _sign(self, marker: str) -> str:
        """The start of the marker, long enough not to occur in prose."""
        word = first_word(marker)
        return word if is_tag(word) else marker.strip().partition(CALL_ID)[0] or marker

    def _named(self, kind: str, body: str, options: str = "") -> str:
        if (kind + options, body) not in self._names:
            name = self._names[kind + options, body] = f"{kind}_{len(self._names)}"
            self.define(name + options, body)
        return self._names[kind + options, body]

    def _pieces(self, marker: str) -> list[str]:
        if marker not in self._split:
            tokens = sorted((name for name in self._control_ids if name and name in marker), key=len, reverse=True)
            self._split[marker] = list(
                filter(None, re.split(f"({'|'.join(map(re.escape, [*tokens, CALL_ID]))})", marker))
            )
        return list(self._split[marker])

    def _is_text(self, piece: str) -> bool:
        return piece != CALL_ID and piece not in self._control_ids

    def _piece(self, piece: str) -> str:
        if piece in self._control_ids:
            return f"<[{self._control_ids[piece]}]>"
        return _CALL_ID if piece == CALL_ID else literal(piece)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
