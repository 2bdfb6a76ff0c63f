"""Writing a copy of a checkpoint, piece by piece: whole, or only the bytes that some layers need.

A copy that broke off goes on where it stopped.
"""

import asyncio
import errno
import os
import shutil
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from filelock import AsyncFileLock

from muster.common.errors import SetupError
from muster.common.protocol.manifests import PIECE_BYTES, ByteRange, File, Source, joined
from muster.common.sizes import readable_size
from muster.workers.checkpoints.locations.folder import RANGES_FILE, filled_ranges
from muster.workers.store.manifest import is_whole
from muster.workers.store.threads import in_background

_PIECES_AT_ONCE = 6
_NOTED_BYTES = 128 << 20  # the most that a copy of some layers loses when it breaks off


OnProgress = Callable[[int], None]  # takes the bytes done so far


class TransferError(SetupError):
    """A transfer has failed, and may succeed if it is tried again."""


class DiskError(SetupError):
    """This machine cannot store a copy, wherever that comes from."""


class Supplier(NamedTuple):
    get: Callable[[ByteRange], Coroutine[Any, Any, bytes]]  # it may give more bytes than the range has
    piece_bytes: int = PIECE_BYTES


async def copy(source: Source, copies: Path, supplier: Supplier, on_progress: OnProgress) -> None:
    """Into `copies`/digest. A file gets its name once its checksum is right."""
    async with _locked(source, copies) as folder:
        lacking = await in_background(lambda: [f for f in source.files if not is_whole(folder / f.name, f)])
        _check_room(source, folder, sum(file.size - _arrived(folder, file) for file in lacking))
        for number, file in enumerate(source.files):
            if file in lacking:
                before = sum(each.size for each in source.files[:number])
                await _copy_file(source, number, folder, supplier, before, on_progress)


async def copy_layers(source: Source, layers: range, stages: Path, supplier: Supplier, on_progress: OnProgress) -> Path:
    """Into `stages`/digest: the small files whole, and the weights as sparse files of their true length."""
    async with _locked(source, stages) as folder:
        filled = _open_sparse_files(source, folder)
        missing = _without(source.ranges_for(layers), filled)
        small = [(number, file) for number, file in enumerate(source.files) if number not in source.sparse_files]
        lacking = await in_background(lambda: [(n, f) for n, f in small if not is_whole(folder / f.name, f)])
        needed = sum(span.length for span in missing) + sum(file.size for _, file in lacking)
        _check_room(source, folder, needed)
        done = source.bytes_for(layers) - needed
        for number, file in lacking:
            await _copy_file(source, number, folder, supplier, done, on_progress)
            done += file.size
        for span in _cut(missing, _NOTED_BYTES):
            with (folder / source.files[span.file].name).open("r+b") as output:
                output.seek(span.start)
                async with aclosing(_pieces(source, span, supplier)) as pieces:
                    async for piece in pieces:
                        done += await asyncio.to_thread(output.write, piece)
                        on_progress(done)
                output.flush()
                await asyncio.to_thread(os.fsync, output.fileno())  # before the note says that it is there
            filled = joined([*filled, span])
            _note_filled(source, folder, filled)
    return folder


def has_layers(source: Source, layers: range, stages: Path) -> bool:
    """Whether `copy_layers` would have nothing to fetch. It blocks."""
    folder = stages / source.digest
    small = (file for number, file in enumerate(source.files) if number not in source.sparse_files)
    is_filled = not _without(source.ranges_for(layers), _filled(source, folder))
    return is_filled and all(is_whole(folder / file.name, file) for file in small)


@asynccontextmanager
async def _locked(source: Source, parent: Path) -> AsyncIterator[Path]:
    folder = parent / source.digest
    try:
        folder.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(folder / ".lock"):  # workers on one machine may share a state folder
            yield folder
    except OSError as error:
        remedy = "Free some space there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
        raise DiskError(
            f"Cannot store {source.path} in {parent}: {error.strerror}. {remedy}, or give this machine another "
            "--state-dir. What has arrived is kept."
        ) from None


