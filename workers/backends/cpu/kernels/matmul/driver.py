"""The matmul's driver: it cuts the work into items for the thread pool, calls the tiles, and finishes their sums.

Rows are cut into *tiles*, which fit the registers, and an expert's tiles into *bands*, which fit the level 2 cache.
An item is one band times one panel, or times a few short panels.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from muster.workers.backends.cpu.kernels.isa import PANEL_ROWS, PREFETCH_STREAMS, QUANTIZED_ROWS
from muster.workers.backends.cpu.kernels.jit import intrinsic, kernel
from muster.workers.backends.cpu.kernels.matmul.activations import GROUP, prepare_activations
from muster.workers.backends.cpu.kernels.matmul.layout import LINE_BYTES, RECORD_WORDS
from muster.workers.backends.cpu.kernels.matmul.matmul import (
    ADD,
    CLAMPED_SILU_GATE,
    DRIVER_ARGUMENTS,
    GELU_GATE,
    SILU_GATE,
    Finish,
    PackedLinear,
)
from muster.workers.backends.cpu.kernels.matmul.tiling import INDEX, PANEL
from muster.workers.backends.cpu.kernels.simd import (
    LANES,
    Floats,
    Ints,
    exp,
    load,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
)
from muster.workers.backends.cpu.kernels.tasks import emit_task
from muster.workers.backends.cpu.kernels.thread_pool import (
    PoolState,
    alone_unless,
    join_job,
    next_item,
    parallel,
    thread_count,
)

# The fields of a panel. A gated matrix has each of its gate's panels just before the same panel of its `up`.
ADDRESS, SIZE, TILE, COLUMN, WIDTH, IS_QUANTIZED, MATRIX_KINDS, FIELDS = range(8)
HAS_FLOATS, HAS_QUANTIZED = 1, 2  # the bits of MATRIX_KINDS, which is the same in all of a matrix's panels

_BAND_BYTES = 384 << 10  # of activations, which stay in the level 2 cache while the weights stream past
_FEWEST_BAND_TILES = 3  # with fewer, the weights could not stream fast enough
_ITEM_BYTES = 32 << 10  # of weights at least, since taking an item costs an atomic addition
_SHARED_ACTIVATIONS = 1 << 14  # fewer are prepared sooner by one thread than by several
_PREFETCH_LEAD = 8 << 10  # in bytes
_TILE_SUMS = max(PANEL_ROWS, QUANTIZED_ROWS) * PANEL
_GELU_LINEAR = 2 * (2 / np.pi) ** 0.5
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@kernel
def _drive(
    pool: PoolState,
    out: Floats,
    x: Floats,
    sources: Ints,
    bounds: Ints,
    linear: PackedLinear,
    finish: Finish,
    spare: Floats,
) -> None:
    rows = bounds[linear.experts] if len(bounds) else len(x)
    kinds, groups = linear.panels[0, MATRIX_KINDS], (linear.inputs + GROUP - 1) // GROUP
    stride = groups * GROUP + LANES  # an odd number of cache lines, so that rows do not compete for one set
    float_words = stride if kinds & HAS_FLOATS else 0
    record_words = groups * RECORD_WORDS if kinds & HAS_QUANTIZED else 0
    start = _to_next_line(spare)
    middle = start + rows * float_words
    stop = middle + rows * record_words
    if not kinds or stop > len(spare) or rows > len(out) or linear.outputs > out.shape[1] or linear.inputs > x.shape[1]:
        raise ValueError
    floats, records = spare[start:middle], spare[middle:stop]

    tile_rows = (
        PANEL_ROWS
        if kinds == HAS_FLOATS
        else QUANTIZED_ROWS
        if kinds == HAS_QUANTIZED
        else min(PANEL_ROWS, QUANTIZED_ROWS)
    )
    band_tiles = max(_FEWEST_BAND_TILES, _BAND_BYTES // (4 * tile_rows * (float_words + record_words)))
    most = rows // tile_rows + linear.experts + 1
    lists = np.empty(3 * most, np.int64)
    tiles, bands, experts = lists[:most], lists[most : 2 * most], lists[2 * most :]
    tile_count = band_count = 0
    for expert in range(linear.experts):
        first, count = (bounds[expert], bounds[expert + 1] - bounds[expert]) if len(bounds) else (0, rows)
        if count:
            own_tiles = _cut_evenly(tiles, tile_count, first, count, tile_rows)
            own_bands = _cut_evenly(bands, band_count, tile_count, own_tiles, band_tiles)
            for band in range(band_count, band_count + own_bands):
                experts[band] = expert
            tile_count, band_count = tile_count + own_tiles, band_count + own_bands
    if tile_count:
        tiles, preparers = tiles[: tile_count + 1], alone_unless(pool, rows * linear.inputs >= _SHARED_ACTIVATIONS)
        prepare_activations(preparers, floats, stride, records, x, linear.inputs, sources, tiles)
        _multiply(pool, out, floats, stride, records, tiles, bands, experts[:band_count], linear, finish)


@kernel
def _cut_evenly(starts: Ints, at: int, first: int, count: int, longest: int) -> int:
    """Cuts `count` things from `first` into pieces, and writes their bounds at `starts[at:]`. Returns how many."""
    pieces = (count + longest - 1) // longest
    for piece in range(pieces + 1):
        starts[at + piece] = first + piece * count // pieces
    return pieces


@kernel
def _to_next_line(floats: Floats) -> int:
    return -np.int64(floats.ctypes.data) % LINE_BYTES // 4  # type: ignore[return-value]


@parallel
def _multiply(
    pool: PoolState,
    out: Floats,
    floats: Floats,
    stride: int,
    records: Floats,
    tiles: Ints,
    bands: Ints,
    experts: Ints,
    linear: PackedLinear,
    finish: Finish,
) -> None:
    """Band `b` has the tiles from `bands[b]` to the next band's, and belongs to `experts[b]`."""
    panels, groups = linear.panels, (linear.inputs + GROUP - 1) // GROUP
    per_expert, together = len(panels) // linear.experts, 2 if finish[0] >= SILU_GATE else 1
    per_item = together * max(1, _ITEM_BYTES // (together * panels[0, SIZE]))
    per_band = (per_expert + per_item - 1) // per_item
    items, end = per_band * len(experts), panels[-1, ADDRESS] + panels[-1, SIZE]
    sums = np.empty(2 * _TILE_SUMS + LANES, np.float32)
    sums = sums[_to_next_line(sums) :]
    # A thread takes its next item early, to prefetch it, unless that would leave other threads with none.
    thread, looks_ahead = join_job(pool), items >= 3 * thread_count(pool)
    item = next_item(pool, thread, items)
    while item < items:
        following, band = next_item(pool, thread, items) if looks_ahead else item + 1, item // per_band
        first = experts[band] * per_expert + item % per_band * per_item
        stop = min(first + per_item, (experts[band] + 1) * per_expert)
        for panel in range(first, stop, together):
            coming = panel + together
            if coming == stop and following < items:
                coming = experts[following // per_band] * per_expert + following % per_band * per_item
            # Beyond the last panel lie those of the next matmul.
            size = panels[panel, SIZE] + (together - 1) * panels[panel + together - 1, SIZE]
            ahead = end if coming == stop and following >= items else panels[coming, ADDRESS]
            band_tiles = bands[band + 1] - bands[band]
            share = size // (together * band_tiles)
            for tile in range(bands[band], bands[band + 1]):
                row, rows = tiles[tile], tiles[tile + 1] - tiles[tile]
                for own_row in range(row, row + rows):  # a wide output has left the cache
                    prefetch(out, own_row * out.shape[1] + panels[panel, COLUMN])
                    prefetch(out, own_row * out.shape[1] + panels[panel, COLUMN] + LANES)
                for part in range(together):
                    address, own_size = panels[panel + part, ADDRESS], panels[panel + part, SIZE]
                    if panels[panel + part, IS_QUANTIZED]:
                        x = np.int64(records.ctypes.data) + 4 * row * groups * RECORD_WORDS
                    else:
                        x = np.int64(floats.ctypes.data) + 4 * row * stride
                    if band_tiles == 1 and PREFETCH_STREAMS == 1:  # the rest of this panel, and the start of the next
                        lead = min(own_size, _PREFETCH_LEAD)
                        beyond = ahead if part == together - 1 else address + own_size
                        prefetched = (own_size, address + lead, own_size - lead, beyond)
                    else:  # the band's tiles share out the next panel, so memory and arithmetic overlap throughout
                        prefetched = (share, ahead, share, ahead + share)
                        ahead += share
                    target = np.int64(sums.ctypes.data) + 4 * part * _TILE_SUMS
                    _call_tile(
                        panels[panel + part, TILE], (target, x, stride, rows, address, groups * GROUP, *prefetched)
                    )
                _finish(out, row, rows, sums, linear, panel, finish)
        item = following if looks_ahead else next_item(pool, thread, items)


@intrinsic
def _call_tile(_: Any, tile: Any, words: Any) -> Any:
    """`words` are the `TileArguments`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        function = builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [INDEX] * len(words)).as_pointer())
        builder.call(function, [builder.extract_value(args[1], index) for index in range(len(words))])

    return types.void(types.int64, types.UniTuple(types.int64, len(words))), emit


@kernel
def _finish(out: Floats, first: int, rows: int, sums: Floats, linear: PackedLinear, panel: int, finish: Finish) -> None:
    """Writes a tile's sums to `out` while they are still in the cache."""
    kind, a, b = finish
    column, width, bias = linear.panels[panel, COLUMN], linear.panels[panel, WIDTH], linear.bias
    for row in range(rows):
        for half in range(0, width, LANES):
            place = row * PANEL + half
            y = load(sums, place)
            if len(bias):
                y = y + load(bias, panel * PANEL + half)
            if kind >= SILU_GATE:
                up = load(sums, _TILE_SUMS + place)
                if len(bias):
                    up = up + load(bias, (panel + 1) * PANEL + half)
                logit = y
                if kind == GELU_GATE:
                    logit = y * (splat(_GELU_LINEAR) + splat(_GELU_CUBIC) * y * y)
                elif kind == CLAMPED_SILU_GATE:
                    y, up = minimum(y, splat(b)), maximum(minimum(up, splat(b)), splat(-b)) + splat(1)
                    logit = y * splat(a)
                y = y / (splat(1) + exp(splat(0) - logit)) * up
            else:
                y = y * splat(a)
            if half + LANES <= width:
                start = (first + row) * out.shape[1] + column + half
                store(out, start, y + load(out, start) if kind == ADD else y)
                continue
            store(sums, place, y)
            for lane in range(half, width):
                before = out[first + row, column + lane] if kind == ADD else np.float32(0)
                out[first + row, column + lane] = before + sums[row * PANEL + lane]


@intrinsic
def _driver_task(_: Any) -> Any:
    return types.int64(), lambda context, builder, _, __: emit_task(context, builder, _drive, DRIVER_ARGUMENTS)


@kernel
def driver_address() -> int:
    """The driver's address, for `PackedLinear.driver`."""
    return _driver_task()  # type: ignore[no-any-return]
