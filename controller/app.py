"""The controller's routes: the links of workers and gateways, and the admin API."""

from typing import Protocol

from fastapi import APIRouter, Depends, FastAPI, Request, Response, WebSocket
from starlette.datastructures import Headers

from common.errors import Problem, RequestError
from common.link import LinkLostError
from common.messages import (
    CONTROLLER_PATH,
    INSTANCE_HEADER,
    NAME_HEADER,
    REPLICA_PATH,
    Access,
    LinkMessage,
    ReplicaStatus,
)
from common.status import WorkerStatus
from common.web import accept_link, borne, check_protocol, check_worker, json_response, new_app
from controller.addresses import AddressBook
from controller.registry import Registry

ADMIN_PATH = "/admin"


class Secrets(Protocol):
    join_token: str
    admin_key: str
    api_keys: tuple[str, ...]


def create_controller(secrets: Secrets, addresses: AddressBook) -> FastAPI:
    app, registry = new_app(), Registry()

    @app.websocket(CONTROLLER_PATH)
    async def worker_link(websocket: WebSocket) -> None:
        headers, client = websocket.headers, _client(websocket)
        check_worker(headers, secrets.join_token)
        member = registry.join(headers.get(NAME_HEADER, ""), headers.get(INSTANCE_HEADER, ""), client)

        def on_message(message: LinkMessage) -> None:
            if isinstance(message, WorkerStatus):
                registry.hear(member, message)

        reason = "its link failed"
        try:
            member.link = await accept_link(websocket)
            await member.link.run(on_message, lambda: addresses.directory(client))
        except LinkLostError as loss:
            reason = str(loss)
        finally:
            registry.lose(member, reason)

    @app.websocket(REPLICA_PATH)
    async def gateway_link(websocket: WebSocket) -> None:
        _check_admin(websocket.headers, secrets.admin_key)
        check_protocol(websocket.headers, "gateway")
        address: str | None = None

        def on_message(message: LinkMessage) -> None:
            nonlocal address
            if isinstance(message, ReplicaStatus) and address is None:
                addresses.add_gateway(address := message.address)

        def access() -> Access:
            return Access(secrets.join_token, secrets.api_keys, addresses.directory(_client(websocket)))

        reason = "its link failed"
        try:
            await (await accept_link(websocket)).run(on_message, access)
        except LinkLostError as loss:
            reason = str(loss)
        finally:
            if address:
                addresses.remove_gateway(address, reason)

    async def require_admin_key(request: Request) -> None:
        _check_admin(request.headers, secrets.admin_key)

    admin = APIRouter(prefix=ADMIN_PATH, dependencies=[Depends(require_admin_key)])

    @admin.get("/workers")
    async def list_workers() -> Response:
        return json_response({"workers": registry.describe()})

    @admin.post("/workers/{name}/drain")
    async def drain_worker(name: str) -> Response:
        registry.drain(name)
        return json_response({"name": name, "state": "draining"})

    app.include_router(admin)
    return app


def _client(websocket: WebSocket) -> str:
    return websocket.client.host if websocket.client else "an unknown address"


def _check_admin(headers: Headers, admin_key: str) -> None:
    if not borne(headers, [admin_key]):
        message = (
            "The admin key is wrong or missing. Use the controller's --admin-key, or the `admin-key` file of its "
            "state folder; over HTTP, as `Authorization: Bearer KEY`."
        )
        raise RequestError(Problem(401, "invalid_admin_key", message))
