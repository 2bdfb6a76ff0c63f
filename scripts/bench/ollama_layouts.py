#!/usr/bin/env python3
"""Converts a random model of each family with `ollama create`, and compares Muster on `name:tag` with transformers.

    ollama_layouts.py [--ollama PROGRAM] [CASE ...]
    ollama_layouts.py --fixtures CASE ...      also writes their files in tests/workers/models/converted_by_ollama

Each figure is the largest difference in a logit, over a prompt that is longer than every window. A family that this
release of Ollama cannot convert is skipped.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch
import transformers
from ollama_store import Ollama, ollama

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from muster.common.protocol.generation import Text  # noqa: E402
from muster.workers.checkpoints.sources import open_checkpoint  # noqa: E402
from muster.workers.text.tokenizer.loading import load_tokenizer  # noqa: E402
from tests.support import families  # noqa: E402
from tests.support.cpu import prompt_logits, spec_of  # noqa: E402
from tests.support.gguf_texts import TEXTS, random_texts  # noqa: E402

FIXTURES = ROOT / "tests/workers/models/converted_by_ollama"
PROMPT = families.prompt_of(70)
TOLERANCE = 1e-3

_SMALL = {"hidden_size": 32, "intermediate_size": 32}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 4, "patch_size": 2}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}
# Ollama's file for a Gemma 3 that takes images states nothing of RoPE, so these are the published models'.
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_GEMMA3_1B_ROPE = families.CASES["gemma3_text"]["rope_parameters"] | {"full_attention": {"rope_theta": 1e6}}
_GPT_OSS_ROPE = families.CASES["gpt_oss+odd"]["rope_parameters"]
_LONGROPE = families.CASES["phi3+longrope"]["rope_parameters"] | {"partial_rotary_factor": 1.0}  # it knows no other
_OPENAI_NAMES = (
    {"layers": "block", "self_attn": "attn", "o_proj": "out", "router": "gate", "lm_head": "unembedding"}
    | {"input_layernorm": "attn.norm", "post_attention_layernorm": "mlp.norm", "norm.weight": "norm.scale"}
    | {"experts.gate_up_proj": "mlp1", "experts.down_proj": "mlp2", "embed_tokens": "embedding"}
    | {"_blocks": "_weight.blocks", "_scales": "_weight.scales"}
)
# A name: the text model's case, its options, and the vision model's type and options.
CASES: dict[str, tuple[str, dict[str, Any], tuple[str, dict[str, Any]] | None]] = {
    "llama": ("llama", {"attention_bias": False}, None),
    "qwen2": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}, None),
    "phi3": ("phi3", {"sliding_window": 512}, None),
    "phi3_longrope": ("phi3+longrope", {"rope_parameters": _LONGROPE}, None),
    "gemma3_text": ("gemma3_text", {"rope_parameters": _GEMMA3_1B_ROPE}, None),
    "gemma3": ("gemma3_text", {"rope_parameters": _GEMMA3_ROPE}, ("gemma3", _VISION)),
    "gemma4": ("gemma4_text", {}, ("gemma4", _GEMMA4_VISION)),
    "gemma4_experts": ("gemma4_text+experts", {}, ("gemma4", _GEMMA4_VISION)),
    "ministral3": ("ministral3", {}, ("mistral3", _VISION | {"model_type": "pixtral", "head_dim": 4})),
    "ministral3_text": ("ministral3", {}, None),
    "mistral3": (
        "mistral",
        {"sliding_window": None, "head_dim": 16},
        ("mistral3", _VISION | {"model_type": "pixtral", "head_dim": 4}),
    ),
    "gpt_oss": ("gpt_oss", {"rope_parameters": _GPT_OSS_ROPE}, None),
    "gpt_oss_original": ("gpt_oss", {"rope_parameters": _GPT_OSS_ROPE}, None),  # in OpenAI's own format
    "qwen3": ("qwen3", {}, None),
    "qwen3_moe": ("qwen3_moe", {}, None),
    "qwen3_next": ("qwen3_next", {}, None),
    "qwen3_5": ("qwen3_5_text", {}, ("qwen3_5", _QWEN_VISION)),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, ("qwen3_5_moe", _QWEN_VISION)),
    "lfm2": ("lfm2", {"intermediate_size": 48}, None),
    "lfm2_moe": ("lfm2_moe", {"routed_scaling_factor": 2.5}, None),
}


def save(name: str, folder: Path) -> Any:
    """Saves the model as it was published, and returns transformers' logits for the prompt."""
    case, options, vision = CASES[name]
    if vision:
        text = families.config_of(case, **_SMALL | options)
        config = transformers.AutoConfig.for_model(vision[0], text_config=text, vision_config=dict(vision[1]))
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model = families.randomize(transformers.AutoModelForImageTextToText.from_config(config, **plain))
    else:
        model = families.random_model(case, **_SMALL | options)
    logits = families.reference_logits(model, PROMPT)
    model.bfloat16().save_pretrained(folder)
    families.save_byte_tokenizer(folder)
    if case == "gpt_oss":
        families.to_mxfp4(folder)
    config_file = folder / "config.json"
    config_file.write_text(json.dumps(as_published(json.loads(config_file.read_text()))))
    if name == "gpt_oss_original":
        original = {"max_position_embeddings": None, "rope_scaling_factor": _GPT_OSS_ROPE["factor"]}
        families.rewrite_checkpoint(
            folder, as_openai_names_them, num_experts=model.config.num_local_experts, **original
        )
    return logits


