"""RMSNorm, gates, scaling and RoPE: the kernels that treat each token by itself. An item is a few rows."""

import math

import numpy as np

from muster.workers.backends.cpu.kernels.items import items
from muster.workers.backends.cpu.kernels.jit import kernel
from muster.workers.backends.cpu.kernels.layers.vectors import dot, load_up_to, sigmoid, store_up_to
from muster.workers.backends.cpu.kernels.simd import LANES, Floats, Ints, fma, splat
from muster.workers.backends.cpu.kernels.thread_pool import PoolState

ROWS_AN_ITEM = 8

# The functions that `gate` applies. Not an enum: Numba takes microseconds to dispatch on one.
IDENTITY, SIGMOID, SILU, GELU_TANH = range(4)

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)  # gelu(x) = x * sigmoid(linear * x + cubic * x**3)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@kernel
def rms_norm(
    pool: PoolState, out: Floats, x: Floats, weight: Floats, groups: int, epsilon: float, scale: float, adds: bool
) -> None:
    """Writes or adds `scale` times the norm of each of a row's `groups`. `weight` is [1 or groups, size]."""
    size = weight.shape[1]
    for index in items(pool, -(-len(x) // ROWS_AN_ITEM)):
        for row in range(index * ROWS_AN_ITEM, min((index + 1) * ROWS_AN_ITEM, len(x))):
            for group in range(groups):
                source, target = row * x.shape[1] + group * size, row * out.shape[1] + group * size
                gains = group * size if len(weight) > 1 else 0
                factor = splat(scale / math.sqrt(dot(x, source, x, source, size) / size + epsilon))
                for column in range(0, size, LANES):
                    rest = size - column
                    value = load_up_to(x, source + column, rest) * factor * load_up_to(weight, gains + column, rest)
                    if adds:
                        value = value + load_up_to(out, target + column, rest)
                    store_up_to(out, target + column, rest, value)


@kernel
def rescale(pool: PoolState, out: Floats, x: Floats, size: int, scale: float, adds: bool) -> None:
    """Writes or adds scale * x."""
    for index in items(pool, -(-len(x) // ROWS_AN_ITEM)):
        for row in range(index * ROWS_AN_ITEM, min((index + 1) * ROWS_AN_ITEM, len(x))):
            for column in range(0, size, LANES):
                rest, target = size - column, row * out.shape[1] + column
                value = load_up_to(x, row * x.shape[1] + column, rest) * splat(scale)
                if adds:
                    value = value + load_up_to(out, target, rest)
                store_up_to(out, target, rest, value)


@kernel
def gate(pool: PoolState, out: Floats, gates: Floats, x: Floats, size: int, function: int) -> None:
    """out = function(gates) * x"""
    for index in items(pool, -(-len(x) // ROWS_AN_ITEM)):
        for row in range(index * ROWS_AN_ITEM, min((index + 1) * ROWS_AN_ITEM, len(x))):
            for column in range(0, size, LANES):
                rest = size - column
                value = load_up_to(gates, row * gates.shape[1] + column, rest)
                if function == GELU_TANH:
                    value = value * sigmoid(value * fma(value * value, splat(_GELU_CUBIC), splat(_GELU_LINEAR)))
                elif function == SILU:
                    value = value * sigmoid(value)
                elif function == SIGMOID:
                    value = sigmoid(value)
                value = value * load_up_to(x, row * x.shape[1] + column, rest)
                store_up_to(out, row * out.shape[1] + column, rest, value)


@kernel
def softcap(pool: PoolState, x: Floats, cap: float) -> None:
    """x = cap * tanh(x / cap), over whole rows."""
    for row in items(pool, len(x)):
        for column in range(0, x.shape[1], LANES):
            rest, at = x.shape[1] - column, row * x.shape[1] + column
            value = load_up_to(x, at, rest)
            capped = fma(sigmoid(value * splat(2 / cap)), splat(2 * cap), splat(-cap))
            # Adding x - x keeps a value that is not finite from being hidden from the sampler.
            store_up_to(x, at, rest, capped + (value - value))


@kernel
def rotations(positions: Ints, shift: int, frequencies: Floats, scale: float) -> Floats:
    """RoPE's table, [tokens, cosine and sine, pairs]. Angles are rounded to float32, as they were in training."""
    out = np.empty((len(positions), 2, len(frequencies)), np.float32)
    for token in range(len(positions)):
        for index in range(len(frequencies)):
            angle = np.float64(np.float32(positions[token] + shift) * frequencies[index])
            out[token, 0, index] = math.cos(angle) * scale
            out[token, 1, index] = math.sin(angle) * scale
    return out


@kernel
def rope(pool: PoolState, x: Floats, heads: int, head_dim: int, rotation: Floats) -> None:
    """Rotates the first 2 * pairs numbers of each head, in place. `rotation` is from `rotations`."""
    pairs = rotation.shape[2]
    for index in items(pool, -(-len(x) // ROWS_AN_ITEM)):
        for row in range(index * ROWS_AN_ITEM, min((index + 1) * ROWS_AN_ITEM, len(x))):
            for column in range(0, pairs, LANES):
                rest = pairs - column
                cosine = load_up_to(rotation, 2 * row * pairs + column, rest)
                sine = load_up_to(rotation, (2 * row + 1) * pairs + column, rest)
                for head in range(heads):
                    at = row * x.shape[1] + head * head_dim + column
                    low, high = load_up_to(x, at, rest), load_up_to(x, at + pairs, rest)
                    store_up_to(x, at, rest, low * cosine - high * sine)
                    store_up_to(x, at + pairs, rest, high * cosine + low * sine)
