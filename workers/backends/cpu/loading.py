"""From a checkpoint to a runner that fits this machine's memory."""

import logging

import torch

from common.errors import SetupError
from workers import machine
from workers.backends.cpu.device import cache_bytes_per_token
from workers.backends.cpu.runner import CpuRunner
from workers.models.checkpoint import Checkpoint
from workers.models.config import DecoderConfig
from workers.models.decoder import EMBEDDING
from workers.models.weights import DTYPES, Weights
from workers.progress import ProgressBar, readable_size
from workers.settings import WorkerSettings

logger = logging.getLogger(__name__)

_WORKING_BYTES = 384 << 20  # activations, logits, and compiling the kernels
_SMALLEST_CACHE = 256  # tokens


def load_runner(
    checkpoint: Checkpoint, config: DecoderConfig, context_length: int, settings: WorkerSettings
) -> CpuRunner:
    dtype, free = DTYPES.get(settings.dtype), machine.available_memory()

    def cache_tokens(parameter_bytes: int) -> int:
        return _cache_tokens(config, config.matrix_parameters * parameter_bytes, free, context_length, settings)

    cache_tokens(dtype.itemsize if dtype else 2)  # refuses a model that cannot fit, before it is downloaded
    weights = Weights(checkpoint.weight_files())
    tokens = cache_tokens((dtype or weights.dtype(EMBEDDING)).itemsize)
    threads = settings.threads or machine.usable_cores()
    torch.set_num_threads(threads)  # for packing the weights
    with ProgressBar(desc=f"Loading {settings.model_path}", total=config.layers, unit="layer") as bar:
        runner = CpuRunner(
            config, weights, cache_tokens=tokens, threads=threads, dtype=dtype, on_layer_loaded=bar.update
        )
    logger.info("Preparing the kernels for this processor; the first start compiles them.")
    runner.compile()
    return runner


def _cache_tokens(
    config: DecoderConfig, weight_bytes: int, free: int, context_length: int, settings: WorkerSettings
) -> int:
    token_bytes, spare = cache_bytes_per_token(config), free - weight_bytes - _WORKING_BYTES
    if spare < _SMALLEST_CACHE * token_bytes:
        needed = weight_bytes + _WORKING_BYTES + _SMALLEST_CACHE * token_bytes
        raise SetupError(
            f"{settings.model_path} needs {readable_size(needed)} of memory, and {readable_size(free)} is free. "
            "Choose a smaller model, free some memory, or run this worker on a larger machine."
        )
    if settings.max_total_tokens is None:
        affordable = max(_SMALLEST_CACHE, int(spare * settings.memory_share) // token_bytes)
        return min(affordable, settings.limit * context_length)
    if settings.max_total_tokens * token_bytes > spare:
        raise SetupError(
            f"--max-total-tokens {settings.max_total_tokens} needs "
            f"{readable_size(settings.max_total_tokens * token_bytes)} of memory, and {readable_size(spare)} is free "
            f"beside the weights. Use {spare // token_bytes} or fewer."
        )
    return settings.max_total_tokens
