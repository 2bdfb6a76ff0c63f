from typing import TYPE_CHECKING

from msgspec.structs import replace

from workers.backends.decoder_worker import DecoderWorker, Loading
from workers.models.checkpoint import Checkpoint
from workers.settings import GPU_DEFAULTS, WorkerSettings

if TYPE_CHECKING:
    from workers.backends.cuda.runner import CudaRunner


class CudaWorker(DecoderWorker):
    backend = "cuda"

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        super().__init__(
            replace(settings, **{name: GPU_DEFAULTS[name] for name in settings.left_to_backend}), checkpoint
        )

    @staticmethod
    def claim_device(settings: WorkerSettings, rank: int) -> str:
        from workers.backends.cuda.card import check_cards, open_card

        check_cards(settings.ranks_per_node)
        return open_card(rank % settings.ranks_per_node).device.type

    @staticmethod
    def load_share(loading: Loading) -> tuple["CudaRunner", str]:
        from workers.backends.cuda.card import open_card
        from workers.backends.cuda.loading import load_runner

        shard, open_weights, context_length, settings, group, on_layer_loaded = loading
        card = open_card(group.rank % settings.ranks_per_node)
        return load_runner(shard, open_weights, card, context_length, settings, group, on_layer_loaded)
