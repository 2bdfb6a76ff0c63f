"""A client for streams that costs little, so that thousands of them can share two cores with what they measure."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from typing import Any


async def post_stream(
    port: int, path: str, body: object, headers: Mapping[str, str] | None = None
) -> AsyncIterator[dict[str, Any]]:
    """The JSON events of a chunked reply from loopback. Raises `OSError` for any other."""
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
            if b" 200 " not in (answer := await reader.readuntil(b"\r\n\r\n"))[:16]:
                raise OSError(answer.decode())
            pending = b""
            while size := int(await reader.readuntil(b"\r\n"), 16):
                *lines, pending = (pending + (await reader.readexactly(size + 2))[:-2]).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield json.loads(line[6:])
        except (EOFError, ValueError) as error:
            raise OSError(error) from None
