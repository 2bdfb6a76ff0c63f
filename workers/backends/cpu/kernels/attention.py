"""Causal attention over the paged cache, in one summation order for prefill and decode.

Keys are stored `[block][kv head][dim][16 tokens]` and values `[block][kv head][16 tokens][padded dim]`, so
that both products are register tiles. A query row is one head of one token; the rows that share a
key/value head lie together, and a tile reads the cache once for several of them.
"""

import math

import numpy as np

from workers.backends.cpu.kernels.jit import kernel
from workers.backends.cpu.kernels.simd import (
    LANES,
    Floats,
    Ints,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from workers.backends.cpu.kernels.team import Board, claim, teamwork
from workers.backends.cpu.kernels.tiles import ATTENTION_ROWS, score_tile, value_tile

BLOCK_TOKENS = LANES


@kernel
def rotations(positions: Ints, frequencies: Floats, scale: float) -> Floats:
    """[token][cosine, sine][dim / 2]. Angles are rounded to float32, as they were in training."""
    out = np.empty((len(positions), 2, len(frequencies)), np.float32)
    for token in range(len(positions)):
        for index in range(len(frequencies)):
            angle = np.float64(np.float32(positions[token]) * frequencies[index])
            out[token, 0, index] = math.cos(angle) * scale
            out[token, 1, index] = math.sin(angle) * scale
    return out


@kernel
def _rotate(head: Floats, norm: Floats, epsilon: float, rotation: Floats) -> None:
    if len(norm):
        squares = 0.0
        for index in range(len(head)):
            squares += head[index] * head[index]
        scale = np.float32(1 / math.sqrt(squares / len(head) + epsilon))
        for index in range(len(head)):
            head[index] = head[index] * scale * norm[index]
    half = len(head) // 2
    low, high = head[:half], head[half:]
    for index in range(half):
        cosine, sine = rotation[0, index], rotation[1, index]
        low[index], high[index] = (low[index] * cosine - high[index] * sine, high[index] * cosine + low[index] * sine)


@teamwork
def rotate_and_store(
    board: Board,
    queries: Floats,
    qkv: Floats,
    norms: Floats,
    epsilon: float,
    rotation: Floats,
    slots: Ints,
    keys: Floats,
    values: Floats,
) -> None:
    """Writes each token's keys and values to its slot, and its queries to `queries`, [kv head][row][dim]."""
    kv_heads, rows, size = queries.shape
    group = rows // len(qkv)
    heads, scale = group * kv_heads, np.float32(1 / math.sqrt(size))
    token = claim(board) * BLOCK_TOKENS  # a run of tokens at a time, since their keys share cache lines
    while token < len(qkv):
        block, place = divmod(slots[token], BLOCK_TOKENS)
        for head in range(heads + 2 * kv_heads):
            source = qkv[token, head * size : (head + 1) * size]
            if head < heads:
                _rotate(source, norms[0], epsilon, rotation[token])
                query = queries[head // group, token * group + head % group]
                for index in range(size):
                    query[index] = source[index] * scale
            elif head < heads + kv_heads:
                _rotate(source, norms[1], epsilon, rotation[token])
                key = keys[block, head - heads]
                for index in range(size):
                    key[index, place] = source[index]
            else:
                value = values[block, head - heads - kv_heads, place]
                for index in range(size):
                    value[index] = source[index]
        token += 1
        if token % BLOCK_TOKENS == 0:
            token = claim(board) * BLOCK_TOKENS


@kernel
def _exponentiate(scores: Floats, start: int, stop: int, first_seen: int, last_seen: int) -> float:
    """Softmax without the division, over `scores[start:stop]`, in place. Returns the sum."""
    for index in range(start, first_seen):
        scores[index] = -np.inf
    for index in range(last_seen + 1, stop):
        scores[index] = -np.inf
    highest = splat(-np.inf)
    for index in range(start, stop, LANES):
        highest = maximum(highest, load(scores, index))
    highest, total = splat(lane_max(highest)), splat(0)
    for index in range(start, stop, LANES):
        weights = exp(load(scores, index) - highest)
        store(scores, index, weights)
        total = total + weights
    return lane_sum(total)  # type: ignore[no-any-return]


@teamwork
def attend(
    board: Board,
    out: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    positions: Ints,
    tiles: Ints,
    tables: Ints,
    window: int,
) -> None:
    """`out` is [token][head * dim]. A tile is its first row, its rows, and where its blocks start in `tables`."""
    kv_heads, all_rows, size = queries.shape
    group, padded = all_rows // len(positions), values.shape[3]
    # An odd number of vectors, so that a tile's rows do not compete for one set of the cache.
    width = (positions.max() // BLOCK_TOKENS + 1 | 1) * BLOCK_TOKENS
    scores = np.empty(ATTENTION_ROWS * width, np.float32)
    sums = np.empty(ATTENTION_ROWS * padded, np.float32)
    totals = np.empty(ATTENTION_ROWS, np.float32)
    item = claim(board)
    while item < kv_heads * len(tiles):
        head, tile = divmod(item, len(tiles))
        first_row, rows, table = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        length = positions[(first_row + rows - 1) // group] + 1
        first_block = max(0, positions[first_row // group] + 1 - window) // BLOCK_TOKENS
        end_block = -(-length // BLOCK_TOKENS)

        query = (queries, (head * all_rows + first_row) * size, size)
        for index in range(first_block, end_block):
            page = tables[table + index] * kv_heads + head
            following = tables[table + min(index + 1, end_block - 1)] * kv_heads + head
            key = (keys, page * size * BLOCK_TOKENS, BLOCK_TOKENS)
            ahead = (keys, following * size * BLOCK_TOKENS, BLOCK_TOKENS)
            score_tile((scores, index * BLOCK_TOKENS, width), query, key, ahead, rows, size)

        for row in range(rows):
            position, start = positions[(first_row + row) // group], row * width
            totals[row] = _exponentiate(
                scores,
                start + first_block * BLOCK_TOKENS,
                start + end_block * BLOCK_TOKENS,
                start + position + 1 - window,
                start + position,
            )

        sums[:] = 0
        for index in range(first_block, end_block):
            page = tables[table + index] * kv_heads + head
            following = tables[table + min(index + 1, end_block - 1)] * kv_heads + head
            weights = (scores, index * BLOCK_TOKENS, width)
            # The rest of the last block is another request's, and zero times its infinity is not zero.
            depth = min(BLOCK_TOKENS, length - index * BLOCK_TOKENS)
            for column in range(0, padded, LANES):
                value = (values, page * BLOCK_TOKENS * padded + column, padded)
                ahead = (values, following * BLOCK_TOKENS * padded + column, padded)
                value_tile((sums, column, padded), weights, value, ahead, rows, depth)

        for row in range(rows):
            token, member = divmod(first_row + row, group)
            target = out[token, (head * group + member) * size :]
            source, total = sums[row * padded :], totals[row]
            for index in range(size):
                target[index] = source[index] / total
        item = claim(board)
