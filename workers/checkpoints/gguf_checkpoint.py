"""A model in GGUF, whose one file, or first part, holds the config and the tokenizer as well."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from muster.common.errors import SetupError
from muster.workers.checkpoints.checkpoint import Checkpoint, tensors_in
from muster.workers.checkpoints.files.gguf import FILE_TYPES, GgufHeader, LazyArray, parse_gguf
from muster.workers.checkpoints.files.gguf_vocabulary import Vocabulary
from muster.workers.checkpoints.files.ollama_layout import in_llama_cpps_layout, is_ollamas_own
from muster.workers.checkpoints.locations.folder import ModelFile
from muster.workers.checkpoints.locations.ollama import MODELFILE
from muster.workers.checkpoints.modelfile import Modelfile, read_modelfile
from muster.workers.checkpoints.tensor import Tensor
from muster.workers.checkpoints.weight_source import WeightSource

# generation_config.json's name for each sampling default, then GGUF's, then Ollama's.
_SAMPLING_NAMES = (
    ("temperature", "temp", "temperature"),
    ("top_k", "top_k", "top_k"),
    ("top_p", "top_p", "top_p"),
    ("min_p", "min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat", "repeat_penalty"),
)
_NOT_MODELS = {
    "mmproj": "a multimodal projector",
    "projector": "a multimodal projector",
    "clip": "a multimodal projector",
    "adapter": "a LoRA adapter in GGUF",
    "imatrix": "an importance matrix",
}


class GgufCheckpoint(Checkpoint):
    """A model in GGUF.

    Its files have the same names wherever they came from, so a cluster knows it by content alone.
    """

    format = "gguf"

    def __init__(
        self, name: str, path: Path, parts: Sequence[ModelFile], beside: Mapping[str, ModelFile] | None = None
    ) -> None:
        """Of the files `beside` the parts, it keeps those of a Modelfile."""
        count = len(parts)
        self._names = [f"model-{n + 1:05}-of-{count:05}.gguf" for n in range(count)] if count > 1 else ["model.gguf"]
        files = dict(zip(self._names, parts, strict=True))
        files |= {name: file for name, file in (beside or {}).items() if name in MODELFILE.values()}
        super().__init__(name, path, files)
        self.taken_file: str | None = None  # if its name left the choice among a folder's files to Muster

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._headers[0].metadata

    @property
    def is_ollamas_own(self) -> bool:
        """Whether it is in a layout of Ollama's, which llama.cpp does not read."""
        return is_ollamas_own(self._stored_headers[0])

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.name, self.metadata)

    @cached_property
    def modelfile(self) -> Modelfile:
        """It is empty unless the model is Ollama's."""
        return read_modelfile(self)

    @property
    def needs_built_in_template(self) -> bool:
        return bool(self.modelfile.chat_format) and not self.metadata.get("tokenizer.chat_template")

    @property
    def stops(self) -> list[str]:
        """Those of its Modelfile that suit the chat template in use."""
        if not self.needs_built_in_template:
            return self.modelfile.stops_under_jinja()
        ends = self.vocabulary.end_ids() if "tokenizer.ggml.tokens" in self.metadata else []
        return self.modelfile.stops_under_built_in([self.vocabulary.tokens[id] for id in ends])

    @property
    def config(self) -> dict[str, Any]:
        """Under the one key `gguf`, what a family needs to work out a config.json, as JSON values."""
        metadata = {key: value for key, value in self.metadata.items() if not key.startswith("tokenizer.")}
        tensors = {
            name: [info.format, list(info.shape)] for each in self._headers for name, info in each.tensors.items()
        }
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        vocab_size = len(tokens) if isinstance(tokens, LazyArray) else tensors.get("token_embd.weight", ["", [0]])[1][0]
        return {"gguf": {"metadata": metadata, "tensors": tensors, "vocab_size": vocab_size}} | dict(self.overrides)

    @property
    def generation_config(self) -> dict[str, Any]:
        modelfile = self.modelfile
        config: dict[str, Any] = {"modelfile_system": modelfile.system, "modelfile_stops": self.stops}
        for name, in_gguf, in_ollama in _SAMPLING_NAMES:
            value = modelfile.parameters.get(in_ollama, self.metadata.get(f"general.sampling.{in_gguf}"))
            # GGUF's floats have 32 bits, in which 0.6 is 0.6000000238.
            config[name] = round(value, 6) if isinstance(value, float) and math.isfinite(value) else value
        if "tokenizer.ggml.tokens" in self.metadata:
            config["eos_token_id"] = self.vocabulary.end_ids()
        return config

    def weight_names(self) -> list[str]:
        return self._names

    def weight_files(self) -> list[Path]:
        """Downloads the parts, if their headers are sound."""
        _ = self._headers
        return super().weight_files()

    def headers(self) -> WeightSource:
        tensors: dict[str, Tensor] = {}
        for name, header in zip(self._names, self._headers, strict=True):
            tensors |= tensors_in(self.files[name], header.tensors)
        return WeightSource("gguf", self.metadata, tensors)

    def _stated_quantization(self) -> str | None:
        return FILE_TYPES.get(number) if isinstance(number := self.metadata.get("general.file_type"), int) else None

    @cached_property
    def _headers(self) -> list[GgufHeader]:
        return [in_llama_cpps_layout(self._stored_headers[0]), *self._stored_headers[1:]]

    @cached_property
    def _stored_headers(self) -> list[GgufHeader]:
        headers = [self.files[name].header(parse_gguf) for name in self._names]
        first, count = headers[0].metadata, len(headers)
        for key in ("general.type", "general.architecture"):
            if kind := _NOT_MODELS.get(str(first.get(key))):
                raise SetupError(f"{self.name} is {kind}, not a model. Give the model's own GGUF file.")
        for number, header in enumerate(headers):
            stated = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
            if stated != (number, count):
                raise SetupError(
                    f"{self.files[self._names[number]].path} is a part of a split GGUF, and not the part that its name "
                    "says. Give all the parts their own names, NAME-00001-of-0000N.gguf and so on."
                )
        tensors = len({name for header in headers for name in header.tensors})
        if count > 1 and first.get("split.tensors.count", tensors) != tensors:
            raise SetupError(f"The parts of {self.name} do not belong together. Download them all again.")
        if not isinstance(first.get("general.architecture"), str):
            raise SetupError(f"{self.name} names no architecture, so it is not a model. Give a model's GGUF file.")
        return headers
