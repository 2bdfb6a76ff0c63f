"""Keeps a model's process running. It imports no model library, and so starts at once and stays small."""

import asyncio
import contextlib
import logging
import signal
import time

import msgspec

from common.children import Child, child_process, describe_exit
from common.errors import SetupError
from workers.settings import WorkerSettings

logger = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 30.0
_STABLE_SECONDS = 60.0


async def supervise(settings: WorkerSettings, draining: asyncio.Event) -> None:
    """Returns once the worker has been drained, by a controller or by setting `draining`.

    Raises `SetupError` if the model never serves. Once it has, it is restarted whenever it ends otherwise.
    """
    has_served, delay = False, _FIRST_DELAY_SECONDS
    while not draining.is_set():
        started = time.monotonic()
        async with child_process("workers.process:main", msgspec.json.encode(settings)) as child:
            passing_on = asyncio.create_task(_pass_on(draining, child))
            try:
                if await child.became_ready() is not None:
                    has_served = True
                    served = ", ".join(settings.model_names) or f"the models of {settings.upstream}"
                    logger.info("Worker %s is serving %s.", settings.name, served)
                    await child.became_ready()  # a second line is the error that it ends with
            except SetupError as error:
                if not has_served:
                    raise
                logger.error("%s", error)
            finally:
                passing_on.cancel()
            status = await child.process.wait()

        if status == 0 or draining.is_set():
            break
        ending = f"The process of {settings.subject} {describe_exit(status)}"
        if not has_served:
            advice = (
                "It probably ran out of memory: choose a smaller model." if status == -signal.SIGKILL else "See above."
            )
            raise SetupError(f"{ending} before it could serve. {advice}")
        if time.monotonic() - started > _STABLE_SECONDS:
            delay = _FIRST_DELAY_SECONDS
        logger.warning("%s; starting it again in %g s.", ending, delay)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(draining.wait(), delay)
        delay = min(2 * delay, _LONGEST_DELAY_SECONDS)
    logger.info("Worker %s has left.", settings.name)


async def _pass_on(draining: asyncio.Event, child: Child) -> None:
    await draining.wait()
    with contextlib.suppress(ProcessLookupError):
        child.process.terminate()
