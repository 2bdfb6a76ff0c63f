"""Lazy tensors: a format, a shape, and bytes that are read only when they are asked for.

Every tensor is a sequence of rows along its last axis, and a view reads only the rows that it is asked for. So
`tensor.rows(slice(a, b)).read()` takes memory for those rows alone, however the tensor was put together.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.common.errors import SetupError
from muster.workers.checkpoints.extents import Extent, OpenFiles, as_slice, map_rows, unreadable
from muster.workers.checkpoints.formats import FLOATS, FORMATS, byte_size

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Selection = slice | Sequence[int] | NDArray[np.integer[Any]]

Reader = Callable[[Extent, int, Indices], Bytes]  # gives these rows, of so many bytes each, of a stored tensor


class Tensor:
    """`shape` is row-major, as in PyTorch: a linear layer's weight is [outputs, inputs]."""

    def __init__(self, format: str, shape: Sequence[int], inputs: Sequence["Tensor"] = (), recipe: object = "") -> None:
        self.format = format  # a key of FORMATS
        self.shape = tuple(shape)
        self._inputs = inputs
        self._recipe = recipe

    def __repr__(self) -> str:
        return f"Tensor({self.format}, {list(self.shape)})"

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_size(self.format, self.size)

    @property
    def block_size(self) -> int:
        """The multiple at which `columns` cuts without changing the format."""
        return FORMATS[self.format].block_size

    @cached_property
    def key(self) -> str:
        """Equal in any process for the same view of the same file, and different once that file has changed."""
        described = type(self).__name__, self.format, self.shape, self._recipe, [part.key for part in self._inputs]
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def extents(self) -> Iterator[Extent]:
        """The stored tensors that this one is made from, each whole."""
        for part in self._inputs:
            yield from part.extents()

    def read(self) -> Bytes:
        """[*shape[:-1], bytes of a row], contiguous. It may be a read-only map, which is unmapped when dropped."""
        rows = self._read_rows(np.arange(self._row_count), map_rows) if self.size else np.empty(0, np.uint8)
        return np.ascontiguousarray(rows).reshape(*self.shape[:-1], self._row_bytes)

    def to_float32(self) -> Floats:
        """The exact values, in a new array of this shape."""
        return _decode(self.format, self.read()).reshape(self.shape)

    def row_reader(self, copies_in: Path | None = None) -> Callable[[NDArray[np.integer[Any]]], Floats]:
        """A function from valid row numbers to [len(ids), columns], for an embedding table. It keeps no pages.

        Given a folder, it reads from a nameless copy there, so that the file may be written over.
        """
        files = OpenFiles(set(self.extents()), copies_in)

        def read(ids: NDArray[np.integer[Any]]) -> Floats:
            if not len(ids):
                return np.empty((0, self.shape[-1]), np.float32)
            return _decode(self.format, self._read_rows(ids.astype(np.intp), files.read))

        return read

    def rows(self, selection: Selection) -> "Tensor":
        """Selects outputs: axis -2 of a matrix or of a stack of experts, and the values of a vector."""
        if len(self.shape) == 1:
            return self.reshape(-1, 1).rows(selection).reshape(-1)
        return self.take(selection, axis=-2)

    def take(self, selection: Selection, axis: int) -> "Tensor":
        """Selects along any axis but the last."""
        axis = range(len(self.shape) - 1)[axis % len(self.shape)]
        everything = range(self.shape[axis])  # a table may have too many rows to list
        if isinstance(selection, slice):
            return self if everything[selection] == everything else _Taken(self, everything[selection], axis)
        chosen = np.asarray(selection, np.intp)
        if chosen.size and not 0 <= chosen.min() <= chosen.max() < len(everything):
            raise IndexError(f"{self} has no such index along axis {axis}")
        return _Taken(self, chosen, axis)

    def columns(self, selection: Selection) -> "Tensor":
        """Selects inputs: the last axis. A selection that cuts through blocks gives a CutTensor."""
        chosen, size = np.arange(self.shape[-1])[selection], self.block_size
        if np.array_equal(chosen, np.arange(self.shape[-1])):
            return self
        blocks = chosen[::size] // size
        if not np.array_equal(chosen, (blocks[:, None] * size + np.arange(size)).ravel()):
            blocks, places = np.unique(chosen // size, return_inverse=True)
            whole = self.columns((blocks[:, None] * size + np.arange(size)).ravel())
            return CutTensor(whole, places * size + chosen % size)

        def cut(rows: Bytes) -> Bytes:
            return rows.reshape(len(rows), -1, FORMATS[self.format].block_bytes)[:, as_slice(blocks)]

        return by_rows(f"columns {_digest(blocks)}", self.format, len(chosen), cut, self)

    def expert(self, index: int) -> "Tensor":
        """`tensor[index]`: one matrix of a stack."""
        return self.take([index], axis=0).reshape(*self.shape[1:])

    def reshape(self, *shape: int) -> "Tensor":
        """One size may be -1."""
        shape = tuple(self.size // max(1, -math.prod(shape)) if size == -1 else size for size in shape)
        if math.prod(shape) != self.size or shape[-1] % self.block_size:
            raise ValueError(f"{self} cannot take the shape {list(shape)}")
        return self if shape == self.shape else _Reshaped(self.format, shape, [self])

    def transpose(self) -> "Tensor":
        """Swaps the last two axes. A block format gives F32."""
        if self.block_size > 1:
            return self.astype("F32").transpose()
        return _Transposed(self.format, (*self.shape[:-2], self.shape[-1], self.shape[-2]), [self])

    def astype(self, format: str) -> "Tensor":
        """To one of FLOATS, rounding to the nearest."""
        if format == self.format:
            return self
        return by_rows("astype", format, self.shape[-1], lambda rows: encode(format, _decode(self.format, rows)), self)

    def map(self, name: str, function: Callable[[Floats], NDArray[Any]]) -> "Tensor":
        """An elementwise function, in F32. `name` goes into the key, so it must state any constant of the function."""
        return by_rows(
            name, "F32", self.shape[-1], lambda rows: encode("F32", function(_decode(self.format, rows))), self
        )

    @property
    def _row_count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def _row_bytes(self) -> int:
        return byte_size(self.format, self.shape[-1])

    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        """[len(rows), bytes of a row]. Rows are numbered through all the leading axes; there is at least one."""
        raise NotImplementedError(f"{self} is a placeholder")


class StoredTensor(Tensor):
    """A tensor in a file. `version` changes whenever the file's content may have."""

    def __init__(self, format: str, shape: Sequence[int], path: Path, offset: int, version: str) -> None:
        super().__init__(format, shape or (1,), recipe=(version, offset))
        self.extent = Extent(path, offset, self.nbytes)
        self.is_readable = True  # not before a download, nor among the layers that a stage has left out

    def extents(self) -> Iterator[Extent]:
        yield self.extent

    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        if not self.is_readable:
            raise SetupError(f"This machine has not fetched the part of {self.extent.path} that it was asked to load.")
        try:
            return read(self.extent, self._row_bytes, rows)
        except (OSError, ValueError) as error:
            raise unreadable(self.extent.path, error) from None


class CutTensor(Tensor):
    """Columns that are not whole blocks. It reads as F32; a packer can keep the levels, from `blocks[..., chosen]`."""

    def __init__(self, blocks: Tensor, chosen: Indices) -> None:
        super().__init__("F32", (*blocks.shape[:-1], len(chosen)), [blocks], _digest(chosen))
        self.blocks, self.chosen = blocks, chosen

    def take(self, selection: Selection, axis: int) -> Tensor:
        return CutTensor(self.blocks.take(selection, axis), self.chosen)

    def columns(self, selection: Selection) -> Tensor:
        return self.blocks.columns(self.chosen[selection])

    def expert(self, index: int) -> Tensor:
        return CutTensor(self.blocks.expert(index), self.chosen)

    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        return encode("F32", _decode(self.blocks.format, self.blocks._read_rows(rows, read))[:, self.chosen])


def placeholder(format: str, shape: Sequence[int]) -> Tensor:
    """A tensor with no data, for working out sizes."""
    return Tensor(format, shape)


def from_array(values: NDArray[Any], format: str = "F32") -> Tensor:
    """A tensor in memory, of these values rounded to one of FLOATS."""
    return from_bytes(format, values.shape, encode(format, values))


def from_bytes(format: str, shape: Sequence[int], data: Bytes) -> Tensor:
    """A tensor in memory, of blocks as a file would hold them."""
    return _InMemory(format, shape, np.ascontiguousarray(data))


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """Joins outputs, along the axis of `Tensor.rows`. Parts of different formats give F32, with the same values."""
    if len(parts) == 1:
        return parts[0]
    if len(parts[0].shape) == 1:
        return concatenate([part.reshape(-1, 1) for part in parts]).reshape(-1)
    if len({(part.shape[:-2], part.shape[-1]) for part in parts}) > 1:
        raise ValueError(f"{list(parts)} cannot be joined")
    if len({part.format for part in parts}) > 1:
        parts = [part.astype("F32") for part in parts]
    first = parts[0]
    return _Joined(first.format, (*first.shape[:-2], sum(part.shape[-2] for part in parts), first.shape[-1]), parts)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """[len(parts), *shape]: experts that are stored one by one."""
    return concatenate([part.reshape(-1, part.shape[-1]) for part in parts]).reshape(len(parts), *parts[0].shape)


def by_rows(name: str, format: str, columns: int, function: Callable[..., Bytes], *inputs: Tensor) -> Tensor:
    """A tensor whose rows are `function` of the bytes of the same rows of each input. `name` goes into the key."""
    return _ByRows(format, (*inputs[0].shape[:-1], columns), inputs, name, function)


def mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """MXFP4 as safetensors hold it, in GGUF's layout: U8 [..., n, 16] and U8 [..., n] give [..., 32 n]."""
    codes = blocks.reshape(*scales.shape[:-1], -1)
    return by_rows("mxfp4", "MXFP4", 32 * scales.shape[-1], _mxfp4_blocks, codes, scales)


def mxfp4_from_pairs(tensor: Tensor) -> Tensor:
    """MXFP4_PAIRS, whose blocks are an exponent and then the bytes that safetensors would hold, in GGUF's layout."""

    def repack(rows: Bytes) -> Bytes:
        blocks = rows.reshape(len(rows), -1, 17)
        return _mxfp4_blocks(blocks[:, :, 1:], blocks[:, :, 0])

    return by_rows("mxfp4 from pairs", "MXFP4", tensor.shape[-1], repack, tensor)


def _mxfp4_blocks(codes: Bytes, exponents: Bytes) -> Bytes:
    # Safetensors keep neighbours in a byte; GGUF keeps values i and i + 16.
    values = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1, 32)
    return np.concatenate([exponents[:, :, None], values[:, :, :16] | values[:, :, 16:] << 4], axis=-1)


def encode(format: str, values: NDArray[Any]) -> Bytes:
    """The bytes of values in one of FLOATS."""
    floats = np.ascontiguousarray(values, np.float16 if format == "F16" else np.float32)
    if format == "BF16":
        bits = floats.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint8)  # ties go to even
    return floats.view(np.uint8)


