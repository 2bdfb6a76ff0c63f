from typing import TYPE_CHECKING, Any

from workers.backends.decoder_worker import DecoderWorker, Loading, RankRunner
from workers.engine.speculation.speculator import Drafter

if TYPE_CHECKING:
    from workers.backends.cpu.draft import DraftModel
    from workers.text.tokenizer import ModelTokenizer


class CpuWorker(DecoderWorker):
    backend = "cpu"
    _draft: "DraftModel | None" = None

    @staticmethod
    def load_share(loading: Loading) -> tuple[RankRunner, str]:
        from workers.backends.cpu.loading import load_runner

        return load_runner(loading)

    def load_tokenizer(self) -> "ModelTokenizer":
        tokenizer = super().load_tokenizer()
        if self.settings.draft_model:
            from workers.backends.cpu.draft import DraftModel

            self._draft = DraftModel(self.settings.draft_model, self.settings, tokenizer)
        return tokenizer

    def load_drafter(self, runner: Any) -> Drafter | None:
        return self._draft.load(runner, self._context_length) if self._draft else super().load_drafter(runner)
