"""Pipeline parallelism's partition: which devices hold which layers of a model, at first and after a loss."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from muster.controller.placement.sizing import Sizing
from muster.controller.placement.targets import Replica, Target

Room = Callable[[Target], int]  # the bytes that a model may have there

_LIKE_SPEED, _SAME_MODEL_SPEED = 0.75, 0.6  # the share of another device's speed that counts as equal to it
_MOST_REORDERED = 6  # devices, of which every order is tried


class Share(NamedTuple):
    """One device's part in a replica."""

    target: Target
    layers: range | None  # None: the whole model, in one worker
    least_memory: int


class _Cost(NamedTuple):
    """A partition's cost. Less is better, in the order of the fields."""

    dropped_layers: int = 0  # that a survivor holds now, and would not
    restarts: int = 0  # of survivors
    slowest_step: float = 0.0  # which bounds the pipeline's throughput


class Splitter:
    def __init__(self, sizing: Sizing, targets: Sequence[Target], room: Room) -> None:
        """`targets` may take a new stage."""
        self._sizing, self._room = sizing, room
        able = [target for target in targets if not sizing.refusal(target, is_stage=True)]
        self._spares = sorted(able, key=lambda target: (-room(target), -target.device.speed, target.machine))

    def split(self, count: int | None) -> list[Share] | None:
        """A new group of `count` stages, or else of the fewest. The CPUs beside GPUs are the last resort."""
        if not self._spares:
            return None
        layers = range(self._bounds(self._spares[0])[-1])
        hosts = [spare for spare in self._spares if spare.device.is_gpu_host]
        usual = [spare for spare in self._spares if not spare.device.is_gpu_host]
        if found := self._over_fewest(usual, layers, [count] if count else range(2, len(usual) + 1)):
            return found
        if not hosts:
            return None
        # One of them may hold every layer, but a GPU that can take some is faster.
        alone = None if count else self._over_fewest(hosts, layers, [1])
        if alone and all(spare.device.kind != "cuda" for spare in usual):
            return alone
        return self._over_fewest(self._spares, layers, [count] if count else range(2, len(self._spares) + 1)) or alone

    def repair(self, replica: Replica) -> list[Share] | None:
        """The stages to start or to widen, so that a group has every layer again: on spares, or else on survivors."""
        shares: list[Share] = []
        for gap in replica.gaps:
            spares = [spare for spare in self._spares if all(spare is not share.target for share in shares)]
            if not (found := self._over_fewest(spares, gap, range(1, len(spares) + 1))):
                break
            shares += found
        else:
            return shares
        held = {member.target: member.stage.layers for member in replica.members}
        before = [target for target, layers in held.items() if layers.stop <= replica.gaps[0].start]
        after = [target for target in held if target not in before]
        for count in range(0 if held else 1, len(self._spares) + 1):
            spares = self._largest(self._spares, count, has_head=not before)
            if found := self._partition([*before, *spares, *after], _all_layers(replica), held):
                return _changed(found, held)
        return None

    def widen(self, replica: Replica, count: int) -> list[Share] | None:
        """The stages to start or to narrow, so that a group that has lost some has `count` again."""
        held = {member.target: member.stage.layers for member in replica.members}
        order = [*held, *self._spares[: count - len(held)]]
        layers = _all_layers(replica)
        if len(order) != count:
            return None
        found = self._partition(order, layers, {}) or self._in_any_order(order, layers)
        return _changed(found, held) if found else None

    def _over_fewest(self, spares: list[Target], layers: range, counts: Sequence[int]) -> list[Share] | None:
        """A partition over the fewest devices.

        It takes the fastest that, with the largest of the rest, still hold the layers.
        """
        has_head = layers.start == 0
        for count in counts:
            largest = self._largest(spares, count, has_head=has_head)
            if len(largest) < count or not largest:
                continue
            if self._holds(largest, layers):
                fastest = self._fastest(spares, layers, largest)
                if found := self._partition(fastest, layers, {}) or self._partition(largest, layers, {}):
                    return found
            if found := self._in_any_order(largest, layers):
                return found
        return None

    def _fastest(self, spares: list[Target], layers: range, largest: list[Target]) -> list[Target]:
        """As many devices as `largest`, which hold the layers."""
        count, has_head, order = len(largest), layers.start == 0, largest
        chosen: list[Target] = []
        for fast in sorted(spares, key=lambda target: -target.device.speed):
            if len(chosen) < count:
                rest = [target for target in spares if target is not fast and target not in chosen]
                needs_head = has_head and not any(map(_can_be_head, [*chosen, fast]))
                trial = [*chosen, fast, *self._largest(rest, count - len(chosen) - 1, has_head=needs_head)]
                trial = self._largest(trial, count, has_head=has_head)
                if self._holds(trial, layers):
                    chosen, order = [*chosen, fast], trial
        return order

    def _in_any_order(self, targets: list[Target], layers: range) -> list[Share] | None:
        """Layers that must stay together may need the largest device, wherever in the model they lie."""
        if not 1 < len(targets) <= _MOST_REORDERED:
            return None
        tokens = self._sizing.cache_sizes(targets[0].device)[-1]
        footprints = (self._sizing.footprint(target.device, is_stage=True) for target in targets)
        if sum(map(self._room, targets)) < min(footprint.memory(tokens, layers) for footprint in footprints):
            return None
        ends = cache(lambda target, start: self._ends(target, start, layers, tokens))

        @cache
        def order_from(start: int, left: tuple[Target, ...]) -> tuple[Target, ...] | None:
            if not left:
                return () if start == layers.stop else None
            for target in left:
                others = tuple(other for other in left if other is not target)
                for end in reversed(ends(target, start)):
                    if (rest := order_from(end, others)) is not None:
                        return target, *rest
            return None

        return self._partition(list(order_from(layers.start, tuple(targets)) or ()), layers, {})

    def _largest(self, targets: list[Target], count: int, *, has_head: bool) -> list[Target]:
        """The `count` devices with the most room.

        With `has_head`, the first is one that can be the head, if any can.
        """
        by_room = sorted(targets, key=lambda target: (-self._room(target), -target.device.speed, target.machine))
        head = next(filter(_can_be_head, by_room), None) if has_head else None
        return sorted(by_room, key=lambda target: target is not head)[:count]

    def _bounds(self, target: Target) -> tuple[int, ...]:
        """The layers at which a stage may begin, and then their count."""
        footprint = self._sizing.footprint(target.device, is_stage=True)
        return *footprint.cuts, len(footprint.layer_bytes)

    def _ends(self, target: Target, start: int, layers: range, tokens: int) -> list[int]:
        """Where a stage that begins at `start` may end, exclusively, within that device's room."""
        if start == 0 and not _can_be_head(target):
            return []
        footprint = self._sizing.footprint(target.device, is_stage=True)
        ends = [end for end in self._bounds(target) if start < end <= layers.stop]
        return ends[
            : bisect_right(ends, self._room(target), key=lambda end: footprint.memory(tokens, range(start, end)))
        ]

    def _holds(self, order: list[Target], layers: range) -> bool:
        """Whether these devices hold the layers, with the least cache, if each takes all that it can."""
        start, tokens = layers.start, self._sizing.cache_sizes(order[0].device)[-1]
        for target in order:
            if start < layers.stop and not (start := max(self._ends(target, start, layers, tokens), default=0)):
                return False
        return start == layers.stop

    def _partition(self, order: list[Target], layers: range, held: Mapping[Target, range]) -> list[Share] | None:
        """Every device in turn gets some layers, with the largest cache that disturbs no more survivors."""
        if not order or not self._holds(order, layers):
            return None
        *larger, least = self._sizing.cache_sizes(order[0].device)
        if not (best := self._cheapest(order, layers, held, least)):
            return None
        roomier = (self._cheapest(order, layers, held, tokens) for tokens in larger)
        _, ranges = next((found for found in roomier if found and found[0][:2] == best[0][:2]), best)
        return [
            Share(target, own, self._sizing.footprint(target.device, is_stage=True).memory(least, own))
            for target, own in zip(order, ranges, strict=True)
        ]

    def _cheapest(
        self, order: list[Target], layers: range, held: Mapping[Target, range], tokens: int
    ) -> tuple[_Cost, list[range]] | None:
        """Dynamic programming over the layer at which the next stage begins."""
        best: dict[int, tuple[_Cost, list[range]]] = {layers.start: (_Cost(), [])}
        for target in order:
            speed = _speed_among(target, order)
            footprint, old = self._sizing.footprint(target.device, is_stage=True), held.get(target)
            earlier, best = best, {}
            for start, (cost, ranges) in earlier.items():
                for end in self._ends(target, start, layers, tokens):
                    own = range(start, end)
                    bytes_read = sum(footprint.layer_bytes[start:end]) + (0 if start else footprint.head_bytes)
                    total = _Cost(
                        cost.dropped_layers + sum(layer not in own for layer in old or ()),
                        cost.restarts + (old not in (None, own)),
                        max(cost.slowest_step, bytes_read / max(speed, 1)),
                    )
                    if end not in best or total < best[end][0]:
                        best[end] = total, [*ranges, own]
        return best.get(layers.stop)


def _speed_among(target: Target, group: Sequence[Target]) -> float:
    """Like machines measure their speed differently, and should still get equal shares. A timing only errs low."""
    own = target.device
    return max(
        other.speed
        for other in (each.device for each in group)
        if own.speed >= other.speed * (_SAME_MODEL_SPEED if other.name == own.name else _LIKE_SPEED)
    )


def _can_be_head(target: Target) -> bool:
    """The cuda backend runs only a later stage."""
    return target.device.kind != "cuda"


def _all_layers(replica: Replica) -> range:
    return range(replica.everyone[0].stage.layer_count)


def _changed(shares: list[Share], held: Mapping[Target, range]) -> list[Share]:
    return [share for share in shares if held.get(share.target) != share.layers]
