from dataclasses import dataclass, field
from itertools import count

from common.generation import FinishReason, Sampling

_arrivals = count()


@dataclass(eq=False, kw_only=True)
class Sequence:
    """One choice in the engine. Once added, it belongs to the engine's thread."""

    token_ids: list[int]  # the prompt, then what has been generated, here or on another worker
    prompt_length: int
    max_length: int  # of both together; it must fit the cache
    sampling: Sampling  # resolved: every default filled in, and the model's end tokens among the stops
    choice: int = 0
    top_logprobs: int | None = None  # how many alternatives to score beside each token; None scores nothing
    computed: int = 0  # leading tokens whose keys and values are in the cache, or on their way
    cached_tokens: int | None = None  # of the prompt, found in the cache when it first ran
    arrival: int = field(default_factory=lambda: next(_arrivals))

    @property
    def uncomputed(self) -> int:
        return len(self.token_ids) - self.computed

    def append(self, token_id: int) -> FinishReason | None:
        self.token_ids.append(token_id)
        if token_id in self.sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self.max_length else None
