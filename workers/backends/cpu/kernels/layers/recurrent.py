"""The causal convolution and the gated delta rule: the kernels that carry a state from token to token.

Both take a chunk's tokens one by one, so that the bits do not depend on where a prompt was cut into chunks.
`chunks` is [chunks, 4]: the first token, the number of tokens, the state slot to begin from (-1 for zeros), and the
slot to leave the state in. The state after token t is also copied to `snapshot_slots[t]`, unless that is negative.
"""

import math

import numpy as np

from muster.workers.backends.cpu.kernels.items import items
from muster.workers.backends.cpu.kernels.jit import kernel
from muster.workers.backends.cpu.kernels.layers.vectors import dot, element, load_up_to, sigmoid, store_up_to
from muster.workers.backends.cpu.kernels.simd import LANES, Floats, Ints, fma, load, prefetch, splat, store
from muster.workers.backends.cpu.kernels.thread_pool import PoolState

STRIP = 2 * LANES  # columns of a delta net's state, which stay in the level 1 cache over a run of tokens

_CHANNELS_AN_ITEM = 1024
_RUN = 64  # tokens whose queries and keys stay in the level 2 cache over all strips
_AHEAD = 3  # tokens, for prefetching
_L2_NORM_EPSILON = 1e-6
_LEAST_LOG_DECAY = -40.0  # as good as zero, and it keeps the state from slow subnormal numbers


@kernel
def _copy(out: Floats, out_at: int, x: Floats, x_at: int, size: int) -> None:
    """A negative `x_at` stands for zeros."""
    for column in range(0, size, LANES):
        value = load_up_to(x, x_at + column, size - column) if x_at >= 0 else splat(0)
        store_up_to(out, out_at + column, size - column, value)


@kernel
def causal_conv(
    pool: PoolState,
    out: Floats,
    x: Floats,
    weight: Floats,
    bias: Floats,
    dilation: int,
    has_silu: bool,
    state: Floats,
    chunks: Ints,
    snapshot_slots: Ints,
) -> None:
    """Depthwise. `weight` is [width, channels], `state` [slots, inputs, channels]; `bias` is optional."""
    (width, channels), history = weight.shape, state.shape[1]
    parts = -(-channels // _CHANNELS_AN_ITEM)
    opening = np.empty((2 * history, _CHANNELS_AN_ITEM), np.float32)  # the inputs before the chunk, then its first
    tap_starts = np.empty(width, np.int64)
    for index in items(pool, len(chunks) * parts):
        chunk, channel = index // parts, index % parts * _CHANNELS_AN_ITEM
        first, count, source, own_slot = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2], chunks[chunk, 3]
        size = min(_CHANNELS_AN_ITEM, channels - channel)
        for row in range(history):
            _copy(opening, row * _CHANNELS_AN_ITEM, state, (source * history + row) * channels + channel, size)
        for row in range(min(history, count)):
            _copy(opening, (history + row) * _CHANNELS_AN_ITEM, x, (first + row) * x.shape[1] + channel, size)

        for token in range(first, first + count):
            inputs, newest = x, token * x.shape[1] + channel
            if token - first < history:
                inputs, newest = opening, (history + token - first) * _CHANNELS_AN_ITEM
            stride, target = inputs.shape[1], token * out.shape[1] + channel
            for tap in range(width):
                tap_starts[tap] = newest - (width - 1 - tap) * dilation * stride
            for column in range(0, size, LANES):
                rest = size - column
                prefetch(x, (token + _AHEAD) * x.shape[1] + channel + column)
                prefetch(out, target + _AHEAD * out.shape[1] + column)
                total = load_up_to(bias, channel + column, rest) if len(bias) else splat(0)
                for tap in range(width):
                    value = load_up_to(inputs, element(tap_starts, tap) + column, rest)
                    total = fma(value, load_up_to(weight, tap * channels + channel + column, rest), total)
                store_up_to(out, target + column, rest, total * sigmoid(total) if has_silu else total)

            for slot in (snapshot_slots[token], own_slot if token == first + count - 1 else -1):
                for row in range(history if slot >= 0 else 0):
                    kept = newest - (history - 1 - row) * stride
                    _copy(state, (slot * history + row) * channels + channel, inputs, kept, size)


