"""bfloat16 in 12 bits, without loss, as `kernels/compact_tiles.py` describes."""

import torch

from workers.backends.cpu.kernels.compact_tiles import EXPONENTS, LINE_BYTES, PIECES, STEP
from workers.backends.cpu.kernels.simd import LANES
from workers.backends.cpu.kernels.tiling import PANEL

_FRACTION_BITS = 7


def compact_panels(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    count, steps = len(weight), weight.shape[2] // STEP
    lines = torch.empty(count, 1 - (-steps // LINE_BYTES) + STEP * steps, PANEL, dtype=torch.int16)
    header, body = lines[:, : -STEP * steps], lines[:, -STEP * steps :].unflatten(1, (steps, STEP))
    body.view(count, -1, LANES, 2).copy_(weight.view(torch.int16).view(count, 2, LANES, -1).permute(0, 3, 2, 1))

    sizes = body & 0x7FFF
    bases = ((sizes.amax((1, 2), keepdim=True) >> _FRACTION_BITS) + 1 - EXPONENTS).clamp_(min=0) << _FRACTION_BITS
    is_plain = sizes.sub_(bases).amin((2, 3)) < 0
    plain = body[is_plain]
    fourth = body.sub_(bases)[:, :, -1]
    for line, shift, bits in PIECES:
        body[:, :, line] |= (fourth & bits) << shift if shift > 0 else (fourth >> -shift) & (bits >> -shift)
    body[is_plain] = plain

    header.zero_()[:, 0] = bases.flatten(1)
    header[:, 1:].view(torch.uint8).flatten(1)[:, :steps] = is_plain
    is_kept = torch.ones(lines.shape[:2], dtype=torch.bool)
    is_kept[:, header.shape[1] + STEP - 1 :: STEP] = is_plain
    kept = lines.flatten(0, 1).index_select(0, is_kept.flatten().nonzero()[:, 0])
    return kept.view(torch.uint8), is_kept.sum(1) * LINE_BYTES
