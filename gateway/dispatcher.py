"""A request's life at the gateway: queued, offered to a worker, running, moved, ended."""

import logging
import random

from common.errors import Problem, RequestError
from common.generation import Delta
from common.link import Link
from common.messages import Accepted, Busy, Cancel, Encoded, Failed, LinkMessage, Output, SlotFree, Submit, Ticket
from common.status import WorkerStatus
from gateway.admission import refusal, unknown_model
from gateway.fleet import Fleet, Worker
from gateway.job import EncodingJob, GenerationJob, Job
from gateway.queue import Queue
from gateway.routing import choose
from gateway.settings import GatewaySettings

logger = logging.getLogger(__name__)

_MOST_FRUITLESS_LOSSES = 3  # beyond this the request itself is the likely cause


class Dispatcher:
    """Every method is synchronous, so the counts are right between any two of them."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.fleet = Fleet()
        self.queue = Queue(settings.max_queue, settings.queue_timeout, self._time_out)
        self._settings = settings
        self._placed: dict[Job, Worker] = {}
        self._rng = random.Random()

    def submit(self, job: Job) -> None:
        if not self.fleet.knows(job.request.model):
            raise unknown_model(self.fleet, job.request.model)
        # No waiting job is passed over: had one fitted a free worker, it would be there already.
        if self._place(job):
            return
        if problem := refusal(self.fleet, job):
            raise RequestError(problem)
        if not self.queue.has_room_for(job):
            message = f"Every worker is busy and the queue is full ({len(self.queue)} waiting). Try again shortly."
            raise RequestError(Problem(503, "queue_full", message))
        self.queue.add(job)

    def withdraw(self, job: Job) -> None:
        """Frees whatever the job still holds. Its caller does this on every exit."""
        self.queue.forget(job)
        if worker := self._placed.get(job):
            worker.link.send(Cancel(job.ticket))
            self._unplace(job)
            self._fill()

    def fail_all(self, problem: Problem) -> None:
        for job in [*self.queue.jobs(), *self._placed]:
            self._fail(job, problem)

    def join(self, link: Link, status: WorkerStatus) -> Worker:
        worker = Worker(link, status)
        self.fleet.add(worker)
        self._fill()
        return worker

    def leave(self, worker: Worker) -> None:
        self.fleet.remove(worker)
        self._move_off(worker)
        self._reconsider_waiting()

    def hear(self, worker: Worker, message: LinkMessage) -> None:
        had_room = worker.has_room
        match message:
            case Output(deltas):
                for ticket, choice, delta in deltas:
                    if isinstance(job := _current(worker, ticket), GenerationJob):
                        self._advance(worker, job, choice, delta)
            case Encoded(ticket, result) if isinstance(job := _current(worker, ticket), EncodingJob):
                self._unplace(job)
                job.complete(result)
            case WorkerStatus():
                self._update(worker, message)
            case SlotFree():
                worker.said_busy = False
            case Accepted(ticket, resolved):
                if job := _current(worker, ticket):
                    self.queue.forget(job)
                    job.accept(worker.status, resolved)
                else:  # our Cancel overtook a large Submit
                    worker.link.send(Cancel(ticket))
            case Busy(ticket) if job := _current(worker, ticket):
                worker.said_busy = True
                self._requeue(job)
                self._fill()
            case Failed(ticket, problem) if job := _current(worker, ticket):
                self._refused(worker, job, problem)
                self._fill()
        if worker.has_room and not had_room:
            self._fill()

    def _update(self, worker: Worker, status: WorkerStatus) -> None:
        if status.running < status.limit:
            worker.said_busy = False
        if self.fleet.update(worker, status):
            if status.state == "lost":
                self._move_off(worker)
            self._reconsider_waiting()

    def _move_off(self, worker: Worker) -> None:
        for job in reversed(list(worker.jobs.values())):
            worker.link.send(Cancel(job.ticket))
            job.fruitless_losses += 1
            if job.can_move and job.fruitless_losses < _MOST_FRUITLESS_LOSSES:
                logger.info("Request %s moves from worker %s.", job.request.id, worker.status.name)
                self._requeue(job)
            else:
                message = f"Worker {worker.status.name} was lost, and the reply cannot go on. Send the request again."
                self._fail(job, Problem(503, "worker_lost", message))

    def _reconsider_waiting(self) -> None:
        """A job that waited for a worker to load learns now whether any can serve it."""
        for job in self.queue.jobs():
            if not job.is_servable and (problem := refusal(self.fleet, job)):
                self._fail(job, problem)
        self._fill()

    def _advance(self, worker: Worker, job: GenerationJob, choice: int, delta: Delta) -> None:
        if not delta.finish:
            job.advance(choice, delta)
        elif job.is_cut_short(delta.finish) and self._has_roomier(job, worker.context_length):
            worker.link.send(Cancel(job.ticket))  # the next worker makes this last token again, and goes on
            job.needs_context_over = worker.context_length
            self._requeue(job)
            self._fill()
        else:
            worker.in_flight -= worker.slots_for(job)
            job.advance(choice, delta)
            worker.in_flight += worker.slots_for(job)
            if not job.open_choices:
                self._unplace(job)

    def _refused(self, worker: Worker, job: Job, problem: Problem) -> None:
        if (tokens := problem.prompt_tokens) is not None:
            # A worker that states no context length would be offered the request for ever.
            if job.can_move and worker.context_length <= tokens and self._has_roomier(job, tokens):
                job.needs_context_over = tokens
                self._requeue(job)
                return
            longest = self.fleet.models[job.request.model].context_length or 0
            if isinstance(job, GenerationJob) and worker.context_length < longest <= tokens:
                problem = RequestError.too_long(problem.param or "prompt", tokens, longest, exact=False).problem
        self._fail(job, problem)

    def _has_roomier(self, job: Job, tokens: float) -> bool:
        workers = self.fleet.workers_of(job.request.model)
        return any(worker.context_length > tokens and worker.can_serve(job) for worker in workers)

    def _fill(self) -> None:
        """Gives free slots to waiting jobs, oldest first."""
        full: set[str] = set()
        for job in self.queue.jobs():
            model = job.request.model
            if model in full:
                continue
            if self._place(job):
                self.queue.take(job)
            elif not any(worker.has_room for worker in self.fleet.workers_of(model)):
                full.add(model)

    def _place(self, job: Job) -> bool:
        workers = self.fleet.workers_of(job.request.model)
        if not (free := [worker for worker in workers if worker.has_room and worker.can_serve(job)]):
            return False
        worker = self._placed[job] = choose(self._settings.dispatch_method, free, self._rng)
        worker.jobs[job.request.id], job.is_servable = job, True
        worker.in_flight += worker.slots_for(job)
        worker.link.send_bulk(Submit(job.ticket, job.request, job.progress))
        return True

    def _unplace(self, job: Job) -> None:
        if worker := self._placed.pop(job, None):
            del worker.jobs[job.request.id]
            worker.in_flight -= worker.slots_for(job)

    def _requeue(self, job: Job) -> None:
        """It has waited its turn once, so it goes to the front, whatever the queue's bound."""
        self._unplace(job)
        job.next_attempt()
        self.queue.add(job, first=True)

    def _fail(self, job: Job, problem: Problem) -> None:
        self.queue.forget(job)
        self._unplace(job)
        job.fail(problem)

    def _time_out(self, job: Job) -> None:
        message = (
            f"No worker could take the request within {self._settings.queue_timeout:g} s. "
            "Try again, or add a worker for this model."
        )
        self._fail(job, Problem(503, "queue_timeout", message))


def _current(worker: Worker, ticket: Ticket) -> Job | None:
    job = worker.jobs.get(ticket.request_id)
    return job if job and job.ticket == ticket else None
