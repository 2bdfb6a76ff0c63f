"""Which backend `auto` picks, and what each one says when it cannot run."""

import json
import shutil
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from muster.common.errors import SetupError
from muster.workers.backends import gpus, selection
from muster.workers.backends.upstream.supervised import llama_cpp, vllm
from muster.workers.checkpoints.sources import open_checkpoint
from tests.support.cluster import worker_settings
from tests.support.gguf_files import BYTE_TOKENIZER, add_to_ollama, write_gguf, write_llama
from tests.support.models import ODD_SIZES, save_random_model

LLAMA = ODD_SIZES | {"model_type": "llama"}
AWQ = LLAMA | {"quantization_config": {"quant_method": "awq"}}


@pytest.mark.parametrize(
    ("config", "machine", "backend"),
    [
        (LLAMA, "", "cpu"),
        (LLAMA | {"hidden_act": "mish"}, "", "transformers"),
        ({"model_type": "gpt2"}, "", "transformers"),
        (LLAMA | {"quantization": {"bits": 4}}, "", "mlx"),
        (LLAMA, "mac", "mlx"),
        ({"model_type": "bloom"}, "mac", "transformers"),
        ({"model_type": "gemma3", "vision_config": {}}, "mac", "transformers"),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"]}, "mac", "transformers"),
        (LLAMA, "gpu vllm", "cuda"),
        (LLAMA, "old gpu", "transformers"),
        (LLAMA, "gpu driver", "cpu"),
        (AWQ, "gpu vllm", "vllm"),
        (AWQ, "gpu", "transformers"),
    ],
)
async def test_auto(tmp_path, pretend, caplog, config, machine, backend):
    caplog.set_level("INFO")
    pretend(machine)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert selection.create_worker(worker_settings(model_path=str(tmp_path))).backend == backend
    assert f"on the {backend} backend, " in caplog.text


@pytest.fixture
def pretend(monkeypatch):
    def pretend(machine):
        def cuda_failure(config):
            return "It needs a newer GPU." if "old" in machine else None

        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setattr(selection, "is_apple_silicon", lambda: "mac" in machine)
        monkeypatch.setattr(selection, "_cuda_failure", cuda_failure)
        monkeypatch.setattr(gpus, "has_nvidia_gpu", lambda: "gpu" in machine)
        monkeypatch.setattr(gpus, "torch_obstacles", lambda _: ["too old a driver" if "driver" in machine else None])
        monkeypatch.setattr(gpus, "llama_cpp_gpus", lambda: [gpus.Gpu("GPU", 1, 1)] * ("built" in machine))
        monkeypatch.setattr(vllm, "find_vllm", lambda: "vllm" if "vllm" in machine else None)
        monkeypatch.setattr(llama_cpp, "find_llama_server", lambda: "llama-server" if "llama" in machine else None)

    return pretend


@pytest.mark.parametrize(
    ("architecture", "machine", "backend", "fallback"),
    [
        ("llama", "", "cpu", None),
        ("llama", "llama", "cpu", None),
        ("llama", "gpu llama built", "llama.cpp", None),
        ("llama", "mac llama built", "llama.cpp", None),
        ("llama", "gpu llama", "cpu", "not built for it"),
        ("llama", "mac", "cpu", "brew install llama.cpp"),
        ("mamba", "llama", "llama.cpp", None),
    ],
)
async def test_auto_for_a_gguf(tmp_path, pretend, architecture, machine, backend, fallback):
    pretend(machine)
    write_llama(tmp_path / "m.gguf", architecture=architecture)
    worker = selection.create_worker(worker_settings(model_path=str(tmp_path / "m.gguf")))
    assert worker.backend == backend
    assert fallback in worker.status().fallback if fallback else worker.status().fallback is None


