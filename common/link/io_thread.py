"""The thread that owns a process's dialled WebSockets, so that a busy event loop does not look like a dead one."""

import asyncio
import atexit
import contextlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from functools import cache

import uvloop
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from muster.common import limits
from muster.common.link.connection import CHUNK_BYTES, KEEP_ALIVE_FRAME, LinkLostError

STUCK_SECONDS = 30.0  # an event loop that sends nothing for this long is hung, not busy, and its links may drop

_READ_AHEAD_BYTES = 16 << 20


@cache
def _io_loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="links", daemon=True).start()
    atexit.register(_park, loop)
    return loop


def _park(loop: asyncio.AbstractEventLoop) -> None:
    """Blocks the loop's thread for good. A callback of uvloop's after the interpreter's end would be a segfault."""
    is_parked = threading.Event()

    def block() -> None:
        is_parked.set()
        threading.Event().wait()

    loop.call_soon_threadsafe(block)
    is_parked.wait(limits.SILENCE_SECONDS)


class _Channel:
    """A bounded queue of frames from one event loop to another. Neither side waits while it can go on."""

    def __init__(self, writer: asyncio.AbstractEventLoop, reader: asyncio.AbstractEventLoop, most_bytes: int) -> None:
        self._writer, self._reader, self._most_bytes = writer, reader, most_bytes
        self._frames: deque[bytes] = deque()
        self._bytes_put = self._bytes_taken = 0  # each is written by one thread
        self._has_room, self._has_frames = asyncio.Event(), asyncio.Event()
        self._is_closed = False

    async def put(self, frame: bytes) -> None:
        while self._bytes_put - self._bytes_taken > self._most_bytes and not self._is_closed:
            self._has_room.clear()
            await self._has_room.wait()
        if self._is_closed:
            raise LinkLostError("the connection closed")
        self._bytes_put += len(frame)
        self._frames.append(frame)
        if len(self._frames) <= 1:
            _wake(self._reader, self._has_frames)

    async def take(self) -> bytes:
        """Frames that were put before the channel closed are still given out."""
        while not self._is_closed and not self._frames:
            self._has_frames.clear()
            await self._has_frames.wait()
        if not self._frames:
            raise LinkLostError("the connection closed")
        frame = self._frames.popleft()
        self._bytes_taken += len(frame)
        if self._bytes_put - self._bytes_taken + len(frame) > self._most_bytes:
            _wake(self._writer, self._has_room)
        return frame

    def close(self) -> None:
        self._is_closed = True
        _wake(self._reader, self._has_frames)
        _wake(self._writer, self._has_room)


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # that loop has closed
        loop.call_soon_threadsafe(event.set)


class ThreadedSocket:
    """A link's `Socket`. While its owner's event loop is too busy to send heartbeats, the I/O thread keeps it alive."""

    def __init__(self) -> None:
        owner = asyncio.get_running_loop()
        self._outgoing = _Channel(owner, _io_loop(), CHUNK_BYTES)  # small, so that tokens can overtake a large message
        self._incoming = _Channel(_io_loop(), owner, _READ_AHEAD_BYTES)
        self._quiet_seconds = 0.0
        self._pumping: asyncio.Task[None] | None = None

    async def open(self, connect: Callable[[], Awaitable[ClientConnection]]) -> None:
        """Raises whatever `connect` does."""

        async def start() -> None:
            self._pumping = asyncio.create_task(self._pump(await connect()))

        try:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(start(), _io_loop()))
        except asyncio.CancelledError:  # it may have connected meanwhile
            self.close()
            raise

    async def send(self, frame: bytes) -> None:
        await self._outgoing.put(frame)

    async def receive(self) -> bytes:
        return await self._incoming.take()

    def close(self) -> None:
        """What has been sent gets a moment to be written."""
        self._outgoing.close()
        _io_loop().call_soon_threadsafe(_io_loop().call_later, limits.HEARTBEAT_SECONDS, self._abort)

    def _abort(self) -> None:
        if self._pumping:
            self._pumping.cancel()

    async def _pump(self, connection: ClientConnection) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for job in (self._read, self._write, self._keep_alive):
                    tasks.create_task(job(connection))
        except* (ConnectionClosed, LinkLostError):
            pass
        finally:
            connection.transport.abort()  # a polite close would wait for a peer that may be gone
            self._incoming.close()
            self._outgoing.close()

    async def _read(self, connection: ClientConnection) -> None:
        while True:
            await self._incoming.put(await connection.recv(decode=False))

    async def _write(self, connection: ClientConnection) -> None:
        while True:
            await connection.send(await self._outgoing.take())
            self._quiet_seconds = 0.0

    async def _keep_alive(self, connection: ClientConnection) -> None:
        while True:
            await asyncio.sleep(limits.HEARTBEAT_SECONDS / 2)
            self._quiet_seconds += limits.HEARTBEAT_SECONDS / 2
            if limits.HEARTBEAT_SECONDS < self._quiet_seconds <= STUCK_SECONDS:
                await connection.send(KEEP_ALIVE_FRAME)
