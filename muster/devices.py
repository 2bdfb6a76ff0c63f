"""The flags that say which GPUs and machines a model takes."""

import re

from common.errors import SetupError
from muster.flags import ModelFlags


def gpus_of(flags: ModelFlags) -> tuple[int, ...]:
    if flags.gpus is None:
        return ()
    if not re.fullmatch(r" *[0-9]{1,4} *(, *[0-9]{1,4} *)*", flags.gpus):
        raise SetupError(f"--gpus {flags.gpus!r} will not do. Give numbers as nvidia-smi shows them, such as 0,1.")
    gpus = tuple(map(int, flags.gpus.split(",")))
    if len(set(gpus)) < len(gpus):
        raise SetupError(f"--gpus {flags.gpus} names a GPU twice. Each rank needs its own.")
    return gpus


def meeting_point_of(flags: ModelFlags, backend: str) -> tuple[str, int] | None:
    if flags.node_rank >= flags.nnodes:
        raise SetupError(f"--node-rank {flags.node_rank} is not below --nnodes {flags.nnodes}. Nodes count from 0.")
    if flags.nnodes == 1:
        return None
    if backend not in ("auto", "cpu", "cuda"):
        raise SetupError(f"The {backend} backend does not span machines by --nnodes. Use cuda or cpu.")
    if flags.tensor_parallel_size % flags.nnodes:
        raise SetupError(
            f"--tensor-parallel-size {flags.tensor_parallel_size} counts the ranks of all {flags.nnodes} nodes, "
            f"and each has as many. Make it a multiple of {flags.nnodes}."
        )
    found = re.fullmatch(r"\[?([\w.:-]+)\]?:([0-9]{1,5})", flags.dist_init_addr or "", re.ASCII)
    if not found or not 0 < int(found[2]) < 1 << 16 or found[1] in ("0.0.0.0", "::"):
        raise SetupError("--nnodes needs --dist-init-addr HOST:PORT, at which the other nodes reach node 0.")
    return found[1], int(found[2])