def as_openai_names_them(tensors: dict[str, Any]) -> None:
    for query in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(query.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[query.replace("q_proj", "qkv")] = torch.cat(parts)
    for name in list(tensors):
        renamed = name.removeprefix("model.")
        for old, new in _OPENAI_NAMES.items():
            renamed = renamed.replace(old, new)
        tensors[renamed] = tensors.pop(name)


def as_published(config: dict[str, Any]) -> dict[str, Any]:
    """Ollama reads the options by the names that they had when each model came out."""
    kind, text = config["model_type"], config.get("text_config", config)
    rope = text["rope_parameters"]
    if kind.startswith("gemma3"):
        config |= {name: text[name] for name in ("num_attention_heads", "num_key_value_heads")}
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    elif kind == "gemma4":
        published = families.CASES["gemma4_text+experts" if text["enable_moe_block"] else "gemma4_text"]
        text |= {name: published.get(name) for name in ("global_head_dim", "num_global_key_value_heads")}
    else:
        text |= {"rope_theta": rope["rope_theta"]}
        text |= {"rope_scaling": rope | {"type": rope["rope_type"]}} if rope["rope_type"] != "default" else {}
    if kind == "qwen3_next":
        config |= {"partial_rotary_factor": rope["partial_rotary_factor"], "full_attention_interval": 2}
    if kind == "gpt_oss":
        config["experts_per_token"] = config["num_experts_per_tok"]
        config["initial_context_length"] = rope["original_max_position_embeddings"]
    return config


def compare(server: Ollama, name: str, scratch: Path, keeps_fixture: bool) -> bool:
    expected = save(name, scratch / name)
    if complaint := server.create(f"{name}:tiny", scratch / name):
        print(f"{name:18}skipped: {complaint}")
        return complaint.startswith("unsupported architecture")
    error = np.abs(prompt_logits(families.dequantized(spec_of(f"{name}:tiny")), PROMPT) - expected).max()
    print(f"{name:18}{error:.5f}", flush=True)
    if keeps_fixture:
        FIXTURES.mkdir(exist_ok=True)
        stem = f"{name}-{server.version()}"
        shutil.copyfile(open_checkpoint(f"{name}:tiny").weight_files()[0], FIXTURES / f"{stem}.gguf")
        np.save(FIXTURES / f"{stem}.npy", expected[-2:])
    return bool(error < TOLERANCE)


def tokenizes_as_sentencepiece(server: Ollama, scratch: Path) -> bool:
    """A tokenizer with Gemma 3's options, which has more tokens than its model, as that has."""
    save("gemma3_text", folder := scratch / "sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(random_texts(300)),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁"],
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    families.rewrite_checkpoint(folder, lambda _: None, vocab_size=500)
    if complaint := server.create("sentencepiece:tiny", folder):
        sys.exit(complaint)
    ours, theirs = load_tokenizer(open_checkpoint("sentencepiece:tiny")), sentencepiece.SentencePieceProcessor()
    theirs.load(str(folder / "tokenizer.model"))
    texts = [f"<start_of_turn>{text}<end_of_turn>\n" for text in (*TEXTS, *random_texts(300, seed=1))]
    same = sum(ours.encode(Text(text), 9999, adds_special_tokens=False) == theirs.encode(text) for text in texts)
    print(f"{same} of {len(texts)} texts give SentencePiece's ids")
    return same == len(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--ollama", default="ollama", metavar="PROGRAM")
    parser.add_argument("--fixtures", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, ollama(arguments.ollama, Path(scratch)) as server:
        names = arguments.cases or CASES
        wrong = [name for name in names if not compare(server, name, Path(scratch), arguments.fixtures)]
        wrong += [] if arguments.cases or tokenizes_as_sentencepiece(server, Path(scratch)) else ["the tokenizer"]
    sys.exit(f"Muster does not agree on {', '.join(wrong)}." if wrong else None)


if __name__ == "__main__":
    main()
