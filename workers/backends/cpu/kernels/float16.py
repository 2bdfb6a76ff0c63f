"""float16, which Numba has no arrays of: kernels hold it as uint16."""

from typing import Any

from llvmlite import ir
from numba import types

from muster.workers.backends.cpu.kernels.isa import CONVERTS_FLOAT16
from muster.workers.backends.cpu.kernels.jit import intrinsic
from muster.workers.backends.cpu.kernels.simd import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LANES,
    emit_data,
    emit_larger,
    emit_smaller,
    emit_store,
    vector,
)

_LARGEST = 65504.0


def emit_from_float16(builder: Any, halves: Any) -> Any:
    lanes = halves.type.count
    floats, ints = ir.VectorType(FLOAT, lanes), ir.VectorType(INT, lanes)
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)
    # Sign, exponent and fraction move to their float32 places, and the product corrects the exponent's bias.
    moved = builder.and_(builder.shl(builder.sext(halves, ints), ints([13] * lanes)), ints([~0x70000000] * lanes))
    return builder.fmul(builder.bitcast(moved, floats), floats([2.0**112] * lanes))


def _emit_to_float16(builder: Any, values: Any) -> Any:
    """The nearest that are finite."""
    values = emit_smaller(builder, values, FLOATS([_LARGEST] * LANES))
    values, halves = emit_larger(builder, values, FLOATS([-_LARGEST] * LANES)), ir.VectorType(ir.IntType(16), LANES)
    if CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(values, ir.VectorType(ir.HalfType(), LANES)), halves)

    def each(number: int) -> Any:
        return INTS([number] * LANES)

    bits = builder.bitcast(builder.fmul(values, FLOATS([2.0**-112] * LANES)), INTS)
    half_to_even = builder.add(builder.and_(builder.lshr(bits, each(13)), each(1)), each(0xFFF))
    magnitude = builder.lshr(builder.add(bits, half_to_even), each(13))
    sign = builder.and_(builder.lshr(bits, each(16)), each(0x8000))
    return builder.trunc(builder.or_(magnitude, sign), halves)


@intrinsic
def store_narrowed(_: Any, array: Any, offset: Any, stride: Any, count: Any, values: Any) -> Any:
    """Stores the first `count` of a vector's lanes, `stride` apart, as `array` holds its numbers."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        first, step, lanes = builder.gep(emit_data(context, builder, array, args[0]), [args[1]]), args[2], args[3]
        numbers = _emit_to_float16(builder, args[4]) if array.dtype == types.uint16 else args[4]
        is_whole = builder.and_(
            builder.icmp_signed("==", step, step.type(1)), builder.icmp_signed(">=", lanes, lanes.type(LANES))
        )
        with builder.if_else(is_whole) as (at_once, one_by_one):
            with at_once:
                emit_store(builder, first, step.type(0), numbers)
            with one_by_one:
                for lane in map(step.type, range(LANES)):
                    with builder.if_then(builder.icmp_signed("<", lane, lanes), likely=True):
                        emit_store(builder, first, builder.mul(lane, step), builder.extract_element(numbers, lane))

    return types.void(array, types.intp, types.intp, types.intp, vector), emit