def _decode(format: str, data: Bytes) -> Floats:
    data = np.ascontiguousarray(data)
    if format == "BF16":
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if format in FLOATS:
        return data.view(np.float16 if format == "F16" else np.float32).astype(np.float32)
    from muster.workers.checkpoints.blocks import dequantize  # compiled code, which reading a header does not need

    return dequantize(format, data)


class _InMemory(Tensor):
    def __init__(self, format: str, shape: Sequence[int], data: Bytes) -> None:
        super().__init__(format, shape, recipe=_digest(data))
        self._data = data.reshape(self._row_count, self._row_bytes)

    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        return self._data[as_slice(rows)]


class _ByRows(Tensor):
    def __init__(
        self, format: str, shape: Sequence[int], inputs: Sequence[Tensor], name: str, function: Callable[..., Bytes]
    ) -> None:
        super().__init__(format, shape, inputs, name)
        self._function = function

    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        return self._function(*(part._read_rows(rows, read) for part in self._inputs)).reshape(
            len(rows), self._row_bytes
        )


class _Taken(Tensor):
    def __init__(self, whole: Tensor, chosen: range | Indices, axis: int) -> None:
        shape = *whole.shape[:axis], len(chosen), *whole.shape[axis + 1 :]
        super().__init__(whole.format, shape, [whole], (axis, chosen if isinstance(chosen, range) else _digest(chosen)))
        self._chosen, self._axis = chosen, axis

    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        whole, index = self._inputs[0], list(np.unravel_index(rows, self.shape[:-1]))
        chosen, places = self._chosen, index[self._axis]
        index[self._axis] = chosen.start + chosen.step * places if isinstance(chosen, range) else chosen[places]
        return whole._read_rows(np.asarray(np.ravel_multi_index(index, whole.shape[:-1])), read)


