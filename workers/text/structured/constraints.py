"""Grammars, compiled by llguidance for one vocabulary, and followed token by token."""

import re
import threading
from collections.abc import Collection
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from muster.common.errors import RequestError
from muster.common.protocol.generation import Sampling
from muster.workers.text.structured.grammar import Grammar, demands_of, grammar_of
from muster.workers.text.tokenizer.detokenizer import TokenBytes

_LIMITS = LLParserLimits(verbose_errors=False)
_REMEMBERED = 32


class GrammarConstraint:
    """A grammar, as far as one reply has come in it. The engine's thread alone advances it."""

    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self.failure: RequestError | None = None  # once set, its tokens are worthless
        self._matcher = matcher
        self._param = param

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._note_failure()
        return mask

    def advance(self, token_id: int) -> bool:
        self._matcher.consume_token(token_id)
        self._note_failure()
        return self._matcher.is_stopped()

    def _note_failure(self) -> None:
        if self._matcher.is_error():
            message = f"The reply cannot be held to `{self._param}`: {_cause(self._matcher)}. Simplify it."
            self.failure = RequestError.invalid(self._param, message, "invalid_schema")


class Constraints:
    """Compiling lets other threads run, and may take a second: use one."""

    def __init__(self, token_bytes: TokenBytes, size: int, end_tokens: Collection[int]) -> None:
        self._token_bytes = token_bytes
        self._size = size
        self._ends = sorted(id for id in end_tokens if id < size)
        self._control_ids = token_bytes.control_ids
        self._vocabulary: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self._compiled = lru_cache(_REMEMBERED)(self._compile)
        self._copying = threading.Lock()  # a matcher may be in one thread's hands at a time

    def check(self, sampling: Sampling) -> Grammar:
        """Refuses a request whose grammar does not compile, and names the schema or the pattern at fault."""
        try:
            grammar = grammar_of(sampling, self._control_ids)
            if (fault := self._compiled(grammar.lark)[1]) is None:
                return grammar
        except (TypeError, AttributeError, RecursionError):  # from a keyword whose value is of the wrong kind
            fault = "a keyword has a value of the wrong kind"
        demands = list(demands_of(sampling))
        faults = ((param, what, own) for param, what, alone in demands if (own := self._compile(alone)[1]))
        param, what, cause = next(faults, (demands[-1][0], f"What `{demands[-1][0]}` asks for", fault))
        raise RequestError.invalid(param, f"{what} is not valid, or not supported: {cause}.", "invalid_schema")

    def after(self, token_ids: list[int], sampling: Sampling) -> GrammarConstraint:
        """The constraint for a reply that has come so far."""
        fresh, _ = self._compiled(grammar_of(sampling, self._control_ids).lark)
        with self._copying:
            matcher = fresh.deep_copy()
        if token_ids:
            matcher.consume_tokens(token_ids)
        return GrammarConstraint(matcher, next(demands_of(sampling))[0])

    def _compile(self, grammar: str) -> tuple[LLMatcher, str | None]:
        matcher = LLMatcher(self._indexed_vocabulary(), grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now
        return matcher, _cause(matcher) if matcher.is_error() else None

    def _indexed_vocabulary(self) -> LLTokenizer:
        """It is made for the first grammar: a large one would add a second to every start, and many need none."""
        with self._indexing:
            if self._vocabulary is None:
                tokens = TokenizerWrapper(_Vocabulary(self._token_bytes, self._size, self._ends))
                self._vocabulary = LLTokenizer(tokens, None, self._ends or None)
            return self._vocabulary


class _Vocabulary:
    """The model's vocabulary, as llguidance wants one. It sees each token as the very bytes that the caller gets."""

    bos_token_id = None

    def __init__(self, token_bytes: TokenBytes, size: int, ends: list[int]) -> None:
        self.eos_token_id = ends[0] if ends else size  # one more, which no model can choose
        texts = [b"" if id in ends else token_bytes[id] for id in range(size)] + [b""]
        self.special_token_ids = [id for id, text in enumerate(texts) if not text]
        self.tokens = [text or b"\xff<[%d]>" % id for id, text in enumerate(texts)]

    def __call__(self, text: object) -> list[int]:
        """Returns no tokens. llguidance would tokenise the text that a grammar dictates; ours leave it to the model."""
        return []


def _cause(matcher: LLMatcher) -> str:
    """llguidance's error, without the grammar that it quotes or its advice on options that callers lack."""
    error = matcher.get_error().replace("NoExtensionBias", "nothing can satisfy it").removesuffix("<non-verbose/>")
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \|(?s:.*)|\. Enable '.*", "", error)
    return " ".join(error.split())[:300].rstrip(".")
