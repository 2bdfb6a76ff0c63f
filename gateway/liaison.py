"""A gateway's side of its talk with the controllers, whether they are in its process or not."""

import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from common.keys import Key
from common.messages import Access
from common.reports import Demand, Report, Spending, Totals
from gateway.dispatcher import Dispatcher
from gateway.keyring import lapsed


class Liaison:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._keys: list[tuple[Key, ...] | None] = []

    def obey(self, said: list[Access]) -> None:
        """What the live controllers say, the oldest first. With none, the last that they said holds."""
        dispatcher = self._dispatcher
        if said and (keys := [access.keys for access in said]) != self._keys:
            self._keys = keys
            for key in dispatcher.keyring.replace(key for each in keys for key in each or ()):
                dispatcher.fail_all(lapsed(key), key.id)
        dispatcher.accounts.elsewhere = self._spent_elsewhere(said)
        offers = {name: replace(offer, is_coming=False) for name, offer in dispatcher.fleet.offers.items()}
        if said:
            offers = {name: offer for access in reversed(said) for name, offer in access.offers.items()}
        if offers != dispatcher.fleet.offers:
            dispatcher.fleet.take_offers(offers)
            dispatcher.reconsider_waiting()

    def reporter(self) -> Callable[[], Report]:
        """For one link. Its first report has all the usage that there is."""
        book, reported = self._dispatcher.accounts.usage, 0

        def report() -> Report:
            nonlocal reported
            usage, reported = book.since(reported), book.changes
            return Report(
                reporter=book.reporter,
                totals=self._totals(),
                demand=self._demand(),
                spending=self._dispatcher.accounts.spending(),
                events=list(self._dispatcher.meters.events),
                usage=usage,
            )

        return report

    def _spent_elsewhere(self, said: list[Access]) -> dict[str, Spending]:
        gateways = {reporter: spending for access in said for reporter, spending in access.spending.items()}
        gateways.pop(self._dispatcher.accounts.usage.reporter, None)
        sums: dict[str, Spending] = {}
        for key, more in (item for spending in gateways.values() for item in spending.items()):
            old = sums.get(key, Spending())
            sums[key] = Spending(old.running + more.running, old.requests + more.requests, old.tokens + more.tokens)
        return sums

    def _demand(self) -> dict[str, Demand]:
        dispatcher = self._dispatcher
        held, queued = Counter(job.request.model for job in dispatcher.jobs()), dispatcher.queue.models
        return {
            model: Demand(
                queued[model], held[model] - queued[model], meter.outcomes["ok"] + meter.outcomes["cancelled"]
            )
            for model, meter in dispatcher.meters.models.items()
        }

    def _totals(self) -> Totals:
        meters = self._dispatcher.meters
        models = meters.models.values()
        return Totals(
            seconds=time.monotonic() - meters.started_at,
            requests=sum(sum(meter.outcomes.values()) for meter in models),
            errors=meters.errors.total(),
            prompt_tokens=sum(meter.prompt_tokens for meter in models),
            completion_tokens=sum(meter.completion_tokens for meter in models),
            cached_tokens=sum(meter.cached_tokens for meter in models),
            first_tokens=sum(sum(meter.first_token.counts) for meter in models),
            first_token_seconds=sum(meter.first_token.total for meter in models),
        )
