"""A controller and a gateway on one port."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from common import limits
from common.errors import Problem
from common.link import FRAME_BYTES
from common.messages import CONTROLLER_PATH
from controller.app import ADMIN_PATH, create_controller
from gateway.app import create_gateway
from gateway.dispatcher import Dispatcher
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
) -> AsyncIterator[Dispatcher]:
    dispatcher = Dispatcher(settings)
    controller = create_controller(join_token=settings.join_token, admin_key=settings.admin_key)
    config = uvicorn.Config(
        _one_port(controller, create_gateway(dispatcher, settings)),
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
        dispatcher.fail_all(Problem(503, "shutting_down", "The gateway is shutting down. Send the request again."))
        server.should_exit = True
        await running


def _one_port(controller: ASGIApp, gateway: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] = scope["path"].rstrip("/") or "/"
        is_controllers = path == CONTROLLER_PATH or path.startswith(f"{ADMIN_PATH}/")
        await (controller if is_controllers else gateway)(scope, receive, send)

    return route
