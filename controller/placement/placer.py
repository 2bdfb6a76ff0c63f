"""Sending the planner's orders to the machines, and saying where each model stands."""

import asyncio
import logging
import time
from typing import Any

from msgspec.structs import asdict

from muster.common import limits
from muster.common.errors import RequestError
from muster.common.protocol.machines import Load, Stage
from muster.common.protocol.reports import Offer
from muster.common.sizes import readable_size
from muster.controller.catalog import Catalog, Listing
from muster.controller.events import Events
from muster.controller.machines import Machine, Machines
from muster.controller.placement.fitting import (
    expected_warnings,
    fit,
    needs_split,
    placement_warnings,
    why_never,
    why_not_now,
)
from muster.controller.placement.planner import Planner, RecentUse, Shortage
from muster.controller.placement.sizing import Sizing
from muster.controller.placement.spilling import share_host_memory
from muster.controller.placement.targets import Replica, Target, replicas_of
from muster.controller.traffic import Traffic

logger = logging.getLogger(__name__)

SETTLING_SECONDS = limits.SILENCE_SECONDS  # after a start, for the machines to come back and say what they run

_BROKEN = "A machine that held part of the model is away, and no other has room; `muster models list` tells more."
_RUN_FIELDS = ("worker", "state", "progress", "memory", "memory_used", "version", "restarts", "reason")


