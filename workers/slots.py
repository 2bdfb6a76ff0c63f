"""A worker's concurrency limit, counted in sequences. Gateways keep their own counts; this one decides."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from common.status import slots_held


class Claim:
    """An admitted request's hold on the slots."""

    def __init__(self, choices: int, open_choices: set[int], limit: int) -> None:
        self.choices = choices
        self.open_choices = open_choices
        # No more than this wait for a slot at once, so a newcomer is not behind thousands of them.
        self.lanes = asyncio.Semaphore(limit)


class Slots:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._semaphore = asyncio.Semaphore(limit)
        self._claims: set[Claim] = set()
        self._turned_away: deque[Callable[[], None]] = deque()

    @property
    def running(self) -> int:
        return min(self.limit, sum(len(claim.open_choices) for claim in self._claims))

    def claim(self, choices: int, open_choices: set[int], on_free: Callable[[], None]) -> Claim | None:
        """Admits a request if there is room. If not, `on_free` is called when there is."""
        if self._free() > 0:
            self._claims.add(claim := Claim(choices, open_choices, self.limit))
            return claim
        if on_free not in self._turned_away:
            self._turned_away.append(on_free)
        return None

    @asynccontextmanager
    async def turn(self, claim: Claim) -> AsyncIterator[None]:
        """Held while one choice generates."""
        async with claim.lanes, self._semaphore:
            yield

    def release(self, claim: Claim, choice: int | None = None) -> None:
        """The one place where slots are given back: one choice's, or all that the claim still holds."""
        ended = set(claim.open_choices) if choice is None else {choice}
        claim.open_choices -= ended
        if not claim.open_choices:
            self._claims.discard(claim)
        # Each freed slot is announced to one gateway, the longest waiting first.
        for _ in range(min(len(ended), self._free(), len(self._turned_away))):
            self._turned_away.popleft()()

    def _free(self) -> int:
        return self.limit - sum(slots_held(c.choices, len(c.open_choices), self.limit) for c in self._claims)
