"""A model's files, wherever they lie."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from common.errors import SetupError

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"

GGUF_ADVICE = (
    "Muster reads Hugging Face checkpoints in safetensors. Give the original model's name instead, "
    "such as HuggingFaceTB/SmolLM2-360M-Instruct."
)


class Checkpoint:
    """`folder` holds the small files. Weights are fetched only when asked for, once the model is known to fit."""

    def __init__(self, name: str, folder: Path, files: list[str], fetch: Callable[[str], Path]) -> None:
        self.name = name
        self.folder = folder
        self.overrides: Mapping[str, Any] = {}
        self._files = files
        self._fetch = fetch

    @property
    def config(self) -> dict[str, Any]:
        if "config.json" not in self._files:
            raise lacking(self.name, "config.json", self._files)
        return self._read_json("config.json") | dict(self.overrides)

    @property
    def generation_config(self) -> dict[str, Any]:
        return self._read_json("generation_config.json") if "generation_config.json" in self._files else {}

    def weight_files(self) -> list[Path]:
        if _WEIGHTS in self._files:
            return [self._fetch(_WEIGHTS)]
        if _WEIGHTS_INDEX not in self._files:
            raise lacking(self.name, _WEIGHTS, self._files)
        shards = self._read_json(_WEIGHTS_INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise SetupError(f"{self.folder / _WEIGHTS_INDEX} has no `weight_map`. Download the model again.")
        names = sorted(set(map(str, shards.values())))
        if missing := [name for name in names if name not in self._files]:
            raise SetupError(f"{self.name} lacks the shard {missing[0]}. Download the model again.")
        return [self._fetch(name) for name in names]

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {path}: {error}. Correct it, or download the model again.") from None
        if not isinstance(content, dict):
            raise SetupError(f"{path} is not a JSON object. Correct it, or download the model again.")
        return content


def lacking(model: str, missing: str, files: list[str]) -> SetupError:
    suffixes = {PurePosixPath(name).suffix for name in files}
    if ".gguf" in suffixes:
        return SetupError(f"{model} holds GGUF files. {GGUF_ADVICE}")
    if missing == _WEIGHTS and suffixes & {".bin", ".pt", ".pth"}:
        return SetupError(
            f"{model} has only pickled weights, which can run code when loaded. Use a copy of the model in safetensors."
        )
    return SetupError(f"{model} has no {missing}. Give a Hugging Face model's name, or a folder that holds one.")
