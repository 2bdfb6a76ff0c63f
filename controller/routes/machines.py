"""Admin routes: listing, pausing and revoking machines, and the commands with which they join."""

import asyncio
import contextlib
import shlex
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from muster.common import limits
from muster.common.errors import Problem, RequestError, excerpt
from muster.common.http.body import parse_body
from muster.common.http.routes import json_response
from muster.common.protocol.admin import NewInvitation, Rotation
from muster.controller.core import Controller
from muster.controller.names import whole_name

NO_STORE = {"cache-control": "no-store"}

Body = TypeVar("Body", bound=Struct)

_FLAG_WARNING = (
    "The join token was given as --join-token, so it has not been replaced, and that machine could join again under "
    "another name. Run `muster keys rotate-join-token`, or give the controllers a new one."
)


def machine_rows(controller: Controller, *, with_away: bool = False) -> list[dict[str, Any]]:
    """The machines that are linked, paused or revoked; `with_away` adds every other that has a credential."""
    machines, enrolled = controller.machines, controller.enrolments.enrolled()
    states = {name: "away" for name in enrolled if with_away} | dict.fromkeys(machines.paused_by_admin, "paused")
    states |= dict.fromkeys(revoked := controller.enrolments.revoked(), "revoked")
    unlinked: dict[str, Any] = {
        "address": None,
        "paused": None,
        "devices": [],
        "host": None,
        "workers": [],
        "memory_used": None,
    }
    rows = {name: {"name": name, "state": state} | unlinked for name, state in states.items()}
    for machine in machines:
        is_revoked = machine.name in revoked and machine.instance in revoked[machine.name].instances
        if (machine.status.devices or machine.name in enrolled) and not is_revoked:
            rows[machine.name] = machines.describe(machine)
    for name, row in rows.items():
        row["has_credential"] = name in enrolled
        row["paused"] = row["paused"] or ("by an admin" if row["state"] == "paused" else None)
    return [rows[name] for name in sorted(rows)]


def machine_routes(controller: Controller) -> APIRouter:
    router, machines = APIRouter(), controller.machines

    def row_of(name: str) -> dict[str, Any]:
        rows = {row["name"]: row for row in machine_rows(controller, with_away=True)}
        if machine := machines.find(name):
            return rows.get(name) or machines.describe(machine)
        if name not in rows:
            message = f"There is no machine {excerpt(name)}. Those that there are: {', '.join(rows) or 'none'}."
            raise RequestError(Problem(404, "machine_not_found", message))
        return rows[name]

    def join_command(token: str, **more: Any) -> Response:
        address = controller.addresses.public
        command = shlex.join(["launch-worker", "--controller-address", address, "--join-token", token])
        response = json_response({"join_token": token, "controller_address": address, "command": command} | more)
        response.headers.update(NO_STORE)
        return response

    async def set_paused(name: str, *, is_paused: bool) -> Response:
        if row_of(name)["state"] == "revoked":
            raise RequestError(Problem(409, "machine_revoked", f"Machine {name} has been revoked."))
        machine = machines.find(name)
        if is_paused and machine and not machine.status.agent_version:
            message = f"Machine {name} runs a release that cannot pause. Upgrade it, or use `muster drain`."
            raise RequestError(Problem(409, "machine_too_old", message))
        await machines.set_paused(name, is_paused=is_paused)
        with contextlib.suppress(TimeoutError):  # for it to hear, so that the answer says what then holds
            async with asyncio.timeout(2 * limits.HEARTBEAT_SECONDS):
                while machine and machine.link and bool(machine.status.paused) != is_paused:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        return json_response(row_of(name))

    @router.get("/machines")
    async def list_machines(http: Request) -> Response:
        with_away = http.query_params.get("all", "").lower() in ("1", "true")
        return json_response({"machines": machine_rows(controller, with_away=with_away)})

    @router.post("/machines/{name}/pause")
    async def pause_machine(name: str) -> Response:
        return await set_paused(name, is_paused=True)

    @router.post("/machines/{name}/resume")
    async def resume_machine(name: str) -> Response:
        return await set_paused(name, is_paused=False)

    @router.delete("/machines/{name:path}")
    async def revoke_machine(http: Request, name: str) -> Response:
        machine = machines.find(name := whole_name(http, name))
        if name in machines.own_names:
            message = f"{name} is part of this controller's own command, and cannot be revoked."
            raise RequestError(Problem(409, "machine_is_own", message))
        # An attached worker of an earlier release has no node agent.
        instances = {machine.instance} if machine else controller.registry.instances(name)
        instances -= {other.instance for other in machines if other is not machine}
        if not instances:
            row_of(name)  # raises for an unknown name
        # Even if it is listed as revoked: a worker without a credential may have been given a newer token since.
        is_rotated = await controller.enrolments.revoke(name, instances)
        await machines.set_paused(name, is_paused=False)
        controller.events.add("machine_revoked", name, f"Machine {name} has been revoked.")
        warnings = [_FLAG_WARNING] if controller.join_tokens.is_from_flag else []
        return json_response(
            {"name": name, "state": "revoked", "join_token_replaced": is_rotated, "warnings": warnings}
        )

    @router.post("/invitations")
    async def invite(http: Request) -> Response:
        token, expires_at = await controller.enrolments.invite((await _optional_body(http, NewInvitation)).expires_in)
        return join_command(token, expires_at=expires_at)

    @router.get("/join-token")
    async def join_token() -> Response:
        return join_command(controller.secrets.join_token)

    @router.post("/join-token/rotate")
    async def rotate_join_token(http: Request) -> Response:
        await controller.join_tokens.rotate(evict=(await _optional_body(http, Rotation)).evict)
        controller.events.add("token_rotated", "join-token", "The join token has been rotated.")
        return join_command(controller.secrets.join_token)

    return router


async def _optional_body(http: Request, shape: type[Body]) -> Body:
    has_body = http.headers.get("content-length", "0") != "0" or "transfer-encoding" in http.headers
    return (await parse_body(http, shape, lambda body: body))[0] if has_body else shape()
