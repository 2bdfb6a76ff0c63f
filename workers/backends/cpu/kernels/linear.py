"""Products with packed weights, and the norm that precedes them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.backends.cpu.kernels.jit import kernel
from workers.backends.cpu.kernels.simd import LANES, Floats, exp, lane_sum, load, splat, store
from workers.backends.cpu.kernels.team import Board, claim, teamwork
from workers.backends.cpu.kernels.tiles import PANEL, PANEL_ROWS, panel_tile

# [outputs / 32][inputs][32 outputs]. uint32 holds pairs of bfloat16, and uint16 holds float16.
Panels = NDArray[Any]

_BAND_ROWS = 16 * PANEL_ROWS  # activations that stay in the cache while the weights stream past

# How `project` finishes. Not an enum: Numba takes microseconds to dispatch on one.
WRITE = 0
ADD = 1  # to what the output holds: the residual connection
GATE = 2  # silu(first half of a panel) * second half


@teamwork
def project(board: Board, out: Floats, x: Floats, panels: Panels, bias: Floats, finish: int) -> None:
    """`x @ weights + bias`, finished into `out` while each tile is still in the cache."""
    count, depth, stride = panels.shape
    items = count * -(-len(x) // _BAND_ROWS)
    sums = np.empty(PANEL_ROWS * PANEL, np.float32)
    item = claim(board)
    while item < items:
        following = claim(board)
        band, panel = divmod(item, count)
        first, last = band * _BAND_ROWS, min(len(x), (band + 1) * _BAND_ROWS)
        # The band's tiles share out fetching the next panel, so memory and arithmetic overlap throughout.
        ahead = following % count * depth * stride
        pace = max(1, stride // -(-(last - first) // PANEL_ROWS))
        for row in range(first, last, PANEL_ROWS):
            rows = min(PANEL_ROWS, last - row)
            activations = (x, row * x.shape[1], x.shape[1])
            weights = (panels, panel * depth * stride, stride)
            panel_tile((sums, 0, PANEL), activations, weights, (panels, ahead, pace), rows, depth)
            ahead += pace * depth
            for index in range(rows):
                low = load(sums, index * PANEL) + load(bias, panel * PANEL)
                high = load(sums, index * PANEL + LANES) + load(bias, panel * PANEL + LANES)
                start = (row + index) * out.shape[1]
                if finish == GATE:
                    store(out, start + panel * LANES, low / (splat(1) + exp(splat(0) - low)) * high)
                    continue
                start += panel * PANEL
                if finish == ADD:
                    low, high = low + load(out, start), high + load(out, start + LANES)
                store(out, start, low)
                store(out, start + LANES, high)
        item = following


@kernel
def rms_norm(x: Floats, weight: Floats, size: int, epsilon: float) -> Floats:
    """Rows hold `size` values, then zeros up to a whole panel."""
    out = np.empty_like(x)
    width = x.shape[1]
    for start in range(0, x.size, width):
        squares = splat(0)
        for column in range(0, width, LANES):
            squares = squares + load(x, start + column) * load(x, start + column)
        scale = splat(1 / np.sqrt(lane_sum(squares) / size + epsilon))
        for column in range(0, width, LANES):
            store(out, start + column, load(x, start + column) * scale * load(weight, column))
    return out
