"""The weight cache: a file of packed panels for each model, which later starts map.

A file holds the panels, then an index, then the index's length and hash. It is written under another name and then
renamed. Its user holds a shared lock on it, which lasts as long as the map and keeps it from being evicted.
"""

import contextlib
import fcntl
import hashlib
import logging
import mmap
import os
import shutil
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from filelock import FileLock, Timeout

from muster.workers.checkpoints.blocks.levels import Bytes

logger = logging.getLogger(__name__)

_FOOTER = struct.Struct("<Q32s")
_CHUNK_BYTES = 2 << 20  # written at once, so that Linux can keep each in one huge page
_CHECKED_WORDS = 1 << 14  # that one sum of the checksum covers
_DEFAULT_SHARE = 0.25  # of the disk
_FREE_SHARE, _MOST_KEPT_FREE, _LEAST_KEPT_FREE = 0.1, 20 << 30, 1 << 30


class Panels(NamedTuple):
    data: Bytes  # back to back
    sizes: np.ndarray  # of each, in bytes


class _Index(msgspec.Struct):
    key: str
    sizes: bytes
    checksum: bytes
    sources: list[str]  # the checkpoint's files
    version: str


class WeightCache:
    def __init__(self, limit: int | None = None, version: str | None = None) -> None:
        """`limit` is in bytes, for all the files. `version` is that of the packing code, which only a packer knows."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        self.folder, self._limit, self._version = home / "muster/weights", limit, version

    def fetch(
        self, key: str, size: int, sources: Iterable[Path], pack: Callable[[], Iterable[Bytes]], *, exceeds_memory: bool
    ) -> Panels:
        """Maps the file of `key`, after writing what `pack` gives if there is no sound one. That is at most `size`.

        It reads and checks the whole file, as a first step would have to anyway, unless that `exceeds_memory`.
        Raises OSError if the file cannot be written.
        """
        path, checks_data = self.folder / f"{key}.packed", not exceeds_memory
        if found := _mapped(path, checks_data):
            return found
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # a worker that starts at the same time waits for our file
            if found := _mapped(path, checks_data):
                return found
            if path.exists():
                logger.warning("The packed weights in %s are damaged, so they are packed again.", path)
                path.unlink()
            self._make_room(size, is_needed=exceeds_memory)
            partial = path.with_suffix(".partial")
            try:
                with partial.open("w+b") as file:
                    fcntl.flock(file, fcntl.LOCK_SH)
                    index = _write(file, key, sorted({str(each.absolute()) for each in sources}), self._version, pack())
                    if not checks_data:  # nothing would notice what a power cut loses
                        os.fsync(file.fileno())
                    partial.replace(path)
                    panels = _map(file, index)
            finally:
                partial.unlink(missing_ok=True)
        if checks_data:
            panels.data[:: mmap.PAGESIZE].max()  # maps every page, so that no request waits for that
        return panels

    def remove_orphans(self) -> None:
        """Removes the files that nothing can use: half written, of a deleted checkpoint, or of other packing code."""
        for path in self.folder.glob("*.partial"):
            with contextlib.suppress(OSError, Timeout), FileLock(path.with_suffix(".lock"), timeout=0):
                path.unlink()
        for path in self.folder.glob("*.packed"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                index = _read_index(file, path.stem)
                is_current = index and self._version in (None, index.version)
                if not (index and is_current and all(Path(each).exists() for each in index.sources)):
                    _remove_unless_used(path)

    def _make_room(self, size: int, *, is_needed: bool) -> None:
        """Evicts the files that were used longest ago. One that a model cannot do without passes the default limits."""
        self.remove_orphans()
        disk, limit, kept_free = shutil.disk_usage(self.folder), self._limit, _LEAST_KEPT_FREE
        if limit is None and is_needed:
            limit = disk.total
        elif limit is None:
            limit, kept_free = int(disk.total * _DEFAULT_SHARE), min(int(disk.total * _FREE_SHARE), _MOST_KEPT_FREE)
        stats = {}
        for path in (*self.folder.glob("*.packed"), *self.folder.glob("*.partial")):
            with contextlib.suppress(OSError):
                stats[path] = path.stat()
        if self._limit is None:  # one beyond the default limit was let in as needed, and is not this limit's to evict
            stats = {path: stat for path, stat in stats.items() if stat.st_size <= limit}
        held = sum(stat.st_size for stat in stats.values())
        room = min(limit - held, disk.free - kept_free)
        if size <= room + held:  # otherwise nothing is evicted in vain
            for path in sorted(stats, key=lambda each: stats[each].st_mtime):
                if size > room and _remove_unless_used(path):
                    room += stats[path].st_size
        if size > room:
            wanted = f"{size / 2**30:.1f} GiB more"
            if limit - held < disk.free - kept_free:
                default = ", by default a quarter of the disk," if self._limit is None else ""
                raise OSError(f"--weight-cache-size{default} is too small for {wanted}")
            raise OSError(f"{wanted} would leave under {kept_free / 2**30:.1f} GiB of the disk free")


def _remove_unless_used(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except OSError:
        return False
    return True


def _write(file: BinaryIO, key: str, sources: list[str], version: str | None, panels: Iterable[Bytes]) -> _Index:
    pending, sizes, checksum = bytearray(), [], hashlib.sha256()

    def write(count: int) -> None:
        chunk = pending[:count]
        del pending[:count]
        checksum.update(_sums(np.frombuffer(chunk, np.uint8)))
        file.write(chunk)

    for panel in panels:
        sizes.append(len(panel))
        pending += panel.data
        while len(pending) >= _CHUNK_BYTES:
            write(_CHUNK_BYTES)
    write(len(pending))
    index = _Index(key, np.array(sizes, np.int64).tobytes(), checksum.digest(), sources, version or "")
    encoded = msgspec.msgpack.encode(index)
    file.write(encoded + _FOOTER.pack(len(encoded), hashlib.sha256(encoded).digest()))
    file.flush()
    return index


def _sums(data: Bytes) -> bytes:
    """A sum for each stretch of the data. Unlike a hash, it takes no longer than reading the data."""
    words = data.view(np.uint64)
    return np.add.reduceat(words, np.arange(0, len(words), _CHECKED_WORDS)).tobytes()


def _read_index(file: BinaryIO, key: str) -> _Index | None:
    end = file.seek(0, os.SEEK_END) - _FOOTER.size
    if end < 0:
        return None
    length, digest = _FOOTER.unpack(os.pread(file.fileno(), _FOOTER.size, end))
    if length > min(end, 1 << 30):
        return None
    encoded = os.pread(file.fileno(), length, end - length)
    if hashlib.sha256(encoded).digest() != digest:
        return None
    try:
        index = msgspec.msgpack.decode(encoded, type=_Index)
    except msgspec.DecodeError:  # another release's
        return None
    return index if index.key == key and np.frombuffer(index.sizes, np.int64).sum() == end - length else None


def _mapped(path: Path, checks_data: bool) -> Panels | None:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            if (index := _read_index(file, path.stem)) is None:
                return None
            panels = _map(file, index)
    except OSError:
        return None
    if checks_data and hashlib.sha256(_sums(panels.data)).digest() != index.checksum:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as used
    return panels


def _map(file: BinaryIO, index: _Index) -> Panels:
    sizes = np.frombuffer(index.sizes, np.int64)
    region = mmap.mmap(file.fileno(), int(sizes.sum()), access=mmap.ACCESS_READ)
    with contextlib.suppress(AttributeError, OSError):  # advice that only Linux takes
        region.madvise(mmap.MADV_HUGEPAGE)
    return Panels(np.frombuffer(region, np.uint8), sizes)
