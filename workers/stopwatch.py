"""Timing a backend from outside, by when its deltas come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from common.generation import Delta
from common.status import Activity
from workers.speeds import Speeds

FORGET_SECONDS = 300.0  # a worker that seemed slow gets no requests to show otherwise; one of unknown speed does

_FEWEST_PROMPT_TOKENS = 16
_FIRST_PIECES = 16


class Stopwatch:
    def __init__(self) -> None:
        self._speeds = Speeds()
        self._running = 0
        self._sequence_seconds = 0.0  # the integral of `_running`, up to `_changed`
        self._changed = time.monotonic()

    def activity(self) -> Activity:
        if not self._running and time.monotonic() - self._changed > FORGET_SECONDS:
            self._speeds = Speeds()
        return self._speeds.stated_in(Activity())

    @contextmanager
    def lap(self) -> Iterator[Callable[[Delta], None]]:
        """For one choice. Yields the function that is told of each delta."""
        started, _ = self._count(+1)
        beside, pieces = self._running - 1, 0
        first = (started, 0.0)

        def time_steps(tokens: int) -> None:
            now, integral = self._count(0)
            if tokens > 2 and (seconds := now - first[0]):
                self._speeds.add_step((integral - first[1]) / seconds, seconds / (tokens - 1))

        def note(delta: Delta) -> None:
            nonlocal first, pieces
            if delta.text or delta.reasoning or delta.tool_calls:
                if (pieces := pieces + 1) == 1:
                    first = self._count(0)
                # Tokens are counted only at the finish, by when a slow server would have been given many more requests.
                elif pieces == _FIRST_PIECES and not self._speeds.has_timed_a_step and not delta.finish:
                    time_steps(pieces)
            if (finish := delta.finish) and pieces > 1:
                if (computed := finish.prompt_tokens - finish.cached_tokens) >= _FEWEST_PROMPT_TOKENS:
                    self._speeds.add_prefill(computed, first[0] - started, beside)
                time_steps(finish.completion_tokens)

        try:
            yield note
        finally:
            self._count(-1)

    def _count(self, change: int) -> tuple[float, float]:
        now = time.monotonic()
        self._sequence_seconds += self._running * (now - self._changed)
        self._running, self._changed = self._running + change, now
        return now, self._sequence_seconds
