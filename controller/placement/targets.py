"""The devices that models can be placed on, and the replicas that they run, as machines report them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from muster.common.protocol.machines import AGENT_VERSION, DeviceInfo, Run, Stage

GIVE_UP_FAILURES = 2  # after which a worker or a stage is also tried elsewhere

_PROGRESS = {"ready": 3, "updating": 3, "loading": 2, "fetching": 1}


@dataclass(eq=False)
class Target:
    """One device of one machine, for the length of one plan."""

    machine: str
    index: int
    device: DeviceInfo
    runs: list[Run]
    is_open: bool = True  # its machine is neither draining nor paused
    agent_version: int = AGENT_VERSION
    joined_at: float = 0.0
    promised: int = 0  # bytes, to models that this plan loads or makes room for
    leaving: set[str] = field(default_factory=set)  # the workers that this plan gives up
    host: "Target | None" = field(default=None, repr=False)  # of a GPU: the CPU beside it, whose memory it spills into
    hosted: list["Target"] = field(default_factory=list, repr=False)  # of that CPU: the GPUs
    spill: int = 0  # bytes of the host's memory that this GPU's model takes

    @property
    def capacity(self) -> int:
        """The memory that one model could have, alone on this device."""
        return self.device.memory - self.device.overhead

    def free(self, once_left: bool = False) -> int:
        """The memory for one more model: now, or once the workers that are leaving have left."""
        held = (run for run in self.runs if not (once_left and self.is_leaving(run)))
        return self.capacity - self.promised - self.taken_by(held) - sum(gpu.spill for gpu in self.hosted)

    def has_room_to_spill(self, size: int) -> bool:
        """A model that spills has the whole GPU, so what spills from that GPU now will have left."""
        return not size or not self.host or min(size, self.host.capacity) <= self.host.free() + self.spill

    def taken_by(self, runs: Iterable[Run]) -> int:
        return sum(run.memory + self.device.overhead for run in runs)

    def is_leaving(self, run: Run) -> bool:
        return run.state == "draining" or run.worker in self.leaving

    def runs_of(self, model: str) -> list[Run]:
        return [run for run in self.runs if run.models[0] == model]


class ReplicaPart(NamedTuple):
    target: Target
    run: Run

    @property
    def stage(self) -> Stage:
        assert self.run.stage
        return self.run.stage

    @property
    def has_given_up(self) -> bool:
        return self.run.failures >= GIVE_UP_FAILURES


@dataclass(eq=False)
class Replica:
    """One copy of a model: a whole worker, or a group of stages."""

    members: list[ReplicaPart]  # of a group, the stages in use, in order; they do not overlap, but may leave gaps
    group: str | None = None
    extras: list[ReplicaPart] = field(default_factory=list)  # its other stages: duplicates, failures, those that leave

    @property
    def everyone(self) -> list[ReplicaPart]:
        return [*self.members, *self.extras]

    @property
    def gaps(self) -> list[range]:
        """The layers that no stage holds."""
        if self.group is None:
            return []
        ends = [0, *(member.stage.last_layer + 1 for member in self.members)]
        starts = [*(member.stage.first_layer for member in self.members), self.everyone[0].stage.layer_count]
        return [range(end, start) for end, start in zip(ends, starts, strict=True) if end < start]

    @property
    def is_sound(self) -> bool:
        """Whether the replica serves, or is on its way to."""
        return not self.gaps and not any(member.has_given_up for member in self.members)

    @property
    def progress(self) -> int:
        """How far its slowest member has loaded."""
        return 0 if self.gaps else min(_PROGRESS.get(member.run.state, 0) for member in self.members)

    @property
    def is_ready(self) -> bool:
        return self.progress == _PROGRESS["ready"]

    @property
    def is_fetching(self) -> bool:
        return self.progress == _PROGRESS["fetching"]

    @property
    def has_failures(self) -> bool:
        return any(member.run.failures for member in self.everyone if member in self.members or self.gaps)


def replicas_of(model: str, targets: Iterable[Target]) -> list[Replica]:
    """The furthest along come first; then whole ones, and then the order of `targets`."""
    replicas: list[Replica] = []
    groups: dict[str, list[ReplicaPart]] = defaultdict(list)
    for member in (ReplicaPart(target, run) for target in targets for run in target.runs_of(model)):
        if member.run.stage:
            groups[member.stage.group].append(member)
        elif _counts(member):
            replicas.append(Replica([member]))
    for group, members in sorted(groups.items()):
        chain = _best_chain([member for member in members if _counts(member) and not member.has_given_up])
        replicas.append(Replica(chain, group, [member for member in members if member not in chain]))
    return sorted(replicas, key=lambda replica: -replica.progress)


def _counts(member: ReplicaPart) -> bool:
    return member.target.is_open and not member.target.is_leaving(member.run)


def _best_chain(stages: list[ReplicaPart]) -> list[ReplicaPart]:
    """The stages that cover most layers without overlap. A machine that was away loses to the one in its place."""

    def worth(chain: list[ReplicaPart]) -> tuple[int, int, float]:
        layers = sum(len(member.stage.layers) for member in chain)
        ready = sum(len(member.stage.layers) for member in chain if member.run.state == "ready")
        return layers, ready, -max((member.target.joined_at for member in chain), default=0)

    chains: list[list[ReplicaPart]] = [[]]  # the best that ends with each stage
    for member in sorted(stages, key=lambda member: (member.stage.last_layer, member.target.machine)):
        before = (chain for chain in chains if not chain or chain[-1].stage.last_layer < member.stage.first_layer)
        chains.append([*max(before, key=worth), member])
    return max(chains, key=worth)
