"""Runners without a model."""

from functools import partial
from itertools import accumulate

import numpy as np

from muster.common.protocol.generation import Choice, Progress, Tokens
from muster.workers.engine.cache.layout import CacheArrays, CacheLayout
from muster.workers.engine.cache.paged import PagedCache
from muster.workers.engine.runner import OutOfMemoryError, Sampled
from muster.workers.models.forward_batch import build_forward_batch


def next_token(tokens):
    """Depends on every token before it, and repeats itself often enough for replies to share blocks."""
    return hash(tuple(tokens)) % 3


def expected_reply(prompt, length, stops=()):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + length and (len(tokens) == len(prompt) or tokens[-1] not in stops):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def digests_of(tokens):
    """For each position, a number that depends on every token up to it."""
    return list(accumulate(tokens, lambda digest, token: (31 * digest + token + 1) % 1_000_003, initial=7))[1:]


class PagedRunner:
    """A device that reads only the ForwardBatch. Every pool holds digests of the history, so a wrong block shows.

    A token's hidden state is the id that `model` gives after it.
    """

    overlaps = False

    def __init__(self, blocks, block_size, lookahead=0, model=next_token, **pools):
        layout = CacheLayout(blocks, block_size, **pools)
        self.cache, self.lookahead = PagedCache(layout), lookahead
        self.computed_tokens = self.drafted_tokens = self.steps = 0
        self._layout, self._model = layout, model
        self._tokens, self._digests = np.zeros((2, blocks, block_size), np.int64)
        self._windows = np.zeros((layout.window_blocks, block_size), np.int64)
        self._states = np.zeros(layout.state_slots, np.int64)
        self.cache_arrays = CacheArrays([self._tokens, self._digests], [self._windows], [self._states])

    def submit(self, batch):
        self.steps += 1
        for chunk in batch:
            assert len(chunk.draft_tokens) <= self.lookahead
            self.computed_tokens += chunk.stop - chunk.start
            self.drafted_tokens += len(chunk.draft_tokens)
        forward = build_forward_batch(batch, self.cache)
        return self.sample(batch, self.run_last_layers(forward, self.embed(forward)))

    def collect(self, results):
        return results

    def embed(self, batch):
        return np.zeros((len(batch.token_ids), 1), np.float32)

    def logits(self, hidden):
        return hidden

    def run_last_layers(self, batch, hidden):
        return self.run_layers(batch, hidden)[batch.logits_indices]

    def run_layers(self, batch, hidden):
        written = [*batch.state_slots, *batch.snapshot_slots[batch.snapshot_slots >= 0]]
        read = {source for source, slot in zip(batch.state_sources, batch.state_slots, strict=True) if source != slot}
        assert len(set(written)) == len(written) and not read & set(written)
        assert len(set(batch.slot_mapping)) == len(batch.slot_mapping)
        self._tokens.flat[batch.slot_mapping] = batch.token_ids
        ends = np.cumsum(batch.query_lens)
        chunks = [slice(end - length, end) for end, length in zip(ends, batch.query_lens, strict=True)]
        histories = [self._write(batch, index, rows) for index, rows in enumerate(chunks)]
        for index, (rows, tokens) in enumerate(zip(chunks, histories, strict=True)):
            self._check(batch, index, rows, digests_of(tokens))
            for row in set(batch.logits_indices.tolist()) & set(range(rows.start, rows.stop)):
                hidden[row] = self._model(tokens[: batch.positions[row] + 1])
        return hidden

    def sample(self, batch, logits):
        tokens, results = logits[:, 0].astype(int).tolist(), []
        for chunk in batch:
            del tokens[: len(chunk.scored)]
            results.append(self._verify(tokens[:], chunk.draft_tokens) if chunk.samples else Sampled())
            del tokens[: chunk.samples + len(chunk.draft_tokens)]
        return results

    def _verify(self, tokens, drafts):
        is_accepted = drafts[:1] == tokens[:1]
        return Sampled(tokens[0], sample_next=partial(self._verify, tokens[1:], drafts[1:]) if is_accepted else None)

    def _read(self, pool, tables, batch, index, rows):
        table, stop = tables[batch.block_table_starts[index] :], batch.positions[rows][-1] + 1
        return pool[table[: -(-stop // self._layout.block_size)]].ravel()[:stop].tolist()

    def _write(self, batch, index, rows):
        tokens, start = self._read(self._tokens, batch.block_tables, batch, index, rows), batch.positions[rows.start]
        digests = digests_of(tokens)
        self._digests.flat[batch.slot_mapping[rows]] = digests[start:]
        if self._layout.window:
            self._windows.flat[batch.window_slot_mapping[rows]] = digests[start:]
        if self._layout.state_slots:
            source = batch.state_sources[index]
            assert self._states[source] == digests[start - 1] if start else source == -1
            self._states[batch.state_slots[index]] = digests[-1]
            for slot, digest in zip(batch.snapshot_slots[rows], digests[start:], strict=True):
                if slot >= 0:
                    self._states[slot] = digest
        return tokens

    def _check(self, batch, index, rows, digests):
        assert self._read(self._digests, batch.block_tables, batch, index, rows) == digests
        if window := self._layout.window:
            first = max(0, batch.positions[rows.start] - window + 1)
            assert self._read(self._windows, batch.window_block_tables, batch, index, rows)[first:] == digests[first:]
            assert not self._windows[0].any()


def is_unheld(cache):
    """No block and no state slot has leaked."""
    pools = [cache.pool, *(part.pool for part in (cache.windows, cache.states) if part)]
    return all(pool.available == pool.size for pool in pools)


def run_to_end(stepper, sequences):
    """Their replies."""
    for sequence in sequences:
        stepper.scheduler.add(sequence)
    while not stepper.is_idle:
        assert not any(advance.fault for advance in stepper.step())
    return [sequence.token_ids[sequence.prompt_length :] for sequence in sequences]


class PerSequenceRunner:
    """The other kind of cache, as libraries that keep one for each sequence need it."""

    lookahead, overlaps, rewinds = 0, False, True

    def __init__(self, capacity):
        self.cache, self.capacity, self._held = self, capacity, {}

    @property
    def used(self):
        return sum(sequence.max_length for sequence in self._held)

    def is_prefix_coming(self, sequence):
        return False

    def admit(self, sequence, room):
        if fits := self.used + sequence.max_length <= self.capacity:
            self._held[sequence] = []
        return fits

    def grow(self, sequence, room):
        return True

    def reserve(self, sequence, stop):
        return stop

    def commit(self, sequence, tokens):
        pass

    def release(self, sequence):
        del self._held[sequence]

    def submit(self, batch):
        for chunk in batch:
            self._held[chunk.sequence][chunk.start :] = chunk.sequence.token_ids[chunk.start : chunk.stop]
        return [Sampled(next_token(self._held[chunk.sequence]) if chunk.samples else None) for chunk in batch]

    def collect(self, results):
        return results


def choice_of(sampling, progress=None):
    return Choice("request", "m", Tokens([1]), sampling, 0, progress or Progress())


class OverlappingRunner:
    """As a GPU's: it goes on from its own last tokens, and runs out of memory whenever `fails()`."""

    lookahead, overlaps = 0, True

    def __init__(self, blocks, block_size, fails=lambda: False):
        self.cache, self._fails, self._memory, self._drawn = PagedCache(CacheLayout(blocks, block_size)), fails, {}, {}

    def submit(self, batch):
        last, self._drawn = self._drawn, {}
        self._check_memory()
        for chunk in batch:
            sequence, blocks = chunk.sequence, self.cache.block_table(chunk.sequence)
            slots = [(block, place) for block in blocks for place in range(self.cache.block_size)]
            tokens = sequence.token_ids[: chunk.stop] + [last.get(sequence)] * (chunk.stop - len(sequence.token_ids))
            self._memory |= {slots[at]: tokens[: at + 1] for at in range(chunk.start, chunk.stop)}
            assert all(self._memory[slots[at]] == tokens[: at + 1] for at in range(chunk.stop)) and None not in tokens
            self._drawn |= {sequence: next_token(tokens)} if chunk.samples else {}
        return [Sampled(self._drawn.get(chunk.sequence)) for chunk in batch]

    def collect(self, results):
        self._check_memory()
        return results

    def _check_memory(self):
        if self._fails():
            self._drawn = {}
            raise OutOfMemoryError
