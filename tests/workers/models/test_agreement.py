"""Each family on the cpu backend, against transformers in float32: beyond its window, and in several chunks."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.cpu import prompt_logits, spec_of
from tests.support.families import (
    CASES,
    GGUF_CASES,
    WINDOW,
    config_of,
    dequantized,
    prompt_of,
    randomize,
    reference_logits,
    rewrite_checkpoint,
    save_case,
    to_mxfp4,
)

pytestmark = pytest.mark.slow

TOLERANCE = 1e-3
PROMPT = prompt_of(70)
# Written by llama.cpp's converter, with transformers' last logits: scripts/bench/families.py --fixtures.
CONVERTED = Path(__file__).with_name("converted")
# The same by Ollama's, in the release that each name gives: scripts/bench/ollama_layouts.py --fixtures.
BY_OLLAMA = sorted(Path(__file__).with_name("converted_by_ollama").glob("*.gguf"))


def assert_agrees(path, model):
    assert len(PROMPT) > 3 * WINDOW
    assert np.abs(prompt_logits(path, PROMPT, chunk=13) - reference_logits(model, PROMPT)).max() < TOLERANCE


@pytest.mark.parametrize("case", CASES)
def test_from_safetensors(tmp_path, case):
    assert_agrees(tmp_path, save_case(tmp_path, case))


@pytest.mark.parametrize("case", [*GGUF_CASES, "qwen2+fused", "qwen3_5_moe_text+fused"])
def test_from_the_converters_gguf(case):
    expected = np.load(CONVERTED / "logits.npz")[case]
    spec = spec_of(CONVERTED / f"{case}.gguf")
    logits = prompt_logits(dequantized(spec) if case == "gpt_oss" else spec, PROMPT, chunk=13)
    assert np.abs(logits[-len(expected) :] - expected).max() < TOLERANCE


@pytest.mark.parametrize("file", BY_OLLAMA, ids=lambda file: file.stem)
def test_from_ollamas_gguf(file):
    expected = np.load(file.with_suffix(".npy"))
    logits = prompt_logits(dequantized(spec_of(file)), PROMPT, chunk=13)
    assert np.abs(logits[-len(expected) :] - expected).max() < TOLERANCE


@pytest.mark.parametrize("case", ["granitemoe", "qwen3_moe", "qwen3_5_moe_text", "lfm2_moe", "qwen4_moe_text"])
def test_with_experts_as_transformers_holds_them_in_memory(tmp_path, case):
    model = save_case(tmp_path, case)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_agrees(tmp_path, model)


def test_gpt_oss_in_mxfp4(tmp_path):
    model = save_case(tmp_path, "gpt_oss")
    to_mxfp4(tmp_path)
    spec = spec_of(tmp_path)
    assert spec.layers[0].ffn.body.gate.weight.format == "MXFP4"
    assert_agrees(dequantized(spec), model)


@pytest.mark.parametrize(("case", "block"), [("ministral3", None), ("qwen3_moe", 128)])
def test_fp8_weights(tmp_path, case, block):
    import torch

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            exponents = torch.arange(-(-rows // 128))[:, None] + 2 * torch.arange(-(-columns // 128))
            scales = 2.0 ** (-8 - exponents) if block else torch.tensor(16.0)  # the second makes them subnormal
            each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns] if block else scales
            tensors[name], tensors[f"{name}_scale_inv"] = (tensors[name] / each).to(torch.float8_e4m3fn), scales
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)

    model = save_case(tmp_path, case, hidden_size=160, moe_intermediate_size=None if block is None else 160)
    rewrite_checkpoint(tmp_path, quantize, quantization_config={"quant_method": "fp8"})
    assert_agrees(tmp_path, model)


def test_gemma_4_ignores_the_keys_and_values_of_layers_that_share_them(tmp_path):
    def add_unused(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            own = f"model.layers.0.self_attn.{name}.weight"
            tensors[own.replace(".0.", ".3.")] = tensors[own].clone()

    model = save_case(tmp_path, "gemma4_text")
    rewrite_checkpoint(tmp_path, add_unused, per_layer_config=None, global_head_dim=32)
    assert_agrees(tmp_path, model)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}


@pytest.mark.parametrize(
    ("wrapper", "case", "vision"),
    [
        ("gemma3", "gemma3_text", VISION),
        ("gemma4", "gemma4_text", VISION | {"num_key_value_heads": 2, "head_dim": 8}),
        ("mistral3", "ministral3", VISION | {"model_type": "pixtral", "head_dim": 8}),
        ("lfm2_vl", "lfm2", VISION | {"model_type": "siglip2_vision_model"}),
        ("qwen3_5", "qwen3_5_text", QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", QWEN_VISION),
        ("qwen4_moe", "qwen4_moe_text", QWEN_VISION),
    ],
)
def test_the_text_of_a_vision_model_with_mtp_tensors(tmp_path, wrapper, case, vision):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(wrapper, text_config=config_of(case), vision_config=dict(vision))
    model = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(tmp_path)
    rewrite_checkpoint(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.zeros(64, 128)}))
    assert_agrees(tmp_path, model)
