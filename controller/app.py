"""The controller's routes: workers' links, and the admin API."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response, WebSocket

from common.errors import Problem, RequestError
from common.link import LinkLostError
from common.messages import CONTROLLER_PATH, INSTANCE_HEADER, NAME_HEADER, Directory, LinkMessage
from common.status import WorkerStatus
from common.web import accept_link, bears, check_worker, json_response, new_app
from controller.registry import Registry

ADMIN_PATH = "/admin"
_DIRECTORY = Directory(gateways=[""])  # the gateway on the controller's own port


def create_controller(*, join_token: str, admin_key: str) -> FastAPI:
    app, registry = new_app(), Registry()

    @app.websocket(CONTROLLER_PATH)
    async def worker_link(websocket: WebSocket) -> None:
        headers = websocket.headers
        check_worker(headers, join_token)
        address = websocket.client.host if websocket.client else "an unknown address"
        member = registry.join(headers.get(NAME_HEADER, ""), headers.get(INSTANCE_HEADER, ""), address)

        def on_message(message: LinkMessage) -> None:
            if isinstance(message, WorkerStatus):
                registry.hear(member, message)

        reason = "its link failed"
        try:
            link = await accept_link(websocket)
            await link.run(on_message, lambda: _DIRECTORY)
        except LinkLostError as loss:
            reason = str(loss)
        finally:
            registry.lose(member, reason)

    async def require_admin_key(request: Request) -> None:
        if not bears(request.headers, [admin_key]):
            message = (
                "The admin key is wrong or missing. Send `Authorization: Bearer KEY` with the controller's "
                "--admin-key, or with the `admin-key` file of its state folder."
            )
            raise RequestError(Problem(401, "invalid_admin_key", message))

    admin = APIRouter(prefix=ADMIN_PATH, dependencies=[Depends(require_admin_key)])

    @admin.get("/workers")
    async def list_workers() -> Response:
        return json_response({"workers": registry.describe()})

    app.include_router(admin)
    return app
