"""A gateway, and perhaps a controller on the same port."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path

from starlette.types import ASGIApp, Receive, Scope, Send

from common.messages import CONTROLLER_PATH, FILES_PATH, MACHINE_PATH, REPLICA_PATH
from common.serving.server import http_server
from controller.app import ADMIN_PATH, create_controller
from controller.core import Controller
from gateway.app import create_gateway
from gateway.dispatcher import CLOSING, Dispatcher
from gateway.liaison import Liaison

_CONTROLLERS_PATHS = (f"{ADMIN_PATH}/", FILES_PATH, CONTROLLER_PATH, MACHINE_PATH, REPLICA_PATH)


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    dispatcher: Dispatcher,
    certfile: Path | None = None,
    keyfile: Path | None = None,
    controller: Controller | None = None,
    mounted: dict[str, ASGIApp] | None = None,
) -> AsyncIterator[None]:
    """`mounted` has further paths, each with what serves it."""
    gateway = create_gateway(dispatcher, dispatcher.settings)
    admin, apps = create_controller(controller) if controller else gateway, mounted or {}

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        path = scope["path"]
        return (admin if path.startswith(_CONTROLLERS_PATHS) else apps.get(path, gateway))(scope, receive, send)

    async with (
        _controlling(controller, dispatcher) if controller else contextlib.nullcontext(),
        http_server(route, listener, certfile, keyfile),
    ):
        try:
            yield
        finally:
            dispatcher.fail_all(CLOSING)


@contextlib.asynccontextmanager
async def _controlling(controller: Controller, dispatcher: Dispatcher) -> AsyncIterator[None]:
    """Runs the controller, whose own gateway it tells and asks as it does the others, but without a link."""
    liaison = Liaison(dispatcher)
    report = liaison.reporter()

    def brief() -> None:
        liaison.obey([controller.access("127.0.0.1")])

    def exchange() -> None:
        controller.hear_report(report())
        brief()

    controller.briefings.add(brief)
    controller.ask_own_gateway = exchange
    brief()
    keeping, serving_task = asyncio.create_task(controller.keep()), asyncio.current_task()
    # Not a task group, which would wrap whatever the block raises.
    keeping.add_done_callback(lambda _: keeping.cancelled() or (serving_task and serving_task.cancel()))
    try:
        yield
    finally:
        keeping.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await keeping
        exchange()
        await controller.usage.flush()
