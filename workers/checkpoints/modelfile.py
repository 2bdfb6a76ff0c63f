"""What an Ollama model's Modelfile adds to its GGUF file."""

from collections.abc import Collection
from typing import Any, NamedTuple

from muster.common.errors import SetupError
from muster.workers.checkpoints.checkpoint import Checkpoint
from muster.workers.checkpoints.locations.ollama import MODELFILE

# Ollama writes a chat with code that a RENDERER names, or with a Go TEMPLATE. These give the format's name in Muster.
_RENDERERS = {
    "gemma4": "gemma4",
    "gemma4-small": "gemma4",
    "gemma4-large": "gemma4",
    "lfm2": "lfm2",
    "lfm2-thinking": "lfm2",
    "qwen3-coder": "qwen3_coder",
    "qwen3.5": "qwen3_5",
}
_SIGNS_IN_TEMPLATES = {
    "<start_of_turn>model\n": "gemma3",
    "<|start|>assistant": "gpt_oss",
    "[CALL_ID]": "mistral_call_id",
    "[ARGS]": "mistral",
    "[SYSTEM_PROMPT]": "mistral_list",
    "<|start_header_id|>assistant<|end_header_id|>\n": "llama3",
    "<|im_start|>assistant\n": "chatml",
}
# What the built-in formats write in the middle of a reply. No stop string may be part of these.
_WITHIN_REPLIES = (
    "<|end|><|start|>assistant<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>commentary<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
    *("<|constrain|>", "<|python_tag|>", "<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>"),
)


class Modelfile(NamedTuple):
    parameters: dict[str, Any]
    system: str
    template: str
    renderer: str

    @property
    def chat_format(self) -> str | None:
        """The name of Muster's built-in template for the model's chats, if there is one."""
        if self.renderer:
            return _RENDERERS.get(self.renderer)
        return next((name for sign, name in _SIGNS_IN_TEMPLATES.items() if sign in self.template), None)

    def stops_under_jinja(self) -> list[str]:
        """Without those that are part of the Go template. Under the file's own, a reply may well begin with them."""
        return [stop for stop in self._stops if stop not in self.template]

    def stops_under_built_in(self, end_tokens: Collection[str]) -> list[str]:
        """An old file may not know the end of a turn as a token, and then only these end a reply."""
        others = (stop for stop in self._stops if stop not in end_tokens)
        return [stop for stop in others if not any(stop in markup for markup in _WITHIN_REPLIES)]

    @property
    def _stops(self) -> list[str]:
        listed = self.parameters.get("stop")
        listed = listed if isinstance(listed, list) else [listed]
        return [stop for stop in listed if isinstance(stop, str)]


def read_modelfile(checkpoint: Checkpoint) -> Modelfile:
    def text(kind: str) -> str:
        if MODELFILE[kind] not in checkpoint:
            return ""
        try:
            return checkpoint.file(MODELFILE[kind]).read_bytes().decode(errors="replace")
        except OSError as error:
            raise SetupError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None

    renderer = str(checkpoint.options(MODELFILE["config"]).get("renderer") or "")
    return Modelfile(checkpoint.options(MODELFILE["params"]), text("system"), text("template"), renderer)
