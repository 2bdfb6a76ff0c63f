import asyncio
import time
from collections.abc import Callable

from common import limits


class SilenceWatch:
    """Notices a stream that has had nothing to say for long, or whose reader has stopped.

    It keeps one timer, which looks back at what happened: a timer for each write would cost more than the write.
    """

    def __init__(self, on_quiet: Callable[[], object], on_stall: Callable[[], object]) -> None:
        self.is_writing = False
        self.since = time.monotonic()  # the latest write began
        self._on_quiet = on_quiet
        self._on_stall = on_stall
        self._look_again(limits.KEEP_ALIVE_SECONDS)

    def stop(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        patience = limits.STALL_SECONDS if self.is_writing else limits.KEEP_ALIVE_SECONDS
        if (left := self.since + patience - time.monotonic()) > 0:
            self._look_again(left)
        elif self.is_writing:
            self._on_stall()
        else:
            self._on_quiet()
            self._look_again(patience)

    def _look_again(self, seconds: float) -> None:
        soonest = min(seconds, limits.KEEP_ALIVE_SECONDS, limits.STALL_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(soonest, self._look)
