"""Chat templates for Ollama's models, many of whose GGUF files have none. They write text only.

scripts/bench/ollama_prompts.py compares them with Ollama's prompts and with the makers' templates.
"""

import logging
from pathlib import Path

from muster.common.errors import excerpt
from muster.workers.checkpoints.gguf_checkpoint import GgufCheckpoint

logger = logging.getLogger(__name__)

_REMEDY = "give the original model's Hugging Face name with --tokenizer-path, or a Jinja file with --chat-template"


def templates_for_ollama(checkpoint: GgufCheckpoint) -> dict[str, str]:
    """For a file without a Jinja template: the one that stands in for its Modelfile's, if any does."""
    modelfile = checkpoint.modelfile
    if name := modelfile.chat_format:
        logger.info(
            "%s has no Jinja chat template, so Muster's `%s` is used. For another, %s.", checkpoint.name, name, _REMEDY
        )
        # Gemma 4 E2B and E4B alone have per-layer embeddings.
        is_small = name == "gemma4" and checkpoint.metadata.get("gemma4.embedding_length_per_layer_input")
        return {"default": built_in_template("gemma4_small" if is_small else name)}
    if modelfile.renderer or modelfile.template.strip() not in ("", "{{ .Prompt }}"):
        own = f"the renderer {excerpt(modelfile.renderer)}" if modelfile.renderer else "a Go template"
        logger.warning(
            "%s cannot chat: it has only %s, which Muster cannot run. To chat, %s.", checkpoint.name, own, _REMEDY
        )
    return {}


def built_in_template(name: str) -> str:
    file, switch = {
        "gemma4_small": ("gemma4", "{% set is_small = true %}"),
        "mistral_call_id": ("mistral", "{% set calls = 'with_id' %}"),
        "mistral_list": ("mistral", "{% set calls = 'list' %}"),
        "qwen3_5": ("qwen_xml", "{% set thinks = true %}"),
        "qwen3_coder": ("qwen_xml", ""),
    }.get(name, (name, ""))
    return switch + Path(__file__).with_name(f"{file}.jinja").read_text(encoding="utf-8")
