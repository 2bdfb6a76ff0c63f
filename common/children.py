"""Child processes that cannot outlive their parent.

The two share a socket. The parent sends the child's settings over it, so that no secret shows in the list of
processes; the child sends lines, such as that it is ready; and it exits when that closes, however the parent ended.
"""

import asyncio
import contextlib
import logging
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

import psutil

from common.errors import SetupError
from common.logs import start_logging

# A child's main function takes its settings, and a function that sends its parent a line.
ChildMain = Callable[[bytes, Callable[[str], None]], None]

ORPHAN_SECONDS = 15  # for a child's own children to follow it

# Ctrl-C reaches the whole process group. The parent acts on it, and its children follow.
_BOOTSTRAP = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); import {__name__} as c; c.run_as_child()"
_LINE = "line:"  # anything else is an error
_EXIT_SECONDS = 3

_exiting = threading.Lock()
_last_acts: list[Callable[[], object]] = []


@dataclass
class Child:
    process: asyncio.subprocess.Process
    _reader: asyncio.StreamReader

    async def next_line(self) -> str | None:
        """None once it has ended. Raises the `SetupError` that it ended with."""
        try:
            line = (await self._reader.readline()).decode(errors="replace").strip()
        except ConnectionError:
            return None
        if line and not line.startswith(_LINE):
            raise SetupError(line)
        return line.removeprefix(_LINE) if line else None


@contextlib.asynccontextmanager
async def child_process(main: str, settings: bytes) -> AsyncIterator[Child]:
    """Runs `main`, a `ChildMain` named as `module:function`, until the block ends."""
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    with contextlib.closing(writer):
        with theirs:
            # -P keeps the working folder off the import path: it may hold a `common` of the user's own.
            command = [sys.executable, "-P", "-c", _BOOTSTRAP, main, str(theirs.fileno())]
            process = await asyncio.create_subprocess_exec(
                *command, stdin=asyncio.subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        try:
            writer.write(len(settings).to_bytes(4) + settings)
            yield Child(process, reader)
        finally:
            descendants = _descendants(process.pid) if process.returncode is None else []
            writer.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
            if process.returncode is None:
                process.kill()
                await process.wait()
            await _see_out(descendants)


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


async def _see_out(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + ORPHAN_SECONDS
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    process.kill()
                    break
                await asyncio.sleep(0.01)


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


@contextlib.contextmanager
def before_exit(act: Callable[[], object]) -> Iterator[None]:
    """In a child: `act` undoes what the block does, however the child ends. It does not end within the block."""
    with _exiting:
        _last_acts.append(act)
        yield


def _exit(status: int) -> NoReturn:
    with _exiting:
        for act in _last_acts:
            act()
        # At once: an orderly exit would wait for threads that are loading or computing.
        os._exit(status)


def run_as_child() -> NoReturn:
    main, descriptor = sys.argv[1], int(sys.argv[2])
    start_logging()
    parent = socket.socket(fileno=descriptor)
    parent.setblocking(True)
    parent.set_inheritable(False)
    incoming = parent.makefile("rb")
    if not (settings := incoming.read(int.from_bytes(incoming.read(4)))):
        _exit(0)

    def exit_with_parent() -> None:
        with contextlib.suppress(OSError):
            incoming.read()
        _exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        run: ChildMain = pkgutil.resolve_name(main)
        run(settings, lambda line: parent.sendall(f"{_LINE}{line}\n".encode()))
    except SetupError as error:
        parent.sendall(" ".join(str(error).splitlines()).encode(errors="replace")[:4000] + b"\n")
        _exit(1)
    except SystemExit as request:
        _exit(request.code if isinstance(request.code, int) else 1)
    except BaseException:
        logging.getLogger(__name__).exception("The process failed.")
        _exit(1)
    _exit(0)
