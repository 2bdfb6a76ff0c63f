"""The flags that only some backends honour. The others refuse them, so that none is ignored."""

from common.errors import SetupError
from workers.settings import WorkerSettings

_QUANTIZED_BITS = {"int8": 8, "int4": 4}


def quantized_bits(settings: WorkerSettings) -> int | None:
    return _QUANTIZED_BITS[settings.quantization] if settings.quantization else None


def refuse_unhonoured(backend: str, settings: WorkerSettings) -> None:
    for flag, is_given, backends in (
        ("--quantization or --load-8bit", settings.quantization, ("cpu", "mlx")),
        ("--kv-cache-dtype", settings.kv_cache_dtype != "auto", ("cpu",)),
        ("--draft-model", settings.draft_model, ("cpu",)),
    ):
        if is_given and backend not in backends:
            own = ", or give vLLM's own after `--`" if backend in ("vllm", "neuron") else ""
            raise SetupError(
                f"The {backend} backend has no {flag}, which is for {' and '.join(backends)}. Leave it out{own}."
            )
