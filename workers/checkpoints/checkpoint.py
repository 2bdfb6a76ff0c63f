"""A model's files, wherever they lie. Weights are downloaded only when asked for, once the model is known to fit."""

import fnmatch
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal

from muster.common.errors import SetupError
from muster.common.printable import printable
from muster.common.protocol.status import ModelInfo
from muster.workers.checkpoints.files.header import TensorInfo, file_version
from muster.workers.checkpoints.files.safetensors import parse_safetensors
from muster.workers.checkpoints.locations.folder import ModelFile
from muster.workers.checkpoints.tensor import StoredTensor, Tensor
from muster.workers.checkpoints.weight_source import WeightSource

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class Checkpoint:
    """A Hugging Face model in safetensors. `path` is a local path that opens it again, once it has been fetched."""

    format: ClassVar[Literal["safetensors", "gguf"]] = "safetensors"

    def __init__(self, name: str, path: Path, files: Mapping[str, ModelFile]) -> None:
        self.name = name
        self.path = path
        self.files = files
        self.overrides: Mapping[str, Any] = {}  # of `config`

    @property
    def folder(self) -> Path:
        """The folder for a library to load. It holds the small files, and the weights once `weight_files` has run."""
        return self.path

    @property
    def config(self) -> dict[str, Any]:
        return self._overridden(self._read_object("config.json"))

    @property
    def generation_config(self) -> dict[str, Any]:
        return self.options("generation_config.json")

    @property
    def takes_images(self) -> bool:
        """Whether it has a vision model, and the processor that makes its input."""
        return any(name in self for name in _PROCESSOR_FILES) and "vision_config" in self.config

    def __contains__(self, file: str) -> bool:
        return file in self.files

    def options(self, file: str) -> dict[str, Any]:
        """The content of a JSON file that a model need not have."""
        return self._read_object(file) if file in self else {}

    def file(self, name: str) -> Path:
        if name not in self:
            raise lacking(self.name, name, list(self.files))
        return self.files[name].fetch()

    def read_json(self, name: str) -> Any:
        path = self.file(name)
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise SetupError(f"Cannot read {path}: {error}. Correct it, or download the model again.") from None

    def fetch_code(self) -> None:
        for name in self.files:
            if name.endswith(".py") and "/" not in name:
                self.file(name)

    def weight_names(self) -> list[str]:
        if _WEIGHTS in self:
            return [_WEIGHTS]
        if _WEIGHTS_INDEX not in self:
            raise lacking(self.name, _WEIGHTS, list(self.files))
        shards = self._read_object(_WEIGHTS_INDEX).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise SetupError(f"The {_WEIGHTS_INDEX} of {self.name} has no `weight_map`. Download the model again.")
        names = sorted(set(map(str, shards.values())))
        if missing := [name for name in names if name not in self]:
            # Many of mlx-lm's checkpoints have the index of the model that they were made from.
            if "quantization" in self.config and (loose := fnmatch.filter(self.files, "model*.safetensors")):
                return sorted(loose)
            raise SetupError(f"{self.name} lacks the shard {printable(missing[0])}. Download the model again.")
        if not all(name.endswith(".safetensors") for name in names):
            raise lacking(self.name, _WEIGHTS, names)
        return names

    def weight_files(self) -> list[Path]:
        """Downloads them."""
        return list(map(self.file, self.weight_names()))

    def loose_weight_files(self) -> list[Path]:
        """The weight files as mlx-lm finds them, whatever the index says."""
        return list(map(self.file, fnmatch.filter(self.files, "model*.safetensors"))) or self.weight_files()

    def weight_source(self) -> WeightSource:
        """Downloads the weights."""
        for name in self.weight_names():
            self.file(name)
        return self.headers()

    def headers(self) -> WeightSource:
        """The tensors without a download: those that are not here have their sizes, and cannot be read."""
        tensors: dict[str, Tensor] = {}
        for file in map(self.files.__getitem__, self.weight_names()):
            tensors |= tensors_in(file, file.header(parse_safetensors).tensors)
        return WeightSource("safetensors", self.config, tensors)

    def info(self) -> ModelInfo:
        weights, formats = self.headers(), Counter[str]()
        for tensor in weights.tensors.values():
            formats[tensor.format] += tensor.size
        return ModelInfo(
            family=printable(weights.architecture)[:80],
            format=self.format,
            quantization=self._stated_quantization() or max(formats, key=formats.__getitem__, default=""),
            parameters=formats.total(),
            size=sum(self.files[name].size() for name in self.weight_names()),
        )

    def _overridden(self, config: dict[str, Any]) -> dict[str, Any]:
        """An override of `text_config` changes only the options that it names."""
        own, given = config.get("text_config"), self.overrides.get("text_config")
        merged = {"text_config": own | given} if isinstance(own, dict) and isinstance(given, dict) else {}
        return config | dict(self.overrides) | merged

    def _stated_quantization(self) -> str | None:
        stated = self.config.get("quantization_config")
        return printable(str(stated.get("quant_method", ""))).upper()[:40] if isinstance(stated, dict) else None

    def _read_object(self, name: str) -> dict[str, Any]:
        if not isinstance(content := self.read_json(name), dict):
            raise SetupError(f"{self.files[name].path} is not a JSON object. Correct it, or download the model again.")
        return content


def tensors_in(file: ModelFile, infos: Mapping[str, TensorInfo]) -> dict[str, Tensor]:
    version = file_version(file.path) if file.is_here() else ""
    stored = {
        name: StoredTensor(info.format, info.shape, file.path, info.offset, version) for name, info in infos.items()
    }
    for tensor in stored.values():
        tensor.is_readable = bool(version) and file.holds(tensor.extent.offset, tensor.extent.length)
    return dict(stored)


def needs_trust(what: str) -> SetupError:
    return SetupError(
        f"{what} needs its own Python code, which could do anything on this machine. "
        "Read that code, and pass --trust-remote-code if you trust it."
    )


def lacking(model: str, missing: str, files: list[str]) -> SetupError:
    if missing.endswith(_WEIGHTS) and {PurePosixPath(name).suffix for name in files} & {".bin", ".pt", ".pth"}:
        return SetupError(
            f"{model} has only pickled weights, which can run code when loaded. Use a copy of the model in safetensors."
        )
    return SetupError(f"{model} has no {missing}. Give a Hugging Face model's name, or a folder that holds one.")
