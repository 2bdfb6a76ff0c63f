"""What the reference is asked, and what it answers."""

from bisect import bisect_right
from collections.abc import Callable

from msgspec import Struct

from muster.cli.verify import prompts

REPLY_TOKENS = 16
COMPARED = 5  # of the likeliest tokens at each position
LISTED = 20  # by the reference, so that it also has those that a worker ranks a little differently


class ReferenceRequest(Struct, frozen=True):
    model_path: str
    revision: str | None
    trust_remote_code: bool
    long_prompts: list[int]  # in tokens: one for each length that some worker takes
    as_chats: bool  # too, for a worker that takes no text prompt
    as_texts: bool  # some worker takes a text prompt, and no token ids
    is_exact: bool  # some worker takes token ids, and computes in float32
    result_file: str


class Position(Struct, array_like=True):
    """The reference's view of one token of a prompt or a reply."""

    token_id: int
    logprobs: dict[int, float]  # of the likeliest tokens; empty at a position that the reference has not scored
    is_tied: bool = False  # two experts tie here within rounding, so a sound worker may route the token otherwise


class Case(Struct):
    name: str
    text: str
    ids: list[int]
    is_chat: bool = False  # the text is a user's message
    is_untied: bool = False  # `ids` lack the text's tokens at which experts tie
    positions: list[Position] = []  # from the prompt's second token to the end of the greedy reply
    vector: list[float] = []  # an embedding, or one score


class Reference(Struct):
    cases: list[Case]  # the fixed ones, then one for each of `long_prompts`
    spellings: dict[int, bytes] = {}  # of the tokens in the replies' positions
    end_tokens: list[int] = []
    gguf_formats: set[str] = set()  # of its tensors, if it is a GGUF file


class Written(Struct, tag=True):
    """The `Reference` is in the order's result file."""


def cases_for(order: ReferenceRequest, ids_of: Callable[[str], list[int]], context: int | None) -> list[Case]:
    """`context` is the most that the model itself takes: an attached server may not have said."""
    lengths = [min(tokens, context or tokens) for tokens in order.long_prompts]
    texts = [
        ("short", prompts.SHORT),
        ("scripts", prompts.SCRIPTS),
        *(("long", _long_text(n, ids_of)) for n in lengths),
    ]
    return [case for name, text in texts if len((case := Case(name, text, ids_of(text))).ids) <= max(lengths)]


def _long_text(tokens: int, ids_of: Callable[[str], list[int]]) -> str:
    words = prompts.long_text(sentences=tokens // 8 + 1).split()
    fitting = bisect_right(range(1, len(words) + 1), tokens, key=lambda count: len(ids_of(" ".join(words[:count]))))
    return " ".join(words[: max(fitting, 1)])