@pytest.mark.parametrize(
    ("file", "backend"),
    [
        ("converted/gemma3_text.gguf", "llama.cpp"),
        ("converted_by_ollama/llama-0.24.0.gguf", "llama.cpp"),
        ("converted_by_ollama/gemma3-0.24.0.gguf", "cpu"),
        ("converted_by_ollama/gemma3_text-0.6.2.gguf", "cpu"),
        ("converted_by_ollama/gpt_oss-0.24.0.gguf", "cpu"),
        ("converted_by_ollama/phi3-0.24.0.gguf", "cpu"),
    ],
)
def test_a_layout_of_ollamas_own_is_not_given_to_llama_cpp(pretend, file, backend):
    pretend("gpu llama built")
    checkpoint = open_checkpoint(str(Path(__file__).parents[1] / "models" / file))
    assert selection.choose_backend(checkpoint, worker_settings(model_path=checkpoint.name)).backend == backend


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [("qwen25vl", "auto"), ("qwen25vl", "cpu"), ("qwen25vl", "llama.cpp"), ("gemma3", "llama.cpp")],
)
def test_a_layout_of_ollamas_that_the_backend_cannot_run_is_refused(tmp_path, pretend, architecture, backend):
    pretend("gpu llama built")
    file = write_gguf(tmp_path / "m.gguf", {f"{architecture}.rope.local.freq_base": 1e4}, architecture=architecture)
    if architecture == "gemma3":
        file = Path(__file__).parents[1] / "models/converted_by_ollama/gemma3-0.24.0.gguf"
    with pytest.raises(SetupError, match=r"\A.*Ollama's layout.* Take its GGUF from Hugging Face\.\Z"):
        selection.create_worker(worker_settings(model_path=str(file), backend=backend))


@pytest.mark.parametrize("flags", [(), ("--mmproj", "eyes.gguf"), ("--reasoning-format=none",)])
async def test_llama_cpps_own_routes_warn_of_the_modelfile(tmp_path, pretend, monkeypatch, caplog, flags):
    pretend("llama")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    tokenizer = {key: value for key, value in BYTE_TOKENIZER.items() if not key.endswith("template")}
    layers = {"system": b"Squawk.", "template": b"<|im_start|>assistant\n", "params": b'{"stop": ["Polly"]}'}
    layers["model"] = write_llama(tmp_path / "m.gguf", tokenizer=tokenizer).read_bytes()
    add_to_ollama(tmp_path, "registry.ollama.ai/library/tiny/latest", layers)
    worker = selection.create_worker(worker_settings(model_path="tiny", backend="llama.cpp", vllm_arguments=flags))
    worker.open_token_relay()
    assert ("without its Modelfile's SYSTEM and `stop` and chat format" in caplog.text) == bool(flags)


def test_a_gguf_that_only_llama_cpp_runs_says_how_to_get_that(tmp_path, pretend):
    pretend("")
    write_llama(tmp_path / "m.gguf", architecture="mamba")
    with pytest.raises(SetupError, match=r"mamba.*Install llama\.cpp"):
        selection.create_worker(worker_settings(model_path=str(tmp_path / "m.gguf")))


@pytest.mark.parametrize(
    ("check", "words"),
    [("crash", "its process was killed by SIGSEGV"), ("with_a_broken_kernel", "differ")],
)
async def test_auto_falls_back_and_says_why_when_cuda_fails_its_self_check(tmp_path, monkeypatch, caplog, check, words):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    monkeypatch.setattr(gpus, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(gpus, "torch_obstacles", lambda _: [None])
    monkeypatch.setattr(selection, "CUDA_SELF_CHECK", f"tests.support.broken_cuda:{check}")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    status = selection.create_worker(worker_settings(model_path=str(tmp_path))).status()
    assert status.backend == "transformers" and words in status.fallback and status.fallback in caplog.text


async def test_a_vllm_that_parses_replies_itself_gets_a_tool_parser_and_a_context_that_fits(tmp_path, pretend):
    pretend("vllm")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "vision_config": {}}))
    command = " ".join(selection.create_worker(worker_settings(model_path=str(tmp_path), backend="vllm")).command()[0])
    assert "--enable-auto-tool-choice --tool-call-parser qwen3_coder" in command and "--max-model-len -1" in command


@pytest.fixture(scope="module")
def intact(tmp_path_factory, smol_folder):
    return save_random_model(tmp_path_factory.mktemp("intact"), tokenizer_from=smol_folder, vocab_size=49_152)


@pytest.fixture
def folder(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "model")


def edit_config(folder, **options):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | options))


def load(folder, backend, **settings):
    return selection.create_worker(worker_settings(model_path=str(folder), backend=backend, **settings)).load()


@pytest.mark.parametrize("backend", ["cpu", "mlx", "transformers"])
@pytest.mark.parametrize("indexed", [False, True])
async def test_pickled_weights_are_refused(folder, backend, indexed):
    torch.save(weights := load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    if indexed:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": dict.fromkeys(weights, "pytorch_model.bin")})
        )
    with pytest.raises(SetupError, match="only pickled weights"):
        await load(folder, backend)


@pytest.mark.parametrize("backend", ["mlx", "transformers"])
async def test_a_checkpoint_that_lacks_a_tensor_is_refused(folder, backend):
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(SetupError, match=r"up_proj|Missing 1 parameters"):
        await load(folder, backend)


