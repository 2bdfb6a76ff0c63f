"""`muster models`."""

import asyncio
import os
import sys
import time
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.console import RenderableType

from muster.cli.admin.calls import call, edit_body, in_path
from muster.cli.admin.output import OutputFlags, seconds_of, show, table, text, warn
from muster.client import Json
from muster.common.errors import SetupError
from muster.common.printable import printable
from muster.common.protocol.admin import Backend, Dtype, KvCacheDtype, Quantization
from muster.common.protocol.machines import ModelOptions
from muster.common.sizes import readable_size
from muster.flags import ClientFlags, comma_list, flag, new_command, size_of, with_flag_groups
from muster.launch.signals import run_client

commands = new_command("The models that the cluster offers.")

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The name that it is served under.")]
_WHERE = "A Hugging Face name or owner/repo:Q4_K_M; or a folder, a GGUF file or an Ollama tag on any machine."
_PROGRESS_SECONDS = 2
_SETTINGS = (*ModelOptions.__struct_fields__, "aliases", "replicas", "on_demand", "idle_timeout")


@dataclass(frozen=True)
class SettingFlags:
    """A model's settings. Those that a worker also has use other variables, so a machine's do not become a model's."""

    aliases: str | None = flag(None, "Further names, with commas between.", alias="--alias")
    replicas: int | None = flag(None, "How many copies of it run.", min=1, show_default="1")
    on_demand: bool = flag(False, "Load it at its first request, and unload it when it is idle and its room is needed.")
    idle_timeout: str | None = flag(
        None, "On demand, and also unloaded once idle for this long, such as 10m.", metavar="TIME"
    )
    memory: str | None = flag(
        None, "What each replica may take, cache included.", metavar="SIZE", show_default="from its size"
    )
    split: int | None = flag(
        None, "Split each replica by layers over this many machines.", min=1, show_default="only if it fits no one"
    )
    quantization: Quantization | None = flag(
        None, "Quantise the weights as they are loaded.", envvar="MUSTER_MODEL_QUANTIZATION"
    )
    dtype: Dtype | None = flag(None, "The weights' type.", envvar="MUSTER_MODEL_DTYPE")
    kv_cache_dtype: KvCacheDtype | None = flag(None, "The KV cache's type.", envvar="MUSTER_MODEL_KV_CACHE_DTYPE")
    context_length: int | None = flag(
        None, "The most tokens in a prompt and its reply.", min=2, envvar="MUSTER_MODEL_CONTEXT_LENGTH"
    )
    backend: Backend | None = flag(None, "What runs it.", envvar="MUSTER_MODEL_BACKEND")
    concurrency: int | None = flag(
        None, "How many sequences a replica generates at once.", min=1, envvar="MUSTER_MODEL_CONCURRENCY"
    )
    experts_from_disk: bool = flag(
        False, "Read experts from disk as they are needed.", envvar="MUSTER_MODEL_EXPERTS_FROM_DISK"
    )
    dry_run: bool = flag(False, "Only say whether and where it would fit.")

    def given(self) -> Json:
        """The settings as the admin API takes them, with None for each that is not given."""
        return {name: getattr(self, name) for name in _SETTINGS} | {
            "aliases": None if self.aliases is None else comma_list(self.aliases),
            "on_demand": self.on_demand or None,
            "experts_from_disk": self.experts_from_disk or None,
            "idle_timeout": None if self.idle_timeout is None else seconds_of("--idle-timeout", self.idle_timeout),
            "memory": size_of("--memory", self.memory),
        }


@dataclass(frozen=True)
class AddFlags:
    name: str | None = flag(None, "The name to serve it under.", envvar="MUSTER_MODEL_NAME", show_default="MODEL")
    revision: str | None = flag(None, "A branch, tag or commit of a Hugging Face model.")
    no_wait: bool = flag(False, "Return before it serves.")


@commands.command("add")
@with_flag_groups
def _add(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_WHERE)],
    options: AddFlags,
    settings: SettingFlags,
    output: OutputFlags,
    client: ClientFlags,
) -> None:
    """Serve a model on the fastest free machines where it fits. One that fits none is split over several."""

    async def add() -> None:
        body = {"model_path": as_others_see(model), "name": options.name or model, "revision": options.revision}
        row = await call(client, "POST", "models", body | settings.given() | {"dry_run": settings.dry_run or None})
        warn(row.get("warnings", ()))
        if settings.dry_run:
            return _show_fit(output, row)
        return _show_standing(output, row if options.no_wait else await _follow(client, row))

    run_client(add)


@commands.command("edit")
@with_flag_groups
def _edit(
    name: _Name,
    settings: SettingFlags,
    output: OutputFlags,
    client: ClientFlags,
    reset: Annotated[
        str | None,
        typer.Option(envvar="MUSTER_RESET", metavar="NAMES", help="Settings to reset, such as quantization,on-demand."),
    ] = None,
) -> None:
    """Change the settings that are named, failing no request. If the new ones do not load, the old ones stay."""

    async def edit() -> None:
        body = edit_body(settings.given(), reset, {each.replace("_", "-"): each for each in _SETTINGS})
        row = await call(client, "PATCH", f"models/{in_path(name)}", body | {"dry_run": settings.dry_run})
        warn(row.get("warnings", ()))
        (_show_fit if settings.dry_run else _show_standing)(output, row)

    run_client(edit)


@commands.command("list")
@with_flag_groups
def _list(output: OutputFlags, client: ClientFlags) -> None:
    """List the models that have been added, and where each stands."""

    async def list_models() -> None:
        found = await call(client, "GET", "models")
        show(
            output,
            found,
            *(model_table(found["models"]) or ["No model has been added. Use `muster models add MODEL`."]),
        )

    run_client(list_models)


