"""An application, served on a socket for the length of a block."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from common import limits
from common.link import FRAME_BYTES
from common.serving.connections import HttpProtocol


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.ending = asyncio.Event()

    async def main_loop(self) -> None:
        """uvicorn's own notices its end only at its next tick."""
        ticking = asyncio.create_task(super().main_loop())
        try:
            await self.ending.wait()
        finally:
            ticking.cancel()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command decides what a signal ends


@contextlib.asynccontextmanager
async def http_server(
    app: ASGIApp, listener: socket.socket, certfile: Path | None = None, keyfile: Path | None = None
) -> AsyncIterator[None]:
    def without_trailing_slash(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope["path"] = scope["path"].rstrip("/") or "/"
        return app(scope, receive, send)

    config = uvicorn.Config(
        without_trailing_slash,
        interface="asgi3",
        http=HttpProtocol,
        ws="websockets-sansio",
        ws_max_size=FRAME_BYTES,
        ws_ping_interval=None,
        ws_per_message_deflate=False,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=limits.IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=2,
        ssl_certfile=certfile,
        ssl_keyfile=keyfile,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.ending.set()
        await running
