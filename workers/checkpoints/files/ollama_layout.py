"""The header of a GGUF file that Ollama's converter wrote, as llama.cpp's would have it.

Ollama names some keys and tensors otherwise, leaves out what its engine knows of each architecture, and keeps the
vision model in the same file. A file of llama.cpp's means the same afterwards.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from muster.workers.checkpoints.files.gguf import GgufHeader, LazyArray
from muster.workers.checkpoints.files.header import TensorInfo

Options = dict[str, Any]  # an architecture's keys, without its name
Tensors = Mapping[str, TensorInfo]

_ARCHITECTURES = {"gptoss": "gpt-oss"}
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale": "rope.scaling.yarn_mscale",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_FOR_IMAGES_AND_SOUND = re.compile(
    r"(vision|audio|mm)\..*|(image|vision)_\w*token_(id|index)|spatial_merge_size|(rope\.)?mrope_\w+"
)
# It writes a zero for an option that the config lacks.
_NEVER_ZERO = re.compile(
    r"feed_forward_length|attention\.(key|value)_length|rope\.freq_base"
    r"|rope\.scaling\.(type|factor|original_context_length|beta_fast|beta_slow)"
)

# By architecture: the part of a tensor's name after `blk.N.`, and llama.cpp's.
_DELTA_NET = {"ssm_dt": "ssm_dt.bias"}
_LFM2 = {"output_norm.weight": "token_embd_norm.weight"}
_TENSORS = {
    "gemma4": {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    "gptoss": {
        "attn_sinks": "attn_sinks.weight",
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "ffn_norm.weight": "post_attention_norm.weight",
        # In the first files, whose rows are those of the gate and of the up projection in turn. llama.cpp has no such.
        "ffn_gate_up_exps.weight": "ffn_interleaved_exps.weight",
        "ffn_gate_up_exps.bias": "ffn_interleaved_exps.bias",
    },
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "qwen3next": _DELTA_NET,
    "qwen35": _DELTA_NET,
    "qwen35moe": _DELTA_NET,
}
_LAYER = re.compile(r"^blk\.[0-9]+\.")
# The converter calls every pre-tokenizer that it does not recognise `default`.
_PRE_TOKENIZERS = {"gptoss": "gpt-4o", "lfm2": "lfm2", "lfm2moe": "lfm2", "mistral3": "tekken"}
_MXFP4_FILE = 38


def is_ollamas_own(header: GgufHeader) -> bool:
    """Whether llama.cpp would refuse the file, or misread its arithmetic."""
    stated = str(header.metadata.get("general.architecture"))
    return (
        any(name.startswith(("v.", "a.", "mm.")) for name in header.tensors)
        or any(f"{stated}.{key}" in header.metadata for key in _KEYS if key.startswith("rope."))
        or any(_is_placeholder(name, info) for name, info in header.tensors.items())
        or _renamed(header.tensors, _TENSORS.get(stated, {})).keys() != header.tensors.keys()
    )


def in_llama_cpps_layout(header: GgufHeader) -> GgufHeader:
    stated = str(header.metadata.get("general.architecture"))
    architecture, prefix = _ARCHITECTURES.get(stated, stated), f"{stated}."
    options = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    options = {key: value for key, value in options.items() if value or not _NEVER_ZERO.fullmatch(key)}
    if correct := _CORRECTIONS.get(stated):
        options = correct(options, header.tensors)
    metadata = {key: value for key, value in header.metadata.items() if not key.startswith(prefix)}
    metadata |= {
        f"{architecture}.{_KEYS.get(key, key)}": value
        for key, value in options.items()
        if not _FOR_IMAGES_AND_SOUND.fullmatch(key)
    }
    if stated == "gptoss":
        metadata |= {"general.architecture": architecture, "general.file_type": _MXFP4_FILE}
    tensors = {name: info for name, info in header.tensors.items() if not _is_placeholder(name, info)}
    tensors = _renamed(tensors, _TENSORS[stated]) if stated in _TENSORS else tensors
    return header._replace(metadata=metadata | _tokenizer_keys(stated, metadata), tensors=tensors)


def _is_placeholder(name: str, info: TensorInfo) -> bool:
    """Phi-3 gets LongRoPE's factors even if it has none."""
    return info.shape == (0,) and "rope_factors" in name


def _renamed(tensors: Tensors, names: Mapping[str, str]) -> dict[str, TensorInfo]:
    renamed = {}
    for name, info in tensors.items():
        own = _LAYER.sub("", name)
        new = name.removesuffix(own) + names.get(own, own)
        renamed[name if new in tensors else new] = info
    return renamed


def _tokenizer_keys(architecture: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    model, pre, tokens = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre", "tokens"))
    if not isinstance(tokens, LazyArray):
        return {}
    if architecture in ("gemma3", "gemma4"):
        # From tokenizer.json, Gemma's BPE is called SentencePiece or byte-level, and is neither.
        if pre == "gemma4" or (model == "gpt2" and tokens.holds("<0x0A>")):
            return {"tokenizer.ggml.model": "gemma4"}
        return {"tokenizer.ggml.add_space_prefix": metadata.get("tokenizer.ggml.add_space_prefix", False)}
    if model == "gpt2" and pre in (None, "", "default"):
        known = _PRE_TOKENIZERS.get(architecture) or (tokens.holds("<|start_header_id|>") and "llama-bpe")
        return {"tokenizer.ggml.pre": known} if known else {}
    return {}


def _gemma3(options: Options, tensors: Tensors) -> Options:
    if "vision.block_count" not in options and "rope.local.freq_base" not in options:
        return options
    if "rope.global.freq_base" in options:  # as in the library's 1B: that converter gave every model Gemma 2's cap
        options = {key: value for key, value in options.items() if (key, value) != ("final_logit_softcapping", 30)}
    if "vision.block_count" in options or options.get("block_count") in (34, 48, 62):  # 4B, 12B and 27B
        options = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0} | options
    return {key: value for key, value in options.items() if (key, value) != ("rope.scaling.extrapolation_factor", 1)}


def _gpt_oss(options: Options, tensors: Tensors) -> Options:
    return {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 4096} | options


def _lfm2(options: Options, tensors: Tensors) -> Options:
    """It may state the config's width, before the rule by which LFM2 narrows it."""
    gate = tensors.get("blk.0.ffn_gate.weight")
    return options | {"feed_forward_length": gate.shape[0]} if gate else options


def _qwen35(options: Options, tensors: Tensors) -> Options:
    """It also calls Qwen3-Next so, which alone fuses beta and alpha, and whose value heads keep their order."""
    return {"ssm.v_head_reordered": False} | options if "blk.0.ssm_ba.weight" in tensors else options


_CORRECTIONS: dict[str, Callable[[Options, Tensors], Options]] = {
    "gemma3": _gemma3,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
