"""Running a controller, a gateway and this machine's workers together."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable

import msgspec

from common.addresses import is_loopback
from common.errors import SetupError
from gateway.fleet import Fleet
from gateway.settings import GatewaySettings
from muster.credentials import Credentials, controller_credentials
from muster.flags import ClusterFlags, ControllerFlags, ModelFlags, comma_list
from muster.listener import check_certificate, listen
from muster.server import serving
from muster.welcome import Endpoint, welcome
from muster.worker_settings import worker_settings
from workers.settings import WorkerSettings
from workers.supervisor import supervise

logger = logging.getLogger(__name__)


def print_welcome(endpoint: Endpoint, credentials: Credentials, model_path: str | None, model: str | None) -> None:
    print(welcome(endpoint, credentials, model_path, model), flush=True)


async def run_cluster(
    cluster: ClusterFlags,
    flags: ControllerFlags,
    models: list[ModelFlags],
    on_up: Callable[[Endpoint, Credentials, str | None, str | None], None] = print_welcome,
) -> None:
    """Serves until cancelled. `on_up` is also told the first model's path and name."""
    check_certificate(flags.ssl_certfile, flags.ssl_keyfile)
    with listen(flags.host, flags.port) as listener:
        host, port = listener.getsockname()[:2]
        endpoint = Endpoint(host, port, secure=flags.ssl_certfile is not None)
        credentials = controller_credentials(cluster, flags, on_loopback=is_loopback(host))
        if not is_loopback(host) and not endpoint.secure:
            logger.warning("Traffic is not encrypted. On a network that you do not trust, pass --ssl-certfile.")
        settings = GatewaySettings(
            join_token=credentials.join_token,
            admin_key=credentials.admin_key,
            api_keys=credentials.api_keys,
            allowed_hosts=comma_list(flags.allowed_hosts),
            allowed_origins=tuple(origin.rstrip("/").lower() for origin in comma_list(flags.allowed_origins)),
            allowed_image_hosts=comma_list(flags.allowed_image_hosts),
            dispatch_method=flags.dispatch_method,
            max_queue=flags.max_queue,
            queue_timeout=flags.queue_timeout,
        )
        workers = [
            _local(worker_settings(cluster, model, (endpoint.local_url,)), flags, sharing=len(models))
            for model in models
        ]
        async with (
            serving(listener, settings, flags.ssl_certfile, flags.ssl_keyfile) as dispatcher,
            asyncio.TaskGroup() as tasks,
        ):
            for worker in workers:
                tasks.create_task(supervise(worker))
            names = [await _served_name(dispatcher.fleet, worker) for worker in workers]
            first = (None if workers[0].upstream else workers[0].model_path, names[0]) if workers else (None, None)
            on_up(endpoint, credentials, *first)
            await asyncio.Future()


def each_model(paths: list[str], flags: ModelFlags) -> list[ModelFlags]:
    if len(paths) <= 1:
        return [dataclasses.replace(flags, model_path=next(iter(paths), None))]
    if flags.model_names:
        raise SetupError("--model-names is for one model. Start the others with launch-worker.")
    return [
        dataclasses.replace(flags, model_path=path, name=flags.name and f"{flags.name}-{number}")
        for number, path in enumerate(paths, start=1)
    ]


def _local(settings: WorkerSettings, flags: ControllerFlags, sharing: int) -> WorkerSettings:
    return msgspec.structs.replace(
        settings,
        memory_share=settings.memory_share / sharing,
        pinned_certificate=str(flags.ssl_certfile) if flags.ssl_certfile else None,
    )


async def _served_name(fleet: Fleet, settings: WorkerSettings) -> str:
    """Waits for the worker. An attached one learns its names from its server."""
    while True:
        for worker in fleet.ready:
            if worker.status.name == settings.name:
                return worker.status.models[0]
        await asyncio.sleep(0.05)
