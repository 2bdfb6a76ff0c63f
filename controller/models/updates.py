"""Moving a served name to new weights, worker by worker."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import replace

from common import limits
from common.admin import WeightUpdate
from common.errors import Problem, RequestError, excerpt
from common.machines import Prepare, Revert, Run, Swap
from common.manifests import Source, difference
from controller.events import Events
from controller.machines import Machine, Machines
from controller.models.catalog import Catalog
from controller.models.placer import Placer
from controller.models.relay import Relay
from controller.registry import Registry

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 60.0


class WorkerResult(Struct):
    name: str
    success: bool = False
    message: str = "It keeps the old weights."


class Result(Struct):
    success: bool
    message: str
    workers: list[WorkerResult] = []


class Updates:
    def __init__(
        self, catalog: Catalog, registry: Registry, machines: Machines, relay: Relay, placer: Placer, events: Events
    ) -> None:
        self._catalog = catalog
        self._registry = registry
        self._machines = machines
        self._relay = relay
        self._placer = placer
        self._events = events
        self._busy: set[str] = set()

    @contextmanager
    def alone(self, model: str) -> Iterator[None]:
        if model in self._busy:
            raise RequestError(Problem(409, "model_busy", f"{excerpt(model)} is being changed. Wait for that to end."))
        self._busy.add(model)
        try:
            yield
        finally:
            self._busy.remove(model)

    async def update(self, asked: WeightUpdate) -> Result:
        """All or none. Raises `RequestError` if it stops before any worker is asked."""
        model = self._served_name(asked.model)
        with self.alone(model):
            source = await self._relay.survey(asked.model_path, asked.revision)
            listing = self._catalog.listings.get(model)
            if listing and (how := difference(listing.source.architecture, source.architecture)):
                raise RequestError.invalid(
                    "model_path", f"{source.path} is another architecture: {how}.", "invalid_model"
                )
            runs = self._runs_of(model)
            self._relay.also_listed[source.digest] = source
            result = await self._roll(model, source, runs)
        before = {run.digest for _, run in runs} | {listing.source.digest if listing else ""}
        elsewhere = {run.digest for _, run in self._machines.runs() if model not in run.models}
        kept, dropped = ({source.digest}, before) if result.success else (before, {source.digest})
        self._relay.discard(dropped - kept - elsewhere)
        self._events.add("weights_updated" if result.success else "update_failed", model, result.message)
        return result

    async def keep_current(self) -> NoReturn:
        """Catches up the replicas that missed an update: their machine was away, or its controller died halfway."""
        tried_at: dict[str, float] = {}
        while True:
            await asyncio.sleep(limits.HEARTBEAT_SECONDS)
            for name in list(self._catalog.listings):
                listing, runs = self._catalog.listings.get(name), self._placer.runs_of(name)
                if not listing or name in self._busy or any(run.state == "updating" for _, run in runs):
                    continue
                for machine, run in runs:
                    is_due = time.monotonic() - tried_at.get(run.worker, -_RETRY_SECONDS) >= _RETRY_SECONDS
                    is_stale = (run.digest, run.version) != (listing.source.digest, listing.version)
                    if is_stale and is_due and run.state != "draining" and self._placer.commands(machine):
                        if error := (await machine.ask(Swap(run.worker, listing.source, listing.version))).error:
                            tried_at[run.worker] = time.monotonic()
                            logger.warning("Worker %s still has older weights of %s. %s", run.worker, name, error)
                        break

    async def _roll(self, model: str, source: Source, runs: list[tuple[Machine, Run]]) -> Result:
        results, version = {run.worker: WorkerResult(run.worker) for _, run in runs}, source.digest[:12]

        def failure(run: Run, error: str) -> Result:
            results[run.worker].message = error
            return Result(False, f"{model} keeps its old weights. Worker {run.worker}: {error}", [*results.values()])

        for machine, run in runs:  # in turn, so that only the first has to download them
            if error := (await machine.ask(Prepare(run.worker, source))).error:
                return failure(run, error)
        if listing := self._catalog.listings.get(model):
            await self._catalog.put(replace(listing, source=source, version=version))
        for at, (machine, run) in enumerate(runs):
            if error := (await machine.ask(Swap(run.worker, source, version))).error:
                if listing:
                    await self._catalog.put(listing)
                for other, done in runs[:at]:
                    stuck = (await other.ask(Revert(done.worker))).error if done.version != version else None
                    news = (
                        f"It has the new weights, and cannot go back. {stuck}"
                        if stuck
                        else "It is back on the old weights."
                    )
                    results[done.worker] = WorkerResult(done.worker, False, news)
                    error += f" Worker {done.worker} is left with the new weights." if stuck else ""
                return failure(run, error)
            note = "" if run.device is not None else " If its command is started again, it loads its --model-path."
            results[run.worker] = WorkerResult(run.worker, True, f"It serves the new weights.{note}")
        return Result(True, f"{model} now has the weights of {source.path}, as version {version}.", [*results.values()])

    def _served_name(self, asked: str | None) -> str:
        statuses = self._registry.statuses()
        served = dict.fromkeys([*self._catalog.listings, *(name for status in statuses for name in status.models)])
        if asked is None:
            if len({*self._catalog.listings, *(name for status in statuses for name in status.models[:1])}) != 1:
                raise RequestError.invalid("model", "`model` is required.", "missing_required_parameter")
            return next(iter(served))
        if (name := listing.name if (listing := self._catalog.find(asked)) else asked) in served:
            return name
        message = f"There is no model {excerpt(asked)}. Those that are served: {', '.join(served) or 'none'}."
        raise RequestError(Problem(404, "model_not_found", message, "model"))

    def _runs_of(self, model: str) -> list[tuple[Machine, Run]]:
        runs = [(machine, run) for machine, run in self._machines.runs() if model in run.models]
        serving = {
            status.name for status in self._registry.statuses() if model in status.models and status.state != "draining"
        }
        if others := sorted(serving - {run.worker for _, run in runs}):
            message = (
                f"The weights of {', '.join(others)} cannot be replaced from here: such a worker is attached to "
                "another server, spans machines, or is of an older release. Drain it first."
            )
            raise RequestError(Problem(409, "worker_not_updatable", message))
        return [(machine, run) for machine, run in runs if run.state != "draining"]
