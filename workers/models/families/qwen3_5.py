"""Qwen3-Next and Qwen3.5 onwards: three gated delta net layers to each one of gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from muster.workers.models.families.qwen import GGUF_EXPERT_OPTIONS, Qwen3MoeOptions, read_moe
from muster.workers.models.family import FULL, Family
from muster.workers.models.reading.gguf import OPTION_NAMES, TENSOR_NAMES, Metadata
from muster.workers.models.reading.options import Count, Natural, Options, Size, unimplemented
from muster.workers.models.reading.tensors import TensorReader, split
from muster.workers.models.spec import Attention, FeedForward, GatedDeltaNet, Linear, Mixer, Norm

LINEAR = "linear_attention"


class HybridOptions(Qwen3MoeOptions, kw_only=True):
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 256
    partial_rotary_factor: float = 0.25
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Count = 4
    linear_num_key_heads: Count = 16
    linear_key_head_dim: Count = 128
    linear_num_value_heads: Count = 32
    linear_value_head_dim: Count = 128
    output_gate_type: Literal["silu", "swish", "sigmoid"] = "silu"
    num_experts: Natural = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: bool = True
    value_heads_are_tiled: bool = False  # of a GGUF file: they are ordered by their place within a key head's group

    only_values: ClassVar[Mapping[str, tuple[object, ...]]] = {**Options.only_values, "attn_output_gate": (True,)}


HybridOptionsT = TypeVar("HybridOptionsT", bound=HybridOptions)


class Hybrid(Family[HybridOptionsT]):
    layer_kinds: ClassVar[tuple[str, ...]] = (FULL, LINEAR)
    has_qk_norm = True
    norms_are_zero_centred = True
    has_partial_rope = True
    gguf_tiles_value_heads: ClassVar[bool] = True  # unless the file says otherwise
    gguf_options = (OPTION_NAMES | GGUF_EXPERT_OPTIONS) | {
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "full_attention_interval": "full_attention_interval",
        "norm_top_k_prob": "norm_topk_prob",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    gguf_names = TENSOR_NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }

    @classmethod
    def config_from_gguf(cls, metadata: Metadata) -> dict[str, Any]:
        config = super().config_from_gguf(metadata)
        metadata.ignore("rope.dimension_sections")  # for images
        if metadata.get("attention.recurrent_layers") is not None:
            recurrent = metadata.per_layer("attention.recurrent_layers")
            config["layer_types"] = [LINEAR if is_linear else FULL for is_linear in recurrent]
        elif isinstance(kv_heads := config.get("num_key_value_heads"), list):  # Ollama's way to say the same
            config["layer_types"] = [FULL if heads else LINEAR for heads in kv_heads[: metadata.layers]]
            config["num_key_value_heads"] = max(kv_heads)
        return config | {
            "linear_value_head_dim": metadata["ssm.inner_size"] // metadata["ssm.time_step_rank"],
            "value_heads_are_tiled": metadata.get("ssm.v_head_reordered", cls.gguf_tiles_value_heads),
        }

    def default_layer_type(self, index: int) -> str:
        return LINEAR if (index + 1) % self.options.full_attention_interval else FULL

    def rope_parameters(self, layer_type: str) -> dict[str, Any]:
        # Multimodal RoPE has three positions, which are equal for text.
        for_images = {"mrope_section": None, "mrope_interleaved": None}
        partial = {"partial_rotary_factor": self.options.partial_rotary_factor}
        return partial | super().rope_parameters(layer_type) | for_images

    def mixer(self, layer: TensorReader) -> Mixer:
        return self.delta_net(layer) if self.layer_types[layer.index] == LINEAR else self.attention(layer)

    def ffn(self, layer: TensorReader) -> FeedForward:
        if not self.options.has_experts(layer.index):
            return super().ffn(layer)
        gate = layer.squeezable("mlp.shared_expert_gate.weight", 1, self.hidden)
        shared = self.mlp(layer, "mlp.shared_expert", self.options.shared_expert_intermediate_size)
        return replace(read_moe(self.options, layer), shared=shared, shared_gate=Linear(gate))

    def qkv(self, layer: TensorReader, queries: int, keys: int) -> tuple[Linear, Linear | None, Linear | None]:
        return super().qkv(layer, 2 * queries, keys)  # each head's query, and then its gate

    def attention(self, layer: TensorReader) -> Attention:
        attention = super().attention(layer)
        rows = np.arange(attention.query.outputs).reshape(attention.heads, 2, attention.head_dim)
        query, gate = (attention.query.rows(rows[:, half].ravel()) for half in (0, 1))
        return replace(attention, query=query, output_gate=gate)

    def delta_net(self, layer: TensorReader) -> GatedDeltaNet:
        options = self.options
        key_heads, heads = options.linear_num_key_heads, options.linear_num_value_heads
        if heads % key_heads:
            raise unimplemented("linear_num_key_heads", key_heads, f"it must divide the {heads} value heads")
        keys, values = key_heads * options.linear_key_head_dim, heads * options.linear_value_head_dim
        rate = layer.tensor("linear_attn.A_log", heads)
        is_tiled = options.value_heads_are_tiled
        return GatedDeltaNet(
            *self._qkv_and_gate(layer, keys, values),
            *self._beta_and_alpha(layer, heads),
            conv=layer.conv("linear_attn.conv1d", 2 * keys + values, options.linear_conv_kernel_dim),
            alpha_bias=layer.tensor("linear_attn.dt_bias", heads),
            decay_rate=rate if layer.is_gguf else rate.map("-exp(x)", lambda logarithms: -np.exp(logarithms)),
            norm=Norm(layer.tensor("linear_attn.norm.weight", options.linear_value_head_dim), options.rms_norm_eps),
            output=layer.linear("linear_attn.out_proj", self.hidden, values),
            key_heads=key_heads,
            key_dim=options.linear_key_head_dim,
            value_heads=heads,
            value_dim=options.linear_value_head_dim,
            key_head_of=tuple(head % key_heads if is_tiled else head * key_heads // heads for head in range(heads)),
            gate_activation="sigmoid" if options.output_gate_type == "sigmoid" else "silu",
        )

    def _qkv_and_gate(self, layer: TensorReader, keys: int, values: int) -> tuple[Linear, Linear]:
        channels = 2 * keys + values
        if "linear_attn.in_proj_qkvz.weight" in layer:
            fused = layer.linear("linear_attn.in_proj_qkvz", channels + values, self.hidden)
            fused = self._ungrouped(fused, keys, keys, values, values)
        elif "attn_qkv_gate.weight" in layer:
            fused = layer.linear("attn_qkv_gate", channels + values, self.hidden)
        else:
            qkv = layer.linear("linear_attn.in_proj_qkv", channels, self.hidden)
            return qkv, layer.linear("linear_attn.in_proj_z", values, self.hidden)
        qkv, gate = split(fused, channels, values)
        return qkv, gate

    def _beta_and_alpha(self, layer: TensorReader, heads: int) -> tuple[Linear, Linear]:
        if "linear_attn.in_proj_ba.weight" in layer:
            fused = self._ungrouped(layer.linear("linear_attn.in_proj_ba", 2 * heads, self.hidden), heads, heads)
        elif "ssm_beta_alpha.weight" in layer:
            fused = layer.linear("ssm_beta_alpha", 2 * heads, self.hidden)
        else:
            beta = layer.linear("linear_attn.in_proj_b", heads, self.hidden)
            return beta, layer.linear("linear_attn.in_proj_a", heads, self.hidden)
        beta, alpha = split(fused, heads, heads)
        return beta, alpha

    def _ungrouped(self, fused: Linear, *sizes: int) -> Linear:
        """Qwen3-Next stores, for each key head in turn, its share of every part. This puts each part in one piece."""
        groups = self.options.linear_num_key_heads
        rows = np.arange(fused.outputs).reshape(groups, -1)
        parts = np.split(rows, np.cumsum(sizes)[:-1] // groups, axis=1)
        return fused.rows(np.concatenate([part.ravel() for part in parts]))


class Qwen3Next(Hybrid[HybridOptions]):
    name = "qwen3_next"
    options_type = HybridOptions
    gguf_architecture = "qwen3next"
    gguf_tiles_value_heads = False


class Qwen35Options(HybridOptions, kw_only=True):
    num_key_value_heads: Count | None = 4
    num_experts: Natural = 0


class Qwen35(Hybrid[Qwen35Options]):
    name = "qwen3_5_text"
    options_type = Qwen35Options
    gguf_architecture = "qwen35"


class Qwen35MoeOptions(HybridOptions, kw_only=True):
    num_experts: Natural = 256
    num_experts_per_tok: Count = 8


class Qwen35Moe(Hybrid[Qwen35MoeOptions]):
    name = "qwen3_5_moe_text"
    options_type = Qwen35MoeOptions
    gguf_architecture = "qwen35moe"
