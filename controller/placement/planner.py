"""Which workers and stages to load and unload next, and where.

The plan is worked out afresh each time, from the listed models and what machines report. No placement is stored, so
a controller that restarts finds each group of stages as it is, and forms no second one.
"""

import hashlib
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from muster.common.protocol.machines import Load, Run, Stage, Unload
from muster.controller.catalog import Listing
from muster.controller.placement.fitting import fit, fit_whole, is_as_listed, memory_in_place, needs_split, why_not_now
from muster.controller.placement.sizing import Sizing
from muster.controller.placement.splitting import Room, Share, Splitter
from muster.controller.placement.targets import Replica, ReplicaPart, Target, replicas_of

_EVICTABLE_SECONDS = 2.0  # of idleness: gateways report once a second
_FAILED_IDLE_SECONDS = 60.0


class RecentUse(NamedTuple):
    idle_seconds: float = math.inf
    wanted_since: float | None = None  # while requests wait or run


class Shortage(NamedTuple):
    """Why a model has fewer replicas than it should."""

    reason: str
    may_pass: bool  # a machine of its group may return, or models on demand may give way


class Planner:
    def __init__(self, listings: Iterable[Listing], targets: list[Target], uses: dict[str, RecentUse]) -> None:
        self.orders: list[tuple[str, Load | Unload]] = []  # each with its machine
        self.shortages: dict[str, Shortage] = {}  # by model
        self.coming: set[str] = set()  # the models that are loaded now, or as soon as others have left
        self._listings = {listing.name: listing for listing in listings}
        self._targets = sorted(targets, key=lambda target: (-target.device.speed, -target.free()))
        self._open = [target for target in self._targets if target.is_open]
        self._uses = uses
        self._unloaded: set[str] = set()
        for model in sorted({run.models[0] for target in targets for run in target.runs} - self._listings.keys()):
            self._remove(model)
        # Those that are always on come first, and then whichever has been wanted longest.
        for listing in sorted(self._listings.values(), key=self._priority):
            self._plan(Sizing(listing))

    def _priority(self, listing: Listing) -> float:
        return (self._uses[listing.name].wanted_since or math.inf) if listing.on_demand else 0

    def _remove(self, model: str) -> None:
        for replica in replicas_of(model, self._targets):
            self._retire(replica)
        for target in self._targets:  # a paused machine's workers are in no replica
            for run in target.runs_of(model):
                if not run.stage:
                    self._unload(ReplicaPart(target, run))

    def _plan(self, sizing: Sizing) -> None:
        listing, use = sizing.listing, self._uses[sizing.listing.name]
        replicas = replicas_of(listing.name, self._targets)
        current = [replica for replica in replicas if _is_current(sizing, replica)]
        outdated = [replica for replica in replicas if replica not in current]
        sound, broken = [each for each in current if each.is_sound], [each for each in current if each.gaps]
        is_idle = listing.on_demand and use.wanted_since is None
        self._retire_surplus(listing, current, outdated, is_idle=is_idle)
        if is_idle:
            for replica in replicas:
                patience = listing.idle_timeout if replica.is_ready else _FAILED_IDLE_SECONDS * replica.has_failures
                if patience and use.idle_seconds >= patience:
                    self._retire(replica)
        elif len(sound) >= listing.replicas:
            self._improve(sizing, sound)
        elif not sound or not all(each.is_fetching for each in sound):  # the first downloads it for the others
            self._add_replica(sizing, sound, broken, outdated)

    def _retire_surplus(
        self, listing: Listing, current: list[Replica], outdated: list[Replica], *, is_idle: bool
    ) -> None:
        lacking = max(0, listing.replicas - sum(replica.is_ready for replica in current))
        serving = [] if is_idle else [replica for replica in outdated if replica.is_ready][:lacking]
        surplus = [replica for replica in outdated if replica not in serving]
        if not lacking:
            # A whole worker that loads beside a group is there to replace it.
            is_merging = not listing.split and any(replica.group for replica in current[: listing.replicas])
            surplus += [each for each in current[listing.replicas :] if each.group or not is_merging]
        if is_idle or sum(replica.is_sound for replica in current) >= listing.replicas:
            surplus += [each for each in current if each.gaps and (is_idle or not each.has_failures)]
        for replica in surplus:
            self._retire(replica)
        for replica in current:
            for extra in replica.extras if replica not in surplus else ():
                if replica.is_ready or not extra.has_given_up:  # until then it goes on trying
                    self._unload(extra)

    def _improve(self, sizing: Sizing, sound: list[Replica]) -> None:
        """Gives a group back the stages that were asked for, or replaces an unasked one by a whole worker."""
        listing, groups = sizing.listing, [replica for replica in sound if replica.group]
        if not groups or not all(replica.is_ready for replica in sound) or len(sound) > listing.replicas:
            return
        spares = self._spares(listing)
        if not listing.split:
            self._load(sizing, fit_whole(sizing, spares, Target.free) or [], None)
        elif short := next((each for each in groups if len(each.members) < listing.split), None):
            shares = Splitter(sizing, spares, room := _room_with(short)).widen(short, listing.split)
            self._load(sizing, shares or [], short.group, room)

    def _add_replica(
        self, sizing: Sizing, sound: list[Replica], broken: list[Replica], outdated: list[Replica]
    ) -> None:
        listing = sizing.listing
        spares, is_split = self._spares(listing), needs_split(sizing, self._open)
        if not is_split and (shares := fit_whole(sizing, spares, Target.free)):
            return self._load(sizing, shares, None)
        broken = sorted(broken, key=lambda replica: sum(map(len, replica.gaps)))
        for replica in (each for each in broken if each.members):
            if shares := Splitter(sizing, spares, room := _room_with(replica)).repair(replica):
                return self._load(sizing, shares, replica.group, room)
        if is_split and (shares := fit(sizing, spares, Target.free, is_split=True)):
            return self._load(sizing, shares, self._new_group(listing))
        # While another replica is still loading, no outdated one is given up: they may be all that serves.
        replaceable = outdated if all(replica.is_ready for replica in sound) else []
        replaceable = [*(each for each in broken if not each.has_failures), *replaceable]
        if not self._make_room(sizing, replaceable, is_split=is_split, may_evict=not sound or not listing.on_demand):
            self.shortages[listing.name] = self._shortage(sizing, broken, is_split=is_split)
        return None

    def _make_room(self, sizing: Sizing, replaceable: list[Replica], *, is_split: bool, may_evict: bool) -> bool:
        """Room that is already being made comes first; then that of idle models; then that of its own replicas."""
        model = sizing.listing.name
        for evicts, given_up in ((False, []), (may_evict, []), *((may_evict, each) for each in _prefixes(replaceable))):
            own = {member.run.worker for replica in given_up for member in replica.everyone}
            idle = {target: self._evictable(target) if evicts else [] for target in self._open}
            rooms = {
                target: target.free(once_left=True)
                + target.taken_by([*idle[target], *(run for run in staying if run.worker in own)])
                for target in self._open
                for staying in [[run for run in target.runs_of(model) if not target.is_leaving(run)]]
                if all(run.worker in own for run in staying)
            }
            if shares := fit(sizing, list(rooms), rooms.__getitem__, is_split=is_split):
                for replica in given_up:
                    self._retire(replica)
                for target, _, least in shares:
                    while target.free(once_left=True) < least:
                        self._evict(ReplicaPart(target, idle[target].pop()))
                    target.promised += least + target.device.overhead
                self.coming.add(model)
                return True
        return False

    def _shortage(self, sizing: Sizing, broken: list[Replica], *, is_split: bool) -> Shortage:
        if broken:
            layers = ", ".join(f"{gap.start}-{gap.stop - 1}" for gap in broken[0].gaps)
            reason = f"No machine holds its layers {layers}, and the others have no room for them. Add a machine."
            return Shortage(reason, may_pass=True)

        def room(target: Target) -> int:
            listed = ((run, self._listings.get(run.models[0])) for run in target.runs)
            return target.free() + target.taken_by(run for run, other in listed if not other or other.on_demand)

        spares = self._spares(sizing.listing)
        return Shortage(why_not_now(sizing, spares, self._targets), bool(fit(sizing, spares, room, is_split=is_split)))

    def _spares(self, listing: Listing) -> list[Target]:
        """A device runs a model only once: its worker's name says which."""
        return [target for target in self._open if not target.runs_of(listing.name)]

    def _new_group(self, listing: Listing) -> str:
        """Every controller would give it the same name."""
        stem = hashlib.sha256(msgspec.json.encode([listing.name, *listing.build_id])).hexdigest()[:12]
        taken = {run.stage.group for target in self._targets for run in target.runs if run.stage}
        return next(group for number in itertools.count() if (group := f"{stem}-{number}") not in taken)

    def _load(self, sizing: Sizing, shares: list[Share], group: str | None, room: Room = Target.free) -> None:
        listing = sizing.listing
        for target, layers, _ in shares:
            memory, stage = sizing.memory_within(room(target), target.device, layers), None
            if group and layers:
                count = len(sizing.footprint(target.device, is_stage=True).layer_bytes)
                stage = Stage(group, layers.start, layers.stop - 1, count)
            order = Load(listing.name, listing.source, listing.version, target.index, memory, listing.options, stage)
            self.orders.append((target.machine, order))
            target.promised += memory + target.device.overhead - target.taken_by(target.runs_of(listing.name))
            if not stage:
                target.spill += sizing.spill(target.device, memory)
            self.coming.add(listing.name)

    def _evictable(self, target: Target) -> list[Run]:
        """The longest idle last."""

        def idle_seconds(run: Run) -> float:
            listing, use = self._listings[run.models[0]], self._uses[run.models[0]]
            return use.idle_seconds if listing.on_demand and use.wanted_since is None and run.state != "updating" else 0

        staying = (run for run in target.runs if not target.is_leaving(run))
        return sorted((run for run in staying if idle_seconds(run) >= _EVICTABLE_SECONDS), key=idle_seconds)

    def _evict(self, member: ReplicaPart) -> None:
        for replica in replicas_of(member.run.models[0], self._targets):
            if member in replica.everyone:
                self._retire(replica)

    def _retire(self, replica: Replica) -> None:
        """A group's head goes first: its replies need the other stages until they have finished or moved."""
        heads = [member for member in replica.everyone if not member.run.stage or member.stage.is_head]
        for member in heads or replica.everyone:
            self._unload(member)
        for target, run in replica.everyone:
            target.leaving.add(run.worker)

    def _unload(self, member: ReplicaPart) -> None:
        target, run = member
        if run.state != "draining" and run.worker not in self._unloaded:
            self._unloaded.add(run.worker)
            self.orders.append((target.machine, Unload(run.worker)))
        target.leaving.add(run.worker)


def _is_current(sizing: Sizing, replica: Replica) -> bool:
    """Whether the replica runs the model as listed, or `Updates` can swap it to that in place."""
    member = replica.everyone[0]
    return is_as_listed(sizing, member) or member.run.state == "updating" or memory_in_place(sizing, member) is not None


def _room_with(replica: Replica) -> Room:
    """A survivor also has what its stage holds now."""
    own = {member.target: member.target.taken_by([member.run]) for member in replica.members}
    return lambda target: target.free() + own.get(target, 0)


def _prefixes(replicas: list[Replica]) -> list[list[Replica]]:
    return [replicas[: count + 1] for count in range(len(replicas))]
