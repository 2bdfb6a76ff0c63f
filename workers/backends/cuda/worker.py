"""The cuda backend's worker. It imports torch only once it loads, so that choosing a backend stays quick."""

from typing import TYPE_CHECKING

from muster.workers.backends.cuda.kinds import check_kinds
from muster.workers.backends.decoder_worker import DecoderWorker, Loading
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.models.spec import ModelSpec
from muster.workers.settings import GPU_DEFAULTS, WorkerSettings

if TYPE_CHECKING:
    from muster.workers.backends.cuda.runner import CudaRunner


class CudaWorker(DecoderWorker):
    backend = "cuda"
    accepts = frozenset({"tensor_parallel_size"})

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        super().__init__(
            settings.updated(**{name: GPU_DEFAULTS[name] for name in settings.engine.left_to_backend}), checkpoint
        )

    @staticmethod
    def check_spec(spec: ModelSpec) -> None:
        check_kinds(spec)

    @staticmethod
    def claim_device(settings: WorkerSettings, rank: int) -> str:
        from muster.workers.backends.cuda.context import check_gpus, open_context

        check_gpus(settings.parallel.ranks_per_node)
        return open_context(rank % settings.parallel.ranks_per_node).device.type

    @staticmethod
    def load_share(loading: Loading) -> tuple["CudaRunner", str]:
        from muster.workers.backends.cuda.context import open_context
        from muster.workers.backends.cuda.loading import check_weights_fit, load_runner

        settings, group = loading.settings, loading.group
        gpu = open_context(group.rank % settings.parallel.ranks_per_node)
        check_weights_fit(loading.spec, gpu, settings)
        return load_runner(loading.load_spec(), gpu, loading.context_length, settings, group)
