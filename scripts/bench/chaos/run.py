"""A run: the undisturbed answers, rounds of faults with an audit after each, and then planted faults."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from chaos import checker, coverage
from chaos.callers import Callers
from chaos.cluster import Cluster, StuckError
from chaos.faults import Faults
from chaos.history import Finding, History, Json
from chaos.workload import LONG_STREAMS, MODELS, pool_of
from muster.common.errors import first_of

_ROUND_REQUESTS = 20_000  # audits come between, since a restart hides what a process had leaked
_SETTLING_SECONDS = 30  # for heartbeats, usage reports, and orphans' exits
_PROGRESS_SECONDS = 10
_PLANTED = {"dropped": 0, "repeated": 2}  # how many times the relay delivers a token event


@dataclass(frozen=True)
class Plan:
    requests: int
    distinct: int  # for each model
    rest: float
    minutes: float
    seed: int


class Run:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._pools = {name: pool_of(name, plan.distinct, plan.seed) for name in MODELS}
        self._history = History()
        self._cluster = Cluster(folder)
        self._callers = Callers(self._cluster, self._pools, self._history, plan.seed)
        self._faults = Faults(self._cluster, self._callers, self._history, plan.seed)
        self._findings: list[Finding] = []
        self._figures: Json = {}
        self._started = time.monotonic()
        self._longest_stall = 0.0  # of this process, and so of every link: seconds of it are faults that nobody planned
        self._undisturbed = self._checked = 0  # counts of the history's replies

    async def result(self) -> tuple[Json, list[Finding]]:
        try:
            await self._run()
        except* StuckError as errors:
            self._findings.append(Finding("stuck", str(first_of(errors))))
        finally:
            await self._cluster.close()
        for log in sorted(self._cluster.folder.glob("*.log")):
            self._findings += checker.troubles(log.name, log.read_text(errors="replace"))
        return self._figures | {"findings": Counter(each.kind for each in self._findings)}, self._findings

    async def _run(self) -> None:
        await self._cluster.start_all()
        await self._callers.create_keys()
        self._say("The cluster is up.")
        whole = [name for name, model in MODELS.items() if not model.split_of]
        answers = await asyncio.gather(*map(self._callers.ask_each, whole))
        self._checker = checker.Checker(self._pools, dict(zip(whole, answers, strict=True)))
        self._undisturbed = len(self._history.replies)
        await asyncio.sleep(1)
        self._at_first, memory = await self._cluster.holdings(), self._gateway_megabytes()
        self._at_first.descriptors["split"] += 1  # libuv opens one with a first child, which the spare has yet to start
        self._say(f"{self._undisturbed} requests have their undisturbed answers.")
        try:
            for goal in [*range(_ROUND_REQUESTS, self._plan.requests, _ROUND_REQUESTS), self._plan.requests]:
                await self._round(goal)
                await self._audit()
        finally:
            self._check_replies()
            self._figures |= self._summary() | {"gateway_megabytes": [memory, self._gateway_megabytes()]}
        self._findings += coverage.gaps(self._history)
        if self._answered() < self._plan.requests:
            self._findings.append(Finding("untested", f"Time ran out after {self._answered()} replies."))
        self._figures["planted"] = {name: await self._plant(name, times) for name, times in _PLANTED.items()}

    async def _round(self, goal: int) -> None:
        is_enough, said_at = asyncio.Event(), time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            striking = tasks.create_task(
                self._faults.keep_striking(self._plan.rest, is_enough, partial(coverage.has_met, self._history))
            )
            tasks.create_task(self._callers.keep_asking(striking.done))
            while time.monotonic() < self._started + 60 * self._plan.minutes:
                if self._answered() >= goal and (goal < self._plan.requests or not any(coverage.gaps(self._history))):
                    break
                due = time.monotonic() + 1
                await asyncio.sleep(1)
                self._longest_stall = max(self._longest_stall, time.monotonic() - due)
                if time.monotonic() > said_at + _PROGRESS_SECONDS:
                    said_at = time.monotonic()
                    self._check_replies()
                    self._say(f"{self._answered()} replies, {len(self._history.faults)} faults.")
            is_enough.set()

    async def _audit(self) -> None:
        """With no request open. What is wrong must stay so to count, as an idle worker times itself now and then."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        leaks = usage = [Finding("untested", "There was no audit.")]
        while (leaks or usage) and time.monotonic() < deadline:
            await asyncio.sleep(1.5)
            if leaks:
                self._figures["held_at_last"] = (held := await self._cluster.holdings())._asdict()
                leaks = list(checker.leaks(self._at_first, held))
            usage = usage and list(self._usage_findings(await self._cluster.usage()))
        self._findings += [*leaks, *usage]
        self._check_replies()
        self._say(f"Audited after {self._answered()} replies.")

    def _usage_findings(self, rows: dict[str, list[Json]]) -> Iterator[Finding]:
        for controller, own in rows.items():
            for finding in self._checker.usage(self._history, own):
                yield Finding(finding.kind, f"At {controller}, {finding.detail}")

    async def _plant(self, name: str, times: int) -> list[str]:
        """Has the relay damage one reply on its way from a worker. Returns the kinds of finding that this gives."""
        relay, numbers, replies = self._cluster.relay, itertools.cycle(range(2, LONG_STREAMS)), []
        relay.planted = times
        while relay.planted is not None and len(replies) < 1000:
            replies.append(await self._callers.ask("dense", next(numbers), self._callers.steady))
        if not (found := list(self._checker.replies(replies, {}))):
            self._findings.append(Finding("untested", f"A token event that was {name} went unnoticed."))
        return [finding.kind for finding in found]

    def _check_replies(self) -> None:
        self._findings += self._checker.replies(self._history.replies[self._checked :], self._history.revocations)
        self._checked = len(self._history.replies)

    def _answered(self) -> int:
        """Whole replies, since the faults began."""
        return sum(reply.is_whole for reply in self._history.replies[self._undisturbed :])

    def _summary(self) -> Json:
        replies = self._history.replies[self._undisturbed :]
        return {
            "requests": len(replies),
            "whole_replies": self._answered(),
            "seconds": round(time.monotonic() - self._started),
            "longest_reply_seconds": round(max((reply.ended - reply.began for reply in replies), default=0), 1),
            "longest_stall_seconds": round(self._longest_stall, 1),
            "models": coverage.by_model(replies, self._pools),
            "faults": coverage.by_fault(self._history),
        }

    def _gateway_megabytes(self) -> int:
        return round(psutil.Process(self._cluster.processes["gateway"].pid).memory_info().rss / 1e6)

    def _say(self, news: str) -> None:
        print(f"{time.monotonic() - self._started:4.0f} s: {news} {len(self._findings)} findings.", flush=True)
