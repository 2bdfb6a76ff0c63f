"""Products with packed weights, and the norm that precedes them."""

from typing import Any

import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

from workers.backends.cpu.kernels.byte_tiles import BITS, GROUP, GROUP_WORDS, byte_tile, quantize_group
from workers.backends.cpu.kernels.float_tiles import panel_tile
from workers.backends.cpu.kernels.jit import intrinsic, kernel
from workers.backends.cpu.kernels.processor import BYTE_ROWS, PANEL_ROWS
from workers.backends.cpu.kernels.scratch import carve
from workers.backends.cpu.kernels.simd import LANES, Floats, exp, lane_sum, load, splat, store
from workers.backends.cpu.kernels.team import Board, alone_unless, claim, teamwork
from workers.backends.cpu.kernels.tiling import PANEL

# [outputs / 32][inputs][32 outputs]. uint32 holds pairs of bfloat16, and uint16 holds float16.
# Quantised weights are [outputs / 32][inputs / 32][a group's bytes].
Panels = NDArray[Any]
PackedLinear = tuple[Panels, Floats]  # weights and bias
Norm = tuple[Floats, int, float]  # weight, size and epsilon

_BAND_BYTES = 384 << 10  # of activations, which stay in the level 2 cache while the weights stream past
_FEWEST_BAND_ROWS = 24  # with fewer, the weights could not stream fast enough
_ROWS_AN_ITEM = 16

# How `project` finishes. Not an enum: Numba takes microseconds to dispatch on one.
WRITE = 0
ADD = 1  # to what the output holds: the residual connection
GATE = 2  # silu(first half of a panel) * second half


def project(board: Board, out: Floats, x: Floats, size: int, linear: PackedLinear, finish: int, spare: Floats) -> None:
    """`x[:, :size] @ weights + bias`, for kernels to call. It may write over `spare`, and the rest of `x`."""
    raise NotImplementedError


@overload(project)  # type: ignore[untyped-decorator]
def _project_by_format(board: Any, out: Any, x: Any, size: Any, linear: Any, finish: Any, spare: Any) -> Any:
    def as_floats(board: Any, out: Any, x: Any, size: Any, linear: Any, finish: Any, spare: Any) -> None:
        _multiply(board, out, x, linear[0], linear[1], finish, PANEL_ROWS)

    def as_bytes(board: Any, out: Any, x: Any, size: Any, linear: Any, finish: Any, spare: Any) -> None:
        groups = carve(spare, len(x), linear[0].shape[1] * GROUP_WORDS)[0]
        _quantize(alone_unless(board, len(x) > _ROWS_AN_ITEM), groups, x, size, linear[0])
        _multiply(board, out, groups, linear[0], linear[1], finish, BYTE_ROWS)

    return as_bytes if linear[0].dtype in BITS else as_floats


@intrinsic
def _tile(context: Any, out: Any, x: Any, strip: Any, ahead: Any, rows: Any, depth: Any) -> Any:
    tile: Any = byte_tile if strip[0].dtype in BITS else panel_tile
    return tile.__wrapped__(context, out, x, strip, ahead, rows, depth)


@teamwork
def _quantize(board: Board, groups: Floats, x: Floats, size: int, panels: Panels) -> None:
    count = panels.shape[1]
    first = claim(board) * _ROWS_AN_ITEM
    while first < len(x):
        for row in range(first, min(first + _ROWS_AN_ITEM, len(x))):
            for column in range(size, count * GROUP):
                x[row, column] = 0
            for group in range(count):
                start = row * x.shape[1] + group * GROUP
                place = row * groups.shape[1] + group * GROUP_WORDS
                quantize_group(groups, place, load(x, start), load(x, start + LANES), panels)
        first = claim(board) * _ROWS_AN_ITEM


@teamwork
def _multiply(board: Board, out: Floats, x: Floats, panels: Panels, bias: Floats, finish: int, tile_rows: int) -> None:
    """Each tile is finished into `out` while it is still in the cache."""
    count, depth, stride = panels.shape
    bands = -(-len(x) // max(_FEWEST_BAND_ROWS, _BAND_BYTES // x.strides[0]))
    band_rows = -(-len(x) // max(1, bands * tile_rows)) * tile_rows
    items = count * -(-len(x) // max(1, band_rows))
    sums = np.empty(tile_rows * PANEL, np.float32)
    item = claim(board)
    while item < items:
        following = claim(board)
        band, panel = divmod(item, count)
        first, last = band * band_rows, min(len(x), (band + 1) * band_rows)
        # The band's tiles share out fetching the next panel, so memory and arithmetic overlap throughout.
        # Beyond the last lies the first of the next product.
        ahead = (following % count if following < items else following - items + count) * depth * stride
        pace = -(-stride // -(-(last - first) // tile_rows))
        for row in range(first, last, tile_rows):
            rows = min(tile_rows, last - row)
            activations = (x, row * x.shape[1], x.shape[1])
            weights = (panels, panel * depth * stride, stride, LANES)
            _tile((sums, 0, PANEL), activations, weights, (panels, ahead, pace, pace // 2), rows, depth)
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


@teamwork
def _normalize(board: Board, out: Floats, x: Floats, weight: Floats, size: int, epsilon: float) -> None:
    """Rows hold `size` values, then zeros up to a whole panel."""
    first = claim(board) * _ROWS_AN_ITEM
    while first < len(x):
        for row in range(first, min(first + _ROWS_AN_ITEM, len(x))):
            start, squares = row * x.shape[1], splat(0)
            for column in range(0, len(weight), LANES):
                squares = squares + load(x, start + column) * load(x, start + column)
            scale = splat(1 / np.sqrt(lane_sum(squares) / size + epsilon))
            for column in range(0, len(weight), LANES):
                store(out, row * out.shape[1] + column, load(x, start + column) * scale * load(weight, column))
        first = claim(board) * _ROWS_AN_ITEM


@kernel
def project_normed(
    board: Board, out: Floats, hidden: Floats, norm: Norm, linear: PackedLinear, finish: int, spare: Floats
) -> None:
    weight, size, epsilon = norm
    normed, spare = carve(spare, len(hidden), size)
    _normalize(alone_unless(board, len(hidden) > _ROWS_AN_ITEM), normed, hidden, weight, size, epsilon)
    project(board, out, normed, size, linear, finish, spare)
