"""bfloat16 in 12 bits, without loss, as `kernels/compact_tiles.py` describes."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from workers.backends.cpu.kernels.compact_tiles import LINE_BYTES, STEP, write_compact_panel
from workers.backends.cpu.kernels.jit import compilation_lock
from workers.backends.cpu.kernels.simd import LANES
from workers.backends.cpu.kernels.tiling import PANEL


def compact_panels(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    _compile()
    count, inputs = len(weight), weight.shape[2]
    plain = weight.view(torch.int16).view(count, 2, LANES, inputs).permute(0, 3, 2, 1).contiguous()
    lines: NDArray[np.uint16] = np.zeros((count * (inputs + 2 + inputs // STEP // LINE_BYTES), PANEL), np.uint16)
    filled, lengths = 0, []
    for panel in plain.numpy().view(np.uint16).reshape(count, inputs, PANEL):
        lengths.append(write_compact_panel(lines[filled:], panel))
        filled += lengths[-1]
    return torch.from_numpy(lines[:filled].view(np.uint8)), torch.tensor(lengths) * LINE_BYTES


@cache
def _compile() -> None:
    with compilation_lock():
        write_compact_panel(np.zeros((2 + STEP, PANEL), np.uint16), np.zeros((STEP, PANEL), np.uint16))
