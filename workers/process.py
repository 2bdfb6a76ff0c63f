"""A model's process, as the supervisor starts it."""

import logging
import sys
from collections.abc import Callable

import msgspec
import uvloop

from workers.backends.cpu.worker import CpuWorker
from workers.settings import WorkerSettings

logger = logging.getLogger(__name__)


def main(encoded_settings: bytes, on_ready: Callable[[], None]) -> None:
    settings = msgspec.json.decode(encoded_settings, type=WorkerSettings)
    # The engine's thread takes the interpreter lock back after every kernel. At the usual 5 ms, a thread
    # that renders a large prompt would slow every stream a hundredfold.
    sys.setswitchinterval(0.0002)

    async def serve() -> None:
        logger.info("Starting %s on the cpu backend, which runs on any machine.", settings.model_path)
        await CpuWorker(settings).run(on_ready)

    # Not `asyncio.run`, which on failure would wait for a thread that is still downloading.
    uvloop.new_event_loop().run_until_complete(serve())
