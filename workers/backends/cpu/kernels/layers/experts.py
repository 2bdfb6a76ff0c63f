"""A mixture of experts around its two matmuls: choosing experts, grouping tokens by expert, and the weighted sum.

A token makes `top_k` choices, in the order of the experts. Choice c belongs to token c // top_k.
"""

import numpy as np

from muster.workers.backends.cpu.kernels.items import items
from muster.workers.backends.cpu.kernels.jit import kernel
from muster.workers.backends.cpu.kernels.layers.elementwise import ROWS_AN_ITEM
from muster.workers.backends.cpu.kernels.layers.vectors import load_up_to, sigmoid, store_up_to
from muster.workers.backends.cpu.kernels.simd import LANES, Floats, Ints, exp, fma, lane_sum, splat
from muster.workers.backends.cpu.kernels.thread_pool import PoolState

_LOWEST_RANK = -(2**63) + 1


@kernel
def choose_experts(
    pool: PoolState,
    choices: Ints,
    weights: Floats,
    logits: Floats,
    top_k: int,
    is_softmax: bool,
    normalizes: bool,
    epsilon: float,
    selection_bias: Floats,
    expert_scales: Floats,
) -> None:
    """`spec.Moe`'s routing. Fills `choices`, [tokens * top_k], and `weights`, [tokens, top_k]."""
    experts = len(expert_scales)
    scores, ranks = np.empty(experts, np.float32), np.empty(experts, np.int64)
    chosen = np.empty(top_k + 1, np.int64)
    for index in items(pool, -(-len(logits) // ROWS_AN_ITEM)):
        for token in range(index * ROWS_AN_ITEM, min((index + 1) * ROWS_AN_ITEM, len(logits))):
            _score(scores, logits, token, is_softmax)
            # Ranks are integers, so that no two are equal, even NaNs have an order, and these loops are vectorised.
            for expert in range(experts):
                bits = np.int64(np.float32(scores[expert] + selection_bias[expert]).view(np.int32))
                ranks[expert] = (bits ^ (bits >> 31 & 0x7FFFFFFF)) * 2**31 - expert
            cutoff = 2**62
            for _ in range(top_k):
                best = _LOWEST_RANK
                for expert in range(experts):
                    best = max(best, ranks[expert] if ranks[expert] < cutoff else _LOWEST_RANK)
                cutoff = best
            count, total = 0, 0.0
            for expert in range(experts):
                chosen[count] = expert
                count += ranks[expert] >= cutoff
            for place in range(top_k):
                total += scores[chosen[place]]
            factor = 1 / (total + epsilon) if normalizes else 1.0
            for place in range(top_k):
                expert = chosen[place]
                choices[token * top_k + place] = expert
                weights[token, place] = scores[expert] * factor * expert_scales[expert]


@kernel
def _score(scores: Floats, logits: Floats, token: int, is_softmax: bool) -> None:
    """The softmax of a token's logits, or their sigmoids."""
    experts, start, highest = len(scores), token * logits.shape[1], logits[token, 0]
    for expert in range(experts):
        highest = max(highest, logits[token, expert])
    total = splat(0)
    for column in range(0, experts, LANES):
        value = load_up_to(logits, start + column, experts - column)
        store_up_to(scores, column, experts - column, exp(value - splat(highest)) if is_softmax else sigmoid(value))
        total = total + load_up_to(scores, column, experts - column)
    divisor = splat(lane_sum(total) if is_softmax else 1)
    for column in range(0, experts, LANES):
        store_up_to(scores, column, experts - column, load_up_to(scores, column, experts - column) / divisor)


@kernel
def group_by_expert(_: PoolState, bounds: Ints, sources: Ints, rows: Ints, choices: Ints, top_k: int) -> None:
    """A counting sort. Expert e gets rows bounds[e]:bounds[e + 1], row r is token sources[r], choice c is rows[c]."""
    for expert in range(len(bounds)):
        bounds[expert] = 0
    for choice in range(len(choices)):
        bounds[choices[choice]] += 1
    for expert in range(1, len(bounds)):
        bounds[expert] += bounds[expert - 1]
    for choice in range(len(choices) - 1, -1, -1):  # which counts each expert's end down to its start
        row = bounds[choices[choice]] - 1
        bounds[choices[choice]], sources[row], rows[choice] = row, choice // top_k, row


@kernel
def sum_experts(
    pool: PoolState,
    out: Floats,
    x: Floats,
    size: int,
    rows: Ints,
    weights: Floats,
    top_k: int,
    scale: float,
    adds: bool,
) -> None:
    """Writes or adds `scale` times the weighted sum of each token's rows of `x`, in the order of the experts."""
    for token in items(pool, len(out)):
        for column in range(0, size, LANES):
            rest, target, total = size - column, token * out.shape[1] + column, splat(0)
            for place in range(top_k):
                value = load_up_to(x, rows[token * top_k + place] * x.shape[1] + column, rest)
                total = fma(value, splat(weights[token, place]), total)
            total = total * splat(scale)
            store_up_to(out, target, rest, total + load_up_to(out, target, rest) if adds else total)
