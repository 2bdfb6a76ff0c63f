"""The packer: it lays a model's matrices back to back, in the order in which a step reads them."""

import hashlib
import logging
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from muster.common.errors import SetupError
from muster.workers.backends.cpu.kernels.code_cache import source_hash
from muster.workers.backends.cpu.kernels.matmul import driver
from muster.workers.backends.cpu.kernels.matmul.matmul import PackedLinear
from muster.workers.backends.cpu.kernels.matmul.quantized_tiles import emit_quantized_tile
from muster.workers.backends.cpu.kernels.matmul.tile_calls import TileArguments
from muster.workers.backends.cpu.kernels.matmul.tiling import PANEL
from muster.workers.backends.cpu.kernels.matmul.unquantized_tiles import emit_unquantized_tile
from muster.workers.backends.cpu.kernels.native import native_function
from muster.workers.backends.cpu.kernels.simd import Floats
from muster.workers.backends.cpu.memory import untouched_memory
from muster.workers.backends.cpu.packing.cache import Panels, WeightCache
from muster.workers.backends.cpu.packing.panels import pack_panels
from muster.workers.backends.cpu.precision import Precision, Role, packed_bytes
from muster.workers.checkpoints.blocks import Scheme
from muster.workers.checkpoints.blocks.levels import Bytes
from muster.workers.checkpoints.progress import ProgressBar
from muster.workers.checkpoints.tensor import Tensor

logger = logging.getLogger(__name__)

SMALLEST_CACHED = 16 << 20  # fewer bytes are packed in a moment
_WEIGHTS_AT_ONCE = 1 << 19  # which stay in the CPU's cache between the passes over them


class _Part(NamedTuple):
    tensor: Tensor  # [outputs, inputs], or [experts, outputs, inputs]
    storage: Scheme | str

    @property
    def outputs(self) -> int:
        return self.tensor.shape[-2]


