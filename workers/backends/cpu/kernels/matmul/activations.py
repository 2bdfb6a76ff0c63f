"""Activations as the tiles read them: gathered, padded with zeros, and quantised to 8 bits in groups of 32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from muster.workers.backends.cpu.kernels.items import items
from muster.workers.backends.cpu.kernels.jit import intrinsic
from muster.workers.backends.cpu.kernels.matmul.layout import (
    CORRECTED_OFFSET,
    CORRECTION_WORD,
    RECORD_WORDS,
    SCALE_WORD,
    SUM_WORD,
)
from muster.workers.backends.cpu.kernels.matmul.tiling import INDEX
from muster.workers.backends.cpu.kernels.simd import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LANES,
    ROUNDER,
    Floats,
    Ints,
    emit_across_lanes,
    emit_data,
    emit_larger,
    emit_math,
    emit_splat,
    emit_store,
    load,
    store,
    vector,
)
from muster.workers.backends.cpu.kernels.thread_pool import PoolState, parallel

GROUP = 2 * LANES
_GROUPS_AN_ITEM = 32


@parallel
def prepare_activations(
    pool: PoolState, floats: Floats, stride: int, records: Floats, x: Floats, inputs: int, sources: Ints, tiles: Ints
) -> None:
    """Fills whichever of `floats` and `records` is not empty. Tile `t` has the rows from `tiles[t]` to the next's."""
    groups = (inputs + GROUP - 1) // GROUP
    parts = (groups + _GROUPS_AN_ITEM - 1) // _GROUPS_AN_ITEM
    padded = np.zeros(GROUP, np.float32)
    for item in items(pool, (len(tiles) - 1) * parts):
        first_row, rows = tiles[item // parts], tiles[item // parts + 1] - tiles[item // parts]
        first_group = item % parts * _GROUPS_AN_ITEM
        for row in range(first_row, first_row + rows):
            source = sources[row] if len(sources) else row
            for group in range(first_group, min(first_group + _GROUPS_AN_ITEM, groups)):
                column = group * GROUP
                if column + GROUP <= inputs:
                    start = source * x.shape[1] + column
                    low, high = load(x, start), load(x, start + LANES)
                else:
                    for index in range(inputs - column):
                        padded[index] = x[source, column + index]
                    low, high = load(padded, 0), load(padded, LANES)
                if len(floats):
                    store(floats, row * stride + column, low)
                    store(floats, row * stride + column + LANES, high)
                if len(records):
                    _quantize(records, (first_row * groups + group * rows + row - first_row) * RECORD_WORDS, low, high)


@intrinsic
def _quantize(_: Any, records: Any, offset: Any, low: Any, high: Any) -> Any:
    """Writes two vectors of activations as the record at `records[offset:]`."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        record, halves = builder.gep(emit_data(context, builder, records, args[0]), [args[1]]), args[2:]
        sizes = emit_larger(builder, *(emit_math(builder, "fabs", half) for half in halves))
        scale = builder.fmul(emit_across_lanes(builder, emit_larger, sizes), FLOAT(1 / 127))
        inverse = emit_splat(builder, builder.fdiv(FLOAT(1), emit_larger(builder, scale, FLOAT(1e-30))))
        rounder, sums = FLOATS([ROUNDER] * LANES), []
        for index, half in enumerate(halves):
            rounded = builder.bitcast(emit_math(builder, "fmuladd", half, inverse, rounder), INTS)
            whole = builder.sub(rounded, builder.bitcast(rounder, INTS))
            emit_store(builder, record, INDEX(4 * index), builder.trunc(whole, ir.VectorType(ir.IntType(8), LANES)))
            sums.append(emit_across_lanes(builder, ir.IRBuilder.add, whole))
        total = builder.add(*sums)
        emit_store(builder, record, INDEX(SCALE_WORD), scale)
        emit_store(builder, record, INDEX(SUM_WORD), builder.sitofp(total, FLOAT))
        for index, each in enumerate([total, *sums]):
            emit_store(builder, record, INDEX(CORRECTION_WORD + index), builder.mul(each, INT(-CORRECTED_OFFSET)))

    return types.void(records, types.intp, vector, vector), emit
