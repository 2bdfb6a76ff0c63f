"""The network between the machines and the servers: a line for each machine, and a way to damage what one carries."""

import asyncio
import itertools
import re
from collections import defaultdict
from contextlib import closing, suppress
from functools import partial

import msgspec
from network import Line

from muster.common.protocol.messages import GATEWAY_PATH, MACHINE_HEADER, LinkMessage, Output

_MACHINE = re.compile(rf"{MACHINE_HEADER}: (\S+)".encode())
_SHORT_BINARY_FRAME, _LONGER = 0x82, 126  # in a WebSocket frame's first and second bytes


class Relay:
    def __init__(self) -> None:
        self.lines: defaultdict[str, Line] = defaultdict(Line)  # by machine; servers reach each other over ""
        self.planted: int | None = None  # how many times the next token event is delivered
        self._servers: list[asyncio.Server] = []

    async def open(self, port: int, far_port: int) -> None:
        self._servers.append(await asyncio.start_server(partial(self._connect, far_port), "127.0.0.1", port))

    def close(self) -> None:
        for server in self._servers:
            server.close()

    async def _connect(self, far_port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.CancelledError), closing(writer):
            head = await reader.readuntil(b"\r\n\r\n")
            line = self.lines[found[1].decode() if (found := _MACHINE.search(head)) else ""]
            await line.connect(reader, writer, far_port, head, self._tamper if GATEWAY_PATH.encode() in head else bytes)

    def _tamper(self, data: bytes) -> bytes:
        if self.planted is None or not (length := token_frame_length(data)):
            return data
        times, self.planted = self.planted, None
        return data[:length] * times + data[length:]


def token_frame_length(data: bytes) -> int:
    """That of a worker's first WebSocket frame in `data`, if it has text and ends no choice. Otherwise 0."""
    if len(data) < 8 or data[0] != _SHORT_BINARY_FRAME or (size := data[1] & 0x7F) > _LONGER:
        return 0
    start, size = (8, int.from_bytes(data[2:4])) if size == _LONGER else (6, size)
    payload = bytes(
        byte ^ mask for byte, mask in zip(data[start : start + size], itertools.cycle(data[start - 4 : start]))
    )
    try:
        message = msgspec.msgpack.decode(payload[1:], type=LinkMessage)
    except msgspec.DecodeError:
        return 0
    deltas = [delta for _, _, delta in message.deltas] if isinstance(message, Output) else []
    return start + size if any(delta.text for delta in deltas) and not any(delta.finish for delta in deltas) else 0