OWN_CODE = {
    "transformers": (
        {"model_type": "ours", "auto_map": {"AutoConfig": "ours.Config", "AutoModelForCausalLM": "ours.Model"}},
        "import transformers as t\nclass Config(t.LlamaConfig):\n    model_type = 'ours'\n"
        "class Model(t.LlamaForCausalLM):\n    config_class = Config\n",
    ),
    "mlx": ({"model_file": "ours.py"}, "from mlx_lm.models.llama import Model, ModelArgs\n"),
}


@pytest.mark.parametrize("backend", OWN_CODE)
async def test_a_models_own_code_runs_only_when_it_is_trusted(folder, backend, tmp_path):
    options, code = OWN_CODE[backend]
    edit_config(folder, **options)
    (folder / "ours.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{code}")
    with pytest.raises(SetupError, match="--trust-remote-code"):
        await load(folder, backend)
    assert not (tmp_path / "ran").exists()
    assert (await load(folder, backend, trust_remote_code=True)).context_length == 4096
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("backend", "options", "words"),
    [
        ("mlx", {"model_type": "bloom"}, "--backend transformers"),
        ("transformers", {"model_type": "unheard-of"}, "no model of the type"),
        ("transformers", {"model_type": "t5"}, "causal language model"),
        ("transformers", {"hidden_size": 600_000, "intermediate_size": 10**7}, "GiB of memory"),
        ("cpu", {"architectures": ["LlamaForSequenceClassification"]}, "--backend transformers"),
    ],
)
async def test_a_model_that_is_not_the_backends(folder, backend, options, words):
    edit_config(folder, **options)
    with pytest.raises(SetupError, match=words):
        await load(folder, backend)


@pytest.mark.parametrize(
    ("backend", "settings", "words"),
    [
        ("transformers", {"quantization": "int8"}, "has no --quantization or --load-8bit, which is for cpu and mlx"),
        ("mlx", {"kv_cache_dtype": "float16"}, "has no --kv-cache-dtype"),
        ("openai", {"draft_model": "small"}, "has no --draft-model"),
        ("mlx", {"quantization": "int4"}, "groups of 32"),
        ("cpu", {"draft_model": "./absent"}, "--draft-model ./absent cannot be used. There is no folder"),
    ],
)
async def test_a_flag_that_cannot_be_honoured_is_refused(folder, backend, settings, words):
    with pytest.raises(SetupError, match=words):
        await load(folder, backend, **settings)


async def test_a_draft_model_needs_the_same_tokenizer(intact, folder):
    path = folder / "tokenizer.json"
    path.write_text(
        path.read_text().replace('"a":', '"\\u0000":').replace('"b":', '"a":').replace('"\\u0000":', '"b":')
    )
    with pytest.raises(SetupError, match="another tokenizer"):
        await load(intact, "cpu", draft_model=str(folder))


async def test_without_mlx_it_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm.utils", None)
    with pytest.raises(SetupError, match="pip install mlx-lm"):
        await load(folder, "mlx")


async def test_neuron_takes_a_vllm_in_an_environment_of_its_own(tmp_path, monkeypatch):
    module = "muster.workers.backends.upstream.supervised.vllm"
    monkeypatch.setattr(f"{module}.find_vllm", lambda: str(tmp_path / "bin" / "vllm"))
    monkeypatch.setattr(f"{module}.DEVICES", tmp_path)
    (tmp_path / "neuron0").touch()
    assert selection.create_worker(worker_settings(backend="neuron", model_path="./m")).backend == "neuron"


async def test_neuron_checks_for_the_plugin_then_the_device_then_vllm(tmp_path, monkeypatch):
    def refusal():
        with pytest.raises(SetupError) as error:
            selection.create_worker(worker_settings(backend="neuron", model_path="./m"))
        return str(error.value)

    plugins = []
    monkeypatch.setattr(vllm, "entry_points", lambda group: [each for each in plugins if each.group == group])
    monkeypatch.setattr(vllm, "DEVICES", tmp_path)
    monkeypatch.setattr(vllm, "find_vllm", lambda: None)
    assert "vllm-project/vllm-neuron" in refusal()
    plugins.append(EntryPoint("neuron", "vllm_neuron:register", "vllm.platform_plugins"))
    assert "/dev/neuron0" in refusal()
    (tmp_path / "neuron0").touch()
    assert "pip install vllm" in refusal()
    monkeypatch.setattr(vllm, "find_vllm", lambda: "vllm")
    assert selection.create_worker(worker_settings(backend="neuron", model_path="./m")).backend == "neuron"
