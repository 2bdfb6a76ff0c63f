"""Continuous batching: which tokens of which sequences the next step computes."""

from bisect import insort
from operator import attrgetter
from typing import NamedTuple

from common.generation import FinishReason
from workers.engine.cache import Cache
from workers.engine.runner import Batch, Chunk, Logprobs, Sampled
from workers.engine.sequence import Sequence

_by_arrival = attrgetter("arrival")


class Advance(NamedTuple):
    """What one step did for one sequence."""

    sequence: Sequence
    token_ids: list[int]
    logprobs: list[Logprobs]
    finish_reason: FinishReason | None
    fault: str | None


class Scheduler:
    """Both lists are kept oldest first. Room is taken only from the youngest, so the oldest always advances."""

    def __init__(self, cache: Cache) -> None:
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._cache = cache

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    @property
    def is_decoding(self) -> bool:
        return any(sequence.uncomputed == 1 for sequence in self.running)

    def add(self, sequence: Sequence) -> None:
        if not 0 < len(sequence.token_ids) < sequence.max_length <= self._cache.capacity:
            raise ValueError("the sequence is empty, complete, or too long for the cache")
        insort(self.waiting, sequence, key=_by_arrival)

    def remove(self, sequence: Sequence) -> None:
        """Does nothing for one that has already finished."""
        if sequence in self.running:
            self.running.remove(sequence)
            self._cache.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, prefill_budget: int) -> Batch:
        """The next token of every decoding sequence, and up to `prefill_budget` tokens of prompts."""
        self._grow_or_preempt()
        self._admit()
        shares = {sequence: 1 for sequence in self.running if sequence.uncomputed == 1}
        shares |= _share_out([sequence for sequence in self.running if sequence.uncomputed > 1], prefill_budget)
        return [
            Chunk(sequence, sequence.computed, sequence.computed + share, samples=share == sequence.uncomputed)
            for sequence, share in shares.items()
        ]

    def record(self, batch: Batch, results: list[Sampled]) -> list[Advance]:
        advances = []
        for chunk, result in zip(batch, results, strict=True):
            sequence, reason, kept = chunk.sequence, None, 0
            while kept < len(result.token_ids) and reason is None:
                reason = sequence.append(result.token_ids[kept])
                kept += 1
            if not result.fault:
                # Rolls back a last position that yielded no token, so that it is computed again.
                sequence.computed = min(chunk.stop, len(sequence.token_ids) - 1)
                self._cache.commit(sequence)
            if reason or result.fault:
                self.remove(sequence)
            if kept or result.fault:
                advances.append(
                    Advance(sequence, result.token_ids[:kept], result.logprobs[:kept], reason, result.fault)
                )
        return advances

    def _grow_or_preempt(self) -> None:
        index = 0
        while index < len(self.running):
            if self._cache.grow(self.running[index]):
                index += 1
                continue
            youngest = self.running[-1]
            self.remove(youngest)
            youngest.computed = 0
            insort(self.waiting, youngest, key=_by_arrival)
            self.preemptions += 1

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if self._cache.is_prefix_coming(sequence):
                continue
            if not self._cache.admit(sequence):
                return  # no smaller one may overtake, or a large one could wait for ever
            if sequence.cached_tokens is None:
                sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_by_arrival)


def _share_out(prefilling: list[Sequence], budget: int) -> dict[Sequence, int]:
    """Oldest first, but half the budget may go to short prompts that would otherwise wait out a long one."""
    shares: dict[Sequence, int] = {}
    if prefilling and prefilling[0].uncomputed > budget:
        express = budget // 2
        for sequence in prefilling[1:]:
            if express and 2 * sequence.uncomputed < prefilling[0].uncomputed:
                shares[sequence] = min(sequence.uncomputed, express)
                express -= shares[sequence]
        budget -= sum(shares.values())
    for sequence in prefilling:
        if budget and sequence not in shares:
            shares[sequence] = min(sequence.uncomputed, budget)
            budget -= shares[sequence]
    return shares
