"""The machines whose node agents are linked to this controller: their reports, their orders, and pausing them."""

import asyncio
import itertools
import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from muster.common.errors import Problem, RequestError
from muster.common.link.connection import Link
from muster.common.protocol.machines import MachineStatus, Order, Outcome, Run, Task
from muster.controller.events import Events
from muster.controller.store.ledger import Ledger

_PAUSE = "pause"  # the kind of record: an admin's pause outlasts restarts of the machine and of the controller


class Machine:
    def __init__(self, name: str, instance: str, address: str) -> None:
        self.name, self.instance, self.address = name, instance, address
        self.joined_at = time.monotonic()
        self.link: Link | None = None
        self.status = MachineStatus(name=name)
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Outcome]] = {}

    async def ask(self, task: Task) -> Outcome:
        """Sends an order, and waits for its outcome for as long as the link lasts."""
        if self.link is None:
            return Outcome(0, f"The link to {self.name} is lost.", is_absent=True)
        number = next(self._numbers)
        outcome = self._awaited[number] = asyncio.Future[Outcome]()
        self.link.send(Order(number, task))
        try:
            return await outcome
        finally:
            del self._awaited[number]

    def tell(self, task: Task) -> None:
        """Sends an order whose outcome does not matter."""
        if self.link:
            self.link.send(Order(next(self._numbers), task))

    def on_outcome(self, outcome: Outcome) -> None:
        if (awaited := self._awaited.get(outcome.number)) and not awaited.done():
            awaited.set_result(outcome)

    def on_lost(self) -> None:
        self.link = None
        for number in self._awaited:
            self.on_outcome(Outcome(number, f"The link to {self.name} was lost.", is_absent=True))


class Machines:
    def __init__(self, ledger: Ledger, events: Events) -> None:
        self.own_names: set[str] = set()  # of those in the controller's own process
        self._ledger = ledger
        self._events = events
        self._by_name: dict[str, Machine] = {}
        ledger.on_change.append(self._reload)
        self._reload()

    def __iter__(self) -> Iterator[Machine]:
        """The linked ones. Controllers' file servers come first."""
        linked = [machine for machine in self._by_name.values() if machine.link]
        return iter(sorted(linked, key=lambda machine: (not machine.status.is_file_server, machine.name)))

    def find(self, name: str) -> Machine | None:
        machine = self._by_name.get(name)
        return machine if machine and machine.link and not machine.status.is_file_server else None

    def runs(self) -> list[tuple[Machine, Run]]:
        return [(machine, run) for machine in self for run in machine.status.runs]

    def join(self, name: str, instance: str, address: str) -> Machine:
        if (holder := self._by_name.get(name)) and holder.instance != instance:
            message = f"Another machine is named {name}. Stop it, or give this one another --name."
            raise RequestError(Problem(409, "name_in_use", message))
        machine = self._by_name[name] = Machine(name, instance, address)
        return machine

    def on_status(self, machine: Machine, status: MachineStatus) -> None:
        name, old = machine.name, machine.status
        if status.devices and not old.devices:
            self._events.add("machine_joined", name, f"Machine {name} at {machine.address} has joined.")
        if status.paused and status.paused != old.paused:
            self._events.add("machine_paused", name, f"Machine {name} is paused {status.paused}.")
        elif old.paused and not status.paused:
            self._events.add("machine_resumed", name, f"Machine {name} serves again.")
        known = {run.worker: run for run in old.runs}
        for run in status.runs:
            if run.state == "failed" and run.worker in known and known[run.worker].reason != run.reason:
                self._events.add("worker_failed", run.worker, f"Worker {run.worker} has failed. {run.reason}")
        machine.status = status

    def on_lost(self, machine: Machine, reason: str) -> None:
        machine.on_lost()
        if self._by_name.get(machine.name) is not machine:  # it is already back, on a newer link
            return
        del self._by_name[machine.name]
        if machine.status.devices:
            kind, news = ("left", "has left") if machine.status.is_draining else ("lost", f"is lost: {reason}")
            self._events.add(f"machine_{kind}", machine.name, f"Machine {machine.name} {news}.")

    async def set_paused(self, name: str, *, is_paused: bool) -> None:
        """The machine learns of it with its next heartbeat."""
        await self._ledger.put(_PAUSE, name, is_paused or None)
        await self._ledger.until_spread()

    def state_of(self, machine: Machine) -> str:
        status = machine.status
        if status.is_draining:
            return "draining"
        return "paused" if status.paused or machine.name in self.paused_by_admin else "ready"

    def describe(self, machine: Machine) -> dict[str, Any]:
        status = machine.status
        devices = [
            {name: value for name, value in asdict(device).items() if name != "defaults"}
            | {"memory_reserved": sum(run.memory for run in runs), "memory_used": _memory_used(runs)}
            for index, device in enumerate(status.devices)
            for runs in [[run for run in status.runs if run.device == index]]
        ]
        return {
            "name": machine.name,
            "address": machine.address,
            "state": self.state_of(machine),
            "paused": status.paused,
            "devices": [device for device in devices if not device["is_gpu_host"]],
            "host": next((device for device in devices if device["is_gpu_host"]), None),
            "workers": [run.worker for run in status.runs],
            "memory_used": _memory_used(list(status.runs)),
        }

    def _reload(self) -> None:
        self.paused_by_admin = {name for name, is_paused in self._ledger.values(_PAUSE, bool).items() if is_paused}


def _memory_used(runs: list[Run]) -> int | None:
    """The memory that these runs use, or None if there are some and none reports a figure."""
    known = [run.memory_used for run in runs if run.memory_used is not None]
    return sum(known) if known or not runs else None
