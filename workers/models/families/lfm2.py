"""LFM2 and LFM2.5, dense and with experts: short convolutions in place of most attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from muster.workers.checkpoints.tensor import from_array
from muster.workers.models.families.qwen import GGUF_EXPERT_OPTIONS
from muster.workers.models.family import FULL, Family
from muster.workers.models.reading.gguf import OPTION_NAMES, TENSOR_NAMES, Metadata
from muster.workers.models.reading.options import Count, Length, Natural, Options, Size, check_top_k, unimplemented
from muster.workers.models.reading.tensors import TensorReader
from muster.workers.models.spec import Block, FeedForward, Layer, Linear, Mixer, Mlp, Moe, Norm, ShortConv

_CONV = "conv"
_GGUF_SIGMOID = 2


class Lfm2Options(Options, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 128_000
    rms_norm_eps: float = 1e-5
    tie_word_embeddings: bool = True
    full_attn_idxs: list[int] | None = None
    conv_L_cache: Count = 3  # noqa: N815 (the config's name)
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Size = 256
    # Of lfm2_moe.
    num_dense_layers: Natural = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0

    only_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **Options.only_values,
        "block_use_swiglu": (True,),
        "use_pos_enc": (True,),
    }
    synonyms: ClassVar[Mapping[str, str]] = {
        "norm_eps": "rms_norm_eps",
        "block_ff_dim": "intermediate_size",
        "tie_embedding": "tie_word_embeddings",
    }
    no_effect: ClassVar[str] = r".*_init(_scale)?|(block|conv)_dim(_out)?|block_norm_eps|num_heads|theta"


class Lfm2(Family[Lfm2Options]):
    name = "lfm2"
    options_type = Lfm2Options
    layer_kinds = (FULL, _CONV)
    default_rope_theta = 1e6
    gguf_architecture = "lfm2"
    gguf_options = OPTION_NAMES | {"shortconv.l_cache": "conv_L_cache"}
    gguf_names = TENSOR_NAMES | {
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "conv.conv": "shortconv.conv",
        "conv.in_proj": "shortconv.in_proj",
        "conv.out_proj": "shortconv.out_proj",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
    }

    @classmethod
    def config_from_gguf(cls, metadata: Metadata) -> dict[str, Any]:
        kv_heads = metadata.per_layer("attention.head_count_kv")
        return super().config_from_gguf(metadata) | {
            "num_key_value_heads": max(kv_heads) or None,
            "layer_types": [FULL if heads else _CONV for heads in kv_heads],
            "block_auto_adjust_ff_dim": False,
        }

    def default_layer_type(self, index: int) -> str:
        listed = self.options.full_attn_idxs
        return FULL if listed is None or index in listed else _CONV

    def final_norm(self) -> Norm:
        return self.norm(self.tensors, "embedding_norm")

    def layer(self, layer: TensorReader) -> Layer:
        mixer = Block(self.norm(layer, "operator_norm"), self.mixer(layer))
        return Layer(layer.index, mixer, Block(self.norm(layer, "ffn_norm"), self.ffn(layer)))

    def mixer(self, layer: TensorReader) -> Mixer:
        if self.layer_types[layer.index] == FULL:
            return self.attention(layer)
        hidden, bias = self.hidden, self.options.conv_bias
        return ShortConv(
            input=layer.linear("conv.in_proj", 3 * hidden, hidden, bias=bias),
            conv=layer.conv("conv.conv", hidden, self.options.conv_L_cache),
            conv_bias=layer.tensor("conv.conv.bias", hidden) if bias else None,
            output=layer.linear("conv.out_proj", hidden, hidden, bias=bias),
        )

    def qk_norms(self, layer: TensorReader, head_dim: int) -> tuple[Norm, Norm]:
        return self.norm(layer, "self_attn.q_layernorm", head_dim), self.norm(layer, "self_attn.k_layernorm", head_dim)

    def attention_output(self, layer: TensorReader, inputs: int) -> Linear:
        return layer.linear("self_attn.out_proj", self.hidden, inputs)

    def ffn(self, layer: TensorReader) -> FeedForward:
        options, inner = self.options, self.options.intermediate_size
        if options.block_auto_adjust_ff_dim:
            inner = int(2 * inner / 3)
            if options.block_ffn_dim_multiplier is not None:
                inner = int(options.block_ffn_dim_multiplier * inner)
                inner += -inner % options.block_multiple_of
        return self.mlp(layer, "feed_forward", inner)

    def mlp(self, layer: TensorReader, name: str, inner: int) -> Mlp:
        gate, up = (layer.linear(f"{name}.{part}", inner, self.hidden) for part in ("w1", "w3"))
        return Mlp(gate, up, layer.linear(f"{name}.w2", self.hidden, inner))


class Lfm2Moe(Lfm2):
    name = "lfm2_moe"
    gguf_architecture = "lfm2moe"
    gguf_options = (Lfm2.gguf_options | GGUF_EXPERT_OPTIONS) | {
        "leading_dense_block_count": "num_dense_layers",
        "expert_weights_scale": "routed_scaling_factor",
    }

    @classmethod
    def config_from_gguf(cls, metadata: Metadata) -> dict[str, Any]:
        if (function := metadata.get("expert_gating_func", _GGUF_SIGMOID)) != _GGUF_SIGMOID:
            raise unimplemented("expert_gating_func", function, "LFM2 routes by a sigmoid")
        return {"num_dense_layers": 0} | super().config_from_gguf(metadata)

    def ffn(self, layer: TensorReader) -> FeedForward:
        options, count = self.options, self.options.num_experts
        if layer.index < options.num_dense_layers:
            return self.mlp(layer, "feed_forward", options.intermediate_size)
        scale = options.routed_scaling_factor
        return Moe(
            layer.linear("feed_forward.gate", count, self.hidden),
            *layer.experts("feed_forward.experts", count, options.moe_intermediate_size, self.hidden),
            top_k=check_top_k(options.num_experts_per_tok, count),
            scoring="sigmoid",
            normalize=options.norm_topk_prob,
            normalize_epsilon=1e-6,
            selection_bias=layer.tensor("feed_forward.expert_bias", count) if options.use_expert_bias else None,
            expert_scales=None if scale == 1 else from_array(np.full(count, scale)),
        )
