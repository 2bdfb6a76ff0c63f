"""The decoder of Llama, Mistral, Qwen2 and Qwen3, written once against a device's coarse operations."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from workers.models.config import DecoderConfig
from workers.models.weights import Weights

Hidden = TypeVar("Hidden")  # the device's [tokens, hidden size] tensor
Step = TypeVar(
    "Step", contravariant=True
)  # the device's description of one batch: tokens, positions, places in the cache


class Linear(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None


class AttentionWeights(NamedTuple):
    norm: torch.Tensor
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    head_norms: tuple[torch.Tensor, torch.Tensor] | None  # of each query head, and of each key head


class MlpWeights(NamedTuple):
    norm: torch.Tensor
    gate: Linear
    up: Linear
    down: Linear


class Device(Protocol[Hidden, Step]):
    """Takes weights, stores them as it likes, and returns the operation that uses them."""

    def embedding(self, table: torch.Tensor) -> Callable[[Step], Hidden]: ...

    def attention(self, layer: int, weights: AttentionWeights) -> Callable[[Hidden, Step], Hidden]:
        """hidden + attention(norm(hidden)), writing this step's keys and values to the cache."""

    def mlp(self, weights: MlpWeights) -> Callable[[Hidden], Hidden]:
        """hidden + mlp(norm(hidden))."""

    def head(self, norm: torch.Tensor, table: torch.Tensor | None) -> Callable[[Hidden, Step], Hidden]:
        """Logits for the tokens that the step samples from. Without a table it uses the embedding's."""


class Decoder(Generic[Hidden, Step]):
    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        device: Device[Hidden, Step],
        on_layer_loaded: Callable[[], object] = lambda: None,
    ) -> None:
        self._embed = device.embedding(_read_table(config, weights, EMBEDDING))
        self._layers = []
        for layer in range(config.layers):
            attention = device.attention(layer, _read_attention(config, weights, f"model.layers.{layer}"))
            self._layers.append((attention, device.mlp(_read_mlp(config, weights, f"model.layers.{layer}"))))
            on_layer_loaded()
        norm = weights.read("model.norm.weight", config.hidden_size)
        self._head = device.head(norm, _read_untied_head(config, weights))
        weights.refuse_unread()

    def logits(self, step: Step) -> Hidden:
        hidden = self._embed(step)
        for attention, mlp in self._layers:
            hidden = mlp(attention(hidden, step))
        return self._head(hidden, step)


EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


def _read_table(config: DecoderConfig, weights: Weights, name: str) -> torch.Tensor:
    return weights.read(name, config.vocab_size, config.hidden_size)


def _read_untied_head(config: DecoderConfig, weights: Weights) -> torch.Tensor | None:
    if config.tied_head and _HEAD not in weights:
        return None
    head = _read_table(config, weights, _HEAD)
    # Some tied checkpoints store the table twice; some fine-tunes untie it and leave the config as it was.
    return None if config.tied_head and head.equal(_read_table(config, weights, EMBEDDING)) else head


def _read_linear(weights: Weights, name: str, outputs: int, inputs: int, has_bias: bool) -> Linear:
    bias = weights.read(f"{name}.bias", outputs) if has_bias else None
    return Linear(weights.read(f"{name}.weight", outputs, inputs), bias)


def _read_attention(config: DecoderConfig, weights: Weights, layer: str) -> AttentionWeights:
    hidden, size, name = config.hidden_size, config.head_size, f"{layer}.self_attn"
    head_norms = None
    if config.qk_norm:
        head_norms = weights.read(f"{name}.q_norm.weight", size), weights.read(f"{name}.k_norm.weight", size)
    return AttentionWeights(
        norm=weights.read(f"{layer}.input_layernorm.weight", hidden),
        query=_read_linear(weights, f"{name}.q_proj", config.heads * size, hidden, config.qkv_bias),
        key=_read_linear(weights, f"{name}.k_proj", config.kv_heads * size, hidden, config.qkv_bias),
        value=_read_linear(weights, f"{name}.v_proj", config.kv_heads * size, hidden, config.qkv_bias),
        output=_read_linear(weights, f"{name}.o_proj", hidden, config.heads * size, config.output_bias),
        head_norms=head_norms,
    )


def _read_mlp(config: DecoderConfig, weights: Weights, layer: str) -> MlpWeights:
    hidden, inner = config.hidden_size, config.mlp_size
    return MlpWeights(
        norm=weights.read(f"{layer}.post_attention_layernorm.weight", hidden),
        gate=_read_linear(weights, f"{layer}.mlp.gate_proj", inner, hidden, config.mlp_bias),
        up=_read_linear(weights, f"{layer}.mlp.up_proj", inner, hidden, config.mlp_bias),
        down=_read_linear(weights, f"{layer}.mlp.down_proj", hidden, inner, config.mlp_bias),
    )
