"""The register tile: a few rows of activations times a narrow strip of a matrix.

Every matrix product of the model, attention's two included, is made of these. Each output is summed over
the depth in order, in an accumulator of its own, so it does not depend on the tile's shape.
"""

import platform
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from workers.backends.cpu.kernels.jit import intrinsic
from workers.backends.cpu.kernels.simd import FLOAT, INT, LANES, emit_data, emit_load, emit_math, emit_splat, emit_store

PANEL = 2 * LANES  # outputs in one strip of packed weights

_FEATURES = (config.CPU_FEATURES or get_host_cpu_features()).split(",")
_HAS_AVX512 = "+avx512f" in _FEATURES
_CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine() != "x86_64"  # generic virtual machines do not
# The vectors of 16 sums that fit in registers beside the operands.
_ACCUMULATORS = 24 if _HAS_AVX512 else 6
PANEL_ROWS = 8 if _HAS_AVX512 else 6
ATTENTION_ROWS = 12 if _HAS_AVX512 else 6

_INDEX = ir.IntType(64)


class _Matrix(NamedTuple):
    """A kernel passes each as `(array, offset, stride)`."""

    pointer: Any
    stride: Any
    dtype: Any

    def offset(self, builder: Any, row: Any, column: Any) -> Any:
        return builder.add(builder.mul(row, self.stride), column)


def _unpack(context: Any, builder: Any, kind: Any, value: Any) -> _Matrix:
    array, offset, stride = (builder.extract_value(value, index) for index in range(3))
    return _Matrix(builder.gep(emit_data(context, builder, kind[0], array), [offset]), stride, kind[0].dtype)


def _emit_widened(builder: Any, strip: _Matrix, k: Any, columns: list[int], lanes: int) -> list[Any]:
    """Row `k` of the strip as float32 vectors that start at `columns`."""
    floats, ints = ir.VectorType(FLOAT, lanes), ir.VectorType(INT, lanes)

    def read(column: int, kind: Any) -> Any:
        return emit_load(builder, strip.pointer, strip.offset(builder, k, _INDEX(column)), kind)

    if strip.dtype == types.uint32:  # two bfloat16 in each lane: outputs j and j + 16
        pairs = read(columns[0], ints)
        halves = builder.shl(pairs, ints([16] * lanes)), builder.and_(pairs, ints([-65536] * lanes))
        return [builder.bitcast(half, floats) for half in halves]
    if strip.dtype == types.uint16:  # float16, which Numba has no arrays of
        return [_emit_from_float16(builder, read(column, ir.VectorType(ir.IntType(16), lanes))) for column in columns]
    return [read(column, floats) for column in columns]


def _emit_from_float16(builder: Any, halves: Any) -> Any:
    lanes = halves.type.count
    floats, ints = ir.VectorType(FLOAT, lanes), ir.VectorType(INT, lanes)
    if _CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)
    # Sign, exponent and fraction move to their float32 places, and the product mends the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(halves, ints), ints([13] * lanes)), ints([~0x70000000] * lanes))
    return builder.fmul(builder.bitcast(moved, floats), floats([2.0**112] * lanes))


def _emit_prefetch(builder: Any, ahead: _Matrix, k: Any) -> None:
    address = builder.gep(ahead.pointer, [builder.mul(k, ahead.stride)])
    address = builder.bitcast(address, cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(prefetch, [address, INT(0), INT(2), INT(1)])  # for reading, into the level 2 cache


def _emit_pass(
    builder: Any, matrices: list[_Matrix], depth: Any, rows: int, columns: list[int], lanes: int, resume: bool
) -> None:
    out, x, strip, ahead = matrices
    floats = ir.VectorType(FLOAT, lanes)
    places = [[out.offset(builder, _INDEX(row), _INDEX(column)) for column in columns] for row in range(rows)]
    sums = [[cgutils.alloca_once(builder, floats) for _ in columns] for _ in range(rows)]
    cells = [cell for row in range(rows) for cell in zip(places[row], sums[row], strict=True)]

    for place, total in cells:
        builder.store(emit_load(builder, out.pointer, place, floats) if resume else floats(None), total)
    with cgutils.for_range(builder, depth) as loop:
        _emit_prefetch(builder, ahead, loop.index)
        weights = _emit_widened(builder, strip, loop.index, columns, lanes)
        for row in range(rows):
            value = emit_load(builder, x.pointer, x.offset(builder, _INDEX(row), loop.index), FLOAT)
            factor = emit_splat(builder, value, lanes)
            for weight, total in zip(weights, sums[row], strict=True):
                builder.store(emit_math(builder, "fmuladd", factor, weight, builder.load(total)), total)
    for place, total in cells:
        emit_store(builder, out.pointer, place, builder.load(total))


def _tile(*, vectors: int, most_rows: int, resume: bool) -> Callable[..., Any]:
    """`tile(out, x, strip, ahead, rows, depth)` sets `out[:rows] = x[:rows, :depth] @ strip[:depth]`.

    The strip is `vectors` * 16 wide. With `resume`, the sums go on from what `out` holds. Memory at `ahead`
    is fetched meanwhile, for a later call.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        matrices = [_unpack(context, builder, signature.args[index], args[index]) for index in range(4)]
        done = builder.append_basic_block()
        by_rows = builder.switch(args[4], done)
        for rows in range(1, most_rows + 1):
            case = builder.append_basic_block()
            by_rows.add_case(rows, case)
            builder.position_at_end(case)
            lanes = LANES if rows * vectors <= _ACCUMULATORS else LANES // 2
            for first in range(0, LANES, lanes):
                columns = [first + LANES * index for index in range(vectors)]
                _emit_pass(builder, matrices, args[5], rows, columns, lanes, resume)
            builder.branch(done)
        builder.position_at_end(done)

    @intrinsic
    def tile(_: Any, out: Any, x: Any, strip: Any, ahead: Any, rows: Any, depth: Any) -> Any:
        return types.void(out, x, strip, ahead, types.int64, types.int64), emit

    return tile


panel_tile = _tile(vectors=2, most_rows=PANEL_ROWS, resume=False)
score_tile = _tile(vectors=1, most_rows=ATTENTION_ROWS, resume=False)
value_tile = _tile(vectors=1, most_rows=ATTENTION_ROWS, resume=True)
