"""From weights to a runner that fits this machine's memory."""

import logging

import torch

from workers import machine
from workers.backends.cpu.device import cache_bytes_per_token
from workers.backends.cpu.runner import CpuRunner
from workers.backends.decoder_worker import Loading
from workers.backends.memory import size_cache
from workers.models.decoder import EMBEDDING
from workers.models.weights import DTYPES

logger = logging.getLogger(__name__)


def load_runner(loading: Loading) -> tuple[CpuRunner, str]:
    """The runner, and its precision: it computes in float32, so only converting the weights down loses any."""
    shard, open_weights, context_length, settings, group, on_layer_loaded = loading
    dtype, free = DTYPES.get(settings.dtype), machine.available_memory() // settings.ranks_per_node

    def cache_tokens(parameter_bytes: int) -> int:
        weight_bytes = shard.matrix_parameters * parameter_bytes
        return size_cache(settings, context_length, free, weight_bytes, cache_bytes_per_token(shard))

    cache_tokens(dtype.itemsize if dtype else 2)  # refuses a model that cannot fit, before it is downloaded
    weights = open_weights()
    tokens = group.least(cache_tokens((dtype or weights.dtype(EMBEDDING)).itemsize))
    threads = settings.threads or max(1, machine.usable_cores() // settings.ranks_per_node)
    torch.set_num_threads(threads)  # for packing the weights
    runner = CpuRunner(
        shard, weights, cache_tokens=tokens, threads=threads, dtype=dtype, group=group, on_layer_loaded=on_layer_loaded
    )
    logger.info("Preparing the kernels for this processor; the first start compiles them.")
    runner.compile()
    is_exact = dtype in (None, torch.float32, weights.dtype(EMBEDDING))
    return runner, "float32" if is_exact else settings.dtype
