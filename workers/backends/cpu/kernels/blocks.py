"""The decoder's coarse operations, each one call, so that Python runs twice a layer."""

from workers.backends.cpu.kernels.attention import BLOCK_TOKENS, Pages, attend
from workers.backends.cpu.kernels.formats import PackedLinear
from workers.backends.cpu.kernels.jit import kernel
from workers.backends.cpu.kernels.linear import ADD, GATE, WRITE, Norm, project, project_normed
from workers.backends.cpu.kernels.rotary import rotate_and_store
from workers.backends.cpu.kernels.scratch import carve
from workers.backends.cpu.kernels.simd import LANES, Floats, Ints
from workers.backends.cpu.kernels.team import Board, alone_unless
from workers.backends.cpu.kernels.tiling import PANEL


@kernel
def add_attention(
    board: Board,
    hidden: Floats,
    weights: tuple[Norm, PackedLinear, Floats, PackedLinear],
    cache: tuple[Pages, Pages],
    heads: int,
    window: int,
    places: tuple[Ints, Ints, Floats, Ints, Ints],
    keeps_hidden: bool,
    spare: Floats,
) -> None:
    """Of several ranks, only one `keeps_hidden`, since their results are summed."""
    norm, opening, head_norms, closing = weights
    keys, values = cache
    positions, slots, rotation, bands, tables = places
    _, kv_heads, size, _ = keys.shape

    qkv, spare = carve(spare, len(hidden), (len(opening.starts) - 1) * PANEL)
    project_normed(board, qkv, hidden, norm, opening, WRITE, spare)
    storers = alone_unless(board, len(hidden) > BLOCK_TOKENS)
    rotate_and_store(storers, qkv, heads, head_norms, norm[2], rotation, slots, keys, values)
    mixed, spare = carve(spare, len(hidden), heads * size)
    attend(board, mixed, qkv, heads // kv_heads, keys, values, positions, bands, tables, window)
    project(board, hidden, mixed, heads * size, closing, ADD if keeps_hidden else WRITE, spare)


@kernel
def add_mlp(
    board: Board, hidden: Floats, norm: Norm, gated: PackedLinear, down: PackedLinear, keeps_hidden: bool, spare: Floats
) -> None:
    size = (len(gated.starts) - 1) * LANES
    inner, spare = carve(spare, len(hidden), size)
    project_normed(board, inner, hidden, norm, gated, GATE, spare)
    project(board, hidden, inner, size, down, ADD if keeps_hidden else WRITE, spare)
