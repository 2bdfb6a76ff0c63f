"""Where one more replica of a model fits, whole or split; and if nowhere, why not."""

from collections.abc import Sequence

from msgspec.structs import replace

from muster.common.sizes import readable_size
from muster.controller.placement.sizing import Sizing
from muster.controller.placement.splitting import Room, Share, Splitter
from muster.controller.placement.targets import ReplicaPart, Target

_ADD_A_MACHINE = "Add one with `launch-worker`, without --model-path."


def fit_whole(sizing: Sizing, targets: Sequence[Target], room: Room) -> list[Share] | None:
    """Places a whole replica on the first of `targets` that has room. Those that would leave a GPU idle come last."""
    for target in sorted(targets, key=lambda target: sizing.leaves_gpu_idle(target.device)):
        if not sizing.refusal(target) and (least := sizing.least_memory(target.device)) <= room(target):
            return [Share(target, None, least)]
    return None


def needs_split(sizing: Sizing, targets: Sequence[Target]) -> bool:
    """A model that fits one machine is never split unasked, even while other models take that machine's room."""
    if count := sizing.listing.split:
        return count > 1
    return not fit_whole(sizing, targets, lambda target: target.capacity)


def fit(sizing: Sizing, targets: Sequence[Target], room: Room, *, is_split: bool) -> list[Share] | None:
    return Splitter(sizing, targets, room).split(sizing.listing.split) if is_split else fit_whole(sizing, targets, room)


def memory_in_place(sizing: Sizing, member: ReplicaPart) -> int | None:
    """What to reserve if that worker's process is replaced by one as listed. None if it cannot be, on its device."""
    target, run = member
    room = target.free() + target.taken_by([run])
    if run.stage or (sizing.listing.split or 1) > 1 or not fit_whole(sizing, [target], lambda _: room):
        return None
    return sizing.memory_within(room, target.device)


def is_as_listed(sizing: Sizing, member: ReplicaPart) -> bool:
    digest, version, options = sizing.listing.build_id
    if not member.target.agent_version:  # it reports no options
        options = replace(options, memory=None)
    return (member.run.digest, member.run.version, member.run.options) == (digest, version, options)


def why_never(sizing: Sizing, targets: Sequence[Target]) -> str | None:
    """Why it would not fit even if these devices ran nothing else. None if it would, or there is none."""
    is_split = needs_split(sizing, targets)
    if not targets or fit(sizing, targets, lambda target: target.capacity, is_split=is_split):
        return None
    name, count = sizing.listing.name, sizing.listing.split or 0
    able = [target for target in targets if not sizing.refusal(target, is_stage=count > 1)]
    stages = [target for target in targets if count != 1 and not sizing.refusal(target, is_stage=True)]
    if not (able := able or stages):
        return f"No machine can run {name}. {sizing.refusal(targets[0], is_stage=count > 1)}"
    if count > max(1, len(stages)):
        return f"{name} is to be split over {count} machines, and {len(stages)} can take a stage. {_ADD_A_MACHINE}"
    if count > len(sizing.footprint(able[0].device, is_stage=True).cuts) > 0:
        return f"{name} has too few layers to be split over {count} machines. Choose fewer."
    largest = max(able, key=lambda target: target.capacity)
    figures = (
        f"{name} needs {readable_size(sizing.least_memory(largest.device))} of memory, and the largest machine, "
        f"{largest.machine}, has {readable_size(largest.capacity)}."
    )
    if len(stages) > 1:
        chosen = sorted(stages, key=lambda target: -target.capacity)[: count or None]
        each = sizing.footprint(chosen[0].device, is_stage=True).working_bytes
        figures += (
            f" Split, each further machine needs {readable_size(each)} more, and {len(chosen)} together have "
            f"{readable_size(sum(target.capacity for target in chosen))}."
        )
        if all(target.device.kind == "cuda" for target in stages):
            figures += " The first stage needs a CPU, which a machine with GPUs offers only with --backend auto."
    if count != 1 and (stages or len(targets) > 1):
        refusals = (sizing.refusal(target, is_stage=True) for target in targets)
        if refusal := next(filter(None, refusals), None):
            figures += f" {'Not every' if stages else 'No'} device can take a stage. {refusal}"
    return (
        f"{figures} Add {'a' if stages else 'a larger'} machine, or use quantisation: {_smaller(sizing, largest)}."
        f"{_as_text(sizing, largest)}"
    )


def why_not_now(sizing: Sizing, candidates: Sequence[Target], targets: Sequence[Target]) -> str:
    """`candidates` are those of `targets` that are open, and hold no replica of it."""
    is_split = needs_split(sizing, [target for target in targets if target.is_open])
    if not (candidates := [target for target in candidates if is_split or sizing.may_be_whole_on(target.device)]):
        return f"No {'other ' if targets else ''}machine is free to take it. {_ADD_A_MACHINE}"
    if is_split:
        free = readable_size(sum(max(target.free(), 0) for target in candidates))
        return why_never(sizing, candidates) or (
            f"It needs over {readable_size(sizing.least_anywhere(candidates))} of memory, split over several "
            f"machines, and {free} is free on them. Add a machine, or remove a model."
        )
    able = [target for target in candidates if not sizing.refusal(target)]
    if not able:
        return f"No other machine can run it. {sizing.refusal(candidates[0])}"
    best = max(able, key=lambda target: target.free())
    return (
        f"It needs {readable_size(sizing.least_memory(best.device))} of memory, and the most that is free is "
        f"{readable_size(max(best.free(), 0))} of the {readable_size(best.device.memory)} on {best.machine}. "
        "Add a larger machine, or remove a model."
    )


def _smaller(sizing: Sizing, target: Target) -> str:
    listing, least = sizing.listing, sizing.bare_memory(target.device)
    sizes = {bits: Sizing(replace(listing, quantization=bits)).bare_memory(target.device) for bits in ("int8", "int4")}
    ways = [f"--quantization {bits} needs {readable_size(size)}" for bits, size in sizes.items() if size < least]
    return ", and ".join(ways) or "a GGUF file with fewer bits a weight, such as Q4_K_M, needs less"


def _as_text(sizing: Sizing, target: Target) -> str:
    """What a model that takes images would need without them, as a sentence to add."""
    listing, device = sizing.listing, target.device
    if not listing.source.sizes or not listing.source.sizes.vision or listing.backend or "cpu" not in device.backends:
        return ""
    text = Sizing(replace(listing, backend="cpu"))
    if text.refusal(target) or (size := text.bare_memory(device)) >= sizing.bare_memory(device):
        return ""
    return f" For text alone, --backend cpu needs {readable_size(size)}."
