"""Sparse attention's indexer (`spec.Indexer`), which scores groups of tokens and keeps the best.

Its cache is [blocks, 16 tokens, head_dim] in float32. A token's slot holds its raw key, except that the last token of
a group holds the group's finished key, after which its raw key is never needed.
`table_starts` is [tokens]: where each token's sequence begins in `block_tables`.
"""

import numpy as np
from numpy.typing import NDArray

from muster.workers.backends.cpu.kernels.items import items
from muster.workers.backends.cpu.kernels.jit import kernel
from muster.workers.backends.cpu.kernels.layers.attention import BLOCK_SIZE
from muster.workers.backends.cpu.kernels.layers.vectors import dot
from muster.workers.backends.cpu.kernels.simd import Floats, Ints
from muster.workers.backends.cpu.kernels.thread_pool import PoolState


@kernel
def pool_index_keys(
    _: PoolState,
    means: Floats,
    keys: Floats,
    cache: Floats,
    group_size: int,
    positions: Ints,
    table_starts: Ints,
    block_tables: Ints,
) -> None:
    """Caches the raw keys. For a token that ends a group, `means` gets the group's mean key; for others, zeros."""
    for token in range(len(keys)):
        position, table = positions[token], block_tables[table_starts[token] :]
        for index in range(cache.shape[2]):
            cache[table[position // BLOCK_SIZE], position % BLOCK_SIZE, index] = keys[token, index]
            means[token, index] = 0
        if (position + 1) % group_size == 0:
            for member in range(position + 1 - group_size, position + 1):
                for index in range(cache.shape[2]):
                    means[token, index] += cache[table[member // BLOCK_SIZE], member % BLOCK_SIZE, index] / group_size


@kernel
def store_group_keys(
    _: PoolState, cache: Floats, group_keys: Floats, group_size: int, positions: Ints, slot_mapping: Ints
) -> None:
    for token in range(len(group_keys)):
        if (positions[token] + 1) % group_size == 0:
            block, place = divmod(slot_mapping[token], BLOCK_SIZE)
            for index in range(cache.shape[2]):
                cache[block, place, index] = group_keys[token, index]


@kernel
def select_groups(
    pool: PoolState,
    selected: NDArray[np.bool_],
    queries: Floats,
    heads: int,
    cache: Floats,
    group_size: int,
    top_groups: int,
    positions: Ints,
    table_starts: Ints,
    block_tables: Ints,
) -> None:
    """Clears the groups that each token does not see in `selected`, [tokens, groups]."""
    head_dim, scores = cache.shape[2], np.empty(selected.shape[1], np.float32)
    ranks = scores.view(np.int32)  # no score is negative, so their bits are in the same order
    for token in items(pool, len(queries)):
        for group in range(selected.shape[1]):
            selected[token, group] = True
        groups = (positions[token] + 1) // group_size
        if groups <= top_groups:
            continue
        for group in range(groups):
            block, place = divmod((group + 1) * group_size - 1, BLOCK_SIZE)
            key, score = (block_tables[table_starts[token] + block] * BLOCK_SIZE + place) * head_dim, 0.0
            for head in range(heads):
                score += max(0.0, dot(queries, token * queries.shape[1] + head * head_dim, cache, key, head_dim))
            scores[group] = score

        cutoff = 0  # becomes the lowest rank that is kept, one bit at a time
        for bit in range(30, -1, -1):
            if _count_from(ranks, groups, cutoff | 1 << bit) >= top_groups:
                cutoff |= 1 << bit
        ties_kept = top_groups - _count_from(ranks, groups, cutoff + 1)
        for group in range(groups):
            is_tie = ranks[group] == cutoff
            selected[token, group] = ranks[group] > cutoff or (is_tie and ties_kept > 0)
            ties_kept -= is_tie


@kernel
def _count_from(ranks: NDArray[np.int32], size: int, lowest: int) -> int:
    count = 0
    for index in range(size):
        count += ranks[index] >= lowest
    return count