class _Reshaped(Tensor):
    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        whole, length = self._inputs[0], self._row_bytes
        if length == whole._row_bytes:
            return whole._read_rows(rows, read)
        first, last = int(rows.min()), int(rows.max())
        covering = np.arange(first * length // whole._row_bytes, -(-(last + 1) * length // whole._row_bytes))
        data = whole._read_rows(covering, read).reshape(-1)[first * length % whole._row_bytes :]
        return data[: (last + 1 - first) * length].reshape(-1, length)[as_slice(rows - first)]


class _Transposed(Tensor):
    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        height, width = self.shape[-2:]
        value = np.dtype(f"u{FORMATS[self.format].block_bytes}")
        result = np.empty((len(rows), width), value)
        for matrix in np.unique(rows // height):
            wanted = rows // height == matrix
            stored = np.ascontiguousarray(self._inputs[0]._read_rows(matrix * width + np.arange(width), read)).view(
                value
            )
            result[wanted] = stored[:, as_slice(rows[wanted] % height)].T
        return result.view(np.uint8)


class _Joined(Tensor):
    @cached_property
    def _starts(self) -> Indices:
        return np.cumsum([0, *(part.shape[-2] for part in self._inputs)])

    def _read_rows(self, rows: Indices, read: Reader) -> Bytes:
        matrices, within = np.divmod(rows, self.shape[-2])
        starts = self._starts
        owners = np.searchsorted(starts, within, side="right") - 1
        result = np.empty((len(rows), self._row_bytes), np.uint8)
        for owner in np.unique(owners):
            part, wanted = self._inputs[owner], owners == owner
            result[wanted] = part._read_rows(matrices[wanted] * part.shape[-2] + within[wanted] - starts[owner], read)
        return result


def _digest(array: NDArray[Any]) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:32]
