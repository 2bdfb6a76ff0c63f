"""Writing a checkpoint from pieces. A file gets its name only once its checksum is right, and a half-written one is
taken up where it stopped."""

import asyncio
import errno
import shutil
from collections import deque
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from filelock import AsyncFileLock

from common.errors import SetupError
from common.manifests import PIECE_BYTES, File, Source
from common.sizes import readable_size
from workers.files.survey import is_whole
from workers.files.threads import in_background

_PIECES_AT_ONCE = 6

GetPiece = Callable[[int, int], Coroutine[Any, Any, bytes]]  # of this file's number, from this offset


class TransferError(SetupError):
    """Trying again may mend it."""


async def copy(source: Source, copies: Path, get_piece: GetPiece, on_progress: Callable[[int], None]) -> None:
    folder = copies / source.digest
    try:
        folder.mkdir(parents=True, exist_ok=True)
        async with AsyncFileLock(folder / ".lock"):  # workers on one machine may share a state folder
            lacking = await in_background(lambda: [f for f in source.files if not is_whole(folder / f.name, f)])
            _check_room(source, folder, lacking)
            for number, file in enumerate(source.files):
                if file in lacking:
                    await _copy_file(source, number, folder, get_piece, on_progress)
    except OSError as error:
        remedy = "Free some space there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Mend that"
        raise SetupError(
            f"Cannot store {source.path} in {copies}: {error.strerror}. {remedy}, or give this machine another "
            "--state-dir. What has arrived is kept."
        ) from None


def _check_room(source: Source, folder: Path, lacking: list[File]) -> None:
    needed, free = sum(file.size - _arrived(folder, file) for file in lacking), shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(
            f"{source.path} needs {readable_size(needed)} more on the disk of {folder.parent}, and "
            f"{readable_size(free)} is free. Free some space there, or give this machine another --state-dir."
        )


def _draft(folder: Path, file: File) -> Path:
    return folder / f"{file.name}.part"


def _arrived(folder: Path, file: File) -> int:
    size = draft.stat().st_size if (draft := _draft(folder, file)).exists() else 0
    return min(size, file.size) // PIECE_BYTES * PIECE_BYTES


async def _copy_file(
    source: Source, number: int, folder: Path, get_piece: GetPiece, on_progress: Callable[[int], None]
) -> None:
    file, before = source.files[number], sum(each.size for each in source.files[:number])
    draft, start = _draft(folder, file), _arrived(folder, file)
    draft.parent.mkdir(exist_ok=True)
    offsets = deque(range(start, file.size, PIECE_BYTES))
    coming: deque[asyncio.Task[bytes]] = deque()
    try:
        with draft.open("ab") as output:
            if output.tell() > start:
                output.truncate(start)
            while offsets or coming:
                while offsets and len(coming) < _PIECES_AT_ONCE:
                    coming.append(asyncio.create_task(get_piece(number, offsets.popleft())))
                start += await asyncio.to_thread(output.write, await coming.popleft())
                on_progress(before + start)
    finally:
        for piece in coming:
            piece.cancel()
        await asyncio.gather(*coming, return_exceptions=True)
    if not await in_background(lambda: is_whole(draft, file)):
        draft.unlink()
        raise TransferError(f"{file.name} of {source.path} arrived damaged: its checksum is wrong. It was not used.")
    draft.replace(folder / file.name)
