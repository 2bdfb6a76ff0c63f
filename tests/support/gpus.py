"""Where the cuda backend's tests run: on a GPU if there is one, and otherwise under Triton's interpreter."""

import shutil


def _count():
    if not shutil.which("nvidia-smi"):
        return 0
    import torch

    return torch.cuda.device_count()


GPUS = _count()
DEVICE = "cuda" if GPUS else "cpu"
