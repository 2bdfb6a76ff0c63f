"""The workers linked to this gateway, and the models that they have offered."""

import time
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
    def context_length(self) -> int:
        return self.status.capabilities.context_length if self.status.capabilities else 0

    def slots_for(self, job: Job) -> int:
        return slots_held(job.request.choices, job.open_choices, self.status.limit)

    def can_serve(self, job: Job) -> bool:
        able = self.status.capabilities
        return self.status.state == "ready" and able is not None and job.fits(able)


@dataclass
class Model:
    name: str
    created: int
    context_length: int


class Fleet:
    def __init__(self) -> None:
        self.models: dict[str, Model] = {}  # a model stays listed while its workers are away
        self._workers: dict[str, list[Worker]] = {}

    @property
    def is_serving(self) -> bool:
        return any(worker.status.state == "ready" for workers in self._workers.values() for worker in workers)

    def workers_of(self, model: str) -> list[Worker]:
        """Those still loading, too."""
        return self._workers.get(model, [])

    def knows(self, model: str) -> bool:
        return model in self.models or model in self._workers

    def add(self, worker: Worker) -> None:
        for model in worker.status.models:
            self._workers.setdefault(model, []).append(worker)
        self.relist(worker)

    def remove(self, worker: Worker) -> None:
        for model in worker.status.models:
            self._workers[model].remove(worker)
            if not self._workers[model]:
                del self._workers[model]
        self.relist(worker)

    def relist(self, changed: Worker) -> None:
        for name in changed.status.models:
            if longest := max((worker.context_length for worker in self.workers_of(name)), default=0):
                self.models.setdefault(name, Model(name, int(time.time()), longest)).context_length = longest
