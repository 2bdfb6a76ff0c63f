"""The controller's routes: the links of workers, machines and gateways, the relay, and the admin API."""

from fastapi import APIRouter, Depends, FastAPI, Request

from common.web import new_app
from controller.core import Controller
from controller.routes.cluster import cluster_routes
from controller.routes.files import file_routes
from controller.routes.keys import key_routes
from controller.routes.links import check_admin, link_routes
from controller.routes.models import model_routes

ADMIN_PATH = "/admin"


def create_controller(controller: Controller) -> FastAPI:
    async def require_admin_key(request: Request) -> None:
        check_admin(request.headers, controller.secrets.admin_key)

    app, admin = new_app(), APIRouter(prefix=ADMIN_PATH, dependencies=[Depends(require_admin_key)])
    for routes in (cluster_routes, key_routes, model_routes):
        admin.include_router(routes(controller))
    for router in (admin, link_routes(controller), file_routes(controller)):
        app.include_router(router)
    return app
