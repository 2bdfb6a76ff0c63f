"""The header of a GGUF file: its metadata, and where each tensor lies.

Every count and offset is checked against the file's size and against a limit before anything is made of it.
"""

import math
import struct
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from muster.common.errors import SetupError, excerpt
from muster.workers.checkpoints.files.header import Buffer, IncompleteHeaderError, TensorInfo, damaged
from muster.workers.checkpoints.formats import FORMATS, byte_size

MAGIC = b"GGUF"

# The names of the mixes of formats, by the number in `general.file_type`.
FILE_TYPES = (
    {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K", 11: "Q3_K_S", 12: "Q3_K_M"}
    | {13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M", 18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS"}
    | {21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S", 25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S"}
    | {29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M", 32: "BF16", 36: "TQ1_0", 37: "TQ2_0", 38: "MXFP4", 39: "NVFP4"}
)

# Each is several times what the largest real model needs.
_LONGEST_HEADER = 128 << 20
_MOST_KEYS = 1 << 14
_MOST_TENSORS = 1 << 16
_MOST_ELEMENTS = 1 << 22  # of all arrays together
_MOST_DIMENSIONS = 4

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FORMAT_NAMES = {format.ggml_type: name for name, format in FORMATS.items()}
_LENGTH = struct.Struct("<Q")


class LazyArray(Sized):
    """One of the tokenizer's arrays, which are large, and decoded only when a tokenizer is built."""

    def __init__(self, element_type: int, count: int, data: bytes) -> None:
        self.element_type = element_type
        self.data = data
        self._count = count

    def __len__(self) -> int:
        return self._count

    def values(self) -> list[Any]:
        if self.element_type == _STRING:
            return list(self._strings())
        return list(struct.unpack(f"<{self._count}{_NUMBERS[self.element_type]}", self.data))

    def holds(self, text: str) -> bool:
        """Whether it is one of the strings, without decoding them."""
        return _LENGTH.pack(len(encoded := text.encode())) + encoded in self.data

    def _strings(self) -> Iterator[str]:
        data, end, length_at = self.data, 0, _LENGTH.unpack_from
        for _ in range(self._count):
            start = end + 8
            end = start + length_at(data, end)[0]
            yield data[start:end].decode(errors="replace")


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]  # arrays are lists, but those under `tokenizer.`, which are LazyArrays
    tensors: dict[str, TensorInfo]
    length: int  # in bytes


def parse_gguf(name: str, content: Buffer, size: int) -> GgufHeader:
    """`content` is the start of a file of `size` bytes."""
    return _Parser(name, content, size).header()


class _Parser:
    def __init__(self, name: str, content: Buffer, size: int) -> None:
        self._name = name
        self._content = content
        self._size = size
        self._position = 0
        self._elements = 0

    def header(self) -> GgufHeader:
        self._check_version()
        tensor_count, key_count = self._count("tensors", _MOST_TENSORS), self._count("keys", _MOST_KEYS)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._string()) in metadata:
                raise damaged(self._name, f"it has the key {excerpt(key)} twice")
            metadata[key] = self._value(key)
        entries = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise damaged(self._name, "its `general.alignment` is not a power of two")
        start = -(-self._position // alignment) * alignment
        return GgufHeader(metadata, self._placed(entries, start), self._position)

    def _check_version(self) -> None:
        if self._content[:4] != MAGIC:
            if self._content[:24] == b"version https://git-lfs.":
                raise SetupError(f"{self._name} is a Git LFS pointer, not the model. Run `git lfs pull` there.")
            raise SetupError(f"{self._name} is not a GGUF file: it does not begin with `GGUF`. Download it again.")
        self._advance(4)
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise SetupError(f"{self._name} is a big-endian GGUF file. Use a little-endian one.")
        if version not in (2, 3):
            raise SetupError(f"{self._name} is GGUF version {version}, and Muster reads 2 and 3. Convert it again.")

    def _value(self, key: str) -> Any:
        kind = self._kind(key)
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(_NUMBERS[kind])
        if (kind := self._kind(key)) == _ARRAY:
            raise damaged(self._name, f"its key {excerpt(key)} is an array of arrays")
        count = self._count(f"elements in {excerpt(key)}", _MOST_ELEMENTS - self._elements)
        self._elements += count
        start = self._position
        if kind == _STRING:
            self._skip_strings(count)
        else:
            self._advance(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        array = LazyArray(kind, count, self._content[start : self._position])
        return array if key.startswith("tokenizer.") else array.values()

    def _kind(self, key: str) -> int:
        kind: int = self._number("I")
        if kind not in _NUMBERS and kind not in (_STRING, _ARRAY):
            raise damaged(self._name, f"its key {excerpt(key)} has the unknown type {kind}")
        return kind

    def _skip_strings(self, count: int) -> None:
        """The bounds are checked once, at the end: this loop is most of the time that a header takes."""
        content, end, length_at = self._content, self._position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(content, end)[0]
        except (struct.error, OverflowError):
            end += 8
        self._advance(end - self._position)

    def _tensor(self) -> tuple[str, TensorInfo]:
        name = self._string()
        if (dimensions := self._number("I")) > _MOST_DIMENSIONS:
            raise damaged(self._name, f"the tensor {excerpt(name)} has {dimensions:,} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(dimensions)])) or (1,)
        if (format := _FORMAT_NAMES.get(number := self._number("I"))) is None:
            raise SetupError(
                f"The tensor {excerpt(name)} of {self._name} has the unknown type {number}. "
                "Use another quantisation of the model, such as Q4_K_M."
            )
        if shape[-1] % FORMATS[format].block_size or max(shape) >= 1 << 40:
            raise damaged(self._name, f"the {format} tensor {excerpt(name)} cannot have the shape {list(shape)}")
        return name, TensorInfo(format, shape, self._number("Q"))

    def _placed(self, entries: list[tuple[str, TensorInfo]], start: int) -> dict[str, TensorInfo]:
        """The tensors, with offsets from the start of the file instead of from the start of its data."""
        tensors, end = {}, 0
        for name, info in sorted(entries, key=lambda entry: entry[1].offset):
            if name in tensors:
                raise damaged(self._name, f"it has the tensor {excerpt(name)} twice")
            if start + info.offset < end:
                raise damaged(self._name, f"the tensor {excerpt(name)} overlaps another")
            tensors[name] = info._replace(offset=start + info.offset)
            end = start + info.offset + byte_size(info.format, math.prod(info.shape))
        if end > self._size:
            raise damaged(self._name, f"it is cut short, with {self._size:,} bytes where its tensors need {end:,}")
        return tensors

    def _count(self, what: str, limit: int) -> int:
        count: int = self._number("Q")
        if count > limit:
            raise damaged(self._name, f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _string(self) -> str:
        start = self._advance(self._number("Q"))
        return self._content[start : self._position].decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._content, self._advance(struct.calcsize(f"<{code}")))[0]

    def _advance(self, length: int) -> int:
        """Returns the position before."""
        start, self._position = self._position, self._position + length
        if self._position > self._size:
            raise damaged(self._name, f"it is cut short, or a length in its header is beyond its {self._size:,} bytes")
        if self._position > _LONGEST_HEADER:
            raise damaged(self._name, f"its header claims more than {_LONGEST_HEADER >> 20} MiB")
        if self._position > len(self._content):
            raise IncompleteHeaderError
        return start
