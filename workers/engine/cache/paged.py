"""The paged KV cache: a block table for each sequence, and a prefix cache that shares blocks by their hashes.

Sliding-window and recurrent layers have pools of their own, which follow the full-attention blocks.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from muster.workers.engine.cache.block_pool import BlockPool
from muster.workers.engine.cache.layout import CacheLayout
from muster.workers.engine.cache.snapshots import FEWEST_SAVED, branch_points, message_ends
from muster.workers.engine.cache.states import StateSlots
from muster.workers.engine.cache.windows import WindowBlocks
from muster.workers.engine.sequence import Sequence


class Kept(NamedTuple):
    """The hashes of what is worth saving in the prompt cache on disk, by pool."""

    full: list[bytes]
    window: list[bytes]
    state: list[bytes]


@dataclass
class _Allocation:
    blocks: list[int]
    committed: int  # tokens
    branch_points: set[int]  # shared with the other pools


class PagedCache:
    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.block_size = size = layout.block_size
        self.pool = BlockPool(layout.blocks)
        self.windows = WindowBlocks(layout.window_blocks, size, layout.window) if layout.window else None
        self.states = StateSlots(layout.state_slots, size, layout.first_snapshot) if layout.state_slots else None
        self.on_keep: Callable[[Sequence, Kept], None] = lambda sequence, kept: None
        self._allocations: dict[Sequence, _Allocation] = {}

    @property
    def capacity(self) -> int:
        return self.pool.size * self.block_size

    @property
    def used(self) -> int:
        return (self.pool.size - self.pool.available) * self.block_size

    @property
    def rewinds(self) -> bool:
        return self.states is None

    def block_table(self, sequence: Sequence) -> list[int]:
        return self._allocations[sequence].blocks

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the leading blocks that the sequence may take from a cache."""
        self._hash_blocks(sequence, len(sequence.token_ids) // self.block_size)
        return sequence.block_hashes[: sequence.reusable // self.block_size]

    def resume_point(
        self, keys: list[bytes], full: Container[bytes], windows: Container[bytes], states: Container[bytes]
    ) -> int:
        """The most leading blocks after which every kind of layer can resume, given what each pool has."""
        best = run = 0
        for point, key in enumerate(takewhile(full.__contains__, keys), 1):
            run = run + 1 if self.windows and key in windows else 0  # consecutive sliding-window blocks
            has_window = not self.windows or run >= len(self.windows.needed_at(point))
            if has_window and (not self.states or key in states):
                best = point
        return best

    def cached_point(self, keys: list[bytes]) -> int:
        windows, states = (part.pool if part else () for part in (self.windows, self.states))
        return self.resume_point(keys, self.pool, windows, states)

    def is_prefix_coming(self, sequence: Sequence) -> bool:
        """Where it takes a snapshot to reuse that prefix, this also asks the other sequence to leave one."""
        keys = self.reusable_hashes(sequence)
        cached = self.cached_point(keys)
        for other, allocation in self._allocations.items():
            shared, done = _common_length(keys, other.block_hashes), allocation.committed // self.block_size
            if shared <= max(cached, done):
                continue
            if not self.windows and not self.states:
                return True
            points = allocation.branch_points
            best = max((point for point in points if max(cached, done) < point <= shared), default=cached)
            is_worth_one = shared >= max(best + FEWEST_SAVED, self.layout.first_snapshot)
            if is_worth_one and shared * self.block_size > other.computed:
                points.add(best := shared)
            if best > cached:
                return True
        return False

    def admit(self, sequence: Sequence, room: int) -> bool:
        keys = self.reusable_hashes(sequence)
        point = self.cached_point(keys)
        # Each running sequence is left a block to grow into, or the newcomer would be preempted at once.
        needed = self._blocks_for(room) - point + self.pool.count_idle(keys[:point]) + len(self._allocations)
        if (
            needed > self.pool.available
            or (self.windows and not self.windows.can_admit(sequence, point, room))
            or (self.states and not self.states.can_admit(sequence, point))
        ):
            return False
        points: set[int] = set()
        if self.windows or self.states:
            diverged_at = len(list(takewhile(self.pool.__contains__, keys)))
            ends = message_ends(sequence, self.block_size)
            for end in ends:  # or a long tool loop's own snapshots would evict them
                self._refresh_snapshot(keys, self.cached_point(keys[:end]))
            worthy = (each for each in (diverged_at, *ends) if each >= self.layout.first_snapshot)
            points = {point} | branch_points(worthy, point)
        sequence.computed = point * self.block_size
        blocks = [self.pool.hold(key) for key in keys[:point]]
        self._allocations[sequence] = _Allocation(blocks, sequence.computed, points)
        if self.windows:
            self.windows.admit(sequence, point, points)
        if self.states:
            self.states.admit(sequence, point, points)
        return self.grow(sequence, room)

    def grow(self, sequence: Sequence, room: int) -> bool:
        allocation = self._allocations[sequence]
        missing = self._blocks_for(room) - len(allocation.blocks)
        if missing > self.pool.available:
            return False
        if self.windows and not self.windows.grow(sequence, allocation.committed, room):
            return False
        allocation.blocks += (self.pool.allocate() for _ in range(missing))
        return True

    def reserve(self, sequence: Sequence, stop: int) -> int:
        return self.windows.reserve(sequence, stop) if self.windows else stop

    def commit(self, sequence: Sequence, tokens: int) -> None:
        allocation = self._allocations[sequence]
        full = range(allocation.committed // self.block_size, tokens // self.block_size)
        allocation.committed = tokens
        self._hash_blocks(sequence, full.stop)
        for index in full:
            self.pool.publish(allocation.blocks[index], sequence.block_hashes[index])
        windows = self.windows.commit(sequence, full) if self.windows else []
        states = self.states.commit(sequence, full.stop) if self.states else []
        self.on_keep(sequence, Kept(sequence.block_hashes[full.start : full.stop], windows, states))

    def release(self, sequence: Sequence) -> None:
        allocation = self._allocations.pop(sequence)
        # Last block first, so that it is evicted first: a prefix is no use without its beginning.
        for block in reversed(allocation.blocks):
            self.pool.release(block)
        published = allocation.committed // self.block_size
        windows = self.windows.release(sequence, published) if self.windows else []
        states = self.states.release(sequence) if self.states else []
        self.on_keep(sequence, Kept(sequence.block_hashes[:published][::-1], windows, states))

    def _refresh_snapshot(self, keys: list[bytes], point: int) -> None:
        if self.windows:
            self.windows.pool.refresh(keys[index] for index in self.windows.needed_at(point))
        if self.states:
            self.states.pool.refresh(keys[:point][-1:])

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def _hash_blocks(self, sequence: Sequence, count: int) -> None:
        hashes = sequence.block_hashes
        for index in range(len(hashes), count):
            tokens = array("q", sequence.token_ids[index * self.block_size : (index + 1) * self.block_size])
            hashes.append(hashlib.sha256((hashes[-1] if hashes else b"") + tokens.tobytes()).digest())


def _common_length(ours: list[bytes], theirs: list[bytes]) -> int:
    """Hashes are chained, so two lists that differ at an index differ from there on."""
    return bisect_left(range(min(len(ours), len(theirs))), True, key=lambda index: ours[index] != theirs[index])