class Placer:
    """Every controller plans. Each machine obeys only the oldest that it can reach, so no leader need be elected."""

    def __init__(self, catalog: Catalog, machines: Machines, traffic: Traffic, events: Events, started_at: float):
        self.shortages: dict[str, Shortage] = {}  # as of the last plan
        self.changing: set[str] = set()  # the models that this controller is editing or updating
        self._catalog = catalog
        self._machines = machines
        self._traffic = traffic
        self._events = events
        self._started_at = started_at
        self._settled_at = time.monotonic() + SETTLING_SECONDS * bool(catalog.listings)
        self._wanted_since: dict[str, float] = {}
        self._coming: set[str] = set()
        self._placing = asyncio.Lock()

    def targets(self) -> list[Target]:
        targets = [
            Target(
                machine.name,
                index,
                device,
                [run for run in machine.status.runs if run.device == index],
                is_open=self._machines.state_of(machine) == "ready",
                agent_version=machine.status.agent_version,
                joined_at=machine.joined_at,
            )
            for machine in self._machines
            for index, device in enumerate(machine.status.devices)
        ]
        share_host_memory(targets, self._catalog.listings)
        return targets

    def replicas(self, model: str) -> list[Replica]:
        return replicas_of(model, self.targets())

    def check_size(self, listing: Listing) -> None:
        """Refuses a model that could not run even on an empty cluster. With no machine at all, it may wait for one."""
        sizing, targets = Sizing(listing), self.targets()
        if reason := _too_little_memory(sizing, targets):
            raise RequestError.invalid("memory", reason)
        if reason := why_never(sizing, targets):
            raise RequestError.invalid("model_path", reason, "model_too_large")

    def preview(self, listing: Listing) -> dict[str, Any]:
        """Whether and where it would fit beside the other models now, if its own workers had left."""
        sizing, targets, placement = Sizing(listing), self.targets(), list[dict[str, Any]]()
        for target in targets:
            target.runs = [run for run in target.runs if run.models[0] != listing.name]
        share_host_memory(targets, self._catalog.listings)
        spares = sorted((each for each in targets if each.is_open), key=lambda each: (-each.device.speed, -each.free()))
        is_split, count = needs_split(sizing, spares), 0
        warnings: list[str] = []
        while count < listing.replicas and (shares := fit(sizing, spares, Target.free, is_split=is_split)):
            for target, layers, _ in shares:
                spares.remove(target)
                where = {"replica": count, "machine": target.machine, "device": target.device.name}
                memory = sizing.memory_within(target.free(), target.device, layers)
                placement.append(where | {"layers": layers and [layers[0], layers[-1]], "memory": memory})
            warnings += (each for each in placement_warnings(sizing, shares) if each not in warnings)
            count += 1
        reason = None
        if count < listing.replicas:
            reason = why_never(sizing, targets) or why_not_now(sizing, spares, targets)
        if too_little := _too_little_memory(sizing, targets):
            reason, placement = too_little, []
        about = {"name": listing.name, "size": listing.source.size, "memory_needed": sizing.least_anywhere(targets)}
        warnings = warnings if placement else expected_warnings(sizing, targets)
        return about | {"fits": bool(placement), "reason": reason, "placement": placement, "warnings": warnings}

    def is_coming(self, model: str) -> bool:
        """Whether the last plan loaded it, or made room for it."""
        return model in self._coming

    def commands(self, machine: Machine) -> bool:
        return machine.status.obeys == self._started_at

    async def place(self) -> None:
        if time.monotonic() < self._settled_at:
            return
        async with self._placing:
            listings, machines = self._catalog.listings, {machine.name: machine for machine in self._machines}
            plan = Planner(listings.values(), self.targets(), {name: self._use(name) for name in listings})
            self.shortages, self._coming = plan.shortages, plan.coming
            for name, task in plan.orders:
                if not self.commands(machines[name]):
                    continue
                if error := (await machines[name].ask(task)).error:
                    logger.warning("%s", error)
                elif isinstance(task, Load):
                    layers = " with layers {}-{}".format(*_layers(task.stage)) if task.stage else ""
                    self._events.add("model_placed", task.model, f"{task.model} is placed on {name}{layers}.")
                else:
                    self._events.add("model_unloaded", task.worker, f"Worker {task.worker} is unloaded from {name}.")

    def offers(self) -> dict[str, Offer]:
        """What gateways need to know, to decide whether a request waits."""
        targets = self.targets()
        offers = {
            model: Offer(is_listed=False, is_coming=True)
            for _, run in self._machines.runs()
            if run.state == "updating"
            for model in run.models
        }
        for name, listing in self._catalog.listings.items():
            replicas = replicas_of(name, targets)
            is_loading = name in self._coming or any(each.progress and not each.has_failures for each in replicas)
            offers[name] = Offer(
                aliases=listing.aliases,
                on_demand=listing.on_demand,
                context_length=listing.context_length or listing.source.context_length,
                info=listing.source.info,
                is_coming=name in offers or (is_loading and not any(replica.is_ready for replica in replicas)),
                trouble=self._trouble(name, replicas),
                note=_BROKEN if any(replica.gaps for replica in replicas) else None,
            )
        return offers

    def describe(self, listing: Listing) -> dict[str, Any]:
        targets, source, shortage = self.targets(), listing.source, self.shortages.get(listing.name)
        replicas = replicas_of(listing.name, targets)
        held = [(target, run) for target in targets for run in target.runs_of(listing.name)]
        failed = (run for _, run in held if run.state != "draining" and (run.failures or run.state == "failed"))
        groups = [_stages(replica) for replica in replicas if replica.group and replica.members]
        return {
            "name": listing.name,
            "aliases": listing.aliases,
            "model_path": source.path,
            "revision": source.revision,
            "version": listing.version,
            "state": self._state(listing, replicas),
            "reason": next((run.reason for run in failed), shortage.reason if shortage else None),
            "replicas": listing.replicas,
            "ready_replicas": sum(replica.is_ready for replica in replicas),
            "on_demand": listing.on_demand,
            "idle_timeout": listing.idle_timeout,
            **asdict(listing.options),
            "size": source.size,
            "info": source.info,
            "max_context_length": source.context_length,
            "memory_needed": Sizing(listing).least_anywhere(targets),
            "queued": self._traffic.demand(listing.name).queued,
            "stages": next(iter(groups), []),
            "groups": groups,
            "workers": [
                {"machine": target.machine, "layers": run.stage and _layers(run.stage)}
                | {name: getattr(run, name) for name in _RUN_FIELDS}
                for target, run in held
            ],
        }

    def _state(self, listing: Listing, replicas: list[Replica]) -> str:
        states = set()
        for replica in replicas:
            own = {member.run.state for member in replica.members}
            if replica.has_failures:
                states.add("failed")
            elif not replica.gaps:  # a group is where its slowest stage is
                states.add(next(each for each in ("failed", "fetching", "loading", "updating", "ready") if each in own))
        is_asked_for = not listing.on_demand or listing.name in self._wanted_since
        known = (each for each in ("updating", "ready", "loading", "fetching", "failed") if each in states)
        return next(known, "waiting" if is_asked_for else "idle")

    def _use(self, model: str) -> RecentUse:
        now, demand, last_used = time.monotonic(), self._traffic.demand(model), self._traffic.last_used
        if demand.queued or demand.running:
            return RecentUse(0, self._wanted_since.setdefault(model, now))
        self._wanted_since.pop(model, None)
        return RecentUse(now - last_used.setdefault(model, now))

    def _trouble(self, model: str, replicas: list[Replica]) -> str | None:
        """Why waiting is of no use. It is for callers, who are not told of paths and machines."""
        if model in self.changing:  # a change that fails is undone
            return None
        if replicas:
            has_failed = all(replica.has_failures for replica in replicas) and model not in self._coming
            return "It fails to load; `muster models list` tells an admin why." if has_failed else None
        if (shortage := self.shortages.get(model)) and not shortage.may_pass:
            return "No machine has room for it; `muster models list` tells an admin more."
        return None


def _too_little_memory(sizing: Sizing, targets: list[Target]) -> str | None:
    listing = sizing.listing
    if listing.memory and listing.memory < (least := sizing.least_anywhere(targets, is_bare=True)):
        return f"{listing.name} needs at least {readable_size(least)}. Give it that."
    return None


def _layers(stage: Stage) -> list[int]:
    return [stage.first_layer, stage.last_layer]


def _stages(replica: Replica) -> list[dict[str, Any]]:
    return [{"machine": member.target.machine, "layers": _layers(member.stage)} for member in replica.members]