@kernel
def delta_rule(
    pool: PoolState,
    out: Floats,
    qkv: Floats,
    beta: Floats,
    alpha: Floats,
    alpha_bias: Floats,
    decay_rate: Floats,
    key_head_of: Ints,
    key_heads: int,
    value_dim: int,
    state: Floats,
    chunks: Ints,
    snapshot_slots: Ints,
) -> None:
    """`spec.GatedDeltaNet`, from the convolution's output to q @ S. An item is one value head of one chunk.

    `state` is [slots, value heads, strips, key_dim * STRIP]: the columns of S do not depend on each other. One pass
    over a strip updates it, reads it with this token's query, and reads it with the next token's key.
    """
    _, heads, strips, strip_size = state.shape
    key_dim, head_size, stride = strip_size // STRIP, strips * strip_size, qkv.shape[1]
    factors = np.empty((_RUN, 4), np.float32)  # a token's query scale, key scale, decay and beta
    for index in items(pool, len(chunks) * heads):
        chunk, head = divmod(index, heads)
        first, count, source, own_slot = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2], chunks[chunk, 3]
        query, key = key_head_of[head] * key_dim, (key_heads + key_head_of[head]) * key_dim
        value, own = 2 * key_heads * key_dim + head * value_dim, (own_slot * heads + head) * head_size
        if source != own_slot:
            _copy(state, own, state, (source * heads + head) * head_size, head_size)

        for start in range(first, first + count, _RUN):
            stop = min(start + _RUN, first + count)
            for token in range(start, stop):
                q, k, step = token * stride + query, token * stride + key, alpha[token, head] + alpha_bias[head]
                softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
                factors[token - start, 0] = 1 / math.sqrt((dot(qkv, q, qkv, q, key_dim) + _L2_NORM_EPSILON) * key_dim)
                factors[token - start, 1] = 1 / math.sqrt(dot(qkv, k, qkv, k, key_dim) + _L2_NORM_EPSILON)
                factors[token - start, 2] = math.exp(max(decay_rate[head] * softplus, _LEAST_LOG_DECAY))
                factors[token - start, 3] = 1 / (1 + math.exp(-beta[token, head]))

            for strip in range(strips):
                at, column, rest = own + strip * strip_size, strip * STRIP, value_dim - strip * STRIP
                recalled_low = recalled_high = splat(0)  # k @ S, before the norm and the decay
                for row in range(key_dim):
                    factor = splat(element(qkv, start * stride + key + row))
                    recalled_low = fma(load(state, at + row * STRIP), factor, recalled_low)
                    recalled_high = fma(load(state, at + row * STRIP + LANES), factor, recalled_high)
                    prefetch(state, at + strip_size + row * STRIP)

                for token in range(start, stop):
                    query_scale, key_scale = splat(factors[token - start, 0]), splat(factors[token - start, 1])
                    decay, strength = splat(factors[token - start, 2]), splat(factors[token - start, 3]) * key_scale
                    here, following = token * stride, min(token + 1, stop - 1) * stride
                    v, target = here + value + column, token * out.shape[1] + head * value_dim + column
                    for half in (0, LANES):  # rows lie too far apart for the CPU to see them coming
                        prefetch(qkv, v + _AHEAD * stride + half)
                        prefetch(out, target + _AHEAD * out.shape[1] + half)
                        prefetch(qkv, here + _RUN * stride + query + column + half)
                        prefetch(qkv, here + _RUN * stride + key + column + half)
                    kept = decay * key_scale
                    delta_low = (load_up_to(qkv, v, rest) - recalled_low * kept) * strength
                    delta_high = (load_up_to(qkv, v + LANES, rest - LANES) - recalled_high * kept) * strength
                    out_low = out_high = recalled_low = recalled_high = splat(0)
                    for row in range(key_dim):
                        place, factor = at + row * STRIP, splat(element(qkv, here + key + row))
                        low = fma(factor, delta_low, load(state, place) * decay)
                        high = fma(factor, delta_high, load(state, place + LANES) * decay)
                        store(state, place, low)
                        store(state, place + LANES, high)
                        factor = splat(element(qkv, here + query + row))
                        out_low, out_high = fma(low, factor, out_low), fma(high, factor, out_high)
                        factor = splat(element(qkv, following + key + row))
                        recalled_low, recalled_high = fma(low, factor, recalled_low), fma(high, factor, recalled_high)
                        if token == first:
                            prefetch(state, place + strip_size + LANES)
                    store_up_to(out, target, rest, out_low * query_scale)
                    store_up_to(out, target + LANES, rest - LANES, out_high * query_scale)
                    slot = snapshot_slots[token]
                    if slot >= 0:
                        _copy(state, (slot * heads + head) * head_size + strip * strip_size, state, at, strip_size)
