"""How fast the device is, and so how much of a prompt one step should take on."""

from dataclasses import dataclass

from workers.engine.runner import Batch

_STEP_SECONDS_BESIDE_STREAMS = 0.2  # the pause between tokens that a long prompt may cause
_STEP_SECONDS_ALONE = 2.0  # how long a new request or a cancellation may go unnoticed
_FEWEST_TOKENS = 16  # below this, a step's time goes on reading the weights
_SMOOTHING = 0.2


@dataclass
class Pace:
    """Speeds in tokens a second, None until measured."""

    prefill: float | None = None
    decode: float | None = None  # as one stream sees it

    def measure(self, batch: Batch, seconds: float) -> None:
        tokens = sum(chunk.stop - chunk.start for chunk in batch)
        seconds = max(seconds, 1e-6)
        if tokens == len(batch):
            self.decode = _smooth(self.decode, 1 / seconds)
        elif tokens >= _FEWEST_TOKENS:
            self.prefill = _smooth(self.prefill, tokens / seconds)

    def prefill_budget(self, most: int, *, beside_streams: bool) -> int:
        seconds = _STEP_SECONDS_BESIDE_STREAMS if beside_streams else _STEP_SECONDS_ALONE
        return min(most, max(_FEWEST_TOKENS, int((self.prefill or 0) * seconds)))


def _smooth(average: float | None, latest: float) -> float:
    return latest if average is None else average + _SMOOTHING * (latest - average)
