"""From a checkpoint to a runner that fits this machine's memory."""

import logging
from dataclasses import replace

from muster.common.errors import SetupError
from muster.common.sizes import readable_size
from muster.workers import hardware
from muster.workers.backends.cpu.cache import cache_costs
from muster.workers.backends.cpu.kernels.thread_pool import ThreadPool
from muster.workers.backends.cpu.precision import Precision
from muster.workers.backends.cpu.runner import CpuRunner
from muster.workers.backends.cpu.sizes import has_half_cache, main_format, weight_bytes
from muster.workers.backends.decoder_worker import Loading
from muster.workers.backends.memory import free_memory, spare_bytes
from muster.workers.checkpoints.formats import FLOATS
from muster.workers.engine.cache.layout import CacheLayout, plan_cache
from muster.workers.models.spec import ModelSpec
from muster.workers.settings import WorkerSettings

logger = logging.getLogger(__name__)


def load_runner(loading: Loading, *, drafts_for: CpuRunner | None = None) -> tuple[CpuRunner, str]:
    """The runner, and the name of its precision. A draft model shares the threads of the one that it `drafts_for`."""
    settings, free = loading.settings, free_memory(loading.settings)

    def layout_for(spec: ModelSpec) -> CacheLayout:
        return _plan_memory(spec, settings, loading.context_length, free, frees_windows=drafts_for is None)

    layout_for(loading.spec)  # refuses a model that cannot fit, before it is downloaded
    spec = loading.load_spec()
    layout, precision = loading.group.smallest(layout_for(spec)), _precision_for(spec, settings)
    threads = settings.engine.threads or max(1, hardware.usable_cores() // settings.parallel.ranks_per_node)
    pool = drafts_for.pool if drafts_for else ThreadPool(threads)
    logger.info("Preparing the kernels and the weights for this CPU. A first start compiles and packs them.")
    try:
        runner = CpuRunner(
            spec, layout, precision, pool, loading.group, experts_from_disk=settings.engine.experts_from_disk
        )
    except MemoryError:
        raise SetupError(
            f"Memory ran out while {settings.model.model_path} was loading. Free some, or choose a smaller model."
        ) from None
    return runner, precision.name(main_format(spec))


def _plan_memory(
    spec: ModelSpec, settings: WorkerSettings, context_length: int, free: int, *, frees_windows: bool
) -> CacheLayout:
    precision, name = _precision_for(spec, settings), settings.model.model_path
    costs = cache_costs(spec, is_half=precision.has_half_cache, frees_windows=frees_windows)
    weights, experts = weight_bytes(spec, precision), weight_bytes(spec, precision, only_experts=True)
    remedies = ["Choose a smaller model", "free some memory"]
    if not precision.bits and main_format(spec) in FLOATS:
        remedies.append("add --quantization int8 or int4")
    if settings.engine.experts_from_disk:
        weights -= experts
    elif experts:
        remedies.append(f"add --experts-from-disk to read its {readable_size(experts)} of experts as they are needed")
    remedy = f"{', '.join(remedies)}, or run this worker on a larger machine."
    spare = spare_bytes(name, free, weights, costs.least_bytes, remedy=remedy)
    return plan_cache(costs, spare, settings.engine, context_length, is_promised=bool(settings.model.context_length))


def _precision_for(spec: ModelSpec, settings: WorkerSettings) -> Precision:
    precision = Precision.of(settings)
    is_half = has_half_cache(spec, settings.engine.kv_cache_dtype, is_quantizing=bool(precision.bits))
    return replace(precision, has_half_cache=is_half)
