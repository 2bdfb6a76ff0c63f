"""A request as the gateway holds it: what the caller has yet to read, and what another worker would need."""

import asyncio
from typing import NamedTuple

from common.errors import Problem
from common.generation import Delta, Finish, Progress, Request, Tokens
from common.messages import Ticket
from common.status import Capabilities, WorkerStatus


class Update(NamedTuple):
    choice: int
    text: str
    finish: Finish | None


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Job:
    def __init__(self, request: Request, size: int) -> None:
        self.request = request
        self.size = size  # in bytes, for the queue's bound
        self.ticket = Ticket(request.id, attempt=0)
        self.progress = [Progress() for _ in range(request.choices)]
        self.served_by: list[WorkerStatus] = []  # each worker that accepted it
        self.problem: Problem | None = None
        self.fruitless_losses = 0  # workers lost since it last gained a token
        self.needs_context_over = 0
        self.changed = asyncio.Event()
        self._resolved_by: Capabilities | None = None
        self._unread: dict[int, list[str]] = {}
        self._finishes: dict[int, Finish] = {}

    @property
    def open_choices(self) -> int:
        return len(self.progress) - len(self._finishes)

    @property
    def ended(self) -> bool:
        return self.problem is not None or not self.open_choices

    @property
    def can_move(self) -> bool:
        """Whether another worker could take over without the caller missing or rereading anything."""
        started = any(choice.characters or choice.finished for choice in self.progress)
        return self._resolved_by is not None or not started

    def fits(self, worker: Capabilities) -> bool:
        origin = self._resolved_by
        if origin and (origin.vocabulary, origin.weights_version) != (worker.vocabulary, worker.weights_version):
            return False
        return worker.context_length > self.needs_context_over

    def is_cut_short(self, finish: Finish) -> bool:
        """Whether a choice ran out of its worker's context, and another worker could go on with it."""
        wanted = self.request.sampling.max_tokens
        return finish.reason == "length" and finish.completion_tokens != wanted and self._resolved_by is not None

    def next_attempt(self) -> None:
        self.ticket = Ticket(self.request.id, self.ticket.attempt + 1)
        for index, progress in enumerate(self.progress):
            prompt = self.request.prompt_of(index)
            if isinstance(prompt, Tokens) and progress.token_ids and not progress.finished:
                self.needs_context_over = max(self.needs_context_over, len(prompt.ids) + len(progress.token_ids))

    def accept(self, worker: WorkerStatus, resolved: Request | None) -> None:
        self.served_by.append(worker)
        if worker.capabilities and worker.capabilities.vocabulary:
            self.request, self._resolved_by = resolved or self.request, worker.capabilities
        self.changed.set()

    def advance(self, choice: int, delta: Delta) -> None:
        progress = self.progress[choice]
        if self._resolved_by:
            progress.token_ids += delta.token_ids
        progress.characters += len(delta.text)
        self.fruitless_losses = 0
        if delta.finish:
            progress.finished = True
            self._finishes[choice] = delta.finish
        if delta.text or delta.finish:
            self._unread.setdefault(choice, []).append(delta.text)
            self.changed.set()

    def fail(self, problem: Problem) -> None:
        self.problem = problem
        self.changed.set()

    def read(self) -> list[Update]:
        """What came since the last call, joined: a slow reader gets fewer and longer pieces."""
        unread, self._unread = self._unread, {}
        return [Update(choice, "".join(texts), self._finishes.get(choice)) for choice, texts in unread.items()]

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = [self._finishes[choice] for choice in range(0, self.request.choices, self.request.n)]
        return Usage(
            prompt_tokens=sum(finish.prompt_tokens for finish in firsts),
            completion_tokens=sum(finish.completion_tokens for finish in self._finishes.values()),
            cached_tokens=sum(finish.cached_tokens for finish in firsts),
        )
