"""A gateway, and perhaps a controller on the same port."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from common import limits
from common.link import FRAME_BYTES
from common.messages import CONTROLLER_PATH, REPLICA_PATH
from controller.addresses import AddressBook
from controller.app import ADMIN_PATH, create_controller
from gateway.app import create_gateway
from gateway.dispatcher import CLOSING, Dispatcher
from gateway.settings import GatewaySettings
from muster.connections import HttpProtocol


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command decides what a signal ends


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    settings: GatewaySettings,
    certfile: Path | None = None,
    keyfile: Path | None = None,
    addresses: AddressBook | None = None,
) -> AsyncIterator[Dispatcher]:
    """With `addresses`, it is a controller too."""
    dispatcher = Dispatcher(settings)
    gateway = create_gateway(dispatcher, settings)
    config = uvicorn.Config(
        _one_port(create_controller(settings, addresses) if addresses else gateway, gateway),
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
        yield dispatcher
    finally:
        dispatcher.fail_all(CLOSING)
        server.should_exit = True
        await running


def _one_port(controller: ASGIApp, gateway: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] = scope["path"].rstrip("/") or "/"
        is_controllers = path in (CONTROLLER_PATH, REPLICA_PATH) or path.startswith(f"{ADMIN_PATH}/")
        await (controller if is_controllers else gateway)(scope, receive, send)

    return route
