from typing import Any

from workers.engine.runner import Runner
from workers.engine_worker import EngineWorker, ModelSizes
from workers.models.checkpoint import Checkpoint


class CpuWorker(EngineWorker):
    """Heavy libraries are imported late, on loading threads, so that heartbeats start at once."""

    backend = "cpu"

    def inspect(self, checkpoint: Checkpoint) -> ModelSizes:
        from workers.models.config import read_decoder_config

        self._config = read_decoder_config(checkpoint.config)
        return ModelSizes(self._config.vocab_size, self._config.context_length)

    def load_runner(self, checkpoint: Checkpoint, context_length: int) -> Runner[Any]:
        from workers.backends.cpu.loading import load_runner

        return load_runner(checkpoint, self._config, context_length, self.settings)
