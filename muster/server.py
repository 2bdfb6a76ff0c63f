"""A gateway, and perhaps a controller on the same port."""

import contextlib
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.types import ASGIApp, Receive, Scope, Send

from common.messages import CONTROLLER_PATH, REPLICA_PATH
from common.serving.server import http_server
from controller.addresses import AddressBook
from controller.app import ADMIN_PATH, create_controller
from gateway.app import create_gateway
from gateway.dispatcher import CLOSING, Dispatcher
from gateway.settings import GatewaySettings


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    settings: GatewaySettings,
    certfile: Path | None = None,
    keyfile: Path | None = None,
    addresses: AddressBook | None = None,
    mounted: dict[str, ASGIApp] | None = None,
) -> AsyncIterator[Dispatcher]:
    """With `addresses`, it is a controller too. `mounted` has further paths, each with what serves it."""
    dispatcher = Dispatcher(settings)
    gateway = create_gateway(dispatcher, settings)
    controller = create_controller(settings, addresses) if addresses else gateway
    apps: dict[str, ASGIApp] = {CONTROLLER_PATH: controller, REPLICA_PATH: controller, **(mounted or {})}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        await (controller if path.startswith(f"{ADMIN_PATH}/") else apps.get(path, gateway))(scope, receive, send)

    async with http_server(route, listener, certfile, keyfile):
        try:
            yield dispatcher
        finally:
            dispatcher.fail_all(CLOSING)
