"""The commands."""

import asyncio
import contextlib
import dataclasses
import resource
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

import typer
import uvloop
from typer.core import TyperCommand

from common.addresses import base_url
from common.errors import SetupError
from common.logs import start_logging
from muster import __version__
from muster.cluster import each_model, run_cluster
from muster.flags import ClientFlags, ClusterFlags, ControllerFlags, DialFlags, ModelFlags, comma_list, with_flag_groups
from muster.verify.command import VerifyFlags, verify
from muster.worker_settings import worker_settings
from workers.supervisor import supervise

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_REST = "muster.rest"


class _WithRest(TyperCommand):
    """Sets aside whatever follows `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours = args[: args.index("--")] if "--" in args else args
        ctx.meta[_REST] = tuple(args[len(ours) + 1 :])
        return super().parse_args(ctx, ours)


def _new_command() -> typer.Typer:
    # Typer's own tracebacks can show local variables, and so secrets.
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


muster, launch_controller, launch_worker = _new_command(), _new_command(), _new_command()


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
    _run(lambda: run_cluster(cluster, controller, each_model(paths, model)))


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

    _run(check, interrupted_status=130)


@launch_controller.command()
@with_flag_groups
def _launch_controller(cluster: ClusterFlags, controller: ControllerFlags) -> None:
    """Start a cluster's controller, with a gateway on the same port."""
    _run(lambda: run_cluster(cluster, controller, []))


@launch_worker.command(cls=_WithRest)
@with_flag_groups
def _launch_worker(context: typer.Context, model: ModelFlags, dial: DialFlags, cluster: ClusterFlags) -> None:
    """Serve a model from this machine, as a worker of a cluster. Flags after `--` go to vllm serve."""
    model = dataclasses.replace(model, vllm_arguments=context.meta[_REST])
    addresses = comma_list(dial.controller_address) or ("",)
    _run(lambda: supervise(worker_settings(cluster, model, tuple(map(base_url, addresses)))))


def _run(start: Callable[[], Coroutine[Any, Any, None]], interrupted_status: int = 0) -> None:
    """Runs until a signal asks it to stop. A fault that the user can mend is one line and status 1."""

    async def until_signal() -> int:
        work = asyncio.create_task(start())

        def stop() -> None:
            if not work.cancelling():  # a second Ctrl-C must not cut the clean-up short
                work.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        with contextlib.suppress(asyncio.CancelledError):
            await work
        return interrupted_status if work.cancelled() else 0

    start_logging()
    _allow_many_connections()
    try:
        sys.exit(uvloop.run(until_signal()))
    except* SetupError as failures:
        print(f"error: {failures.exceptions[0]}", file=sys.stderr)
        raise SystemExit(1) from None


def _allow_many_connections() -> None:
    """A full queue alone is more sockets than the usual limit of 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
