"""Causal attention over the paged KV cache, in one summation order for prefill and decode.

Keys are [blocks, kv heads, head_dim, 16 tokens] and values [blocks, kv heads, panels, 16 tokens * 32 dims], so that
both products are register tiles over contiguous memory. A query row is one head of one token. A thread takes a band of
rows that share a key/value head, and goes through the context a span at a time, which stays in its cache for the whole
band. Spans begin at fixed positions, and a token that a row cannot see changes none of the row's bits.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.workers.backends.cpu.kernels.float16 import store_narrowed
from muster.workers.backends.cpu.kernels.isa import ATTENTION_ROWS
from muster.workers.backends.cpu.kernels.items import items
from muster.workers.backends.cpu.kernels.jit import kernel
from muster.workers.backends.cpu.kernels.layers.vectors import load_up_to, store_up_to
from muster.workers.backends.cpu.kernels.matmul.float_tiles import score_tile, value_tile
from muster.workers.backends.cpu.kernels.matmul.tiling import PANEL
from muster.workers.backends.cpu.kernels.simd import (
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
from muster.workers.backends.cpu.kernels.thread_pool import PoolState, join_job, next_item

Pages = NDArray[Any]  # float32, or float16 as uint16

BLOCK_SIZE = LANES

_BAND_ROWS = 96
_SPAN = 256
_SPAN_BLOCKS = _SPAN // BLOCK_SIZE
_SCORE_STRIDE = _SPAN + 3 * LANES  # an odd number of cache lines, with room for a tile that runs over
_BELOW_ANY_SCORE = -1e30


def page_shapes(kv_heads: int, head_dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of one block's keys, and of its values."""
    return (kv_heads, head_dim, BLOCK_SIZE), (kv_heads, -(-head_dim // PANEL), BLOCK_SIZE * PANEL)


@kernel
def store_kv(pool: PoolState, keys: Pages, values: Pages, k: Floats, v: Floats, slot_mapping: Ints) -> None:
    """Writes a step's keys and values to the cache. An item is a head of 16 tokens, whose keys share cache lines."""
    _, kv_heads, head_dim, _ = keys.shape
    key_page, value_page = head_dim * BLOCK_SIZE, values.shape[2] * BLOCK_SIZE * PANEL
    for index in items(pool, -(-len(k) // BLOCK_SIZE) * kv_heads):
        first, head = index // kv_heads * BLOCK_SIZE, index % kv_heads
        for token in range(first, min(first + BLOCK_SIZE, len(k))):
            block, place = divmod(slot_mapping[token], BLOCK_SIZE)
            page = block * kv_heads + head
            for dim in range(0, head_dim, LANES):
                column, rest = head * head_dim + dim, head_dim - dim
                key, value = (
                    load_up_to(k, token * k.shape[1] + column, rest),
                    load_up_to(v, token * v.shape[1] + column, rest),
                )
                store_narrowed(keys, page * key_page + dim * BLOCK_SIZE + place, BLOCK_SIZE, rest, key)
                in_page = (dim // PANEL * BLOCK_SIZE + place) * PANEL + dim % PANEL
                store_narrowed(values, page * value_page + in_page, 1, LANES, value)


@kernel
def query_bands(query_lens: Ints, block_table_starts: Ints, kv_heads: int, group: int, threads: int) -> Ints:
    """[bands, 4]: a band's key/value head, its first row, its rows, and where its blocks start in the block tables.

    Token t has `group` rows from t * group. Bands are made smaller where there would not be one for each thread.
    A chunk's heads are listed in turn, since they lie side by side in the cache, and a head's longest band first.
    """
    total, fewest = query_lens.sum() * group, -(-threads // kv_heads)
    most_rows = max(1, min(_BAND_ROWS, -(-total // fewest)))
    bands, count, start = np.empty((kv_heads * (total // most_rows + len(query_lens)), 4), np.int64), 0, 0
    for chunk in range(len(query_lens)):
        stop = start + query_lens[chunk] * group
        for kv_head in range(kv_heads):
            for row in range(stop - 1 - (stop - 1 - start) % most_rows, start - 1, -most_rows):
                band = bands[count]
                band[0], band[1], band[2], band[3] = kv_head, row, min(most_rows, stop - row), block_table_starts[chunk]
                count += 1
        start = stop
    return bands[:count]


@kernel
def _band(index: int, bands: Ints, positions: Ints, group: int, window: int) -> tuple[int, int, int, int, int, int]:
    """A band's four numbers, and the oldest and newest positions that it sees."""
    kv_head, first_row, rows, table = bands[index, 0], bands[index, 1], bands[index, 2], bands[index, 3]
    oldest = max(0, positions[first_row // group] + 1 - window)
    return kv_head, first_row, rows, table, oldest, positions[(first_row + rows - 1) // group]


@kernel
def _find_pages(pages: Ints, block_tables: Ints, table: int, start: int, last: int, kv_heads: int, head: int) -> None:
    """A page is one head of one block. Lists those from position `start`; the one with position `last` is repeated."""
    for block in range(len(pages)):
        pages[block] = block_tables[table + min(start // BLOCK_SIZE + block, last // BLOCK_SIZE)] * kv_heads + head


@kernel
def _find_rows(offsets: Ints, pages: Ints, page_size: int) -> None:
    """Where each token of a span lies, in the first panel of its page."""
    for block in range(_SPAN_BLOCKS):
        start = pages[block] * page_size
        for place in range(BLOCK_SIZE):
            offsets[block * BLOCK_SIZE + place] = start + place * PANEL


@kernel
def _hide(scores: Floats, start: int, stop: int) -> None:
    for index in range(start, stop, LANES):
        store_up_to(scores, index, stop - index, splat(-np.inf))


@kernel
def _online_softmax(scores: Floats, start: int, stop: int, state: Floats, row: int) -> None:
    """Turns scores into weights. A row of `state` has a vector of the highest score, one of totals, and the sums."""
    own = row * state.shape[1]
    highest = before = load(state, own)
    for index in range(start, stop, LANES):
        highest = maximum(highest, load(scores, index))
    highest = splat(lane_max(highest))
    store(state, own, highest)
    shrink = exp(before - highest)
    for index in range(own + LANES, own + state.shape[1], LANES):
        store(state, index, load(state, index) * shrink)
    total = load(state, own + LANES)
    for index in range(start, stop, LANES):
        weights = exp(load(scores, index) - highest)
        store(scores, index, weights)
        total = total + weights
    store(state, own + LANES, total)


@kernel
def attend(
    pool: PoolState,
    out: Floats,
    q: Floats,
    keys: Pages,
    values: Pages,
    group: int,
    window: int,
    scaling: tuple[float, float, int],
    sinks: Floats,
    selected: NDArray[np.bool_],
    selection_size: int,
    positions: Ints,
    bands: Ints,
    block_tables: Ints,
) -> None:
    """`q` and `out` are [tokens, heads * head_dim], with `group` heads for each key/value head.

    `scaling` is the scores' scale, and `spec.QueryScaling`'s beta and period. `sinks` is [heads], or empty.
    With a `selection_size`, a token sees only those runs of that many positions that `selected[token]` marks.
    """
    (_, kv_heads, head_dim, _), panels = keys.shape, values.shape[2]
    width = (1 + panels) * PANEL
    queries, state = np.empty((_BAND_ROWS, head_dim), np.float32), np.empty((_BAND_ROWS, width), np.float32)
    scores, tokens = np.empty(ATTENTION_ROWS * _SCORE_STRIDE, np.float32), np.empty(_BAND_ROWS, np.int64)
    pages, coming_pages = np.empty(_SPAN_BLOCKS + 1, np.int64), np.empty(_SPAN_BLOCKS + 1, np.int64)
    value_at, coming_key_at = np.empty(_SPAN, np.int64), np.empty(_SPAN, np.int64)
    key_page, value_page = head_dim * BLOCK_SIZE, panels * PANEL * BLOCK_SIZE
    thread = join_job(pool)
    index = next_item(pool, thread, len(bands))
    while index < len(bands):
        kv_head, first_row, band_rows, table, oldest, newest = _band(index, bands, positions, group, window)
        for row in range(band_rows):
            token, member = divmod(first_row + row, group)
            head, tokens[row] = kv_head * group + member, token
            scale, beta, period = scaling
            if beta:
                scale *= 1 + beta * math.log1p(positions[token] // period)
            for dim in range(0, head_dim, LANES):
                query = load_up_to(q, token * q.shape[1] + head * head_dim + dim, head_dim - dim)
                store_up_to(queries, row * head_dim + dim, head_dim - dim, query * splat(scale))
            for column in range(LANES, width, LANES):
                store(state, row * width + column, splat(0))
            # A sink is a score that the row has seen already.
            store(state, row * width, splat(sinks[head] if len(sinks) else _BELOW_ANY_SCORE))
            state[row, LANES] = len(sinks) > 0

        for span in range(oldest // _SPAN * _SPAN, newest + 1, _SPAN):
            start = max(span, oldest // BLOCK_SIZE * BLOCK_SIZE)
            _find_pages(pages, block_tables, table, start, newest, kv_heads, kv_head)
            _find_rows(value_at, pages, value_page)
            # Memory is never idle: this span's values are fetched during its scores, and the next keys during its sums.
            _find_pages(coming_pages, block_tables, table, span + _SPAN, newest, kv_heads, kv_head)
            if span + _SPAN > newest:
                index = next_item(pool, thread, len(bands))
                if index < len(bands):
                    next_head, _, _, next_table, first_seen, last_seen = _band(index, bands, positions, group, window)
                    _find_pages(coming_pages, block_tables, next_table, first_seen, last_seen, kv_heads, next_head)
            _find_rows(coming_key_at, coming_pages, key_page)

            for tile in range(0, band_rows, ATTENTION_ROWS):
                rows = min(ATTENTION_ROWS, band_rows - tile)
                # The rest of the last block is another request's, and zero times its infinity is not zero.
                depth = min(span + _SPAN, positions[tokens[tile + rows - 1]] + 1) - start
                if depth <= 0:
                    continue
                blocks = -(-depth // BLOCK_SIZE)
                for block in range(0, blocks, 2):
                    page, gap = pages[block], pages[block + 1] - pages[block]
                    key = (keys, page * key_page, BLOCK_SIZE, gap * key_page)
                    ahead = (values, page * value_page, BLOCK_SIZE, gap * value_page)
                    target = (scores, block * BLOCK_SIZE, _SCORE_STRIDE)
                    score_tile(target, (queries, tile * head_dim, head_dim), key, ahead, rows, head_dim)

                for row in range(rows):
                    token, first, stop = tokens[tile + row], row * _SCORE_STRIDE, row * _SCORE_STRIDE + blocks * LANES
                    origin = first - start  # where position 0 would lie in `scores`
                    _hide(scores, first, min(stop, origin + positions[token] + 1 - window))
                    _hide(scores, max(first, origin + positions[token] + 1), stop)
                    if selection_size:
                        for run in range(start // selection_size, -(-(start + depth) // selection_size)):
                            if not selected[token, run]:
                                at = origin + run * selection_size
                                _hide(scores, max(first, at), min(stop, at + selection_size))
                    _online_softmax(scores, first, stop, state, tile + row)

                for panel in range(panels):
                    sums, offset = (state, tile * width + (1 + panel) * PANEL, width), panel * BLOCK_SIZE * PANEL
                    value, coming = (values, offset, value_at, LANES), (keys, offset, coming_key_at, LANES)
                    value_tile(sums, (scores, 0, _SCORE_STRIDE), value, coming, rows, depth)

        for row in range(band_rows):
            head = kv_head * group + (first_row + row) % group
            target, total = tokens[row] * out.shape[1] + head * head_dim, lane_sum(load(state, row * width + LANES))
            for dim in range(0, head_dim, LANES):
                store_up_to(out, target + dim, head_dim - dim, load(state, row * width + PANEL + dim) / splat(total))
