"""Admin routes: the listed models, and their weights."""

from fastapi import APIRouter, Request, Response

from muster.common.errors import RequestError
from muster.common.http.body import parse_body
from muster.common.http.routes import error_body, error_response, json_response
from muster.common.protocol.admin import ModelEdit, NewModel, WeightUpdate
from muster.controller.catalog import Listing
from muster.controller.core import Controller
from muster.controller.names import whole_name


def model_routes(controller: Controller) -> APIRouter:
    router, describe = APIRouter(), controller.placer.describe

    async def save(listing: Listing, *, dry_run: bool) -> Response:
        preview = controller.placer.preview(listing)
        if dry_run:
            return json_response(preview)
        await controller.editor.save(listing)
        warnings = preview["warnings"]
        return json_response(describe(listing) | ({"warnings": warnings} if warnings else {}))

    @router.get("/models")
    async def list_models() -> Response:
        return json_response({"models": list(map(describe, controller.catalog.listings.values()))})

    @router.post("/models")
    async def add_model(http: Request) -> Response:
        asked, _ = await parse_body(http, NewModel, lambda body: body, lax=True)
        return await save(await controller.editor.added(asked), dry_run=asked.dry_run)

    @router.patch("/models/{name:path}")
    async def edit_model(http: Request, name: str) -> Response:
        asked, _ = await parse_body(http, ModelEdit, lambda body: body, lax=True)
        return await save(controller.editor.edited(whole_name(http, name), asked), dry_run=asked.dry_run)

    @router.delete("/models/{name:path}")
    async def remove_model(http: Request, name: str) -> Response:
        removed = await controller.editor.remove(whole_name(http, name))
        return json_response({"name": removed.name, "state": "removed"})

    @router.post("/update_weights")
    async def update_weights(http: Request) -> Response:
        try:
            asked, _ = await parse_body(http, WeightUpdate, lambda body: body)
            result = await controller.updates.update(asked)
        except RequestError as error:
            refusal = {"success": False, "message": error.problem.message, "workers": []}
            return error_response(error.problem, refusal | error_body(error.problem))
        return json_response(result, 200 if result.success else 400)

    return router
