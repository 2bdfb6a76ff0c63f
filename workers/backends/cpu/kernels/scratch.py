"""A step's activations lie in one buffer that is kept, since fresh memory costs a fault for every page."""

from workers.backends.cpu.kernels.jit import kernel
from workers.backends.cpu.kernels.simd import LANES, Floats
from workers.backends.cpu.kernels.tiling import PANEL

MOST_PADDING = PANEL + LANES


@kernel
def carve(scratch: Floats, rows: int, columns: int) -> tuple[Floats, Floats]:
    """A matrix, and the rest. Rows are an odd number of cache lines, so that they do not compete for one set."""
    width = -(-columns // PANEL) * PANEL + LANES
    return scratch[: rows * width].reshape(rows, width), scratch[rows * width :]
