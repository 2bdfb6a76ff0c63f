"""Runners without a model."""

from workers.engine.paged_cache import PagedCache
from workers.engine.runner import Sampled


def next_token(tokens):
    """Depends on every token before it, and repeats itself often enough for replies to share blocks."""
    return hash(tuple(tokens)) % 3


def expected_reply(prompt, length, stops=()):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + length and (len(tokens) == len(prompt) or tokens[-1] not in stops):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class PagedRunner:
    """Its cache holds each position's whole history, so reading a wrong or stale block cannot go unnoticed."""

    def __init__(self, blocks, block_tokens, yields=lambda: 1):
        self.cache = PagedCache(blocks, block_tokens)
        self.computed_tokens = 0
        self._block_tokens, self._yields, self._memory = block_tokens, yields, {}

    def _slot(self, sequence, position):
        return self.cache.blocks(sequence)[position // self._block_tokens], position % self._block_tokens

    def submit(self, batch):
        for sequence, start, stop, _ in batch:
            self.computed_tokens += stop - start
            for position in range(start, stop):
                self._memory[self._slot(sequence, position)] = sequence.token_ids[: position + 1]
        for sequence, _, stop, _ in batch:
            for position in range(stop):
                assert self._memory[self._slot(sequence, position)] == sequence.token_ids[: position + 1]
        return batch

    def collect(self, batch):
        return [
            Sampled(expected_reply(chunk.sequence.token_ids, self._yields() if chunk.samples else 0)) for chunk in batch
        ]


class PerSequenceRunner:
    """The other kind of cache, as libraries that keep one for each sequence need it."""

    def __init__(self, capacity):
        self.cache, self.capacity, self._held = self, capacity, {}

    @property
    def used(self):
        return sum(sequence.max_length for sequence in self._held)

    def is_prefix_coming(self, sequence):
        return False

    def admit(self, sequence):
        if fits := self.used + sequence.max_length <= self.capacity:
            self._held[sequence] = []
        return fits

    def grow(self, sequence):
        return True

    def commit(self, sequence):
        del self._held[sequence][sequence.computed :]

    def release(self, sequence):
        del self._held[sequence]

    def submit(self, batch):
        for sequence, start, stop, _ in batch:
            self._held[sequence] += sequence.token_ids[start:stop]
        return batch

    def collect(self, batch):
        return [Sampled([next_token(self._held[chunk.sequence])] if chunk.samples else []) for chunk in batch]
