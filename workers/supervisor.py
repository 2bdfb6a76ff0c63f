"""Keeps a model's process running. It imports no model library, and so starts at once and stays small."""

import asyncio
import contextlib
import logging
import signal
import time

import msgspec

from common import limits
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
    await _Supervisor(settings, draining).run()
    logger.info("Worker %s has left.", settings.name)


class _Supervisor:
    def __init__(self, settings: WorkerSettings, draining: asyncio.Event) -> None:
        self._settings = settings
        self._draining = draining
        self._has_served = False
        self._child_drains = False

    async def run(self) -> None:
        delay = _FIRST_DELAY_SECONDS
        while not self._draining.is_set():
            started = time.monotonic()
            status = await self._run_child()
            if self._child_drains or self._draining.is_set():
                return
            ending = f"The process of {self._settings.subject} {describe_exit(status)}"
            if not self._has_served:
                was_killed = status == -signal.SIGKILL
                advice = "It probably ran out of memory: choose a smaller model." if was_killed else "See above."
                raise SetupError(f"{ending} before it could serve. {advice}")
            if time.monotonic() - started > _STABLE_SECONDS:
                delay = _FIRST_DELAY_SECONDS
            logger.warning("%s; starting it again in %g s.", ending, delay)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._draining.wait(), delay)
            delay = min(2 * delay, _LONGEST_DELAY_SECONDS)

    async def _run_child(self) -> int:
        async with child_process("workers.process:main", msgspec.json.encode(self._settings)) as child:
            passing_on = asyncio.create_task(self._pass_on_draining(child))
            try:
                while (line := await child.next_line()) is not None:
                    self._hear(*line.split())
            except SetupError as error:
                if not self._has_served:
                    raise
                logger.error("%s", error)
            finally:
                passing_on.cancel()
            return await child.process.wait()

    def _hear(self, news: str, *details: str) -> None:
        settings = self._settings
        if news == "serving":
            self._has_served = True
            served = ", ".join(settings.model_names) or f"the models of {settings.upstream}"
            logger.info("Worker %s is serving %s.", settings.name, served)
        elif news == "following":
            self._has_served = True
            logger.info("Node %d holds its part of %s.", settings.node_rank, settings.subject)
        elif news == "controllers":  # the one that it was given may be gone when the next child starts
            self._settings = msgspec.structs.replace(settings, known_controllers=details)
        elif news == "draining":
            self._child_drains = True

    async def _pass_on_draining(self, child: Child) -> None:
        await self._draining.wait()
        with contextlib.suppress(ProcessLookupError):
            child.process.terminate()
            await asyncio.sleep(2 * limits.SILENCE_SECONDS)
            if not self._child_drains:  # it is frozen, and its gateways have moved its requests by now
                child.process.kill()
