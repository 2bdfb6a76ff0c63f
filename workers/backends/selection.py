"""Which backend runs a model: the one that `--backend` names, or the fastest that fits the machine and the model.

A new backend is a subclass of `BaseModelWorker`, listed in `_WORKERS` here and in `BACKENDS` in `settings.py`.
"""

import logging
import os
import pkgutil
import sys
from typing import Any, NamedTuple

from muster.common.errors import SetupError, first_line
from muster.common.protocol.manifests import OLLAMAS_LAYOUT
from muster.workers.backends import gpus
from muster.workers.backends.mlx.worker import check_model as check_mlx_model
from muster.workers.backends.mlx.worker import is_apple_silicon
from muster.workers.backends.options import refuse_unaccepted
from muster.workers.backends.pooling.config import is_encoder
from muster.workers.backends.self_check import run_check
from muster.workers.base import BaseModelWorker
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.checkpoints.gguf_checkpoint import GgufCheckpoint
from muster.workers.checkpoints.sources import open_model
from muster.workers.models import families
from muster.workers.settings import WorkerSettings

logger = logging.getLogger(__name__)

# Imported by name, so that a worker needs only its own backend's libraries.
_WORKERS = {
    "cpu": "muster.workers.backends.cpu.worker:CpuWorker",
    "cuda": "muster.workers.backends.cuda.worker:CudaWorker",
    "mlx": "muster.workers.backends.mlx.worker:MlxWorker",
    "transformers": "muster.workers.backends.transformers.worker:TransformersWorker",
    "pooling": "muster.workers.backends.pooling.worker:PoolingWorker",
    "openai": "muster.workers.backends.upstream.worker:UpstreamWorker",
    "llama.cpp": "muster.workers.backends.upstream.supervised.llama_cpp:LlamaCppWorker",
    "vllm": "muster.workers.backends.upstream.supervised.vllm:VllmWorker",
    "neuron": "muster.workers.backends.upstream.supervised.vllm:NeuronWorker",
}
_FOR_VLLM = ("awq", "gptq", "fp8", "compressed-tensors")
CUDA_SELF_CHECK = "muster.workers.backends.cuda.self_check:self_check"


class Selection(NamedTuple):
    backend: str
    reason: str
    fallback: str | None = None  # why a faster backend was passed over


def create_worker(settings: WorkerSettings) -> BaseModelWorker:
    if ":" in settings.backend:
        return _users_class(settings)(settings)
    checkpoint = _open(settings)
    backend, reason, fallback = _select(checkpoint, settings)
    logger.info("Starting %s on the %s backend, %s.", settings.subject, backend, reason)
    if fallback:
        logger.warning("%s", fallback)
    kind = _worker_class(_kind_of(backend, checkpoint, settings))
    worker: BaseModelWorker = kind(settings) if backend == "openai" else kind(settings, checkpoint)
    worker.fallback = fallback
    return worker


def follower_class(settings: WorkerSettings) -> str:
    """The backend's class name, for a tensor-parallel node other than 0 or a pipeline stage, which runs no worker."""
    checkpoint = open_model(settings.model)
    return _WORKERS[_kind_of(_select(checkpoint, settings).backend, checkpoint, settings)]


def choose_backend(checkpoint: Checkpoint, settings: WorkerSettings) -> Selection:
    """The backend that `--backend auto` takes."""
    config = checkpoint.config
    if isinstance(checkpoint, GgufCheckpoint):
        return _for_gguf(checkpoint, settings)
    if is_encoder(checkpoint):
        return Selection("transformers", "which runs embedding and reranking models")
    if "quantization" in config:
        return Selection("mlx", "for which the checkpoint is quantised")
    if "vision_config" in config and _keeps_images(checkpoint, settings):
        text_only = "" if families.obstacle(config) else " (for text alone, --backend cpu is much faster on a CPU)"
        return Selection("transformers", f"which gives a model its images{text_only}")
    if is_apple_silicon():
        try:
            check_mlx_model(config, trust_remote_code=settings.model.trust_remote_code)
        except SetupError as error:
            return _on_cpu(config, str(error))
        return Selection("mlx", "the fastest on Apple silicon")
    return _on_nvidia_gpu(config, settings) if gpus.has_nvidia_gpu() else _on_cpu(config)


