"""A checkpoint's tensors by transformers' names, whatever its files call them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from muster.common.errors import SetupError
from muster.workers.checkpoints.tensor import Tensor, mxfp4_from_pairs, placeholder, stack
from muster.workers.checkpoints.weight_source import WeightSource
from muster.workers.models.reading.fp8 import from_fp8
from muster.workers.models.spec import Linear

# Where the text model lies: by itself, or within a vision model as transformers 5 or 4 saved it.
_ROOTS = ("model.", "model.language_model.", "language_model.model.")
_NOT_OF_THE_TEXT_MODEL = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|embed_vision|multi_modal_projector|audio_tower|embed_audio|mtp)\."
    r"|(v|a|mm)\."  # in Ollama's GGUF files
    r"|.*rotary_emb\.inv_freq$"  # older checkpoints store it, though it follows from the config
)


@dataclass(frozen=True)
class TensorReader:
    """Reads the names within the text model, or within one layer. Without a source it gives bfloat16 placeholders."""

    source: WeightSource | None
    gguf_names: Mapping[str, str]
    index: int = -1  # of the layer

    @property
    def is_gguf(self) -> bool:
        return self.source is not None and self.source.kind == "gguf"

    def layer(self, index: int) -> Self:
        return replace(self, index=index)

    def __contains__(self, name: str) -> bool:
        return self.source is not None and self._stored_name(name) in self.source

    def tensor(self, name: str, *shape: int) -> Tensor:
        if self.source is None:
            return placeholder("BF16", shape)
        if f"{name}_scale_inv" in self and shape:
            self.ignore(f"{name.removesuffix('.weight')}.activation_scale")  # activations are not quantised here
            return from_fp8(self.raw(name, "F8_E4M3", *shape), self.tensor(f"{name}_scale_inv"), name)
        stored = self._stored_name(name)
        if stored in self.source and self.source.tensors[stored].format == "MXFP4_PAIRS" and shape:
            return mxfp4_from_pairs(self.raw(name, "MXFP4_PAIRS", *shape))
        return self.source.tensor(stored, *shape)

    def raw(self, name: str, format: str, *shape: int) -> Tensor:
        """A tensor in a format that kernels do not compute with, such as packed bytes."""
        if self.source is None:
            return placeholder(format, shape)
        stored = self._stored_name(name)
        tensor = self.source.tensors.get(stored)
        if tensor is None or (tensor.format, tensor.shape) != (format, shape):
            raise SetupError(
                f"The tensor `{stored}` should be {format} of shape {list(shape)}, and is {tensor or 'missing'}. "
                "Use a complete checkpoint, with the config.json that belongs to it."
            )
        self.source.ignore([stored])
        return tensor

    def linear(self, name: str, *shape: int, bias: bool | None = None) -> Linear:
        """`bias` is the config's word on a bias that may be there. GGUF has no such option, so its tensors tell."""
        has_bias = f"{name}.bias" in self if self.is_gguf and bias is not None else bias
        weight = self.tensor(f"{name}.weight", *shape)
        return Linear(weight, self.tensor(f"{name}.bias", *shape[:-1]) if has_bias else None)

    def squeezable(self, name: str, *shape: int) -> Tensor:
        """A tensor that GGUF may hold without its axes of length one."""
        squeezed = tuple(size for size in shape if size > 1)
        is_squeezed = name in self and self.tensor(name).shape == squeezed
        return self.tensor(name, *(squeezed if is_squeezed else shape)).reshape(*shape)

    def conv(self, name: str, channels: int, width: int) -> Tensor:
        """The [channels, width] weights of a depthwise convolution."""
        return self.squeezable(f"{name}.weight", channels, 1, width).reshape(channels, width)

    def experts(self, name: str, count: int, inner: int, hidden: int) -> tuple[Linear, Linear, Linear]:
        """The gate, up and down projections of all experts, from whichever layout the checkpoint has."""
        opening, closing = (inner, hidden), (hidden, inner)
        if self.is_gguf:
            down = self.linear("ffn_down_exps", count, *closing, bias=False)
            if "ffn_gate_up_exps.weight" in self:
                gate, up = split(self.linear("ffn_gate_up_exps", count, 2 * inner, hidden), inner, inner)
            else:
                gate, up = (self.linear(f"ffn_{part}_exps", count, *opening, bias=False) for part in ("gate", "up"))
            return gate, up, down
        for parts in (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")):
            if f"{name}.0.{parts[0]}.weight" in self:
                gate, up, down = (
                    Linear(stack([self.tensor(f"{name}.{expert}.{part}.weight", *shape) for expert in range(count)]))
                    for part, shape in zip(parts, (opening, opening, closing), strict=True)
                )
                return gate, up, down
        gate, up = split(Linear(self.tensor(f"{name}.gate_up_proj", count, 2 * inner, hidden)), inner, inner)
        return gate, up, Linear(self.tensor(f"{name}.down_proj", count, *closing))

    def ignore(self, *names: str) -> None:
        """Marks tensors that a checkpoint may have, and that the model does not use."""
        if self.source is not None:
            self.source.ignore(map(self._stored_name, names))

    def refuse_unread(self, prediction_layers: range) -> None:
        """`prediction_layers` are those that GGUF appends for multi-token prediction."""
        if self.source is not None:
            appended = tuple(f"blk.{index}." for index in prediction_layers)
            names = self.source.tensors
            self.source.ignore(
                name for name in names if _NOT_OF_THE_TEXT_MODEL.match(name) or name.startswith(appended)
            )
            self.source.refuse_unused()

    def _stored_name(self, name: str) -> str:
        assert self.source is not None
        if self.is_gguf:
            module, _, kind = name.rpartition(".")
            known = self.gguf_names.get(name) or (module in self.gguf_names and f"{self.gguf_names[module]}.{kind}")
            return f"{f'blk.{self.index}.' if self.index >= 0 else ''}{known or name}"
        root = next((root for root in _ROOTS if f"{root}embed_tokens.weight" in self.source), _ROOTS[0])
        if name.startswith("lm_head."):
            return f"language_model.{name}" if root.startswith("language_model.") else name
        return f"{root}{f'layers.{self.index}.' if self.index >= 0 else ''}{name}"


def split(fused: Linear, *sizes: int) -> list[Linear]:
    """The projections whose outputs lie one after another in a fused one."""
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return [fused.rows(slice(start, start + size)) for start, size in zip(starts, sizes, strict=True)]
