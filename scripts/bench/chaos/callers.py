"""The callers: each asks one model without a pause, so a model that stalls leaves the others busy."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from chaos.client import ask
from chaos.cluster import Cluster
from chaos.history import History, Json, Reply
from chaos.workload import LONG_STREAMS, MODELS

_GUEST_SHARE, _HANG_UP_SHARE = 0.15, 0.03
_LONG_CALLERS = 3


class Key(NamedTuple):
    name: str
    secret: str


class Callers:
    """They use three keys, so that replies which are cut on purpose leave the usage of all others exact."""

    steady: Key
    impatient: Key  # hangs up
    guest: Key  # is revoked, and replaced

    def __init__(self, cluster: Cluster, pools: dict[str, list[Json]], history: History, seed: int) -> None:
        self._cluster = cluster
        self._pools = pools
        self._history = history
        self._rngs = {model: random.Random(f"{seed}/callers/{model}") for model in MODELS}

    async def create_keys(self) -> None:
        self.steady, self.impatient, self.guest = [
            await self.new_key(stem) for stem in ("steady", "impatient", "guest")
        ]

    async def new_key(self, stem: str) -> Key:
        return Key(*await self._cluster.create_key(stem))

    async def ask(self, model: str, number: int, key: Key) -> Reply:
        reply, request = Reply(model, number, key.name, time.monotonic()), self._pools[model][number]
        self._history.open.add(reply)
        await ask(self._cluster.ports["gateway"], key.secret, request, reply, hangs_up=key is self.impatient)
        self._history.open.remove(reply)
        self._history.replies.append(reply)
        return reply

    async def ask_each(self, model: str) -> dict[int, Reply]:
        """Every request of the model's pool, once."""
        numbers, replies = iter(range(len(self._pools[model]))), {}

        async def call() -> None:
            for number in numbers:
                replies[number] = await self.ask(model, number, self.steady)

        await asyncio.gather(*(call() for _ in range(MODELS[model].clients)))
        return replies

    async def keep_streaming(self, model: str, key: Key, is_over: Callable[[], bool]) -> None:
        """Long streams."""

        async def call() -> None:
            while not is_over():
                if (await self.ask(model, self._rngs[model].randrange(LONG_STREAMS), key)).error:
                    return

        await asyncio.gather(*(call() for _ in range(_LONG_CALLERS)))

    async def keep_asking(self, is_over: Callable[[], bool]) -> None:
        async def call(model: str) -> None:
            rng = self._rngs[model]
            while not is_over():
                number, draw = rng.randrange(LONG_STREAMS, len(self._pools[model])), rng.random()
                key = (
                    self.impatient if draw < _HANG_UP_SHARE else self.guest if draw > 1 - _GUEST_SHARE else self.steady
                )
                if (await self.ask(model, number, key)).error:
                    await asyncio.sleep(0.1)  # or errors, which come at once, would be most of the run

        await asyncio.gather(*(call(name) for name, model in MODELS.items() for _ in range(model.clients)))
