"""A client that costs little, so that thousands of streams can share two cores with what they measure."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing
from typing import Any


class Response:
    def __init__(self, head: bytes, reader: asyncio.StreamReader) -> None:
        self.status_line, *lines = head.decode().strip().split("\r\n")
        self.headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
        self.is_done = False  # a stream has said `[DONE]`
        self._reader = reader

    async def read(self) -> bytes:
        """A body of a stated length."""
        return await self._reader.readexactly(int(self.headers["content-length"]))

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        """The JSON events of a chunked body."""
        pending = b""
        while size := int(await self._reader.readuntil(b"\r\n"), 16):
            *lines, pending = (pending + (await self._reader.readexactly(size + 2))[:-2]).split(b"\n")
            for line in lines:
                if line.startswith(b"data: {"):
                    yield json.loads(line[6:])
                elif line == b"data: [DONE]":
                    self.is_done = True


@asynccontextmanager
async def post(port: int, path: str, body: object, headers: Mapping[str, str] | None = None) -> AsyncIterator[Response]:
    """To loopback. A response that breaks off or cannot be read raises `OSError`."""
    content = json.dumps(body).encode()
    fields = {
        "host": "localhost",
        "content-type": "application/json",
        "content-length": len(content),
        **(headers or {}),
    }
    head = "".join([f"POST {path} HTTP/1.1\r\n", *(f"{name}: {value}\r\n" for name, value in fields.items()), "\r\n"])
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(head.encode() + content)
        try:
            yield Response(await reader.readuntil(b"\r\n\r\n"), reader)
        except (EOFError, ValueError) as error:
            raise OSError(error) from None


async def post_stream(
    port: int, path: str, body: object, headers: Mapping[str, str] | None = None
) -> AsyncIterator[dict[str, Any]]:
    """The JSON events of a streamed reply. Raises `OSError` for any other."""
    async with post(port, path, body, headers) as response, aclosing(response.events()) as events:
        if " 200 " not in response.status_line:
            raise OSError(response.status_line)
        async for event in events:
            yield event
