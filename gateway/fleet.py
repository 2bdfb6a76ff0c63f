"""The workers linked to this gateway, and the models that they have offered."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from common.link import Link
from common.status import WorkerStatus, slots_held
from gateway.job import Job


@dataclass(eq=False)
class Worker:
    link: Link
    status: WorkerStatus
    jobs: dict[str, Job] = field(default_factory=dict)
    in_flight: int = 0  # slots, by our own count: a heartbeat's is a second old
    said_busy: bool = False  # another gateway took the slots that we thought were free

    @property
    def has_room(self) -> bool:
        return not self.said_busy and self.in_flight < self.status.limit

    @property
    def context_length(self) -> float:
        """One that states none is given any prompt, and judges for itself."""
        able = self.status.capabilities
        return (able.context_length or math.inf) if able else 0

    def slots_for(self, job: Job) -> int:
        return slots_held(len(job.progress), job.open_choices, self.status.limit)

    def can_serve(self, job: Job) -> bool:
        status = self.status
        if status.state != "ready" or status.capabilities is None or not job.may_use(status.name):
            return False
        return self.context_length > job.needs_context_over and job.fits(status.capabilities)


@dataclass
class Model:
    name: str
    created: int
    context_length: int | None = None


class Fleet:
    def __init__(self) -> None:
        self.models: dict[str, Model] = {}  # a model stays listed while its workers are away
        self._workers: dict[str, list[Worker]] = {}

    @property
    def ready(self) -> list[Worker]:
        linked = dict.fromkeys(worker for workers in self._workers.values() for worker in workers)
        return [worker for worker in linked if worker.status.state == "ready"]

    def workers_of(self, model: str) -> list[Worker]:
        """Those that are not ready, too."""
        return self._workers.get(model, [])

    def knows(self, model: str) -> bool:
        return model in self.models or model in self._workers

    def add(self, worker: Worker) -> None:
        for model in worker.status.models:
            self._workers.setdefault(model, []).append(worker)
        self._relist(worker.status.models)

    def remove(self, worker: Worker) -> None:
        for model in worker.status.models:
            self._workers[model].remove(worker)
            if not self._workers[model]:
                del self._workers[model]
        self._relist(worker.status.models)

    def update(self, worker: Worker, status: WorkerStatus) -> bool:
        """Takes in a heartbeat. True if it changes what the worker can serve."""
        old = worker.status
        if (old.state, old.models, old.capabilities) == (status.state, status.models, status.capabilities):
            worker.status = status
            return False
        self.remove(worker)
        worker.status = status
        self.add(worker)
        return True

    def _relist(self, names: Iterable[str]) -> None:
        for name in names:
            if loaded := [able for worker in self.workers_of(name) if (able := worker.status.capabilities)]:
                model = self.models.setdefault(name, Model(name, int(time.time())))
                model.context_length = max(able.context_length or 0 for able in loaded) or None
