"""A manifest's sizes, and a stage that fetches only its own layers."""

import asyncio
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from muster.common.errors import SetupError
from muster.common.protocol.manifests import LoadOptions, Source
from muster.workers.checkpoints.sources import open_checkpoint
from muster.workers.models.families import build_spec
from muster.workers.models.spec import tensors
from muster.workers.models.stages import stage_spec
from muster.workers.store import sizes
from muster.workers.store.copying import Supplier, TransferError
from muster.workers.store.manifest import describe, listed_files
from muster.workers.store.model_store import ModelStore
from tests.support.families import CASES, save_case, to_mxfp4
from tests.support.gguf_files import write_llama
from tests.support.hub import hub_in_process
from tests.support.parrot import save_parrot

LAYERS, HIDDEN, VOCABULARY = 4, 256, 262
LAYER_VALUES = 9 * HIDDEN * HIDDEN + 2 * HIDDEN
CONVERTED = sorted((Path(__file__).parents[1] / "models/converted").glob("*.gguf"))


def save_safetensors(folder):
    """The same shapes as `write_llama`'s, in two shards."""
    random, square, half, wide = np.random.default_rng(0), (HIDDEN, HIDDEN), (HIDDEN // 2, HIDDEN), (2 * HIDDEN, HIDDEN)
    shapes = {
        "self_attn.q_proj": square,
        "self_attn.k_proj": half,
        "self_attn.v_proj": half,
        "self_attn.o_proj": square,
    }
    shapes |= {"mlp.gate_proj": wide, "mlp.up_proj": wide, "mlp.down_proj": wide[::-1]}
    shapes |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    named = {f"model.layers.{layer}.{name}.weight": shapes[name] for layer in range(LAYERS) for name in shapes}
    named |= dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), (VOCABULARY, HIDDEN))
    named["model.norm.weight"] = (HIDDEN,)
    shards = {name: f"model-{1 + (number > 22)}.safetensors" for number, name in enumerate(named)}
    folder.mkdir()
    for shard in set(shards.values()):
        own = {name: random.standard_normal(named[name]).astype(np.float16) for name in named if shards[name] == shard}
        save_file(own, folder / shard)
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 2 * HIDDEN}
    config |= {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def save_adapter(folder):
    base = save_safetensors(folder.with_name("base-model"))
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    name = "base_model.model.model.layers.2.self_attn.q_proj.lora_{}.weight"
    factors = {name.format("A"): np.ones((2, HIDDEN), np.float32), name.format("B"): np.ones((HIDDEN, 2), np.float32)}
    save_file(factors, folder / "adapter_model.safetensors")
    return folder


def save_gguf(folder):
    return write_llama(folder / "m.gguf", "Q8_0", layers=LAYERS, hidden=HIDDEN, split_max_tensors=20).parent


@pytest.fixture(params=[save_safetensors, save_adapter, save_gguf])
def folder(request, tmp_path):
    return request.param(tmp_path / "model")


def stage_bytes(path, layers):
    checkpoint = open_checkpoint(str(path))
    spec = stage_spec(build_spec(checkpoint.config, checkpoint.weight_source()), layers, is_head=layers.start == 0)
    return [tensor.read().tobytes() for tensor in tensors(spec)]


def supplier_of(folder, asked, fails_after=None):
    files = list(listed_files(open_checkpoint(str(folder))).values())

    async def get(span):
        if len(asked) == fails_after:
            raise TransferError("It broke off.")
        asked.append(span.length)
        return files[span.file].read_range(span.start, span.length)

    return Supplier(get)


async def test_a_stage_fetches_its_own_layers_and_later_only_what_it_lacks(folder, tmp_path):
    store, source = ModelStore(str(tmp_path / "state")), msgspec.structs.replace(describe(str(folder), None), path="/x")
    middle, progress = range(1, 3), []
    path = await store.fetch(source, supplier_of(folder, asked := []), progress.append, middle)
    assert stage_bytes(path, middle) == stage_bytes(folder, middle)
    assert sum(asked) == progress[-1] == source.bytes_for(middle) < 0.55 * source.size
    with pytest.raises(SetupError, match="has not fetched the part"):
        stage_bytes(path, range(3, 4))
    assert (await store.find_layers(source, middle), await store.find(source)) == (path, None)

    assert await store.find_layers(source, range(3)) is None
    with pytest.raises(TransferError):
        await store.fetch(source, supplier_of(folder, [], fails_after=0), progress.append, range(3))
    await store.fetch(source, supplier_of(folder, asked := []), progress.append, range(3))
    assert stage_bytes(path, range(3)) == stage_bytes(folder, range(3))
    assert sum(asked) == source.bytes_for(range(3)) - source.bytes_for(middle)

    assert store.copies() == [source.digest]
    store.discard(source.digest)
    assert store.copies() == []


async def check_each_stage_alone(path, state, monkeypatch):
    """The first and the last layers that may be a stage, each on a machine that fetches nothing else."""
    monkeypatch.setattr(sizes, "_GAP_BYTES", 0)  # these files are so small that the gaps would fill them
    source = describe(str(path), None)
    cuts = (*source.sizes.cuts, len(source.sizes.layers))
    for layers in {range(cuts[0], cuts[1]), range(cuts[-2], cuts[-1])}:
        store = ModelStore(str(state / str(layers.start)))
        copy = await store.fetch(source, supplier_of(path, asked := []), lambda _: None, layers)
        assert stage_bytes(copy, layers) == stage_bytes(path, layers)
        assert sum(asked) == source.bytes_for(layers) and (sum(asked) < source.size or len(cuts) == 2)


@pytest.mark.parametrize("path", CONVERTED, ids=lambda path: path.stem)
async def test_a_stage_of_any_family_needs_only_its_own_ranges_of_a_gguf(path, tmp_path, monkeypatch):
    await check_each_stage_alone(path, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
async def test_a_stage_of_any_family_needs_only_its_own_ranges_of_safetensors(case, tmp_path, monkeypatch):
    save_case(tmp_path / "model", case)
    if case == "gpt_oss":
        to_mxfp4(tmp_path / "model")
    await check_each_stage_alone(tmp_path / "model", tmp_path, monkeypatch)


async def test_a_whole_copy_loads_as_its_original_does(folder, tmp_path):
    store, source = ModelStore(str(tmp_path / "state")), describe(str(folder), None)
    assert await store.find(source) is not None
    expected, elsewhere = stage_bytes(folder, range(LAYERS)), msgspec.structs.replace(source, path="/x")
    copy = await store.fetch(elsewhere, supplier_of(folder, []), lambda _: None, None)
    shutil.rmtree(folder), shutil.rmtree(tmp_path / "base-model", ignore_errors=True)
    assert stage_bytes(copy, range(LAYERS)) == expected
    assert describe(str(copy), None).digest == source.digest


@pytest.mark.parametrize("save", [save_safetensors, save_gguf])
async def test_a_stage_or_a_whole_model_comes_from_the_hub_into_the_state_folder(save, tmp_path, monkeypatch):
    folder, store, last = save(tmp_path / "model"), ModelStore(str(tmp_path / "state")), range(3, 4)
    with hub_in_process(monkeypatch, tmp_path / "hub") as hub:
        hub.repositories["us/m"] = {file.name: file.read_bytes() for file in folder.iterdir()}
        source = await asyncio.to_thread(describe, "us/m", None)
        assert source.sizes == describe(str(folder), None).sizes
        hub.requests.clear()
        assert stage_bytes(await store.get_from_hub(source, layers=last), last) == stage_bytes(folder, last)
        assert sum(length for _, length in hub.requests) < 0.3 * source.size
        assert stage_bytes(await store.get_from_hub(source), last) == stage_bytes(folder, last)
        assert not [path for path in (tmp_path / "hub").rglob("*") if path.suffix in (".gguf", ".safetensors")]

        weights = max(hub.repositories["us/m"], key=lambda name: len(hub.repositories["us/m"][name]))
        hub.repositories["us/m"][weights] += b"changed"
        with pytest.raises(SetupError, match="is not what was listed"):
            await store.get_from_hub(source, layers=range(1))


def test_memory_follows_the_backend_and_the_precision(tmp_path):
    source = describe(str(save_safetensors(tmp_path / "model")), None)
    source = msgspec.json.decode(msgspec.json.encode(source), type=Source)

    def bits(**precision):
        return 8 * source.footprint(LoadOptions(**precision)).layer_bytes[0] / LAYER_VALUES

    assert bits() == pytest.approx(16, rel=0.02) and bits(dtype="float32") == pytest.approx(32, rel=0.02)
    assert 4 < bits(quantization="int4") < 5.5 and 8 < bits(quantization="int8", device="apple") < 9
    footprint = source.footprint(LoadOptions())
    assert footprint.layer_token_bytes == (4 * HIDDEN,) * LAYERS and footprint.cuts == (0, 1, 2, 3)
    assert source.footprint(LoadOptions(kv_cache_dtype="float16")).layer_token_bytes[0] == 2 * HIDDEN
    stages = footprint.memory(100, range(1)) + footprint.memory(100, range(1, LAYERS))
    assert stages - footprint.working_bytes == footprint.memory(100)
    assert source.footprint(LoadOptions("transformers")).cuts == ()
    assert "only GGUF" in source.footprint(LoadOptions("llama.cpp")).refusal


def test_a_ggufs_memory_is_near_its_size_and_only_two_backends_take_it(tmp_path):
    source = describe(str(save_gguf(tmp_path)), None)
    assert source.is_gguf and source.context_length == 2048
    footprint = source.footprint(LoadOptions())
    assert sum(footprint.layer_bytes) == pytest.approx(LAYERS * LAYER_VALUES * 34 / 32, rel=0.15)
    assert footprint.refusal is None and source.footprint(LoadOptions(device="cuda")).refusal is None
    assert "does not run GGUF" in source.footprint(LoadOptions("mlx")).refusal


def test_an_unknown_family_is_sized_by_its_files_and_its_config(tmp_path):
    source = describe(str(save_parrot(tmp_path, "word", 3, n_layer=2, n_head=1, head_dim=128)), None)
    footprint = source.footprint(LoadOptions())
    assert (footprint.layer_bytes, footprint.layer_token_bytes, footprint.cuts) == ((16 + (3 << 20),), (2048,), ())
    assert "'parrot'" in source.footprint(LoadOptions("cpu")).refusal
