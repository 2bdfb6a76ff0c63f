"""State slots for recurrent layers: one for each running sequence, and the rest for snapshots."""

from dataclasses import dataclass, field
from typing import NamedTuple

from muster.workers.engine.cache.block_pool import BlockPool
from muster.workers.engine.cache.snapshots import STRIDE
from muster.workers.engine.sequence import Sequence

NO_SLOT = -1


class ChunkStates(NamedTuple):
    source: int  # the slot that the chunk starts from; `NO_SLOT` for zeros
    slot: int  # where it leaves its final state
    snapshots: dict[int, int]  # by position, the slot that gets a copy of the state after that token


@dataclass
class _Slots:
    own: int
    source: int  # the snapshot that the sequence resumed from, held until its first chunk has run
    resumed_at: int  # in tokens
    branch_points: set[int]
    pending: dict[int, int] = field(default_factory=dict)  # by point, snapshots that a step in flight writes
    latest: bytes | None = None  # a snapshot that the next one replaces, so that one is left where the reply ends


class StateSlots:
    def __init__(self, slots: int, block_size: int, first_snapshot: int) -> None:
        self.pool = BlockPool(slots)
        self._first_snapshot = first_snapshot
        self._block_size = block_size
        self._slots: dict[Sequence, _Slots] = {}

    def can_admit(self, sequence: Sequence, point: int) -> bool:
        return 1 + self.pool.count_idle(sequence.block_hashes[:point][-1:]) <= self.pool.available

    def admit(self, sequence: Sequence, point: int, branch_points: set[int]) -> None:
        source = self.pool.hold(sequence.block_hashes[point - 1]) if point else NO_SLOT
        self._slots[sequence] = _Slots(self.pool.allocate(), source, point * self._block_size, branch_points)

    def assign(self, sequence: Sequence, start: int, stop: int) -> ChunkStates:
        """The slots for the tokens `start:stop`. A snapshot for which no slot is available is left out."""
        slots, size = self._slots[sequence], self._block_size
        crossed = range(max(start // size + 1, self._first_snapshot), stop // size + 1)
        wanted = [point for point in crossed if point in slots.branch_points]
        wanted += [point for point in reversed(crossed) if point == crossed[-1] or point % STRIDE == 0]
        snapshots = {}
        for point in wanted:
            if point not in slots.pending and self.pool.available:
                snapshots[point * size - 1] = slots.pending[point] = self.pool.allocate()
        return ChunkStates(slots.source if start == slots.resumed_at else slots.own, slots.own, snapshots)

    def commit(self, sequence: Sequence, full_blocks: int) -> list[bytes]:
        """Publishes the snapshots that have been written. Returns those at branch points."""
        slots, kept = self._slots[sequence], []
        self._release_source(slots)
        for point in sorted(point for point in slots.pending if point <= full_blocks):
            slot, key = slots.pending.pop(point), sequence.block_hashes[point - 1]
            is_new, is_branch = key not in self.pool, point in slots.branch_points
            if slots.latest:
                self.pool.discard(slots.latest)
            self.pool.publish(slot, key)
            self.pool.release(slot, evict_first=point % STRIDE == 0 and not is_branch)
            slots.latest = key if is_new and not is_branch and point % STRIDE else None
            if is_branch:
                kept.append(key)
        return kept

    def release(self, sequence: Sequence) -> list[bytes]:
        """Returns the snapshots that the sequence has used or left."""
        slots = self._slots.pop(sequence)
        self._release_source(slots)
        for slot in (*slots.pending.values(), slots.own):
            self.pool.release(slot)
        kept = [sequence.block_hashes[point - 1] for point in slots.branch_points if point]
        return [*kept, slots.latest] if slots.latest else kept

    def _release_source(self, slots: _Slots) -> None:
        if slots.source != NO_SLOT:
            self.pool.release(slots.source)
            slots.source = NO_SLOT