@dataclass(frozen=True)
class _Matrix:
    parts: list[_Part]
    is_gated: bool
    input_scale: Floats | None
    linear: PackedLinear

    @property
    def key(self) -> object:
        scale = None if self.input_scale is None else hashlib.sha256(self.input_scale.tobytes()).hexdigest()
        return [(part.tensor.key, part.storage) for part in self.parts], self.is_gated, scale

    def chunks(self) -> Iterator[list[_Part]]:
        """A few panels' rows at a time, in order. The panels of a chunk's parts alternate."""
        height = PANEL * max(1, _WEIGHTS_AT_ONCE // (PANEL * self.linear.inputs))
        for expert in range(self.linear.experts):
            own = [part._replace(tensor=_expert(part.tensor, expert)) for part in self.parts]
            for together in [own] if self.is_gated else [[part] for part in own]:
                for first in range(0, together[0].outputs, height):
                    yield [part._replace(tensor=part.tensor.rows(slice(first, first + height))) for part in together]

    def pack(self, chunk: list[_Part]) -> list[Bytes]:
        panels = [pack_panels(part.tensor, part.storage, self.input_scale) for part in chunk]
        return list(chain.from_iterable(zip(*panels, strict=True)))


class Packer:
    def __init__(self, precision: Precision, threads: int = 1, *, exceeds_memory: bool = False) -> None:
        """With `exceeds_memory`, the weights must go to a file, and are read only as steps need them."""
        self._precision = precision
        self._threads = threads
        self._exceeds_memory = exceeds_memory
        self._matrices: list[_Matrix] = []

    def pack(
        self,
        *tensors: Tensor,
        biases: Sequence[Floats | None] = (),
        gated: bool = False,
        role: Role = "other",
        input_scale: Floats | None = None,
    ) -> PackedLinear:
        """One matmul that gives the outputs of each tensor in turn. It can be used once `finish` has run.

        Tensors are [outputs, inputs] or [experts, outputs, inputs], in any mix of formats. With `gated`, they are a
        gate and the values that it gates. `input_scale` is the gain of the norm before the matmul, if there is one.
        """
        *stack, outputs, inputs = tensors[0].shape
        if any((*each.shape[:-2], each.shape[-1]) != (*stack, inputs) for each in tensors):
            raise ValueError(f"{tensors} do not take the same inputs")
        if gated and [each.shape[-2] for each in tensors] != [outputs, outputs]:
            raise ValueError(f"{tensors} are not a gate and its values")
        parts = [_Part(each, self._precision.storage(each, role)) for each in tensors]
        experts = stack[0] if stack else 1
        panels, bias = _panel_table(parts, gated, experts, biases)
        width = outputs if gated else sum(part.outputs for part in parts)
        linear = PackedLinear(panels, bias, inputs, width, experts, driver.driver_address())
        self._matrices.append(_Matrix(parts, gated, input_scale if self._precision.bits else None, linear))
        return linear

    def finish(self) -> None:
        """Maps or packs the weights, and fills in the panels' addresses."""
        if not self._matrices:
            return
        data, sizes = self._fetch()
        addresses, first = data.ctypes.data + np.cumsum(sizes) - sizes, 0
        for matrix in self._matrices:
            table, storages = matrix.linear.panels, [part.storage for part in matrix.parts]
            own = slice(first, first + len(table))
            table[:, driver.ADDRESS], table[:, driver.SIZE] = addresses[own], sizes[own]
            table[:, driver.TILE] = np.array([_tile(each) for each in storages])[table[:, driver.TILE]]
            kinds = {driver.HAS_QUANTIZED if isinstance(each, Scheme) else driver.HAS_FLOATS for each in storages}
            table[:, driver.MATRIX_KINDS] = sum(kinds)
            weakref.finalize(table, id, data).atexit = False  # the memory lasts as long as its addresses
            first = own.stop
        self._matrices = []

    def _fetch(self) -> Panels:
        parts = [part for matrix in self._matrices for part in matrix.parts]
        size, limit = sum(packed_bytes(*part) for part in parts), self._precision.weight_cache_size
        if self._exceeds_memory or (size >= SMALLEST_CACHED and limit != 0):
            described = source_hash(__name__), [matrix.key for matrix in self._matrices]
            key, cache = (
                hashlib.sha256(repr(described).encode()).hexdigest()[:32],
                WeightCache(limit, source_hash(__name__)),
            )
            sources = (extent.path for part in parts for extent in part.tensor.extents())
            try:
                return cache.fetch(key, size, sources, lambda: self._panels(size), exceeds_memory=self._exceeds_memory)
            except OSError as error:
                problem = f"Cannot keep the packed weights in {cache.folder} ({error.strerror or error})"
                if self._exceeds_memory:
                    raise SetupError(f"{problem}, which --experts-from-disk needs. Make room there.") from None
                logger.warning("%s, so they are packed in memory, at every start.", problem)
        data, sizes, filled = untouched_memory(size), [], 0
        for panel in self._panels(size):
            data[filled : filled + len(panel)] = panel
            sizes.append(len(panel))
            filled += len(panel)
        return Panels(data, np.array(sizes))

    def _panels(self, size: int) -> Iterator[Bytes]:
        """All the panels in order. Only a few chunks are in memory at a time."""
        total = sum(part.tensor.size for matrix in self._matrices for part in matrix.parts)
        pending: deque[tuple[Future[list[Bytes]], int]] = deque()

        def oldest() -> list[Bytes]:
            panels, weights = pending.popleft()
            bar.update(weights)
            return panels.result()

        with (
            ThreadPoolExecutor(self._threads) as packers,
            ProgressBar(
                desc="Packing the weights", total=total, unit_scale=True, disable=size < SMALLEST_CACHED
            ) as bar,
        ):
            for matrix in self._matrices:
                for chunk in matrix.chunks():
                    pending.append((packers.submit(matrix.pack, chunk), sum(part.tensor.size for part in chunk)))
                    if len(pending) > 2 * self._threads:
                        yield from oldest()
            while pending:
                yield from oldest()


def _panel_table(
    parts: list[_Part], gated: bool, experts: int, biases: Sequence[Floats | None]
) -> tuple[np.ndarray, Floats]:
    """The panels' fields and biases. Until `finish`, a panel's tile is the index of its part."""
    tables, own_biases, column = [], [], 0
    for index, part in enumerate(parts):
        starts = np.arange(0, part.outputs, PANEL)
        table = np.zeros((experts, len(starts), driver.FIELDS), np.int64)
        table[..., driver.TILE], table[..., driver.IS_QUANTIZED] = index, isinstance(part.storage, Scheme)
        table[..., driver.COLUMN], table[..., driver.WIDTH] = column + starts, (part.outputs - starts).clip(max=PANEL)
        tables.append(table)
        column += 0 if gated else part.outputs
        if any(each is not None for each in biases):
            padded = np.zeros((experts, len(starts) * PANEL), np.float32)
            padded[:, : part.outputs] = 0 if biases[index] is None else biases[index]
            own_biases.append(padded.reshape(experts, -1, PANEL))
    axis = 2 if gated else 1
    bias = np.concatenate(own_biases, axis).ravel() if own_biases else np.empty(0, np.float32)
    return np.concatenate(tables, axis).reshape(-1, driver.FIELDS), bias


def _expert(tensor: Tensor, index: int) -> Tensor:
    return tensor.expert(index) if len(tensor.shape) == 3 else tensor


def _tile(storage: Scheme | str) -> int:
    emit = emit_quantized_tile if isinstance(storage, Scheme) else emit_unquantized_tile
    return native_function(emit, len(TileArguments._fields), storage)
