"""Turns the scheduler's batches into steps of the decoder, and logits into tokens."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from common.generation import Sampling
from workers.backends.cpu.device import CpuDevice, Step
from workers.backends.cpu.kernels.attention import BLOCK_TOKENS, rotations
from workers.backends.cpu.kernels.jit import compilation_lock
from workers.backends.cpu.kernels.simd import Floats
from workers.backends.cpu.kernels.team import Team
from workers.backends.cpu.kernels.tiles import ATTENTION_ROWS
from workers.backends.sampling import sample, score_prompt
from workers.engine.paged_cache import PagedCache
from workers.engine.runner import Batch, Chunk, Sampled
from workers.engine.sequence import Sequence
from workers.models.config import DecoderConfig
from workers.models.decoder import Decoder
from workers.models.weights import Weights


class CpuRunner:
    lookahead = 0

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        *,
        cache_tokens: int,
        threads: int,
        dtype: torch.dtype | None = None,
        on_layer_loaded: Callable[[], object] = lambda: None,
    ) -> None:
        self._team = Team(threads)
        blocks = -(-cache_tokens // BLOCK_TOKENS)
        self.cache = PagedCache(blocks, BLOCK_TOKENS)
        self._config = config
        self._decoder = Decoder(config, weights, CpuDevice(config, dtype, blocks, self._team.board), on_layer_loaded)

    def compile(self) -> None:
        """Builds the kernels, or loads them from an earlier start, so that no request waits for that."""
        sequence = Sequence(token_ids=[0], prompt_length=1, max_length=2, sampling=Sampling(seed=0))
        self.cache.admit(sequence, 1)
        with compilation_lock():
            self._team.start()
            self._decoder.logits(self._step([Chunk(sequence, 0, 1, samples=True)]))
        self.cache.release(sequence)

    def submit(self, batch: Batch) -> tuple[Batch, Floats]:
        return batch, self._decoder.logits(self._step(batch))

    def collect(self, handle: tuple[Batch, Floats]) -> list[Sampled]:
        batch, logits = handle
        rows, results = iter(logits), []
        for chunk in batch:
            scores = score_prompt(islice(rows, len(chunk.scored)), chunk.sequence, chunk.scored)
            result = sample(next(rows), chunk.sequence) if chunk.samples else Sampled()
            results.append(replace(result, prompt_logprobs=scores) if scores else result)
        return results

    def _step(self, batch: Batch) -> Step:
        group = self._config.heads // self._config.kv_heads
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        tiles: list[tuple[int, int, int]] = []
        tables: list[int] = []
        sampled: list[int] = []
        for chunk in batch:
            sequence, start, stop = chunk.sequence, chunk.start, chunk.stop
            blocks, first_row = self.cache.blocks(sequence), len(token_ids) * group
            token_ids += sequence.token_ids[start:stop]
            positions += range(start, stop)
            slots += (blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for at in range(start, stop))
            end_row = len(token_ids) * group
            for row in range(first_row, end_row, ATTENTION_ROWS):
                tiles.append((row, min(ATTENTION_ROWS, end_row - row), len(tables)))
            tables += blocks
            sampled += (len(token_ids) - stop + at for at in chunk.scored)
            if chunk.samples:
                sampled.append(len(token_ids) - 1)

        rotary, at = self._config.rotary, np.array(positions)
        return Step(
            token_ids=np.array(token_ids),
            positions=at,
            slots=np.array(slots),
            rotation=rotations(at, rotary.frequencies, rotary.scale),
            tiles=np.array(tiles),
            tables=np.array(tables),
            sampled=np.array(sampled, np.int64),
        )
