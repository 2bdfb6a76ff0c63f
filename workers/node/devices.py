"""The devices that this machine offers to models, and each worker's share of one. It loads no model library."""

import contextlib
import importlib.util
import platform
import re
import subprocess
import time
from collections import Counter

import psutil
from msgspec.structs import replace

from muster.common.errors import SetupError
from muster.common.protocol.machines import DeviceInfo, Load, ModelOptions
from muster.common.protocol.manifests import LoadOptions, Source
from muster.workers import hardware
from muster.workers.backends.device_names import device_name
from muster.workers.backends.gpus import Gpu, find_program, nvidia_gpus, usable_gpus
from muster.workers.settings import WorkerSettings

# In GB/s. No tool states a GPU's bandwidth, but more memory tends to come with more; and any GPU beats a CPU.
_GPU_SPEED, _GPU_SPEED_A_GIB, _APPLE_SPEED_A_CORE = 200, 25, 15
_MOST_USEFUL_CORES = 8  # more do not read memory faster
_GPU_OVERHEAD = 2 << 30  # CUDA's context, graphs, and the largest step
_GPU_PROCESSES = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]


class Devices:
    def __init__(self, settings: WorkerSettings, max_memory: int | None) -> None:
        self._settings = settings
        self._max_memory = max_memory
        self._gpu_sizes: dict[int, int] = {}
        self.offered: tuple[DeviceInfo, ...] = ()

    def offer(self) -> None:
        """Measures them, for a free machine. It blocks."""
        settings = self._settings
        gpus, ranks = usable_gpus(settings.backend, settings.parallel.gpus), settings.parallel.tensor_parallel_size
        if 0 < len(gpus) < ranks:
            raise SetupError(f"--tensor-parallel-size {ranks} needs as many GPUs, and there are {len(gpus)}.")
        self._gpu_sizes = {number: gpu.total for number, gpu in gpus.items()}
        groups = [tuple(gpus)[at : at + ranks] for at in range(0, len(gpus) - ranks + 1, ranks)]
        found = [self._of_gpus(group, [gpus[number] for number in group]) for group in groups] or [self._of_cpu()]
        host_share = hardware.available_memory() // len(found)
        if gpus and ranks == 1 and settings.backend == "auto":
            found.append(replace(self._of_cpu(), is_gpu_host=True))
        self.offered = tuple(
            replace(
                device,
                memory=min(device.memory, self._max_memory or device.memory),
                host_memory=min(host_share, self._max_memory or host_share) if device.gpus else 0,
                backends=_backends(device),
                defaults=_options_in(settings.updated(backend="cpu") if device.is_gpu_host else settings),
                max_prefill_tokens=settings.engine.max_prefill_tokens,
                is_text_only=settings.engine.needs_cpu,
            )
            for device in found
        )

    def settings_for(self, order: Load, name: str) -> WorkerSettings:
        """A placed worker's. They keep it within the memory that is reserved for it."""
        own, source, device, stage = self._settings, order.source, self.offered[order.device], order.stage
        options = device.options_for(order.options, source, is_stage=stage is not None)
        backend, context = options.backend or "auto", options.context_length
        settings = own.updated(
            name=name,
            model_path=source.path,
            model_names=(order.model,),
            weights_version=order.version,
            stage=stage if stage and len(stage.layers) < stage.layer_count else None,
            backend=backend,
            vllm_arguments=own.server.vllm_arguments if backend == own.backend else (),
            quantization=options.quantization,
            dtype=options.dtype or "auto",
            kv_cache_dtype=options.kv_cache_dtype or "auto",
            context_length=context and min(context, source.context_length or context),
            experts_from_disk=bool(options.experts_from_disk),
            max_memory=order.memory + device.overhead,
            memory_share=1.0,  # the placer has already left other models theirs
        )
        if options.concurrency:
            left = tuple(name for name in own.engine.left_to_backend if name != "limit")
            settings = settings.updated(limit=options.concurrency, left_to_backend=left)
        if "llama.cpp" in device.backends and (tokens := _llama_cpp_cache_tokens(order, device, settings)):
            settings = settings.updated(max_total_tokens=min(tokens, own.engine.max_total_tokens or tokens))
        if device.gpus:
            total = len(device.gpus) * min(self._gpu_sizes[number] for number in device.gpus)
            return settings.updated(gpus=device.gpus, gpu_memory_utilization=(order.memory + device.overhead) / total)
        if ":" in backend and source.token_bytes:  # a backend of the user's own may know only this limit
            tokens = max(16, (order.memory - source.footprint(LoadOptions(backend)).memory(0)) // source.token_bytes)
            return settings.updated(max_total_tokens=min(tokens, own.engine.max_total_tokens or tokens))
        return settings

    def capped(self, settings: WorkerSettings) -> WorkerSettings:
        """A --model-path worker's, within --max-memory. It blocks."""
        if not self._max_memory:
            return settings
        settings = settings.updated(max_memory=self._max_memory)
        if total := sum(gpu.total for gpu in _gpus_of(settings)):
            share = min(settings.engine.gpu_memory_utilization, self._max_memory / total)
            return settings.updated(gpu_memory_utilization=share)
        return settings

    def has_room_beside(self, settings: WorkerSettings, source: Source, memory: int, unreserved: int | None) -> bool:
        """Whether a worker's second process fits. `memory` and `unreserved` are for one that was placed. It blocks."""
        if settings.fastchat.port is not None or settings.backend == "neuron":  # those cannot be shared
            return False
        if unreserved is None and self._max_memory:  # each process may take the whole cap
            return False
        if unreserved is not None and unreserved < memory:
            return False
        if gpus := _gpus_of(settings):
            return all(gpu.free >= settings.engine.gpu_memory_utilization * gpu.total for gpu in gpus)
        model = settings.model
        precision = LoadOptions(settings.backend, dtype=model.dtype, quantization=model.quantization)
        return hardware.available_memory() >= (memory or source.footprint(precision).memory(2048))

    def _of_gpus(self, numbers: tuple[int, ...], gpus: list[Gpu]) -> DeviceInfo:
        each = min(min(gpu.free, int(gpu.total * self._settings.engine.gpu_memory_utilization)) for gpu in gpus)
        return DeviceInfo(
            kind="cuda",
            name=gpus[0].name if len(gpus) == 1 else f"{len(gpus)} x {gpus[0].name}",
            memory=len(gpus) * each,
            overhead=len(gpus) * _GPU_OVERHEAD,
            speed=len(gpus) * (_GPU_SPEED + _GPU_SPEED_A_GIB * round(gpus[0].total / 2**30)),
            gpus=numbers,
        )

    def _of_cpu(self) -> DeviceInfo:
        cores, memory = hardware.usable_cores(), hardware.available_memory()
        cores = min(cores, self._settings.engine.threads or cores)
        if (platform.system(), platform.machine()) == ("Darwin", "arm64") and self._settings.backend != "cpu":
            return DeviceInfo(kind="apple", name="Apple silicon", memory=memory, speed=_APPLE_SPEED_A_CORE * cores)
        speed = round(_copy_speed() * min(cores, _MOST_USEFUL_CORES))
        return DeviceInfo(kind="cpu", name=device_name("cpu", self._settings), memory=memory, speed=speed)


def memory_used(pids: list[int], *, on_gpu: bool) -> int | None:
    """The memory that these processes and their children use: on the GPUs, or else resident.

    None if it cannot be told. It blocks.
    """
    family: list[psutil.Process] = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            family += [parent, *parent.children(recursive=True)]
    if on_gpu:  # in a container, nvidia-smi names none of our processes
        used = _gpu_memory_by_process()
        return sum(used[process.pid] for process in family) or None
    total = 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _gpu_memory_by_process() -> Counter[int]:
    used: Counter[int] = Counter()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        output = subprocess.run(_GPU_PROCESSES, capture_output=True, text=True, timeout=20, check=True).stdout
        for pid, mebibytes in re.findall(r"^(\d+), (\d+)$", output, re.MULTILINE):
            used[int(pid)] += int(mebibytes) << 20
    return used


def _gpus_of(settings: WorkerSettings) -> list[Gpu]:
    """The GPUs that a worker computes on, with their present free memory."""
    listed = {} if settings.backend in ("cpu", "mlx", "neuron", "openai") else nvidia_gpus()
    chosen = [listed[number] for number in settings.parallel.gpus or listed if number in listed]
    return chosen[: settings.parallel.tensor_parallel_size]


def _llama_cpp_cache_tokens(order: Load, device: DeviceInfo, settings: WorkerSettings) -> int | None:
    """The KV cache that fits in the reservation, if llama-server will run the model: it allocates all of it at once."""
    source, sizes = order.source, order.source.sizes
    if not sizes or not source.is_gguf or sizes.is_ollamas_own or settings.backend not in ("auto", "llama.cpp"):
        return None
    if settings.engine.prompt_cache_size or (settings.backend, device.kind, sizes.obstacle) == ("auto", "cpu", None):
        return None
    footprint = source.footprint(LoadOptions("llama.cpp", device.kind))
    token_bytes = sum(footprint.layer_token_bytes) * (2 if settings.engine.kv_cache_dtype == "float32" else 1)
    weights = footprint.memory(0, None, settings.engine.limit)
    if not token_bytes:
        return None
    if device.host_memory and order.memory >= device.memory - device.overhead:  # it has the whole GPU, and may spill
        wanted = max(settings.model.context_length or 0, 32_768)
        return min(wanted, max(2048, (order.memory + device.host_memory - weights) // token_bytes))
    return max(2048, (order.memory - weights) // token_bytes)


def _backends(device: DeviceInfo) -> frozenset[str]:
    if device.is_gpu_host:  # every other backend would take the GPU
        return frozenset({"cpu"})
    is_gpu = device.kind == "cuda"
    able = {
        "cpu": not is_gpu,  # a GPU's memory is not the one that it would take
        "cuda": is_gpu,
        "transformers": True,
        "mlx": not is_gpu and importlib.util.find_spec("mlx_lm"),
        "llama.cpp": find_program("llama-server"),
        "vllm": is_gpu and find_program("vllm"),
    }
    return frozenset(name for name, is_able in able.items() if is_able)


def _options_in(settings: WorkerSettings) -> ModelOptions:
    model, engine = settings.model, settings.engine
    return ModelOptions(
        quantization=model.quantization,
        dtype=model.dtype,
        kv_cache_dtype=engine.kv_cache_dtype,
        context_length=model.context_length,
        backend=settings.backend,
        concurrency=None if "limit" in engine.left_to_backend else engine.limit,
        experts_from_disk=engine.experts_from_disk or None,
    )


def _copy_speed() -> float:
    """One core's memory bandwidth, in GB/s."""
    source, target, seconds = bytearray(b"\1") * (32 << 20), bytearray(32 << 20), []
    for _ in range(5):
        started = time.thread_time()  # not the clock, which other programs' load would stretch
        target[:] = source
        seconds.append(time.thread_time() - started)
    return len(source) / max(min(seconds), 1e-4) / 1e9
