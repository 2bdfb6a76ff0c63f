"""The kernels of a residual that is several streams: hyper-connections, and the n-gram embedding's gate.

A row of streams is [streams * size].
"""

import math

from muster.workers.backends.cpu.kernels.items import items
from muster.workers.backends.cpu.kernels.jit import kernel
from muster.workers.backends.cpu.kernels.layers.vectors import dot, load_up_to, sigmoid, store_up_to
from muster.workers.backends.cpu.kernels.simd import LANES, Floats, fma, splat
from muster.workers.backends.cpu.kernels.thread_pool import PoolState


@kernel
def mix_streams(pool: PoolState, out: Floats, gates: Floats, x: Floats, streams: int, size: int) -> None:
    """out = the mean over the streams of sigmoid(gates) * x"""
    for token in items(pool, len(x)):
        for column in range(0, size, LANES):
            rest, total = size - column, splat(0)
            for at in range(column, streams * size, size):
                weight = sigmoid(load_up_to(gates, token * gates.shape[1] + at, rest))
                total = fma(weight, load_up_to(x, token * x.shape[1] + at, rest), total)
            store_up_to(out, token * out.shape[1] + column, rest, total / splat(streams))


@kernel
def add_to_streams(
    pool: PoolState, out: Floats, gates: Floats, x: Floats, streams: int, size: int, scale: float
) -> None:
    """out[s] += scale * sigmoid(gates[s]) * x. With one stream, this is also a shared expert's gate."""
    for token in items(pool, len(x)):
        for stream in range(streams):
            weight = splat(scale) * sigmoid(splat(gates[token, stream]))
            for column in range(0, size, LANES):
                rest, target = size - column, token * out.shape[1] + stream * size + column
                value = load_up_to(x, token * x.shape[1] + column, rest)
                store_up_to(out, target, rest, fma(weight, value, load_up_to(out, target, rest)))


@kernel
def gate_by_match(
    pool: PoolState, out: Floats, queries: Floats, keys: Floats, value: Floats, streams: int, size: int
) -> None:
    """out[s] = sigmoid(the signed square root of queries[s] . keys[s] / sqrt(size)) * value"""
    for token in items(pool, len(value)):
        for at in range(0, streams * size, size):
            match = dot(queries, token * queries.shape[1] + at, keys, token * keys.shape[1] + at, size)
            root = math.copysign(math.sqrt(max(abs(match) / math.sqrt(size), 1e-6)), match) if match else 0.0
            weight = sigmoid(splat(root))
            for column in range(0, size, LANES):
                gated = weight * load_up_to(value, token * value.shape[1] + column, size - column)
                store_up_to(out, token * out.shape[1] + at + column, size - column, gated)
