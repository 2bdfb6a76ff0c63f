"""Weights, rearranged once at load into the order in which the kernels read them."""

import contextlib
import mmap

import numpy as np
import torch
from numpy.typing import NDArray

from common.errors import SetupError
from workers.backends.cpu.kernels.byte_tiles import GROUP
from workers.backends.cpu.kernels.linear import PackedLinear, Panels
from workers.backends.cpu.kernels.simd import LANES, Floats, Ints
from workers.backends.cpu.kernels.tiling import PANEL
from workers.backends.cpu.quantizing import group_bytes, quantize, restore_rows
from workers.models.decoder import Linear

_KERNEL_DTYPES = {torch.bfloat16: np.uint32, torch.float16: np.uint16, torch.float32: np.float32}
_SLAB_BYTES = 256 << 20


def unpack_rows(linear: PackedLinear, ids: Ints) -> Floats:
    """Rows of the original matrix, so that a tied embedding needs no second copy."""
    panels, (panel, column) = linear[0], np.divmod(ids, PANEL)
    if panels.dtype == np.int8:
        return restore_rows(panels, panel, column)
    if panels.dtype == np.uint32:
        pairs = panels[panel, :, column % LANES]
        return np.where((column < LANES)[:, None], pairs << 16, pairs & 0xFFFF0000).view(np.float32)
    found = panels[panel, :, column]
    return (found.view(np.float16) if found.dtype == np.uint16 else found).astype(np.float32)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def untouched_memory(size: int) -> NDArray[np.uint8]:
    """Zeroed, aligned bytes that take up memory only as they are written.

    They come in huge pages, which a step streams through faster than small ones.
    """
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:  # `ulimit -v`, or a kernel that does not overcommit
        raise SetupError(
            f"Cannot reserve memory ({error.strerror}). Lower --max-total-tokens, or choose a smaller model."
        ) from None
    with contextlib.suppress(AttributeError, OSError):  # advice that only Linux takes
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


def padded_vector(vector: torch.Tensor) -> Floats:
    return _pad_rows(vector.float(), PANEL).numpy().copy()


class Packer:
    """Packs matrices back to back, in the order in which a step reads them."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype  # None keeps each matrix's own
        self._slab: NDArray[np.uint8] = np.empty(0, np.uint8)

    def pack(self, *stacked: Linear, bits: int | None) -> PackedLinear:
        """One product that gives the outputs of each of `stacked`, in order. With `bits`, it is quantised."""
        weight = stacked[0].weight if len(stacked) == 1 else torch.cat([part.weight for part in stacked])
        weight, bias = _pad_rows(weight, PANEL), padded_vector(torch.cat([_bias(part) for part in stacked]))
        if bits is None:
            return self._float_panels(weight), bias
        groups = len(weight) // PANEL * -(-weight.shape[1] // GROUP)
        return quantize(weight, bits, self._allocate(groups * group_bytes(bits))), bias

    def _float_panels(self, weight: torch.Tensor) -> Panels:
        dtype, count, depth = self._dtype or weight.dtype, len(weight) // PANEL, weight.shape[1]
        memory = self._allocate(weight.numel() * dtype.itemsize)
        target = torch.from_numpy(memory).view(dtype)
        if dtype == torch.bfloat16:  # a shift and a mask then widen one load into two vectors, exactly
            target.view(count, depth, LANES, 2).copy_(weight.view(count, 2, LANES, depth).permute(0, 3, 2, 1))
        else:
            target.view(count, depth, PANEL).copy_(weight.view(count, PANEL, depth).transpose(1, 2))
        return memory.view(_KERNEL_DTYPES[dtype]).reshape(count, depth, -1)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._slab):
            self._slab = untouched_memory(max(size, _SLAB_BYTES))
        memory, self._slab = self._slab[:size], self._slab[size:]
        return memory


def gated(gate: Linear, up: Linear) -> Linear:
    """Each panel holds 16 gates and the 16 values that they gate."""

    def interleave(*pair: torch.Tensor) -> torch.Tensor:
        halves = [_pad_rows(part, LANES).view(-1, LANES, *part.shape[1:]) for part in pair]
        return torch.stack(halves, dim=1).flatten(0, 2)

    return Linear(interleave(gate.weight, up.weight), interleave(_bias(gate), _bias(up)))


def _bias(linear: Linear) -> torch.Tensor:
    return torch.zeros(len(linear.weight)) if linear.bias is None else linear.bias.float()


def _pad_rows(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    missing = -len(tensor) % multiple
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
