"""Weights to groups of whole numbers with a scale, in the layout that `kernels/byte_tiles.py` describes."""

import numpy as np
import torch
from numpy.typing import NDArray

from workers.backends.cpu.kernels.byte_tiles import GROUP, SCALE_BYTES
from workers.backends.cpu.kernels.linear import Panels
from workers.backends.cpu.kernels.simd import LANES, Floats, Ints
from workers.backends.cpu.kernels.tiling import PANEL

# What a group's largest weight may become. With few levels it often pays to clip it, or to leave one unused.
_EXTREMES = {8: (-127.0,), 4: (-8.0, -7.0, -7.5, -8.5, -9.0)}
_WEIGHTS_AT_ONCE = 1 << 18  # which stay in the cache between the passes over them


def group_bytes(bits: int) -> int:
    return SCALE_BYTES + PANEL * GROUP * bits // 8


def quantize(weight: torch.Tensor, bits: int, memory: NDArray[np.uint8]) -> Panels:
    """`weight` is whole panels."""
    count, groups = len(weight) // PANEL, -(-weight.shape[1] // GROUP)
    packed = torch.from_numpy(memory).view(count, groups, -1)
    at_once = max(1, _WEIGHTS_AT_ONCE // weight[:PANEL].numel())
    for source, target in zip(weight.split(at_once * PANEL), packed.split(at_once), strict=True):
        padded = torch.nn.functional.pad(source.float(), (0, -weight.shape[1] % GROUP))
        levels, scales = _rounded(padded.view(-1, 2, LANES, groups, GROUP), bits)
        levels = levels.add_(1 << bits - 1).to(torch.uint8)
        if bits == 4:
            levels = levels[:, :1] | levels[:, 1:] << 4
        target[..., :SCALE_BYTES] = scales.bfloat16().permute(0, 3, 2, 1, 4).flatten(2).contiguous().view(torch.uint8)
        target.view(torch.int32)[..., LANES:] = levels.view(torch.int32).permute(0, 3, 4, 1, 2).flatten(2)
    return memory.view(np.int8 if bits == 8 else np.uint8).reshape(packed.shape)


def restore_rows(panels: Panels, panel: Ints, column: Ints) -> Floats:
    """Of an int8 matrix."""
    words = panels.view(np.uint32)
    scales = panels.view(np.uint16)[panel, :, 2 * (column % LANES) + column // LANES].astype(np.uint32) << 16
    quads = words[..., LANES:].reshape(*words.shape[:2], -1, PANEL)[panel, :, :, column]
    levels = (np.ascontiguousarray(quads).view(np.uint8) ^ 128).view(np.int8)
    return (levels * scales.view(np.float32)[..., None]).reshape(len(panel), -1)


def _rounded(groups: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme, reach = torch.where(highest > -lowest, highest, lowest), 1 << bits - 1

    def levels_at(scales: torch.Tensor) -> torch.Tensor:
        return (groups / torch.where(scales == 0, 1, scales)).round_().clamp_(-reach, reach - 1)

    options = torch.stack([(extreme / level).bfloat16().float() for level in _EXTREMES[bits]])
    scales = options[0]
    if len(options) > 1:
        errors = [levels_at(each).mul_(each).sub_(groups).square_().sum(-1, keepdim=True) for each in options]
        scales = options.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]
    return levels_at(scales), scales
