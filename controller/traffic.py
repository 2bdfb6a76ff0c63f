"""What the gateways report: the demand for each model, each key's spending, and the last minutes' figures."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import asdict

from common import limits
from common.reports import Demand, Report, Spending
from controller.events import Events

HISTORY_SECONDS = 600

_RATES = ("requests", "errors", "prompt_tokens", "completion_tokens", "cached_tokens")


@dataclass
class _Gateway:
    address: str | None  # None for a controller's own
    report: Report
    heard_at: float
    rates: dict[str, float] = field(default_factory=dict)  # between its last two reports, by its own clock


class Traffic:
    def __init__(self, events: Events) -> None:
        self.history: deque[dict[str, Any]] = deque(maxlen=HISTORY_SECONDS)
        self.last_used: dict[str, float] = {}  # by model
        self._events = events
        self._gateways: dict[str, _Gateway] = {}

    def hear(self, report: Report, address: str | None = None) -> None:
        old, now = self._gateways.get(report.reporter), time.monotonic()
        if old and report.totals.seconds <= old.report.totals.seconds:
            return
        gateway = self._gateways[report.reporter] = _Gateway(address, report, now)
        if old:
            before, after = asdict(old.report.totals), asdict(report.totals)
            seconds = after["seconds"] - before["seconds"]
            gateway.rates = {name: (after[name] - before[name]) / seconds for name in after}
        self._events.recent += (event for event in report.events if event not in self._events.recent and old)
        for model, demand in report.demand.items():
            if demand.queued or demand.running or (old and old.report.demand.get(model, Demand(0, 0, 0)) != demand):
                self.last_used[model] = now

    def demand(self, model: str) -> Demand:
        each = [demand for gateway in self._live() if (demand := gateway.report.demand.get(model))]
        return Demand(sum(d.queued for d in each), sum(d.running for d in each), sum(d.requests for d in each))

    def spending(self) -> dict[str, dict[str, Spending]]:
        return {gateway.report.reporter: gateway.report.spending for gateway in self._live() if gateway.report.spending}

    def sample(self) -> None:
        """Once a second."""
        gateways = self._live()

        def rate(name: str) -> float:
            return sum(gateway.rates.get(name, 0) for gateway in gateways)

        firsts = rate("first_tokens")
        self.history.append(
            {
                "time": round(time.time(), 3),
                **{f"{name}_per_s": round(rate(name), 2) for name in _RATES},
                "first_token_s": round(rate("first_token_seconds") / firsts, 4) if firsts else None,
                **_held(gateways),
            }
        )

    def describe(self) -> list[dict[str, Any]]:
        return [{"address": each.address, **_held([each]), **asdict(each.report.totals)} for each in self._live()]

    def _live(self) -> list[_Gateway]:
        cutoff = time.monotonic() - limits.SILENCE_SECONDS
        self._gateways = {reporter: each for reporter, each in self._gateways.items() if each.heard_at > cutoff}
        return list(self._gateways.values())


def _held(gateways: list[_Gateway]) -> dict[str, int]:
    demands = [demand for gateway in gateways for demand in gateway.report.demand.values()]
    return {"queued": sum(each.queued for each in demands), "running": sum(each.running for each in demands)}
