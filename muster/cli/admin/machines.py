"""`muster machines`."""

import sys
from typing import Annotated

import typer
from rich.console import RenderableType

from muster.cli.admin.calls import call, in_path
from muster.cli.admin.output import OutputFlags, moment, seconds_of, show, table, text, warn
from muster.client import Json
from muster.common.errors import SetupError
from muster.common.sizes import readable_size
from muster.flags import ClientFlags, new_command, with_flag_groups
from muster.launch.credentials import admin_key_of, secret_store
from muster.launch.signals import run_client
from muster.workers.node.machine_folder import MachineFolder

commands = new_command("The cluster's machines: list, pause, resume, invite and revoke them.")

_NameOrOwn = Annotated[str | None, typer.Argument(metavar="[NAME]", show_default="this machine, with no admin key")]


@commands.command("list")
@with_flag_groups
def _list(
    output: OutputFlags,
    client: ClientFlags,
    every: Annotated[bool, typer.Option("--all", envvar="MUSTER_ALL", help="Also those that are away.")] = False,
) -> None:
    """List the machines, with the memory that models have reserved and really use."""

    async def list_machines() -> None:
        found = await call(client, "GET", "machines", all=every or None)
        none = "No machine is linked. `muster machines invite` prints a command that adds one."
        show(output, found, *(machine_table(found["machines"]) or [none]))

    run_client(list_machines)


@commands.command("invite")
@with_flag_groups
def _invite(
    output: OutputFlags,
    client: ClientFlags,
    expires: Annotated[str, typer.Option(envvar="MUSTER_EXPIRES", metavar="TIME", help="After how long.")] = "24h",
) -> None:
    """Print a join command that works once, and expires. That machine never learns the join token."""

    async def invite() -> None:
        made = await call(client, "POST", "invitations", {"expires_in": seconds_of("--expires", expires)})
        show(output, made, made["command"])
        if not output.json:  # apart, so that the command alone can be captured
            print(f"It adds one machine, until {moment(made['expires_at'])}.", file=sys.stderr)

    run_client(invite)


@commands.command("revoke")
@with_flag_groups
def _revoke(name: Annotated[str, typer.Argument(metavar="NAME")], output: OutputFlags, client: ClientFlags) -> None:
    """Shut a machine out, and move its replies. A generated join token is replaced; no other machine is disturbed."""

    async def revoke() -> None:
        done = await call(client, "DELETE", f"machines/{in_path(name)}")
        lines = [f"Machine {done['name']} is revoked."]
        if done["join_token_replaced"]:
            lines.append("The join token that it knew has been replaced. `muster keys join-token` prints the new one.")
        show(output, done, *lines)
        warn(done["warnings"])

    run_client(revoke)


@commands.command("pause")
@with_flag_groups
def _pause(output: OutputFlags, client: ClientFlags, name: _NameOrOwn = None) -> None:
    """Move a machine's replies away and free its memory, until it is resumed."""
    run_client(lambda: _set_paused(name, output, client, is_paused=True))


@commands.command("resume")
@with_flag_groups
def _resume(output: OutputFlags, client: ClientFlags, name: _NameOrOwn = None) -> None:
    """Let a paused machine serve again. Its owner's pause is lifted only on that machine."""
    run_client(lambda: _set_paused(name, output, client, is_paused=False))


def machine_table(machines: list[Json]) -> list[RenderableType]:
    """The table, and below it why any machine is paused."""
    rows = [[row["name"], row["state"], *cells] for row in machines for cells in _device_cells(row)]
    notes = [text(f"{row['name']} is paused {row['paused']}.", "yellow") for row in machines if row.get("paused")]
    return [table(["MACHINE", "STATE", "DEVICE", "MEMORY RESERVED", "IN USE"], rows), *notes] if rows else []


def _device_cells(machine: Json) -> list[list[str | None]]:
    def used(row: Json) -> str | None:
        return None if row.get("memory_used") is None else readable_size(row["memory_used"])

    return [
        [
            device["name"],
            f"{readable_size(device['memory_reserved'])} of {readable_size(device['memory'])}",
            used(device),
        ]
        for device in [*machine["devices"], machine.get("host")]
        if device
    ] or [[None, None, used(machine)]]


async def _set_paused(name: str | None, output: OutputFlags, client: ClientFlags, *, is_paused: bool) -> None:
    state_dir, state = secret_store(client).folder, "paused" if is_paused else "ready"
    here = [folder for folder in MachineFolder.all_in(state_dir) if name in (None, folder.name)]
    if name is None and not here:
        raise SetupError(
            f"No machine has run with the state folder {state_dir}. Give its --state-dir, or name another machine."
        )
    is_owner = name is None or (bool(here) and not admin_key_of(client))
    for folder in here if is_owner or not is_paused else ():
        folder.set_paused(is_paused=is_paused)
    if name is None or is_owner:
        rows = [{"name": folder.name, "state": state} for folder in here]
        verb = "is paused" if is_paused else "serves again, unless an admin has paused it"
        show(output, {"machines": rows}, *(f"Machine {folder.name} {verb}." for folder in here))
        return
    row = await call(client, "POST", f"machines/{in_path(name)}/{'pause' if is_paused else 'resume'}")
    news = f"is {'' if is_paused else 'still '}paused {row['paused']}" if row["paused"] else f"is {row['state']}"
    show(output, row, f"Machine {name} {news}.")
