"""Where requests wait for a slot: here, not behind a slow worker."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from common import limits
from gateway.job import Job


class Queue:
    def __init__(self, capacity: int, timeout: float, on_timeout: Callable[[Job], None]) -> None:
        self._capacity = capacity
        self._timeout = timeout
        self._on_timeout = on_timeout
        self._timers: OrderedDict[Job, asyncio.TimerHandle] = OrderedDict()
        self._deadlines: dict[Job, float] = {}  # kept until a worker accepts, so "busy" restarts no clock
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._timers)

    def jobs(self) -> list[Job]:
        return list(self._timers)

    def has_room_for(self, job: Job) -> bool:
        return len(self) < self._capacity and self._bytes + job.size <= limits.QUEUE_BYTES

    def add(self, job: Job, *, first: bool = False) -> None:
        loop = asyncio.get_running_loop()
        deadline = self._deadlines.setdefault(job, loop.time() + self._timeout)
        self._timers[job] = loop.call_at(deadline, self._on_timeout, job)
        self._timers.move_to_end(job, last=not first)
        self._bytes += job.size

    def take(self, job: Job) -> None:
        """For a worker, which may yet turn it away."""
        if (timer := self._timers.pop(job, None)) is not None:
            timer.cancel()
            self._bytes -= job.size

    def forget(self, job: Job) -> None:
        self.take(job)
        self._deadlines.pop(job, None)
