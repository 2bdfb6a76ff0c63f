"""The commands."""

import dataclasses
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from common.errors import SetupError
from muster import __version__
from muster.bench.command import BenchFlags, bench
from muster.cluster import each_model, run_cluster
from muster.drain import drain
from muster.flags import (
    ClientFlags,
    ClusterFlags,
    ControllerFlags,
    DialFlags,
    FastChatFlags,
    GatewayFlags,
    LocalFlags,
    ModelFlags,
    with_flag_groups,
)
from muster.replica import run_gateway
from muster.signals import run_client, run_server
from muster.verify.command import VerifyFlags, verify
from muster.worker_settings import with_port, worker_settings
from workers.supervisor import supervise

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_REST = "muster.rest"


class _Command(TyperCommand):
    """Also takes a flag as FastChat may spell it, with underscores."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {spelling for param in self.params for spelling in param.opts if spelling.startswith("--")}
        parts = [arg.partition("=") for arg in args]
        dashed = [(name.replace("_", "-") if name.replace("_", "-") in known else name, *rest) for name, *rest in parts]
        return super().parse_args(ctx, list(map("".join, dashed)))


class _WithRest(_Command):
    """Sets aside whatever follows `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours = args[: args.index("--")] if "--" in args else args
        ctx.meta[_REST] = tuple(args[len(ours) + 1 :])
        return super().parse_args(ctx, ours)


def _new_command() -> typer.Typer:
    # Typer's own tracebacks can show local variables, and so secrets.
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


muster, launch_controller, launch_gateway, launch_worker = (_new_command() for _ in range(4))


@muster.callback(invoke_without_command=True, no_args_is_help=True)
def _muster(version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False) -> None:
    """Muster turns the machines you already own into one LLM endpoint."""
    if version:
        print(__version__)
        raise typer.Exit


@muster.command("up", cls=_WithRest)
@with_flag_groups
def _up(
    context: typer.Context,
    cluster: ClusterFlags,
    controller: ControllerFlags,
    model: ModelFlags,
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", show_default=DEFAULT_MODEL)] = None,
) -> None:
    """Start a controller, a gateway, and a worker for each model, on this machine."""
    paths = list(dict.fromkeys(filter(None, [*(models or ()), model.model_path])))
    if not paths and not model.upstream and ":" not in model.backend:
        paths = [DEFAULT_MODEL]
    model = dataclasses.replace(model, vllm_arguments=context.meta[_REST])
    run_server(lambda closing: run_cluster(cluster, controller, each_model(paths, model), closing))


@muster.command("verify")
@with_flag_groups
def _verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The name that it is served under.")],
    options: VerifyFlags,
    client: ClientFlags,
) -> None:
    """Check that every live worker of a model agrees with plain transformers. Exits with 1 if one does not."""

    async def check() -> None:
        if failed := await verify(model, options, client):
            raise SetupError(f"These workers of {model} do not agree with the reference: {', '.join(failed)}.")

    run_client(check)


@muster.command("bench")
@with_flag_groups
def _bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="Any server of OpenAI's API.")], options: BenchFlags
) -> None:
    """Put load on a server, and report its throughput and latency. Exits with 1 if a request fails."""
    run_client(lambda: bench(url, options))


@muster.command("drain")
@with_flag_groups
def _drain(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The worker's name.")],
    client: ClientFlags,
    wait: Annotated[bool, typer.Option(envvar="MUSTER_WAIT", help="Return only once it has left.")] = True,
) -> None:
    """Have a worker hand over or finish its replies, and leave."""
    run_client(lambda: drain(name, client, wait=wait))


@launch_controller.command(cls=_Command)
@with_flag_groups
def _launch_controller(cluster: ClusterFlags, controller: ControllerFlags) -> None:
    """Start a cluster's controller, with a gateway on the same port."""
    run_server(lambda closing: run_cluster(cluster, controller, [], closing))


@launch_gateway.command(cls=_Command)
@with_flag_groups
def _launch_gateway(dial: DialFlags, gateway: GatewayFlags, local: LocalFlags) -> None:
    """Start one more gateway for a cluster."""
    run_server(lambda closing: run_gateway(local, gateway, dial, closing))


@launch_worker.command(cls=_WithRest)
@with_flag_groups
def _launch_worker(
    context: typer.Context, model: ModelFlags, dial: DialFlags, cluster: ClusterFlags, fastchat: FastChatFlags
) -> None:
    """Serve a model from this machine, as a worker of a cluster. Flags after `--` go to vllm serve."""
    model = dataclasses.replace(model, vllm_arguments=context.meta[_REST])
    run_server(lambda closing: supervise(with_port(worker_settings(cluster, model, dial.urls()), fastchat), closing))