def _open(settings: WorkerSettings) -> Checkpoint | None:
    if settings.backend == "openai":
        return None
    try:
        return open_model(settings.model)
    except SetupError:
        if settings.backend in ("vllm", "neuron"):  # vLLM knows other stores than we do
            return None
        raise


def _select(checkpoint: Checkpoint | None, settings: WorkerSettings) -> Selection:
    if isinstance(checkpoint, GgufCheckpoint) and checkpoint.is_ollamas_own:
        if obstacle := families.obstacle(checkpoint.config):
            raise SetupError(f"{obstacle}, and {OLLAMAS_LAYOUT}")
        if settings.backend == "llama.cpp":
            raise SetupError(f"Only --backend cpu runs {checkpoint.name}: {OLLAMAS_LAYOUT}")
    if checkpoint and settings.backend == "auto":
        return choose_backend(checkpoint, settings)
    if checkpoint and settings.backend == "cuda" and checkpoint.format != "gguf":
        config = checkpoint.config  # a model that it lacks is refused later, with advice
        if not _cuda_obstacle(config) and (failure := _cuda_failure(config)):
            raise SetupError(failure)
    return Selection(settings.backend, "as asked")


def _for_gguf(checkpoint: GgufCheckpoint, settings: WorkerSettings) -> Selection:
    from muster.workers.backends.upstream.supervised.llama_cpp import INSTALL_ADVICE, find_llama_server

    if obstacle := families.obstacle(checkpoint.config):
        if not find_llama_server():
            raise SetupError(f"{obstacle}. llama.cpp may run it. {INSTALL_ADVICE}")
        return Selection("llama.cpp", f"since the cpu backend refuses it ({obstacle})")
    if _needs_cpu(settings) or settings.parallel.tensor_parallel_size > 1:
        return Selection("cpu", "which has the options that were given")
    if checkpoint.is_ollamas_own and (is_apple_silicon() or gpus.has_nvidia_gpu() or gpus.llama_cpp_gpus()):
        return Selection("cpu", "without the GPU", f"A GGUF needs llama.cpp for the GPU, and {OLLAMAS_LAYOUT}")
    if gpus.llama_cpp_gpus():
        return Selection("llama.cpp", "which runs a GGUF on this machine's GPU")
    if is_apple_silicon() or gpus.has_nvidia_gpu():
        cause = "This llama-server is not built for it." if find_llama_server() else INSTALL_ADVICE
        return Selection("cpu", "without the GPU", f"A GGUF reaches this machine's GPU only through llama.cpp. {cause}")
    return Selection("cpu", "the fastest without a GPU")


def _on_nvidia_gpu(config: dict[str, Any], settings: WorkerSettings) -> Selection:
    from muster.workers.backends.upstream.supervised.vllm import find_vllm

    method = (config.get("quantization_config") or {}).get("quant_method")
    if method in _FOR_VLLM and settings.parallel.nnodes == 1 and find_vllm():
        return Selection("vllm", f"which has GPU kernels for {method}")
    if obstacle := gpus.torch_obstacles(1)[0]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # else transformers would try it too
        return _on_cpu(config, f"This machine's GPU is not used: {obstacle}.")
    if obstacle := _cuda_obstacle(config):
        failure: str | None = f"The faster cuda backend refuses this model. {obstacle}."
    else:
        failure = _cuda_failure(config)
    if not failure:
        return Selection("cuda", "the fastest on an NVIDIA GPU")
    if settings.parallel.stage:
        return Selection("cpu", "which can hold a stage", failure)
    return Selection("transformers", "which uses this machine's GPU", failure)


