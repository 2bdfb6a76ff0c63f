"""Networks on loopback that can be slow or cut."""

import asyncio
import time
from collections.abc import Callable
from contextlib import closing, suppress

from servers import free_port

Tamper = Callable[[bytes], bytes]


class Line:
    """A bandwidth and a round-trip time for many connections. While it is cut it carries and closes nothing."""

    def __init__(self) -> None:
        self.bits_per_second = float("inf")
        self.round_trip_seconds = 0.0
        self.is_cut = False
        self._busy_until = {"out": 0.0, "in": 0.0}
        self._writers: set[asyncio.StreamWriter] = set()

    async def connect(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        far_port: int,
        head: bytes = b"",
        tamper: Tamper = bytes,
    ) -> None:
        """Carries a connection, of which `head` has been read, until it ends. `tamper` may change what goes out."""
        with suppress(OSError, asyncio.CancelledError), closing(writer):
            await self._until_mended()
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", far_port)
            far_writer.write(head)
            self._writers |= {writer, far_writer}
            try:
                out, back = self._carry("out", reader, far_writer, tamper), self._carry("in", far_reader, writer, bytes)
                await asyncio.gather(out, back)
            finally:
                self._writers -= {writer, far_writer}

    def reset(self) -> None:
        """Ends every connection at both ends, as a router does that restarts."""
        for writer in self._writers:
            writer.transport.abort()

    async def _carry(
        self, way: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tamper: Tamper
    ) -> None:
        under_way: asyncio.Queue[tuple[float, bytes | None]] = asyncio.Queue()
        delivering = asyncio.create_task(self._deliver(under_way, writer))
        with suppress(OSError):
            while data := await reader.read(1 << 18):
                start = max(self._busy_until[way], time.monotonic())
                self._busy_until[way] = start + 8 * len(data) / self.bits_per_second
                under_way.put_nowait((self._busy_until[way] + self.round_trip_seconds / 2, tamper(data)))
        under_way.put_nowait((0, None))
        await delivering

    async def _deliver(
        self, under_way: asyncio.Queue[tuple[float, bytes | None]], writer: asyncio.StreamWriter
    ) -> None:
        with closing(writer):
            while True:
                due, data = await under_way.get()
                if (seconds := due - time.monotonic()) > 0:
                    await asyncio.sleep(seconds)
                await self._until_mended()
                if data is None or writer.is_closing():
                    return
                writer.write(data)

    async def _until_mended(self) -> None:
        while self.is_cut:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


class Network(Line):
    """A TCP proxy over one line."""

    def __init__(self, far_port: int) -> None:
        super().__init__()
        self.port = free_port()
        self._far_port = far_port

    async def start(self) -> None:
        self._server = await asyncio.start_server(
            lambda reader, writer: self.connect(reader, writer, self._far_port), "127.0.0.1", self.port
        )
