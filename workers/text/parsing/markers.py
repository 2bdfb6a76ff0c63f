"""Markers: the fixed texts with which a model opens and closes its reasoning, its calls and their arguments.

Models stray from their template's whitespace, so a marker is compared word by word.
"""

import re
from functools import lru_cache

from muster.common.protocol.generation import CallFormat

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf'\s+|{_TAG}|<?[^\s<>\[\]{{}}(),"\0]+|.', re.DOTALL)
_TAG_START = re.compile(rf"{_TAG}|<[^<>\s]")


def pieces(text: str) -> list[str]:
    """The text cut into tags, words, runs of whitespace and single punctuation marks."""
    return _PIECE.findall(text)


@lru_cache(1024)
def words(marker: str) -> tuple[str, ...]:
    return tuple(piece for piece in pieces(marker) if not piece.isspace())


def first_word(marker: str | None) -> str:
    return next(iter(words(marker or "")), "")


def is_tag(word: str) -> bool:
    """Whether the word is markup such as `<tool_call>`, `<function=` or `[ARGS]`, which prose hardly ever holds."""
    return _TAG_START.match(word) is not None


def inner_opening(format: CallFormat) -> str:
    """The opening of an XML call without its outer tag, which models often leave out. Empty for any other format."""
    inner = format.opening.lstrip().removeprefix(outer := first_word(format.opening)).lstrip()
    return inner if format.pairs and is_tag(outer) and is_tag(first_word(inner)) else ""
