"""Setting aside a worker that keeps failing, and trying it again."""

import time

FIRST_REST_SECONDS = 2.0
_LONGEST_REST_SECONDS = 60.0
_FAILURES = 3  # in a row


class Health:
    """Once it has rested, a worker is on trial: it gets one request at a time until one succeeds."""

    def __init__(self) -> None:
        self.is_resting = False
        self.is_on_trial = False
        self.rest_seconds = 0.0
        self._failures = 0
        self._rests_until = 0.0

    @property
    def is_sound(self) -> bool:
        return not self.is_resting and not self.is_on_trial

    @property
    def has_just_failed(self) -> bool:
        return self._failures > 0

    def succeed(self) -> None:
        self._failures, self.is_on_trial = 0, False
        if not self.is_resting:
            self.rest_seconds = 0

    def fail(self) -> bool:
        """True if that sets it aside."""
        self._failures += 1
        if self.is_resting or (self._failures < _FAILURES and not self.is_on_trial):
            return False
        self.rest_seconds = min(max(2 * self.rest_seconds, FIRST_REST_SECONDS), _LONGEST_REST_SECONDS)
        self.is_resting, self.is_on_trial, self._rests_until = True, False, time.monotonic() + self.rest_seconds
        return True

    def wake(self) -> bool:
        """True if its rest has just ended."""
        if has_rested := self.is_resting and time.monotonic() >= self._rests_until:
            self.is_resting, self.is_on_trial = False, True
        return has_rested