def _check_room(source: Source, folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise DiskError(
            f"{source.path} needs {readable_size(needed)} more on the disk of {folder.parent}, and "
            f"{readable_size(free)} is free. Free some space there, or give this machine another --state-dir."
        )


def _draft(folder: Path, file: File) -> Path:
    return folder / f"{file.name}.part"


def _arrived(folder: Path, file: File) -> int:
    size = draft.stat().st_size if (draft := _draft(folder, file)).exists() else 0
    return min(size, file.size) // PIECE_BYTES * PIECE_BYTES


async def _copy_file(
    source: Source, number: int, folder: Path, supplier: Supplier, before: int, on_progress: OnProgress
) -> None:
    file = source.files[number]
    draft, done = _draft(folder, file), _arrived(folder, file)
    draft.parent.mkdir(exist_ok=True)
    with draft.open("ab") as output:
        if output.tell() > done:
            output.truncate(done)
        async with aclosing(_pieces(source, ByteRange(number, done, file.size), supplier)) as pieces:
            async for piece in pieces:
                done += await asyncio.to_thread(output.write, piece)
                on_progress(before + done)
    if not await in_background(lambda: is_whole(draft, file)):
        draft.unlink()
        raise TransferError(f"{file.name} of {source.path} arrived damaged: its checksum is wrong. It was not used.")
    draft.replace(folder / file.name)


async def _pieces(source: Source, span: ByteRange, supplier: Supplier) -> AsyncGenerator[bytes, None]:
    """A span's pieces in order, with several on their way at once."""
    wanted = deque(_cut([span], supplier.piece_bytes))
    coming: deque[tuple[ByteRange, asyncio.Task[bytes]]] = deque()
    try:
        while wanted or coming:
            while wanted and len(coming) < _PIECES_AT_ONCE:
                coming.append((wanted[0], asyncio.create_task(supplier.get(wanted.popleft()))))
            asked, task = coming.popleft()
            if len(piece := await task) < asked.length:
                raise TransferError(f"A piece of {source.files[span.file].name} of {source.path} arrived cut short.")
            yield piece[: asked.length]
    finally:
        for _, task in coming:
            task.cancel()
        await asyncio.gather(*(task for _, task in coming), return_exceptions=True)


def _filled(source: Source, folder: Path) -> tuple[ByteRange, ...]:
    """What the note says has arrived, in files that still have their length."""
    try:
        noted = filled_ranges(folder)
    except SetupError:
        return ()
    return tuple(
        ByteRange(number, start, end)
        for number, file in enumerate(source.files)
        if (path := folder / file.name).is_file() and path.stat().st_size == file.size
        for start, end in noted.get(file.name, ())
    )


def _open_sparse_files(source: Source, folder: Path) -> tuple[ByteRange, ...]:
    """Returns the ranges that they hold."""
    _note_filled(source, folder, filled := _filled(source, folder))  # first, so that no hole is ever read as weights
    for file in (source.files[number] for number in source.sparse_files):
        if not (path := folder / file.name).is_file() or path.stat().st_size != file.size:
            path.parent.mkdir(exist_ok=True)
            path.touch()
            os.truncate(path, file.size)
    return filled


def _note_filled(source: Source, folder: Path, filled: Iterable[ByteRange]) -> None:
    noted: dict[str, list[tuple[int, int]]] = {source.files[number].name: [] for number in source.sparse_files}
    for number, start, end in filled:
        noted[source.files[number].name].append((start, end))
    (draft := folder / f"{RANGES_FILE}.part").write_bytes(msgspec.json.encode(noted))
    draft.replace(folder / RANGES_FILE)


def _cut(spans: Iterable[ByteRange], length: int) -> list[ByteRange]:
    return [
        ByteRange(file, at, min(at + length, end)) for file, start, end in spans for at in range(start, end, length)
    ]


def _without(spans: Iterable[ByteRange], taken: tuple[ByteRange, ...]) -> list[ByteRange]:
    """The parts of `spans` outside `taken`. Each list is sorted, and has no overlaps."""
    left = []
    for file, start, end in spans:
        for other in taken:
            if other.file == file and other.start < end and start < other.end:
                left.append(ByteRange(file, start, other.start))
                start = other.end
        left.append(ByteRange(file, start, end))
    return [span for span in left if span.length > 0]
