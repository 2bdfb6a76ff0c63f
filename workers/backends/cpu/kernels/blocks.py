"""The decoder's coarse operations, each one call, so that Python runs twice a layer."""

import numpy as np

from workers.backends.cpu.kernels.attention import attend, rotate_and_store
from workers.backends.cpu.kernels.jit import kernel
from workers.backends.cpu.kernels.linear import ADD, GATE, WRITE, Panels, project, rms_norm
from workers.backends.cpu.kernels.simd import LANES, Floats, Ints
from workers.backends.cpu.kernels.team import Board
from workers.backends.cpu.kernels.tiles import PANEL

PackedLinear = tuple[Panels, Floats]  # weights and bias
Norm = tuple[Floats, int, float]  # weight, size and epsilon


@kernel
def normed_product(board: Board, hidden: Floats, norm: Norm, linear: PackedLinear, finish: int) -> Floats:
    out = np.empty((len(hidden), len(linear[0]) * (LANES if finish == GATE else PANEL)), np.float32)
    project(board, out, rms_norm(hidden, *norm), linear[0], linear[1], finish)
    return out


@kernel
def add_attention(
    board: Board,
    hidden: Floats,
    weights: tuple[Norm, PackedLinear, Floats, PackedLinear],
    cache: tuple[Floats, Floats],
    heads: int,
    window: int,
    places: tuple[Ints, Ints, Floats, Ints, Ints],
    keeps_hidden: bool,
) -> None:
    """Of several ranks, only one `keeps_hidden`, since their results are summed."""
    norm, qkv, head_norms, output = weights
    keys, values = cache
    positions, slots, rotation, tiles, tables = places
    _, kv_heads, size, _ = keys.shape

    projected = normed_product(board, hidden, norm, qkv, WRITE)
    queries = np.empty((kv_heads, len(hidden) * heads // kv_heads, size), np.float32)
    rotate_and_store(board, queries, projected, head_norms, norm[2], rotation, slots, keys, values)
    mixed = np.empty((len(hidden), heads * size), np.float32)
    attend(board, mixed, queries, keys, values, positions, tiles, tables, window)
    project(board, hidden, mixed, output[0], output[1], ADD if keeps_hidden else WRITE)


@kernel
def add_mlp(
    board: Board, hidden: Floats, norm: Norm, gated: PackedLinear, down: PackedLinear, keeps_hidden: bool
) -> None:
    inner = normed_product(board, hidden, norm, gated, GATE)
    project(board, hidden, inner, down[0], down[1], ADD if keeps_hidden else WRITE)
