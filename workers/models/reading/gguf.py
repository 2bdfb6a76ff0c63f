"""GGUF's metadata and tensor names, translated to transformers'. A family adds what is its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.common.errors import SetupError
from muster.workers.checkpoints.tensor import Tensor

# transformers' name of a module or tensor, within the model or within a layer: GGUF's.
TENSOR_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}

# GGUF's key, after the architecture's name: transformers' option.
OPTION_NAMES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
}

_ROPE_NAMES = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.attn_factor": "attn_factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_YARN_NAMES = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_mscale": "mscale",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}
# They say nothing of the arithmetic, or nothing that the tensors' shapes do not.
_NO_EFFECT = {"vocab_size", "attention.value_length", "rope.scaling.finetuned", "pooling_type"}


class Metadata:
    """The keys of one architecture, without its name. It notes which were read, so that the rest can be refused."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.architecture = str(metadata["general.architecture"])
        prefix = f"{self.architecture}."
        self._values = {key.removeprefix(prefix): _plain(metadata[key]) for key in metadata if key.startswith(prefix)}
        self._unread = set(self._values) - _NO_EFFECT
        self._tensors = tensors

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise SetupError(f"The GGUF file has no `{self.architecture}.{key}`. Convert or download the model again.")
        return self.get(key)

    def ignore(self, *keys: str) -> None:
        self._unread.difference_update(keys)

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The values of those keys that the file has, under the options' names."""
        return {option: self.get(key) for key, option in names.items() if key in self._values}

    @property
    def layers(self) -> int:
        """The number of layers, without those of multi-token prediction, which come last."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    def per_layer(self, key: str) -> list[Any]:
        """A value that is given once, or for each layer."""
        value = self[key]
        return value[: self.layers] if isinstance(value, list) else [value] * min(self.layers, 1 << 16)

    def common_options(self) -> dict[str, Any]:
        return {
            "vocab_size": self._tensors["token_embd.weight"].shape[0],
            "num_hidden_layers": self.layers,
            "tie_word_embeddings": "output.weight" not in self._tensors,
            "rope_parameters": self._rope_parameters(),
        }

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            if value := self._values[key]:
                raise SetupError(
                    f"The decoder does not implement `{self.architecture}.{key}` = {value!r:.200}. "
                    "Use --backend llama.cpp."
                )

    def _rope_parameters(self) -> dict[str, Any]:
        """Llama 3's scaling and LongRoPE are not here: the file has a tensor of factors for them."""
        parameters = self.renamed(_ROPE_NAMES)
        factor = self.get("rope.scaling.factor") or self.get("rope.scale_linear")
        kind = self.get("rope.scaling.type", "linear")
        if factor and kind not in ("none", "default", "longrope"):
            parameters |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            # The converter writes two options of different meanings under this key, and llama.cpp reads neither.
            self.ignore("rope.scaling.yarn_attn_factor")
            parameters |= {"mscale": 1.0} | self.renamed(_YARN_NAMES)
        return parameters


def unpermuted(heads: int, head_dim: int) -> NDArray[np.intp]:
    """The rows that undo the converter's order of Llama's queries and keys, which has each rotated pair adjacent."""
    return np.arange(heads * head_dim).reshape(heads, -1, 2).swapaxes(1, 2).ravel()


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else np.asarray(value).tolist()
