"""A sequence: one choice of one request, as the engine holds it."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol

from muster.common.protocol.generation import FinishReason, Sampling

_arrivals = count()


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]


@dataclass(frozen=True, eq=False)
class Media:
    """A prompt's images. Its ids hold only placeholders for them, so a cache must compare `key` as well."""

    key: bytes
    end: int  # the tokens before this include every placeholder, and are computed in one pass
    inputs: Any  # in the runner's own form


class Constraint(Protocol):
    """The state of a grammar for one sequence."""

    def allowed(self) -> bytes:
        """A bit for each token id, lowest first, set if that token may come next."""

    def advance(self, token_id: int) -> bool:
        """True once nothing more can follow."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    """One choice in the engine. Once added, it belongs to the engine's thread."""

    token_ids: list[int]  # the prompt, then what has been generated, here or on another worker
    prompt_length: int
    max_length: int  # of both together; it must fit the cache
    sampling: Sampling  # resolved: every default filled in, and the model's end tokens among the stops
    choice: int = 0
    turn_start: int = 0  # as in `Tokens`
    media: Media | None = None
    constraint: Constraint | None = None
    # Of the prompt from its second token on, complete before a token is sampled. None leaves it unscored.
    prompt_logprobs: list[Logprobs] | None = None
    computed: int = 0  # leading tokens whose keys and values are in the cache, or on their way
    awaited: int = 0  # tokens that the device is sampling, and will go on from by itself
    cached_tokens: int | None = None  # of the prompt, found in the cache when it first ran
    block_hashes: list[bytes] = field(default_factory=list)  # the paged cache's, each covering all tokens before it
    arrival: int = field(default_factory=lambda: next(_arrivals))

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) + self.awaited - self.computed

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt's next token."""
        return range(0) if self.prompt_logprobs is None else range(len(self.prompt_logprobs), self.prompt_length - 1)

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from a cache, which holds no logits."""
        return self.unscored.start if self.unscored else len(self.token_ids) - 1

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.sampling.stop_token_ids or (self.constraint and self.constraint.advance(token_id)):
            return "stop"
        return "length" if len(self.token_ids) >= self.max_length else None
