"""The decoder's coarse operations, on the CPU kernels. Activations and the cache are float32."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from workers.backends.cpu.kernels.attention import BLOCK_TOKENS
from workers.backends.cpu.kernels.blocks import Norm, add_attention, add_mlp, normed_product
from workers.backends.cpu.kernels.linear import WRITE
from workers.backends.cpu.kernels.simd import LANES, Floats, Ints
from workers.backends.cpu.kernels.team import Board
from workers.backends.cpu.kernels.tiles import PANEL
from workers.backends.cpu.packing import Packer, padded_vector, round_up, unpack_rows, untouched_memory
from workers.models.decoder import AttentionWeights, Linear, MlpWeights
from workers.models.sharding import Shard
from workers.parallel.group import Group


class Step(NamedTuple):
    token_ids: Ints
    positions: Ints
    slots: Ints  # where each token goes in the cache: block * 16 + place
    rotation: Floats
    tiles: Ints  # see `attend`
    tables: Ints
    sampled: Ints  # the tokens whose logits are wanted


def cache_bytes_per_token(shard: Shard) -> int:
    size = shard.config.head_size
    return 4 * shard.config.layers * len(shard.kv_heads) * (size + round_up(size, LANES))


class CpuDevice:
    def __init__(self, shard: Shard, dtype: torch.dtype | None, blocks: int, board: Board, group: Group) -> None:
        self._shard = shard
        self._config = shard.config
        self._group = group
        self._packer = Packer(dtype)
        self._blocks = blocks
        self._board = board

    def embedding(self, table: torch.Tensor) -> Callable[[Step], Floats]:
        self._embedding = packed = self._packer.pack(Linear(table))
        size, own = self._config.hidden_size, self._shard.vocabulary

        def embed(step: Step) -> Floats:
            hidden = np.zeros((len(step.token_ids), round_up(size, PANEL)), np.float32)
            is_own = (step.token_ids >= own.start) & (step.token_ids < own.stop)
            hidden[is_own, :size] = unpack_rows(packed, step.token_ids[is_own] - own.start)
            return self._summed(hidden)

        return embed

    def attention(self, layer: int, weights: AttentionWeights) -> Callable[[Floats, Step], Floats]:
        config = self._config
        head_norms = torch.stack(weights.head_norms) if weights.head_norms else torch.empty(2, 0)
        packed = (
            self._norm(weights.norm),
            self._packer.pack(weights.query, weights.key, weights.value),
            head_norms.float().numpy(),
            self._packer.pack(weights.output),
        )
        keys = self._cache_pages(config.head_size, BLOCK_TOKENS)
        values = self._cache_pages(BLOCK_TOKENS, round_up(config.head_size, LANES))
        window = config.windows[layer] or config.context_length
        heads, is_first = len(self._shard.heads), self._shard.is_first

        def attention_block(hidden: Floats, step: Step) -> Floats:
            places = (step.positions, step.slots, step.rotation, step.tiles, step.tables)
            add_attention(self._board, hidden, packed, (keys, values), heads, window, places, is_first)
            return self._summed(hidden)

        return attention_block

    def mlp(self, weights: MlpWeights) -> Callable[[Floats], Floats]:
        norm = self._norm(weights.norm)
        gated, down = self._packer.pack_gated(weights.gate, weights.up), self._packer.pack(weights.down)

        def mlp_block(hidden: Floats) -> Floats:
            add_mlp(self._board, hidden, norm, gated, down, self._shard.is_first)
            return self._summed(hidden)

        return mlp_block

    def head(self, norm: torch.Tensor, table: torch.Tensor | None) -> Callable[[Floats, Step], Floats]:
        scale = self._norm(norm)
        packed = self._embedding if table is None else self._packer.pack(Linear(table))

        def logits(hidden: Floats, step: Step) -> Floats:
            padded = normed_product(self._board, hidden[step.sampled], scale, packed, WRITE)
            own = torch.from_numpy(padded[:, : len(self._shard.vocabulary)])
            return self._group.joined(own, self._shard.vocabulary_share).numpy()[:, : self._config.vocab_size]

        return logits

    def _summed(self, hidden: Floats) -> Floats:
        if self._group.size > 1:
            self._group.sum(torch.from_numpy(hidden))
        return hidden

    def _norm(self, weight: torch.Tensor) -> Norm:
        return padded_vector(weight), self._config.hidden_size, self._config.norm_epsilon

    def _cache_pages(self, rows: int, columns: int) -> Floats:
        shape = (self._blocks, len(self._shard.kv_heads), rows, columns)
        return untouched_memory(4 * int(np.prod(shape)), huge_pages=False).view(np.float32).reshape(shape)
