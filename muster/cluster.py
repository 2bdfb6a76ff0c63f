"""Running a controller, a gateway and this machine's workers together."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable

import msgspec

from common.addresses import is_loopback
from common.errors import SetupError
from controller.addresses import AddressBook
from controller.store.redis_store import RedisStore
from gateway.fleet import Fleet
from muster.credentials import Credentials, controller_credentials, secret_store, stored_secrets
from muster.fastchat.bridge import bridge_routes
from muster.fastchat.members import Members
from muster.fastchat.networks import Networks
from muster.flags import ClusterFlags, ControllerFlags, ModelFlags
from muster.front import advertised_url, close_gracefully, gateway_settings, listening
from muster.server import serving
from muster.sharing import Sharing
from muster.welcome import Endpoint, welcome
from muster.worker_settings import worker_settings
from workers.settings import WorkerSettings
from workers.supervisor import supervise


def print_welcome(endpoint: Endpoint, credentials: Credentials, model_path: str | None, model: str | None) -> None:
    print(welcome(endpoint, credentials, model_path, model), flush=True)


async def run_cluster(
    cluster: ClusterFlags,
    flags: ControllerFlags,
    models: list[ModelFlags],
    closing: asyncio.Event,
    on_up: Callable[[Endpoint, Credentials, str | None, str | None], None] = print_welcome,
) -> None:
    """Serves until `closing` is set. `on_up` is also told the first model's path and name."""
    async with contextlib.AsyncExitStack() as stack:
        listener, endpoint = stack.enter_context(listening(flags))
        on_loopback, addresses = is_loopback(endpoint.host), AddressBook()
        workers = [_local(worker_settings(cluster, each, (endpoint.local_url,)), flags, len(models)) for each in models]
        shared = None
        if flags.redis_url:
            redis = await stack.enter_async_context(contextlib.aclosing(RedisStore(flags.redis_url, cluster.ca_certs)))
            shared, addresses.own = Sharing(redis, secret_store(cluster)), advertised_url(flags, endpoint)
            await shared.settle_secrets(stored_secrets(cluster, flags, on_loopback=on_loopback))
        credentials = controller_credentials(cluster, flags, on_loopback=on_loopback)
        settings = gateway_settings(flags, credentials.join_token, credentials.admin_key, credentials.api_keys)
        joining = _local(
            worker_settings(cluster, ModelFlags(upstream=endpoint.local_url), (endpoint.local_url,)), flags, 1
        )
        members = Members(joining)
        bridge = bridge_routes(Networks(allowed), members) if (allowed := flags.allow_fastchat_workers) else None
        async with (
            serving(listener, settings, flags.ssl_certfile, flags.ssl_keyfile, addresses, bridge) as dispatcher,
            asyncio.TaskGroup() as tasks,
        ):
            # These workers are not drained at the end: the gateway's requests need them to the last.
            beside = [tasks.create_task(supervise(worker, asyncio.Event())) for worker in workers]
            if bridge:
                beside.append(tasks.create_task(members.keep()))
            if shared:
                beside.append(tasks.create_task(shared.keep_in_touch(addresses, settings)))
            names = [await _served_name(dispatcher.fleet, worker) for worker in workers]
            first = (None if workers[0].upstream else workers[0].model_path, names[0]) if workers else (None, None)
            on_up(endpoint, credentials, *first)
            await closing.wait()
            await close_gracefully(dispatcher)
            for task in beside:
                task.cancel()


def each_model(paths: list[str], flags: ModelFlags) -> list[ModelFlags]:
    if len(paths) <= 1:
        return [dataclasses.replace(flags, model_path=next(iter(paths), None))]
    if flags.model_names:
        raise SetupError("--model-names is for one model. Start the others with launch-worker.")
    return [
        dataclasses.replace(flags, model_path=path, name=flags.name and f"{flags.name}-{number}")
        for number, path in enumerate(paths, start=1)
    ]


def _local(settings: WorkerSettings, flags: ControllerFlags, models: int) -> WorkerSettings:
    if settings.node_rank:
        raise SetupError("Only node 0 is part of a cluster. Start the other nodes with launch-worker.")
    return msgspec.structs.replace(
        settings,
        memory_share=settings.memory_share / models,
        gpu_memory_utilization=settings.gpu_memory_utilization / models,
        pinned_certificate=str(flags.ssl_certfile) if flags.ssl_certfile else None,
    )


async def _served_name(fleet: Fleet, settings: WorkerSettings) -> str:
    """Waits for the worker. An attached one learns its names from its server."""
    while True:
        for worker in fleet.ready:
            if worker.status.name == settings.name:
                return worker.status.models[0]
        await asyncio.sleep(0.05)
