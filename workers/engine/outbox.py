"""Tokens that come faster than anyone can read leave the engine a few at a time.

Each delivery wakes the event loop, the gateway and the caller, which on a small machine take the model's cores.
"""

from workers.engine.scheduler import Advance

LONGEST_HOLD_SECONDS = 0.02


class Outbox:
    def __init__(self) -> None:
        self._held: list[Advance] = []
        self._waited = 0.0

    def after_step(self, advances: list[Advance], seconds: float) -> list[Advance]:
        """What should leave now, if the next step takes as long as this one."""
        self._waited += seconds if self._held else 0
        self._held += advances
        return self.take() if self._waited + seconds > LONGEST_HOLD_SECONDS or any(map(_is_urgent, advances)) else []

    def take(self) -> list[Advance]:
        held, self._held, self._waited = self._held, [], 0
        return held


def _is_urgent(advance: Advance) -> bool:
    """A reply's first token, or its end."""
    made = len(advance.sequence.token_ids) - advance.sequence.prompt_length
    return bool(advance.finish_reason or advance.fault) or made == len(advance.token_ids)