def _on_cpu(config: dict[str, Any], fallback: str | None = None) -> Selection:
    if obstacle := families.obstacle(config):
        own = f"The faster cpu backend refuses this model. {obstacle}."
        return Selection("transformers", "which runs any causal model", f"{fallback} {own}" if fallback else own)
    return Selection("cpu", "the fastest without a GPU", fallback)


def _cuda_obstacle(config: dict[str, Any]) -> str | None:
    return families.obstacle(config, _worker_class("cuda").check_spec)


def _cuda_failure(config: dict[str, Any]) -> str | None:
    try:
        logger.info("The cuda backend's self-check: %s", run_check(CUDA_SELF_CHECK, config))
    except SetupError as error:
        cause = str(error).rstrip(".")
        return f"{cause}." if "self-check" in cause else f"The cuda backend failed its self-check: {cause}."
    return None


def _needs_cpu(settings: WorkerSettings) -> bool:
    """Whether an option is set that only the cpu backend has."""
    return bool(settings.parallel.stage or settings.engine.needs_cpu)


def _keeps_images(checkpoint: Checkpoint, settings: WorkerSettings) -> bool:
    """Whether a vision-language model goes to transformers, and not as text to a faster backend."""
    if families.obstacle(checkpoint.config) and not is_apple_silicon():
        return True
    if _needs_cpu(settings) or settings.model.quantization or settings.engine.experts_from_disk:
        return False
    if not is_apple_silicon() and not checkpoint.takes_images:
        return False
    try:  # in a child, so that a worker that goes on without transformers has not loaded it
        run_check(f"{__name__}:load_processor", str(checkpoint.folder), settings.model.trust_remote_code)
    except SetupError as error:
        logger.warning("The model serves text only, as its image processor cannot be used: %s", error)
        return False
    return True


def load_processor(folder: str, trust_remote_code: bool) -> None:
    """Fails only for want of a library, such as torchvision. The worker will say what else is wrong."""
    from transformers import AutoProcessor

    try:
        AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ImportError:
        raise
    except Exception:
        pass


def _worker_class(kind: str) -> Any:
    return pkgutil.resolve_name(_WORKERS[kind])


def _kind_of(backend: str, checkpoint: Checkpoint | None, settings: WorkerSettings) -> str:
    """The key in `_WORKERS`. Refuses a setting or a checkpoint that the backend does not take."""
    accepts = _worker_class(backend).accepts
    refuse_unaccepted(backend, accepts, settings, lambda: {kind: _worker_class(kind).accepts for kind in _WORKERS})
    if checkpoint is None or backend in ("llama.cpp", "vllm", "neuron"):
        return backend
    if checkpoint.format == "gguf" and backend != "cpu":
        raise SetupError(f"The {backend} backend does not read GGUF. Use --backend cpu, or for a GPU llama.cpp.")
    if not is_encoder(checkpoint):
        return backend
    if backend != "transformers":
        raise SetupError(f"{checkpoint.name} is an embedding or reranking model. Use --backend transformers.")
    return "pooling"


def _users_class(settings: WorkerSettings) -> type[BaseModelWorker]:
    sys.path += settings.import_paths  # last, so that nothing there stands in for a package of ours
    try:
        found = pkgutil.resolve_name(settings.backend)
    except (AttributeError, ImportError, ValueError) as error:
        raise SetupError(
            f"Cannot load --backend {settings.backend}: {first_line(error)}. Give package.module:Class, "
            "installed or in the working folder."
        ) from None
    if not isinstance(found, type) or not issubclass(found, BaseModelWorker):
        raise SetupError(f"--backend {settings.backend} is not a subclass of muster.BaseModelWorker. Make it one.")
    if missing := sorted(found.__abstractmethods__):
        raise SetupError(f"--backend {settings.backend} lacks the method `{missing[0]}`. Add it.")
    return found
