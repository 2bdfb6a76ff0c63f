"""Running a controller, a gateway and this machine's workers together."""

import asyncio
import dataclasses
import logging

import msgspec

from common.addresses import is_loopback
from common.errors import SetupError
from gateway.fleet import Fleet
from gateway.settings import GatewaySettings
from muster.credentials import controller_credentials
from muster.flags import ClusterFlags, ControllerFlags, ModelFlags, comma_list
from muster.listener import check_certificate, listen
from muster.server import serving
from muster.welcome import Endpoint, welcome
from muster.worker_settings import worker_settings
from workers.settings import WorkerSettings
from workers.supervisor import supervise

logger = logging.getLogger(__name__)


async def run_cluster(cluster: ClusterFlags, flags: ControllerFlags, models: list[ModelFlags]) -> None:
    """Serves until cancelled."""
    check_certificate(flags.ssl_certfile, flags.ssl_keyfile)
    with listen(flags.host, flags.port) as listener:
        host, port = listener.getsockname()[:2]
        endpoint = Endpoint(host, port, secure=flags.ssl_certfile is not None)
        credentials = controller_credentials(cluster, flags, on_loopback=is_loopback(host))
        if not is_loopback(host) and not endpoint.secure:
            logger.warning("Traffic is not encrypted. On a network that you do not trust, pass --ssl-certfile.")
        settings = GatewaySettings(
            join_token=credentials.join_token,
            api_keys=credentials.api_keys,
            allowed_hosts=comma_list(flags.allowed_hosts),
            allowed_origins=tuple(origin.rstrip("/").lower() for origin in comma_list(flags.allowed_origins)),
            dispatch_method=flags.dispatch_method,
            max_queue=flags.max_queue,
            queue_timeout=flags.queue_timeout,
        )
        workers = [_local_worker(cluster, flags, model, endpoint, sharing=len(models)) for model in models]
        async with (
            serving(listener, settings, credentials.admin_key, flags.ssl_certfile, flags.ssl_keyfile) as dispatcher,
            asyncio.TaskGroup() as tasks,
        ):
            for worker in workers:
                tasks.create_task(supervise(worker))
            await _until_served(dispatcher.fleet, workers)
            first = (workers[0].model_path, workers[0].model_names[0]) if workers else (None, None)
            print(welcome(endpoint, credentials, *first), flush=True)
            await asyncio.Future()


def each_model(paths: list[str], flags: ModelFlags) -> list[ModelFlags]:
    if len(paths) == 1:
        return [dataclasses.replace(flags, model_path=paths[0])]
    if flags.model_names:
        raise SetupError("--model-names is for one model. Start the others with launch-worker.")
    return [
        dataclasses.replace(flags, model_path=path, name=flags.name and f"{flags.name}-{number}")
        for number, path in enumerate(paths, start=1)
    ]


def _local_worker(
    cluster: ClusterFlags, flags: ControllerFlags, model: ModelFlags, endpoint: Endpoint, sharing: int
) -> WorkerSettings:
    settings = worker_settings(cluster, model, (endpoint.local_url,))
    return msgspec.structs.replace(
        settings,
        memory_share=settings.memory_share / sharing,
        pinned_certificate=str(flags.ssl_certfile) if flags.ssl_certfile else None,
    )


async def _until_served(fleet: Fleet, workers: list[WorkerSettings]) -> None:
    while not all(worker.model_names[0] in fleet.models for worker in workers):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
