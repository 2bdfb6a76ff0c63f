"""The engine's runner on a GPU. A step is queued while the last one runs, and takes its tokens on the device.

A step's sampling is queued only with the next step. By then the host has every earlier token, so it can work out
grammar masks and penalties while the GPU computes the logits that they are for.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from muster.workers.backends.cuda.context import Array, CudaContext
from muster.workers.backends.cuda.model import CudaModel
from muster.workers.backends.cuda.sampler import Sampler, scored
from muster.workers.backends.sampling import NOT_FINITE
from muster.workers.engine.cache.layout import CacheLayout
from muster.workers.engine.cache.paged import PagedCache
from muster.workers.engine.runner import Batch, OutOfMemoryError, Sampled
from muster.workers.engine.sequence import Logprobs, Sequence
from muster.workers.hardware import is_out_of_memory
from muster.workers.models.forward_batch import ForwardBatch, build_forward_batch
from muster.workers.parallel.tensor.group import Group, GroupLostError


@dataclass(eq=False)
class InFlightStep:
    batch: Batch
    scored: list[range]  # of each chunk, as they were when it was submitted
    logits: torch.Tensor | None  # until sampling is queued
    # One array: each sampled token and whether its logits were finite, then the rows of log probabilities.
    results: Callable[[], Array] | None = None
    alternatives: int = 0

    @property
    def sampled(self) -> list[Sequence]:
        return [chunk.sequence for chunk in self.batch if chunk.samples]


class CudaRunner:
    lookahead = 0
    overlaps = True

    def __init__(self, model: CudaModel, gpu: CudaContext, group: Group) -> None:
        self.model = model
        self.run_layers, self.run_last_layers = model.run_layers, model.run_last_layers
        self._gpu = gpu
        self._group = group
        self._sampler = Sampler(gpu, model.spec.vocab_size)
        self._last: InFlightStep | None = None

    def allocate(self, blocks: int) -> None:
        self.model.allocate(blocks)
        self.cache = PagedCache(CacheLayout(blocks))

    def compute(self, forward_batch: ForwardBatch) -> torch.Tensor:
        try:
            return self.model.logits(forward_batch)
        except RuntimeError as error:
            if is_out_of_memory(error) and self._group.size > 1:  # the others are in the middle of the step
                raise GroupLostError("A rank ran out of GPU memory. Lower --gpu-memory-utilization.") from None
            raise

    def profile_run(self, batch: Batch) -> None:
        """A step whose results are dropped. Every rank runs the same one, so no batch is broadcast."""
        forward_batch, spec = build_forward_batch(batch, self.cache), self.model.spec
        if spec.head:
            logits = self.model.logits(forward_batch)
            self._queue_sampling(InFlightStep(batch, [chunk.scored for chunk in batch], logits))
        else:
            self.run_layers(forward_batch, np.zeros((len(forward_batch.token_ids), spec.state_width), np.float32))

    def submit(self, batch: Batch) -> InFlightStep:
        with self._recovering_from_oom():
            if self._last:
                self._queue_sampling(self._last)
            forward_batch = build_forward_batch(batch, self.cache, self._last.sampled if self._last else ())
            self._group.broadcast_batch(forward_batch)
            self._last = InFlightStep(batch, [chunk.scored for chunk in batch], self.compute(forward_batch))
            return self._last

    def collect(self, handle: InFlightStep) -> list[Sampled]:
        with self._recovering_from_oom():
            self._queue_sampling(handle)
        if self._last is handle:
            self._last = None
        assert handle.results
        results, samples, width = handle.results(), len(handle.sampled), 1 + 2 * handle.alternatives
        tokens = iter(results[: 2 * samples].reshape(2, -1).T.tolist() if samples else ())
        rows = iter(results[2 * samples :].reshape(-1, width).tolist())
        answers = []
        for chunk, positions in zip(handle.batch, handle.scored, strict=True):
            wanted = chunk.sequence.sampling.logprobs
            count = 0 if wanted is None else len(positions) + chunk.samples
            scores = [_logprobs(row, wanted or 0) for row in islice(rows, count)]
            token_id, is_finite = next(tokens) if chunk.samples else (None, True)
            own = scores.pop() if len(scores) > len(positions) else None
            sampled = Sampled(None if token_id is None else int(token_id), own, scores)
            answers.append(sampled if is_finite else Sampled(fault=NOT_FINITE))
        return answers

    def _queue_sampling(self, step: InFlightStep) -> None:
        if (logits := step.logits) is None:
            return
        sampled: list[int] = []  # rows of the logits
        scoring: list[tuple[int, int]] = []  # a row, and the prompt's token there or ~(the index of its sample)
        row = 0
        for chunk, positions in zip(step.batch, step.scored, strict=True):
            sequence = chunk.sequence
            row += len(positions)
            if sequence.sampling.logprobs is not None:
                step.alternatives = min(max(step.alternatives, sequence.sampling.logprobs), logits.shape[1])
                scoring += ((row - positions.stop + at, sequence.token_ids[at + 1]) for at in positions)
                if chunk.samples:
                    scoring.append((row, ~len(sampled)))
            if chunk.samples:
                sampled.append(row)
                row += 1
        parts = [logits.new_empty(0)]
        if sampled:
            own = (
                logits if len(sampled) == len(logits) else logits.index_select(0, *self._gpu.upload(np.array(sampled)))
            )
            self.model.last_tokens, is_finite = self._sampler.sample(own, step.sampled)
            parts += [self.model.last_tokens.float(), is_finite.float()]
        if scoring:
            score_rows, ids = self._gpu.upload(*np.array(scoring).T)
            ids = torch.where(ids < 0, self.model.last_tokens.index_select(0, (~ids).clamp(min=0)), ids)
            parts.append(scored(logits, score_rows, ids, step.alternatives).view(-1))
        # An empty result is downloaded too, so that the host never runs more than a step ahead.
        step.results, step.logits = self._gpu.download(torch.cat(parts)), None

    @contextlib.contextmanager
    def _recovering_from_oom(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._last = None
            self._sampler.token_counts.forget()
            raise OutOfMemoryError from None


def _logprobs(row: list[float], wanted: int) -> Logprobs:
    most = len(row) // 2
    return Logprobs(row[0], list(zip(map(int, row[1 + most :][:wanted]), row[1:], strict=False)))
