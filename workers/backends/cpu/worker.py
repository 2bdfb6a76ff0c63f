from typing import Any

from workers.engine.runner import Runner
from workers.engine_worker import EngineWorker, ModelSizes


class CpuWorker(EngineWorker):
    backend = "cpu"

    def inspect(self) -> ModelSizes:
        from workers.models.config import read_decoder_config

        self._config = read_decoder_config(self._checkpoint.config)
        return ModelSizes(self._config.vocab_size, self._config.context_length)

    def load_runner(self, context_length: int) -> Runner[Any]:
        from workers.backends.cpu.loading import load_runner

        runner, self._precision = load_runner(self._checkpoint, self._config, context_length, self.settings)
        return runner
