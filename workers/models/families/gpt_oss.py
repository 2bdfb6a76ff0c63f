"""gpt-oss: attention sinks, a window in every other layer, and biased experts that are published in MXFP4."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from muster.workers.checkpoints.tensor import mxfp4
from muster.workers.models.family import FULL, SLIDING, Family
from muster.workers.models.reading.gguf import OPTION_NAMES, TENSOR_NAMES, Metadata
from muster.workers.models.reading.options import Count, Length, Natural, Options, Positive, check_top_k, unimplemented
from muster.workers.models.reading.tensors import TensorReader
from muster.workers.models.spec import Activation, Attention, Linear, Moe

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssOptions(Options, kw_only=True):
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Length = 131_072
    rms_norm_eps: float = 1e-5
    attention_bias: bool = True
    sliding_window: Natural | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: Positive = 7.0
    quantization_config: dict[str, Any] | None = None

    synonyms: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}
    no_effect: ClassVar[str] = "experts_per_token|initial_context_length"  # OpenAI's names, beside transformers'
    quantizations: ClassVar[tuple[str, ...]] = ("mxfp4",)


class GptOss(Family[GptOssOptions]):
    name = "gpt_oss"
    options_type = GptOssOptions
    default_rope_theta = 150_000.0
    gguf_architecture = "gpt-oss"
    gguf_options = OPTION_NAMES | {
        "attention.sliding_window": "sliding_window",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "intermediate_size",
    }
    gguf_names = TENSOR_NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": "ffn_interleaved_exps",
        "mlp.experts.down_proj": "ffn_down_exps",
    }

    @classmethod
    def config_from_gguf(cls, metadata: Metadata) -> dict[str, Any]:
        config = super().config_from_gguf(metadata)
        if config["rope_parameters"].get("rope_type") == "yarn":
            config["rope_parameters"].setdefault("truncate", False)  # older files do not say
        return config

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    def rope_parameters(self, layer_type: str) -> dict[str, Any]:
        is_given = self.options.rope_parameters or self.options.rope_scaling
        return ({} if is_given else _YARN) | super().rope_parameters(layer_type)

    def attention(self, layer: TensorReader) -> Attention:
        attention = super().attention(layer)
        return replace(attention, sinks=layer.tensor("self_attn.sinks", attention.heads))

    def ffn(self, layer: TensorReader) -> Moe:
        options, count, inner = self.options, self.options.num_local_experts, self.options.intermediate_size
        if layer.is_gguf and "mlp.experts.gate_up_proj.weight" not in layer:
            gate, up, down = layer.experts("mlp.experts", count, inner, self.hidden)
        else:
            both = self._projection(layer, "mlp.experts.gate_up_proj", 2 * inner, self.hidden)
            gate, up = both.rows(slice(0, None, 2)), both.rows(slice(1, None, 2))
            down = self._projection(layer, "mlp.experts.down_proj", self.hidden, inner)
        router = layer.linear("mlp.router", count, self.hidden, bias=True)
        activation = Activation("clamped_silu", options.swiglu_alpha, options.swiglu_limit)
        return Moe(router, gate, up, down, check_top_k(options.num_experts_per_tok, count), activation)

    def _projection(self, layer: TensorReader, name: str, outputs: int, inputs: int) -> Linear:
        count = self.options.num_local_experts
        if layer.is_gguf:
            return layer.linear(name, count, outputs, inputs, bias=True)
        bias = layer.tensor(f"{name}_bias", count, outputs)
        if name in layer or not (f"{name}_blocks" in layer or self.options.quantization_config):
            return Linear(layer.tensor(name, count, inputs, outputs).transpose(), bias)
        if inputs % 32:
            raise unimplemented("quantization_config", "mxfp4", f"rows of {inputs} are not whole blocks of 32")
        shape = count, outputs, inputs // 32
        blocks, scales = layer.raw(f"{name}_blocks", "U8", *shape, 16), layer.raw(f"{name}_scales", "U8", *shape)
        return Linear(mxfp4(blocks, scales), bias)
