"""The faults. They come in lanes that run at once: one for each model's machines, the control plane, and keys."""

import asyncio
import itertools
import math
import random
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import psutil

from chaos.callers import Callers, Key
from chaos.cluster import CONTROLLERS, MACHINES, Cluster, StuckError
from chaos.history import Fault, History, Reply
from chaos.workload import LONG_STREAMS, MODELS

# After these a reply can only go on by a move.
FATAL = ["kill machine", "kill agent", "kill model", "freeze machine", "revoke machine", "cut link", "reset link"]
OF_MACHINES = [*FATAL, "drain machine", "slow link"]
_LANES = {
    # One lane, since a change that is made while one controller is away is gone while the other and Redis both are.
    "control": [
        "kill controller",
        "restart controller",
        "freeze controller",
        "kill redis",
        "freeze redis",
        "kill both",
    ],
    "keys": ["revoke key"],
}
KINDS = [*OF_MACHINES, *itertools.chain(*_LANES.values())]

_OUTAGE_SECONDS = 6  # longer than a link may be silent
_SLOW_LINE = 200_000, 0.3  # bits a second, and the round trip
_AIM_SECONDS = 3


class Faults:
    """The seed fixes each lane's order and rests. A fault's moment, and so its victim, depends on the replies."""

    def __init__(self, cluster: Cluster, callers: Callers, history: History, seed: int) -> None:
        self._cluster = cluster
        self._callers = callers
        self._history = history
        self._rngs = {lane: random.Random(f"{seed}/faults/{lane}") for lane in [*MODELS, *_LANES]}
        deck = random.Random(seed).sample(OF_MACHINES, len(OF_MACHINES))
        step = math.ceil(len(deck) / len(MODELS))  # so that a short run deals every kind to some model
        self._kinds: dict[str, Iterator[str]] = {
            model: itertools.islice(itertools.cycle(deck), index * step, None) for index, model in enumerate(MODELS)
        }
        for lane, kinds in _LANES.items():
            self._kinds[lane] = itertools.cycle(self._rngs[lane].sample(kinds, len(kinds)))

    async def keep_striking(
        self, rest_seconds: float, is_enough: asyncio.Event, has_met: Callable[[str], bool]
    ) -> None:
        """A kind comes again until it `has_met` a reply. Returns with the cluster whole."""

        async def run(lane: str) -> None:
            kind = None
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(is_enough.wait(), self._rngs[lane].uniform(0, 2 * rest_seconds))
                    return
                kind = kind if kind and not has_met(kind) else next(self._kinds[lane])
                fault = await (self._on_machine(kind, lane) if lane in MODELS else self._on_rest(kind, lane))
                fault.ended = time.monotonic()

        async with asyncio.TaskGroup() as self._tasks:
            for lane in self._kinds:
                self._tasks.create_task(run(lane))

    async def _on_machine(self, kind: str, model: str) -> Fault:
        cluster, rng = self._cluster, self._rngs[model]
        # Looked up beforehand, since a stream would be over by the time that they are known.
        stages = (
            await cluster.until(f"{model} is ready", lambda: cluster.stages(model)) if MODELS[model].split_of else []
        )
        families = {name: cluster.family(name) for name in MACHINES[model]}
        is_revoking = kind == "revoke machine"  # which takes up to 2 s
        stream = await self._aim(model, self._callers.steady, lasts=lambda: is_revoking)
        name = rng.choice(stages) if stages else (stream and stream.worker) or MACHINES[model][0]
        family = families[name]
        fault = self._record(kind, name, lambda reply: reply.model == model, model)
        line = cluster.relay.lines[name]
        match kind:
            case "kill machine" | "kill agent":  # a child must not outlive its agent
                _send(signal.SIGKILL, family if kind == "kill machine" else family[:1])
                await self._restart(name, -signal.SIGKILL)
            case "kill model":  # its process, or llama-server; the agent starts it again
                _send(signal.SIGKILL, family[-1:])
                await asyncio.sleep(1)
            case "freeze machine":
                await _freeze(family)
            case "drain machine":
                _send(signal.SIGTERM, family[:1])
                await self._restart(name, 0)
            case "revoke machine":
                await cluster.admin("DELETE", f"/admin/machines/{name}")
                await cluster.until_exit(name)
                is_revoking = False
                cluster.join_tokens[name] = (await cluster.admin("POST", "/admin/invitations", {}))["join_token"]
                await self._restart(name, 1)
            case "cut link":
                line.is_cut = True
                await asyncio.sleep(_OUTAGE_SECONDS)
                line.is_cut = False
            case "reset link":
                line.reset()
                await asyncio.sleep(1)
            case "slow link":
                line.bits_per_second, line.round_trip_seconds = _SLOW_LINE
                await asyncio.sleep(_OUTAGE_SECONDS)
                line.bits_per_second, line.round_trip_seconds = math.inf, 0
        await cluster.until_whole(model)
        return fault

    async def _on_rest(self, kind: str, lane: str) -> Fault:
        if lane == "keys":
            return await self._revoke_key(kind)
        (action, target), controller = kind.split(), self._rngs[lane].choice(CONTROLLERS)
        names = {"controller": [controller], "redis": ["redis"], "both": [controller, "redis"]}[target]
        processes = [process for name in names for process in self._cluster.family(name)]
        fault = self._record(kind, " and ".join(names), lambda reply: True)
        if action == "freeze":
            await _freeze(processes)
        elif action == "kill":
            _send(signal.SIGKILL, processes)
            await asyncio.sleep(1)
            for name in names:
                await self._restart(name, -signal.SIGKILL)
        else:
            _send(signal.SIGTERM, processes[:1])
            await self._restart(controller, 0)
        await self._cluster.until_controlled()
        return fault

    async def _revoke_key(self, kind: str) -> Fault:
        old, new = self._callers.guest, await self._callers.new_key("guest")
        await self._aim(self._rngs["keys"].choice(list(MODELS)), old, lasts=lambda: self._callers.guest is old)
        fault = self._record(kind, old.name, lambda reply: reply.key == old.name)
        self._history.revocations[old.name] = fault.began, math.inf
        await self._cluster.admin("DELETE", f"/admin/keys/{old.name}")
        self._history.revocations[old.name] = fault.began, time.monotonic()
        await asyncio.sleep(3)  # its callers go on trying it, for longer than a revocation may take
        self._callers.guest = new
        return fault

    async def _aim(self, model: str, key: Key, *, lasts: Callable[[], bool] = lambda: False) -> Reply | None:
        """Starts long streams, and returns one as it begins. More follow for as long as `lasts` says."""
        since, is_aimed = time.monotonic(), False
        self._tasks.create_task(self._callers.keep_streaming(model, key, lambda: is_aimed and not lasts()))
        try:
            while time.monotonic() < since + _AIM_SECONDS:
                await asyncio.sleep(0.002)
                for reply in self._history.open:
                    if reply.model == model and reply.number < LONG_STREAMS and since < reply.first_piece_at < math.inf:
                        return reply
            return None
        finally:
            is_aimed = True

    def _record(self, kind: str, target: str, is_exposed: Callable[[Reply], bool], model: str | None = None) -> Fault:
        fault = Fault(kind, target, time.monotonic(), list(filter(is_exposed, self._history.open)), model=model)
        self._history.faults.append(fault)
        with (self._cluster.folder / "faults.txt").open("a") as log:
            print(time.strftime("%H:%M:%S"), kind, target, file=log)
        return fault

    async def _restart(self, name: str, expected_status: int) -> None:
        if (status := await self._cluster.until_exit(name)) != expected_status:
            raise StuckError(f"{name} exited with {status}, not {expected_status}.")
        self._cluster.start(name)


def _send(number: int, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


async def _freeze(family: list[psutil.Process]) -> None:
    _send(signal.SIGSTOP, family)
    await asyncio.sleep(_OUTAGE_SECONDS)
    _send(signal.SIGCONT, reversed(family))
