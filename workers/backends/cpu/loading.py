"""From a checkpoint to a runner that fits this machine's memory."""

import logging

import torch

from workers import machine
from workers.backends.cpu.device import cache_bytes_per_token
from workers.backends.cpu.runner import CpuRunner
from workers.backends.memory import size_cache
from workers.models.checkpoint import Checkpoint
from workers.models.config import DecoderConfig
from workers.models.decoder import EMBEDDING
from workers.models.weights import DTYPES, Weights
from workers.progress import ProgressBar
from workers.settings import WorkerSettings

logger = logging.getLogger(__name__)


def load_runner(
    checkpoint: Checkpoint, config: DecoderConfig, context_length: int, settings: WorkerSettings
) -> tuple[CpuRunner, str]:
    """The runner, and its precision: it computes in float32, so only converting the weights down loses any."""
    dtype, free = DTYPES.get(settings.dtype), machine.available_memory()

    def cache_tokens(parameter_bytes: int) -> int:
        weight_bytes = config.matrix_parameters * parameter_bytes
        return size_cache(settings, context_length, free, weight_bytes, cache_bytes_per_token(config))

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
    is_exact = dtype in (None, torch.float32, weights.dtype(EMBEDDING))
    return runner, "float32" if is_exact else settings.dtype