@commands.command("remove")
@with_flag_groups
def _remove(name: _Name, output: OutputFlags, client: ClientFlags) -> None:
    """Stop offering a model. Its running replies finish first."""

    async def remove() -> None:
        show(output, await call(client, "DELETE", f"models/{in_path(name)}"), f"{name} is removed.")

    run_client(remove)


@commands.command("update")
@with_flag_groups
def _update(
    name: _Name,
    path: Annotated[str, typer.Argument(metavar="PATH", help=_WHERE)],
    output: OutputFlags,
    client: ClientFlags,
    revision: Annotated[str | None, typer.Option(envvar="MUSTER_REVISION", help="A branch, tag or commit.")] = None,
) -> None:
    """Move a served name to new weights of the same architecture, worker by worker, failing no request."""

    async def update() -> None:
        body = {"model": name, "model_path": as_others_see(path), "revision": revision}
        result = await call(client, "POST", "update_weights", body)
        lines = [f"{worker['name']}: {worker['message']}" for worker in result["workers"]]
        if not result["success"]:
            show(output, result, *lines)
            raise SetupError(result["message"])
        show(output, result, *lines, result["message"])

    run_client(update)


def model_table(models: list[Json]) -> list[RenderableType]:
    """The table, and below it the reasons for any trouble."""
    rows = [
        [
            ", ".join([row["name"], *row["aliases"]]),
            standing(row),
            f"{row['ready_replicas']}/{row['replicas']}",
            "on demand" if row["on_demand"] else "always",
            readable_size(row["size"]),
            _machines(row["workers"]) or None,
            " ".join(_settings(row)) or None,
            row["model_path"],
        ]
        for row in models
    ]
    notes = [f"{row['name']}: {row['reason']}" for row in models if row["reason"]]
    notes += [
        f"{worker['worker']} was restarted ({worker['restarts']} in all). {worker['reason']}"
        for row in models
        for worker in row["workers"]
        if worker["restarts"] and worker["reason"] != row["reason"]
    ]
    headings = ["MODEL", "STATE", "REPLICAS", "LOADED", "SIZE", "MACHINES", "SETTINGS", "FROM"]
    return [table(headings, rows), *(text(note, "yellow") for note in notes)] if rows else []


def standing(row: Json) -> str:
    progress = [worker["progress"] for worker in row["workers"] if worker["progress"] is not None]
    return f"fetching {max(progress):.0%}" if progress and row["state"] == "fetching" else str(row["state"])


def _machines(workers: list[Json]) -> str:
    in_order = sorted(workers, key=lambda worker: worker.get("layers") or [])
    return ", ".join(
        each["machine"] + (" [{}-{}]".format(*each["layers"]) if each.get("layers") else "") for each in in_order
    )


def _settings(row: Json) -> list[str]:
    given = {name: row[name] for name in ModelOptions.__struct_fields__ if row.get(name)}
    if "memory" in given:
        given["memory"] = readable_size(given["memory"]).replace(" ", "")
    return [f"{name.replace('_', '-')}={value}" for name, value in given.items()]


def _show_standing(output: OutputFlags, row: Json) -> None:
    where = f", with its layers on {_machines(row['workers'])}" if row.get("stages") else ""
    info = row.get("info") or {}
    what = ", ".join(filter(None, [info.get("family"), info.get("quantization"), readable_size(row["size"])]))
    show(output, row, f"{row['name']}: {standing(row)}{where} ({what}). {row['reason'] or ''}".strip())


def _show_fit(output: OutputFlags, fit: Json) -> None:
    """Exits with 1 if it does not fit."""
    if not fit["fits"]:
        show(output, fit)
        raise SetupError(fit["reason"])
    rows = [
        [
            each["machine"],
            each["device"],
            "{}-{}".format(*each["layers"]) if each["layers"] else "all",
            readable_size(each["memory"]),
        ]
        for each in fit["placement"]
    ]
    news = f"{fit['name']} fits. Nothing has been changed. {fit['reason'] or ''}".strip()
    show(output, fit, table(["MACHINE", "DEVICE", "LAYERS", "MEMORY"], rows), news)


async def _follow(client: ClientFlags, row: Json) -> Json:
    """Follows a model until it serves, or nothing more will happen by itself."""
    said, said_at = ("", ""), 0.0
    while row["state"] in ("fetching", "loading") or (row["state"] == "waiting" and not row["reason"]):
        now = row["state"], standing(row)
        if now[0] != said[0] or (now != said and time.monotonic() - said_at > _PROGRESS_SECONDS):
            print(printable(f"{row['name']}: {now[1]}"), file=sys.stderr)
            said, said_at = now, time.monotonic()
        await asyncio.sleep(0.25)
        listed = {each["name"]: each for each in (await call(client, "GET", "models"))["models"]}
        if row["name"] not in listed:
            raise SetupError(f"{row['name']} has been removed meanwhile.")
        row = listed[row["name"]]
    if row["state"] == "failed":
        raise SetupError(
            f"{row['name']} does not load. {row['reason']} It stays listed, and is tried again until you remove it."
        )
    return row


def as_others_see(model: str, folder: str = "") -> str:
    """A file or a folder, also with a `:TAG`, by its full path: other processes have other working folders."""
    for path in (model, model.rpartition(":")[0]):
        if path and os.path.exists(found := os.path.join(folder, path)):  # noqa: PTH110, PTH118 (they never raise)
            return os.path.abspath(found) + model.removeprefix(path)  # noqa: PTH100
    return model
