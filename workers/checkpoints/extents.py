"""Reading a stored tensor's rows from its file: by a temporary map to pack them, or from an open file while serving."""

import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from muster.common.errors import SetupError

Bytes = NDArray[np.uint8]
Indices = NDArray[np.intp]

_COPIED_AT_ONCE = 2 << 20  # bytes


class Extent(NamedTuple):
    """A range of a file's bytes."""

    path: Path
    offset: int
    length: int


def map_rows(extent: Extent, row_bytes: int, rows: Indices) -> Bytes:
    """Maps anew for each read, so that pages already packed do not stay and count as this process's memory."""
    first = int(rows.min())
    start, length = extent.offset + first * row_bytes, (int(rows.max()) + 1 - first) * row_bytes
    skipped = start % mmap.ALLOCATIONGRANULARITY
    with extent.path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), skipped + length, access=mmap.ACCESS_READ, offset=start - skipped)
    return np.frombuffer(mapped, np.uint8, length, skipped).reshape(-1, row_bytes)[as_slice(rows - first)]


class OpenFiles:
    """Reads scattered rows from files that stay open, and so stay readable after they are replaced or deleted.

    A file that is written to in place is refused from then on: its rows would no longer belong to the other weights.
    Only reading all of it could tell that from a `touch`, so that counts too.
    """

    def __init__(self, extents: set[Extent], copies_in: Path | None) -> None:
        self._places: dict[Extent, tuple[int, int]] = {}  # a descriptor, and the offset in its file
        for extent in extents:
            try:
                copy = _private_copy(extent, copies_in) if copies_in else None
                place = (os.open(extent.path, os.O_RDONLY), extent.offset) if copy is None else (copy, 0)
            except OSError as error:
                raise unreadable(extent.path, error) from None
            weakref.finalize(self, os.close, place[0])
            self._places[extent] = place
        self._stamps = {extent: self._stamp(extent) for extent in extents}

    def read(self, extent: Extent, row_bytes: int, rows: Indices) -> Bytes:
        descriptor, offset = self._places[extent]
        data = b"".join([os.pread(descriptor, row_bytes, offset + row * row_bytes) for row in rows.tolist()])
        if self._stamp(extent) != self._stamps[extent]:  # afterwards, since a write may come at any time
            raise SetupError(
                f"{extent.path} was changed while it was served. Save new weights under another name, or rename "
                "them over the old."
            )
        return np.frombuffer(data, np.uint8).reshape(len(rows), row_bytes)

    def _stamp(self, extent: Extent) -> tuple[int, int]:
        """Not the ctime, which a rename, a link or a deletion changes too."""
        status = os.fstat(self._places[extent][0])
        return status.st_size, status.st_mtime_ns


def _private_copy(extent: Extent, folder: Path) -> int | None:
    """The descriptor of a nameless file with these bytes, or None where there is no room for one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with extent.path.open("rb") as source, tempfile.TemporaryFile(dir=folder) as copy:
            source.seek(extent.offset)
            for done in range(0, extent.length, _COPIED_AT_ONCE):
                copy.write(source.read(min(_COPIED_AT_ONCE, extent.length - done)))
            copy.flush()
            return os.dup(copy.fileno())
    except OSError:
        return None


def unreadable(path: Path, error: Exception) -> SetupError:
    return SetupError(f"Cannot read {path} ({error}). Check that it is still there, and whole.")


def as_slice(indices: Indices) -> slice | Indices:
    """Consecutive indices as a slice, which selects without copying."""
    is_run = len(indices) and bool((np.diff(indices) == 1).all())
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_run else indices
