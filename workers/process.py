"""A model's process, as the supervisor starts it."""

import asyncio
import signal
import sys
from collections.abc import Callable

import msgspec
import uvloop

from common.errors import SetupError
from workers.backends.choice import create_worker, follower_class
from workers.gpus import show_only
from workers.parallel.follower import follow
from workers.parallel.ranks import Assignment
from workers.settings import WorkerSettings


def main(encoded_settings: bytes, tell_parent: Callable[[str], None]) -> None:
    settings = msgspec.json.decode(encoded_settings, type=WorkerSettings)
    # The engine's thread takes the interpreter lock back after every kernel. At the usual 5 ms, a thread
    # that renders a large prompt would slow every stream a hundredfold.
    sys.setswitchinterval(0.0002)

    show_only(settings.gpus)

    async def serve() -> None:
        if settings.node_rank:
            assert settings.dist_init_addr
            rank = settings.node_rank * settings.ranks_per_node
            await follow(Assignment(settings, follower_class(settings), settings.dist_init_addr, rank), tell_parent)
        worker = create_worker(settings)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.drain)
        await worker.run(tell_parent)

    try:
        # Not `asyncio.run`, which on failure would wait for a thread that is still downloading.
        uvloop.new_event_loop().run_until_complete(serve())
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        package = {"PIL": "pillow"}.get(module, module)
        raise SetupError(
            f"This backend needs a library that is missing ({error}). Run: pip install {package}"
        ) from None
