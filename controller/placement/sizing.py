"""What a listed model needs of a device: a backend that runs it there, and memory."""

from collections.abc import Iterable
from itertools import combinations

from msgspec.structs import replace

from muster.common.cache_pools import LEAST_CACHE_TOKENS
from muster.common.protocol.machines import DeviceInfo, ModelOptions
from muster.common.protocol.manifests import BACKENDS_WITH, Footprint, LoadOptions
from muster.controller.catalog import Listing
from muster.controller.placement.targets import Target

_USUAL_CACHE_TOKENS = 32_768
_USUAL_STREAMS = 16
_MARGIN_BYTES = 256 << 20  # where there is room: the reservation is a cap, and a process may exceed the estimate

ANY_CPU = DeviceInfo(kind="cpu", name="", memory=0, speed=1, backends=frozenset({"cpu"}))  # while none has joined


class Sizing:
    """`layers` are those of a stage. None is the whole model, in one worker."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._options = listing.options
        self._footprints: dict[tuple[DeviceInfo, bool], Footprint] = {}

    def footprint(self, device: DeviceInfo, *, is_stage: bool = False) -> Footprint:
        if (key := (device, is_stage)) not in self._footprints:
            options = device.options_for(self._options, self.listing.source, is_stage=is_stage)
            precision = LoadOptions(
                backend=options.backend or "auto",
                device=device.kind,
                dtype=options.dtype or "auto",
                quantization=options.quantization,
                kv_cache_dtype=options.kv_cache_dtype or "auto",
                experts_from_disk=bool(options.experts_from_disk),
                max_prefill_tokens=device.max_prefill_tokens,
                is_text_only=device.is_text_only,
                has_mlx="mlx" in device.backends,
            )
            # A machine of an earlier release names no backends, and sizes its cache by the files alone.
            source = self.listing.source if device.backends else replace(self.listing.source, sizes=None)
            self._footprints[key] = source.footprint(precision)
        return self._footprints[key]

    def refusal(self, target: Target, *, is_stage: bool = False) -> str | None:
        """Why it cannot run there, however much memory is free."""
        source, backend = self.listing.source, self._options.backend
        is_plain = (
            replace(self._options, memory=None) == ModelOptions() and not source.is_gguf and not source.is_adapter
        )
        if not target.agent_version and (is_stage or not is_plain):
            return f"{target.machine} runs a release that is too old for it. Upgrade Muster there."
        if not (is_stage or self.may_be_whole_on(target.device)):
            return f"{target.machine} offers its CPU only to the stages of a split model."
        if backend not in (None, "auto", *target.device.backends):
            return f"{target.machine} cannot run the {backend} backend. `muster doctor` there says why."
        footprint = self.footprint(target.device, is_stage=is_stage)
        if is_stage and not footprint.refusal and (len(footprint.cuts) < 2 or len(target.device.gpus) > 1):
            return "Only a model on the cpu or cuda backend, without tensor parallelism, can be split."
        return footprint.refusal

    def fits_alone(self, target: Target) -> bool:
        """Whether it would run there whole, if that device ran nothing else."""
        return not self.refusal(target) and self.least_memory(target.device) <= target.capacity

    def is_kept_off_by_setting(self, target: Target) -> bool:
        """Whether it would fit there alone, but for settings that the backend there does not take."""
        if not self.footprint(target.device).refusal:
            return False
        options = self._options.over(target.device.defaults)
        given = [name for name in BACKENDS_WITH if getattr(options, name) not in (None, "auto")]
        for count in range(len(given)):
            for unset in map(dict.fromkeys, combinations(given, count + 1)):
                device = replace(target.device, defaults=replace(target.device.defaults, **unset))
                plain = Target(target.machine, target.index, device, [], agent_version=target.agent_version)
                if Sizing(replace(self.listing, **unset)).fits_alone(plain):
                    return True
        return False

    def may_be_whole_on(self, device: DeviceInfo) -> bool:
        """The CPU beside GPUs takes a whole model only in a layout that no GPU can run."""
        return not device.is_gpu_host or self.listing.source.is_ollamas_own

    def leaves_gpu_idle(self, device: DeviceInfo) -> bool:
        """A GGUF reaches a GPU only through llama.cpp."""
        if self.listing.source.is_ollamas_own:
            return device.kind != "cpu" or device.is_gpu_host
        return self.listing.source.is_gguf and device.kind != "cpu" and "llama.cpp" not in device.backends

    def bare_memory(self, device: DeviceInfo) -> int:
        """The least in which it loads, whatever its `memory` setting is.

        A GGUF that is too large for a GPU takes all of it, and llama.cpp leaves the rest on the CPU, experts first.
        """
        needed, whole = self.footprint(device).memory(self._least_tokens(device)), device.memory - device.overhead
        return whole if self._may_spill(device) and 0 < whole < needed <= whole + device.host_memory else needed

    def spill(self, device: DeviceInfo, reserved: int) -> int:
        """The host memory that llama.cpp takes, for weights and cache, once it has all of a GPU."""
        if not self._may_spill(device) or reserved < device.memory - device.overhead:
            return 0
        tokens = max(self._options.over(device.defaults).context_length or 0, _USUAL_CACHE_TOKENS)
        return max(0, min(self.footprint(device).memory(tokens) - reserved, device.host_memory))

    def least_memory(self, device: DeviceInfo) -> int:
        return max(self.listing.memory or 0, self.bare_memory(device))

    def least_anywhere(self, targets: Iterable[Target], *, is_bare: bool = False) -> int:
        devices = [target.device for target in targets if not self.refusal(target)] or [ANY_CPU]
        return min(map(self.bare_memory if is_bare else self.least_memory, devices))

    def memory_within(self, room: int, device: DeviceInfo, layers: range | None = None) -> int:
        """What to reserve, where there is room for the least."""
        if layers is None and self.listing.memory:
            return self.least_memory(device)
        options = device.options_for(self._options, self.listing.source, is_stage=layers is not None)
        footprint = self.footprint(device, is_stage=layers is not None)
        usual = footprint.memory(self.cache_sizes(device)[0], layers, options.concurrency or _USUAL_STREAMS)
        if options.backend == "vllm":  # it is chosen for throughput, and takes much for its graphs and activations
            usual = max(usual, (room + self.least_memory(device)) // 2)
        return min(room, usual + _MARGIN_BYTES)

    def cache_sizes(self, device: DeviceInfo) -> list[int]:
        """The KV cache sizes to try, in tokens: the usual size, and then halves of it down to the least."""
        least, options = self._least_tokens(device), self._options.over(device.defaults)
        if self.listing.memory:
            return [max(least, self.footprint(device, is_stage=True).cache_tokens_within(self.listing.memory))]
        usual = (options.concurrency or _USUAL_STREAMS) * self._context(device, _USUAL_CACHE_TOKENS)
        if not (self.listing.concurrency and self.listing.context_length):
            usual = min(usual, _USUAL_CACHE_TOKENS)
        return [*(usual >> halvings for halvings in range(usual.bit_length()) if usual >> halvings > least), least]

    def _may_spill(self, device: DeviceInfo) -> bool:
        backend = self._options.over(device.defaults).backend
        is_readable = self.listing.source.is_gguf and not self.listing.source.is_ollamas_own
        return is_readable and "llama.cpp" in device.backends and backend in (None, "auto", "llama.cpp")

    def _least_tokens(self, device: DeviceInfo) -> int:
        """A context that the admin asked for must really fit."""
        return self.listing.context_length or min(self._context(device, LEAST_CACHE_TOKENS), LEAST_CACHE_TOKENS)

    def _context(self, device: DeviceInfo, otherwise: int) -> int:
        stated = (device.defaults.context_length, self.listing.source.context_length)
        return self.listing.context_length or min(filter(None, stated), default=otherwise)
