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
        if sizing.refusal(target) or (least := sizing.least_memory(target.device)) > room(target):
            continue
        if _has_host_memory(sizing, target, room(target)):
            return [Share(target, None, least)]
    return None


def needs_split(sizing: Sizing, targets: Sequence[Target]) -> bool:
    """A model that fits one machine is never split unasked, even while other models take that machine's room.

    Nor is one that would fit but for a setting: a stage would take that setting, on a slower backend.
    """
    if count := sizing.listing.split:
        return count > 1
    return not any(map(sizing.fits_alone, targets)) and not any(map(sizing.is_kept_off_by_setting, targets))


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
    if not targets or _on_idle_devices(sizing, targets):
        return None
    if refusal := _refused_setting(sizing, targets):
        return refusal
    name, count = sizing.listing.name, sizing.listing.split or 0
    able = [target for target in targets if not sizing.refusal(target, is_stage=count > 1)]
    stages = [target for target in targets if count != 1 and not sizing.refusal(target, is_stage=True)]
    why_unable = None if able else sizing.refusal(targets[0], is_stage=count > 1)
    if not able and len(stages) < 2 and not any(target.device.is_gpu_host for target in stages):
        return f"No machine can run {name}. {why_unable}"
    able = able or stages
    if count > max(1, len(stages)):
        return f"{name} is to be split over {count} machines, and {len(stages)} can take a stage. {_ADD_A_MACHINE}"
    if count > len(sizing.footprint(able[0].device, is_stage=True).cuts) > 0:
        return f"{name} has too few layers to be split over {count} machines. Choose fewer."
    largest = max(able, key=lambda target: target.capacity)
    figures = (
        f"{name} needs {readable_size(sizing.least_memory(largest.device))} of memory, and the largest machine, "
        f"{largest.machine}, has {readable_size(largest.capacity)}."
    )
    if why_unable:
        figures += f" No machine can run it whole. {why_unable}"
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
        if (refusal := next(filter(None, refusals), None)) and refusal != why_unable:
            figures += f" {'Not every' if stages else 'No'} device can take a stage. {refusal}"
    return (
        f"{figures} Add {'a' if stages else 'a larger'} machine, or use quantisation: {_smaller(sizing, largest)}."
        f"{_as_text(sizing, largest)}"
    )


def placement_warnings(sizing: Sizing, shares: Sequence[Share]) -> list[str]:
    """What an admin would not expect of a replica that is placed so."""
    listing, warnings = sizing.listing, []
    if hosts := sorted({share.target.machine for share in shares if share.target.device.is_gpu_host}):
        part = "partly " * any(share.target.device.gpus for share in shares)
        warnings.append(f"{listing.name} runs {part}on the CPU of {' and '.join(hosts)}, far slower than on a GPU.")
    sizes = listing.source.sizes
    if sizes and sizes.vision and any(share.layers for share in shares):
        warnings.append(f"{listing.name} serves text only: it takes images only where one device holds it whole.")
    return warnings


def expected_warnings(sizing: Sizing, targets: Sequence[Target]) -> list[str]:
    """Those of a model that has no room yet."""
    return placement_warnings(sizing, _on_idle_devices(sizing, targets) or [])


def why_not_now(sizing: Sizing, candidates: Sequence[Target], targets: Sequence[Target]) -> str:
    """`candidates` are those of `targets` that are open, and hold no replica of it."""
    is_split = needs_split(sizing, present := [target for target in targets if target.is_open])
    if refusal := _refused_setting(sizing, present):
        return refusal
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
    if sizing.least_memory(best.device) <= best.free() and not _has_host_memory(sizing, best, best.free()):
        return (
            f"It needs {readable_size(sizing.spill(best.device, best.free()))} of host memory beside the GPU of "
            f"{best.machine}, and other models have taken that. Add a larger machine, or remove a model."
        )
    return (
        f"It needs {readable_size(sizing.least_memory(best.device))} of memory, and the most that is free is "
        f"{readable_size(max(best.free(), 0))} of the {readable_size(best.device.memory)} on {best.machine}. "
        "Add a larger machine, or remove a model."
    )


def _on_idle_devices(sizing: Sizing, targets: Sequence[Target]) -> list[Share] | None:
    idle = [Target(each.machine, each.index, each.device, [], agent_version=each.agent_version) for each in targets]
    return fit(sizing, idle, Target.free, is_split=needs_split(sizing, idle))


def _has_host_memory(sizing: Sizing, target: Target, room: int) -> bool:
    device = target.device
    return not target.host or target.has_room_to_spill(sizing.spill(device, sizing.memory_within(room, device)))


def _refused_setting(sizing: Sizing, targets: Sequence[Target]) -> str | None:
    """The refusal, if only a setting keeps it from running whole."""
    if (sizing.listing.split or 1) > 1 or any(map(sizing.fits_alone, targets)):
        return None
    if not (target := next(filter(sizing.is_kept_off_by_setting, targets), None)):
        return None
    return (
        f"{target.machine} is large enough for {sizing.listing.name}, but refuses a setting. {sizing.refusal(target)} "
        "Leave that setting out, or give --backend cpu."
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
