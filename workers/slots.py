"""A worker's concurrency limit, counted in sequences. Gateways keep their own counts; this one decides."""

import asyncio
from collections import deque
from collections.abc import Callable


class Slots:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.turns = asyncio.Semaphore(limit)  # held while generating: choices beyond the limit run in turns
        self._promised = 0  # to admitted choices, running or waiting their turn
        self._turned_away: deque[Callable[[], None]] = deque()

    @property
    def running(self) -> int:
        return min(self._promised, self.limit)

    def promise(self, choices: int, on_free: Callable[[], None]) -> bool:
        """Admits a request if its first choice can start now. If not, `on_free` is called when one could."""
        if self._promised < self.limit:
            self._promised += choices
            return True
        if on_free not in self._turned_away:
            self._turned_away.append(on_free)
        return False

    def release(self, choices: int) -> None:
        self._promised -= choices
        # Each freed slot is announced to one gateway, the longest waiting first.
        for _ in range(min(choices, self.limit - self._promised, len(self._turned_away))):
            self._turned_away.popleft()()
