"""The engine's runner on a CPU: turns batches into forward passes, and logits into tokens."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from muster.common.protocol.generation import Sampling
from muster.workers.backends.cpu.device import CpuDevice
from muster.workers.backends.cpu.kernels.sampling import gumbel_max
from muster.workers.backends.cpu.kernels.simd import Floats
from muster.workers.backends.cpu.kernels.thread_pool import ThreadPool
from muster.workers.backends.cpu.packing.weights import Packer
from muster.workers.backends.cpu.precision import Precision
from muster.workers.backends.sampling import sample_in_numpy, sample_with_drafts, score_prompt
from muster.workers.engine.cache.layout import CacheLayout
from muster.workers.engine.cache.paged import PagedCache
from muster.workers.engine.runner import Batch, Sampled
from muster.workers.engine.sequence import Logprobs
from muster.workers.models.forward_batch import build_forward_batch
from muster.workers.models.spec import ModelSpec
from muster.workers.parallel.tensor.group import Group

_SCORED_AT_ONCE = 64  # tokens of a prompt


class _LazyLogits:
    """Computes rows as they are asked for. Those of a whole chunk of a prompt could take half a gigabyte."""

    def __init__(self, hidden: Floats, head: Callable[[Floats], Floats]) -> None:
        self._hidden, self._head = hidden, head

    def __getitem__(self, rows: slice) -> Floats:
        return self._head(self._hidden[rows])


Logits = Floats | _LazyLogits  # [rows, vocabulary]


class CpuRunner:
    """Runs a whole model, a tensor-parallel rank's shard or a pipeline stage. It is ready once it is built."""

    lookahead = 15
    overlaps = False

    def __init__(
        self,
        spec: ModelSpec,
        layout: CacheLayout,
        precision: Precision,
        pool: ThreadPool,
        group: Group | None = None,
        *,
        experts_from_disk: bool = False,
    ) -> None:
        self.pool = pool
        self.cache = PagedCache(layout)
        self._group = group or Group()
        packer = Packer(precision, threads=pool.threads, exceeds_memory=experts_from_disk)
        device = CpuDevice(spec, layout, packer, pool, self._group, is_half=precision.has_half_cache)
        device.compile()
        pool.start()
        sample_in_kernel(np.zeros(1, np.float32), 0, Sampling(seed=0, temperature=1), 0)  # compiles it
        packer.finish()
        self.cache_arrays = device.cache_arrays
        self.compute, self.embed, self.run_layers = device.forward, device.embed, device.run_layers
        self.run_last_layers, self.logits = device.run_last_layers, device.logits

    def submit(self, batch: Batch) -> tuple[Batch, Logits]:
        forward_batch = build_forward_batch(batch, self.cache)
        if self._group.size == 1 and any(chunk.scored for chunk in batch):
            hidden = self.run_last_layers(forward_batch, self.embed(forward_batch))
            return batch, _LazyLogits(hidden, self.logits)
        self._group.broadcast_batch(forward_batch)
        return batch, self.compute(forward_batch)

    def collect(self, handle: tuple[Batch, Logits]) -> list[Sampled]:
        return self.sample(*handle)

    def sample(self, batch: Batch, logits: Logits) -> list[Sampled]:
        """`logits` has a row for each of `ForwardBatch.logits_indices`."""
        results, first = [], 0
        for chunk in batch:
            scores: list[Logprobs] = []
            while positions := chunk.scored[len(scores) : len(scores) + _SCORED_AT_ONCE]:
                scores += score_prompt(logits[first : first + len(positions)], chunk.sequence, positions)
                first += len(positions)
            result = Sampled()
            if chunk.samples:
                rows = logits[first : first + 1 + len(chunk.draft_tokens)]
                result = sample_with_drafts(rows, chunk.sequence, chunk.draft_tokens, sample_in_kernel)
                first += len(rows)
            results.append(replace(result, prompt_logprobs=scores) if scores else result)
        return results


def sample_in_kernel(scores: Floats, first: int, options: Sampling, key: int) -> int:
    if options.top_k and 0 < options.top_k < len(scores):  # which leaves few enough tokens for numpy
        return sample_in_numpy(scores, first, options, key)
    temperature, top_p = options.temperature or 1, 1 if options.top_p is None else options.top_p
    return gumbel_max(scores, first, float(temperature), float(top_p), float(options.min_p or 0), np.uint64(key))
