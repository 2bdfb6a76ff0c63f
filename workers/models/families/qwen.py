"""Qwen2 and Qwen2.5, Qwen3, and Qwen3's mixtures of experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from muster.workers.models.family import FULL, SLIDING, Family
from muster.workers.models.reading.gguf import OPTION_NAMES, Metadata
from muster.workers.models.reading.options import Count, Length, Natural, Options, Size, check_top_k
from muster.workers.models.reading.tensors import TensorReader
from muster.workers.models.spec import FeedForward, Linear, Moe

GGUF_EXPERT_OPTIONS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


class QwenOptions(Options, kw_only=True):
    max_position_embeddings: Length = 32_768
    sliding_window: Natural | None = 4096

    def __post_init__(self) -> None:
        if not self.use_sliding_window:
            self.sliding_window = None


class Qwen2Options(QwenOptions, kw_only=True):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.attention_bias = True  # of the queries, keys and values, whatever the config says


class Qwen3Options(QwenOptions, kw_only=True):
    head_dim: Count | None = 128


class Qwen3(Family[QwenOptions]):
    name = "qwen3"
    options_type: type[QwenOptions] = Qwen3Options
    has_qk_norm = True
    gguf_architecture = "qwen3"

    def default_layer_type(self, index: int) -> str:
        return SLIDING if self.options.sliding_window and index >= self.options.max_window_layers else FULL


class Qwen2(Qwen3):
    name = "qwen2"
    options_type = Qwen2Options
    has_qk_norm = False
    gguf_architecture = "qwen2"

    def attention_output(self, layer: TensorReader, inputs: int) -> Linear:
        return layer.linear("self_attn.o_proj", self.hidden, inputs, bias=False)


class Qwen3MoeOptions(QwenOptions, kw_only=True):
    intermediate_size: Size = 6144
    num_key_value_heads: Count | None = 4
    num_experts: Natural = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] = []  # noqa: RUF012 (msgspec copies it)

    only_values: ClassVar[Mapping[str, tuple[object, ...]]] = {**Options.only_values, "use_qk_norm": (True,)}
    synonyms: ClassVar[Mapping[str, str]] = {"num_local_experts": "num_experts"}

    def has_experts(self, index: int) -> bool:
        is_sparse = (index + 1) % self.decoder_sparse_step == 0 and index not in self.mlp_only_layers
        return is_sparse and self.num_experts > 0


def read_moe(options: Qwen3MoeOptions, layer: TensorReader) -> Moe:
    count, hidden = options.num_experts, options.hidden_size
    return Moe(
        layer.linear("mlp.gate", count, hidden),
        *layer.experts("mlp.experts", count, options.moe_intermediate_size, hidden),
        top_k=check_top_k(options.num_experts_per_tok, count),
        normalize=options.norm_topk_prob,
    )


class Qwen3Moe(Family[Qwen3MoeOptions]):
    name = "qwen3_moe"
    options_type = Qwen3MoeOptions
    has_qk_norm = True
    gguf_architecture = "qwen3moe"
    gguf_options = OPTION_NAMES | GGUF_EXPERT_OPTIONS

    @classmethod
    def config_from_gguf(cls, metadata: Metadata) -> dict[str, Any]:
        return super().config_from_gguf(metadata) | {"norm_topk_prob": metadata.get("norm_top_k_prob", True)}

    def default_layer_type(self, index: int) -> str:
        return SLIDING if self.options.sliding_window else FULL

    def ffn(self, layer: TensorReader) -> FeedForward:
        return read_moe(self.options, layer) if self.options.has_experts(layer.index) else super().ffn(layer)
