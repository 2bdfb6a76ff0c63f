"""A request as the gateway holds it: what the caller has yet to read, and what another worker would need."""

import asyncio
from typing import NamedTuple

from common.encoding import EmbeddingRequest, Embeddings, RerankRequest, Scores
from common.errors import Problem
from common.features import Work, needs_of
from common.generation import Delta, Finish, Progress, Request, Scored, Tokens, ToolCallDelta
from common.messages import Ticket
from common.status import Capabilities, WorkerStatus

_BULKY_BYTES = 64 << 10


class Job:
    """What the dispatcher needs of any request."""

    def __init__(self, request: Work, size: int, choices: int) -> None:
        self.request = request
        self.size = size  # in bytes, for the queue's bound
        self.needs = needs_of(request)
        self.ticket = Ticket(request.id, attempt=0)
        self.progress = [Progress() for _ in range(choices)]
        self.open_choices = choices
        self.pinned_to: str | None = None  # the name of the only worker that it may use
        self.is_servable = False  # a worker that can serve it has been seen
        self.served_by: list[WorkerStatus] = []  # each worker that accepted it
        self.problem: Problem | None = None
        self.fruitless_losses = 0  # workers lost since it last gained a token
        self.needs_context_over: float = 0
        self.is_bulky = False  # writing its reply at one go would hold up the streams beside it
        self.changed = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self.problem is not None or not self.open_choices

    @property
    def can_move(self) -> bool:
        """Whether another worker could take over without the caller missing or rereading anything."""
        return True

    def may_use(self, worker: str) -> bool:
        return self.pinned_to in (None, worker)

    def fits(self, worker: Capabilities) -> bool:
        return self.needs.keys() <= worker.features

    def next_attempt(self) -> None:
        self.ticket = Ticket(self.request.id, self.ticket.attempt + 1)

    def accept(self, worker: WorkerStatus, resolved: Request | None) -> None:
        self.served_by.append(worker)
        self.changed.set()

    def fail(self, problem: Problem) -> None:
        self.problem = problem
        self.changed.set()


class EncodingJob(Job):
    """Its answer comes whole, so after a loss it starts again on any worker."""

    result: Embeddings | Scores  # once it has succeeded

    def __init__(self, request: EmbeddingRequest | RerankRequest, size: int) -> None:
        super().__init__(request, size, choices=1)

    def complete(self, result: Embeddings | Scores) -> None:
        self.result, self.open_choices = result, 0
        self.is_bulky = isinstance(result, Embeddings) and sum(map(len, result.vectors)) > _BULKY_BYTES
        self.changed.set()


class Update(NamedTuple):
    """A choice's deltas since the caller last read, joined: a slow reader gets fewer and longer pieces."""

    choice: int
    text: str
    reasoning: str
    logprobs: list[Scored]
    tool_calls: list[ToolCallDelta]
    finish: Finish | None


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class GenerationJob(Job):
    request: Request

    def __init__(self, request: Request, size: int) -> None:
        super().__init__(request, size, request.choices)
        self.is_bulky = request.sampling.logprobs is not None
        self._as_asked = request
        self._resolved_by: Capabilities | None = None
        self._has_begun = False
        self._unread: dict[int, list[Delta]] = {}
        self._finishes: dict[int, Finish] = {}

    @property
    def can_move(self) -> bool:
        return self._resolved_by is not None or not self._has_begun

    def fits(self, worker: Capabilities) -> bool:
        origin = self._resolved_by
        if origin and (origin.vocabulary, origin.weights_version) != (worker.vocabulary, worker.weights_version):
            return False
        return super().fits(worker)

    def is_cut_short(self, finish: Finish) -> bool:
        """Whether a choice ran out of its worker's context, and another worker could go on with it."""
        wanted = self.request.sampling.max_tokens
        return finish.reason == "length" and finish.completion_tokens != wanted and self._resolved_by is not None

    def next_attempt(self) -> None:
        super().next_attempt()
        if not self._has_begun:  # any worker can start it afresh, an attached server too
            self.request, self._resolved_by = self._as_asked, None
        for index, progress in enumerate(self.progress):
            prompt = self.request.prompt_of(index)
            if isinstance(prompt, Tokens) and progress.token_ids and not progress.finished:
                self.needs_context_over = max(self.needs_context_over, len(prompt.ids) + len(progress.token_ids))

    def accept(self, worker: WorkerStatus, resolved: Request | None) -> None:
        super().accept(worker, resolved)
        if worker.capabilities and worker.capabilities.vocabulary:
            self.request, self._resolved_by = resolved or self.request, worker.capabilities

    def advance(self, choice: int, delta: Delta) -> None:
        progress = self.progress[choice]
        if delta.is_echo:
            progress.echoed = True
        else:
            progress.token_ids += delta.token_ids if self._resolved_by else ()
            progress.characters += len(delta.text)
        if delta.finish:
            progress.finished = True
            self._finishes[choice] = delta.finish
            self.open_choices -= 1
        is_news = delta.text or delta.finish or delta.logprobs or delta.tool_calls or delta.reasoning
        if is_news:
            self._unread.setdefault(choice, []).append(delta)
            self.changed.set()
        if is_news or progress.token_ids:
            self._has_begun, self.fruitless_losses = True, 0

    def read(self) -> list[Update]:
        """What came since the last call."""
        unread, self._unread = self._unread, {}
        return [_joined(choice, deltas) for choice, deltas in sorted(unread.items())]

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        firsts = [self._finishes[choice] for choice in range(0, self.request.choices, self.request.n)]
        return Usage(
            prompt_tokens=sum(finish.prompt_tokens for finish in firsts),
            completion_tokens=sum(finish.completion_tokens for finish in self._finishes.values()),
            cached_tokens=sum(finish.cached_tokens for finish in firsts),
        )


def _joined(choice: int, deltas: list[Delta]) -> Update:
    return Update(
        choice,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        logprobs=[scored for delta in deltas for scored in delta.logprobs],
        tool_calls=[call for delta in deltas for call in delta.tool_calls],
        finish=deltas[-1].finish,
    )
