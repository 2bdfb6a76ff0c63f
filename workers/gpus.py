"""Which NVIDIA GPUs a model's process sees."""

import importlib
import os
import re

from common.errors import SetupError, first_line

_OLDEST_CAPABILITY = (8, 0)  # Ampere


def show_only(gpus: tuple[int, ...]) -> None:
    """Before torch starts CUDA; children inherit it. If the environment lists GPUs already, these count within them."""
    if not gpus:
        return
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as nvidia-smi numbers them
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        return
    visible = [name for name in listed.split(",") if name.strip()]
    if max(gpus) >= len(visible):
        raise SetupError(f"--gpus counts within CUDA_VISIBLE_DEVICES, which lists {len(visible)}. Use lower numbers.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[index] for index in gpus)


def has_nvidia_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def obstacle_to_our_kernels() -> str | None:
    """On a machine that has a GPU."""
    import torch

    if torch.version.cuda is None or torch.cuda.get_device_capability(0) < _OLDEST_CAPABILITY:
        return "an NVIDIA GPU from Ampere on"
    try:
        _ = importlib.import_module("triton").runtime.driver.active  # it builds a small library in C
    except ImportError:
        return "Triton (pip install triton)"
    except Exception as error:
        return f"gcc, Python's headers and libcuda, for Triton ({first_line(error)[:200]})"
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator has an error of its own. CUDA, cuBLAS and Triton have only their words."""
    return type(error).__name__ == "OutOfMemoryError" or re.search("out of memory|ALLOC_FAILED", str(error)) is not None
