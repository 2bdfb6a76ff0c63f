"""What the engine asks of a device. Tensors, logits included, stay behind this interface."""

from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from workers.engine.cache import Cache
from workers.engine.sequence import Logprobs, Sequence

Handle = TypeVar("Handle")


@dataclass(frozen=True, eq=False)
class Chunk:
    """The tokens `start:stop` of a sequence, to be computed in one step."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # whether it reaches the sequence's end, so that a token follows

    @property
    def scored(self) -> range:
        """Its positions whose logits score the prompt."""
        wanted = self.sequence.unscored
        return range(max(self.start, wanted.start), min(self.stop, wanted.stop))


Batch = list[Chunk]


@dataclass(frozen=True)
class Sampled:
    """A chunk's new tokens: none for part of a prompt, usually one, several when a runner speculates.

    All but the last of them must have their keys and values in the cache.
    """

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # for each token, if the sequence asked
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # for each of the chunk's `scored`
    fault: str | None = None  # why this sequence cannot go on; the rest of the batch is unharmed


class OutOfMemoryError(Exception):
    """From `submit` or `collect`: every step that has not been collected is void, and the runner can go on."""


class Runner(Protocol[Handle]):
    """Built and called on the engine's thread alone."""

    @property
    def cache(self) -> Cache: ...

    @property
    def lookahead(self) -> int:
        """How many guessed tokens it may write beyond a chunk that samples, short of `max_length`."""

    @property
    def overlaps(self) -> bool:
        """Whether it is given each step before the last is collected. A chunk may then be that one's token."""

    def submit(self, batch: Batch) -> Handle:
        """Starts a step. A device that works by itself returns before it has finished.

        A chunk replaces whatever its sequence had in the cache from `start` on.
        """

    def collect(self, handle: Handle) -> list[Sampled]:
        """Waits for the step, and answers each of its chunks, in order."""
