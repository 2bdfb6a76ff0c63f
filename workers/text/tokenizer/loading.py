"""Loading a checkpoint's tokenizer. transformers is imported only for one that nothing else can load."""

from pathlib import Path

from muster.common.errors import SetupError, first_line
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.checkpoints.gguf_checkpoint import GgufCheckpoint
from muster.workers.checkpoints.sources import open_checkpoint
from muster.workers.text.tokenizer.built_in_templates import templates_for_ollama
from muster.workers.text.tokenizer.from_gguf import tokenizer_from_gguf
from muster.workers.text.tokenizer.from_json import tokenizer_from_json
from muster.workers.text.tokenizer.model_tokenizer import ModelTokenizer


def load_tokenizer(
    source: Checkpoint | Path, chat_template: str | None = None, *, trust_remote_code: bool = False
) -> ModelTokenizer:
    """`chat_template` replaces the model's own."""
    checkpoint = source if isinstance(source, Checkpoint) else open_checkpoint(str(source))
    if isinstance(checkpoint, GgufCheckpoint):
        tokenizer, config = tokenizer_from_gguf(checkpoint)
        if not config.chat_templates and chat_template is None:
            config = config._replace(chat_templates=templates_for_ollama(checkpoint))
        return ModelTokenizer(tokenizer, config, chat_template)
    try:
        found = tokenizer_from_json(checkpoint)
    except SetupError:
        raise
    except Exception as error:  # the library has no error type of its own, and the options may have any shape
        raise SetupError(
            f"Cannot load the tokenizer of {checkpoint.name} ({first_line(error)}). Name another with --tokenizer-path."
        ) from None
    if found:
        return ModelTokenizer(*found, chat_template)
    from muster.workers.text.tokenizer.with_transformers import from_transformers, read_tokenizer

    return from_transformers(read_tokenizer(checkpoint.folder, trust_remote_code), chat_template)
