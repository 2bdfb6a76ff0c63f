"""The placer and the worker agree: on published shapes, a worker takes what is placed on it, as it was promised."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.numpy import save_file

from muster.common.errors import RequestError
from muster.common.protocol.machines import DeviceInfo, Load, ModelOptions, Run
from muster.common.protocol.manifests import OLLAMAS_LAYOUT, File, LoadOptions, ModelSizes, PartSizes, Source
from muster.controller.catalog import Listing
from muster.controller.models.editing import ModelEntry, _with_settings
from muster.controller.placement.fitting import expected_warnings, why_never
from muster.controller.placement.planner import Planner, RecentUse
from muster.controller.placement.sizing import Sizing
from muster.controller.placement.spilling import share_host_memory
from muster.controller.placement.targets import Target
from muster.workers.backends import selection
from muster.workers.backends.cpu.loading import _plan_memory
from muster.workers.backends.cuda.worker import CudaWorker
from muster.workers.checkpoints.sources import open_checkpoint
from muster.workers.models.families import build_spec, obstacle
from muster.workers.models.stages import stage_spec
from muster.workers.node.devices import Devices
from muster.workers.store.manifest import describe
from muster.workers.store.sizes import sizes_of_spec
from tests.support.cluster import worker_settings
from tests.support.families import CASES, config_of
from tests.support.machines import GIB, cpu
from tests.workers.models.test_published_configs import PUBLISHED
from tests.workers.store.test_stages import save_safetensors

# What a worker holds before it loads its weights, a little over what those with Llama 3's and Gemma 4's tokenizers do.
PROCESS_BYTES, VOCABULARY_ENTRY_BYTES = 160 << 20, 1100


@cache
def spec_of(name):
    return build_spec(PUBLISHED[name][0] if name in PUBLISHED else config_of(name))


@cache
def source_of(name):
    spec, files = spec_of(name), (File("model.safetensors", 1, name),)
    return Source(path=name, files=files, context_length=spec.context_length, sizes=sizes_of_spec(spec, {}))


def gpu(gib):
    backends = frozenset({"cuda", "transformers"})
    return DeviceInfo(kind="cuda", name="gpu", memory=int(gib * GIB), speed=900, gpus=(0,), backends=backends)


def host(gib):
    return replace(cpu(gib * GIB), is_gpu_host=True, defaults=ModelOptions(backend="cpu"))


def targets_of(devices):
    return [Target(name, 0, device, []) for name, device in devices.items()]


def loads(source, listed=None, **devices):
    listing = Listing(name="m", source=source, **listed or {})
    return dict(Planner([listing], targets_of(devices), {"m": RecentUse()}).orders)


def layers(source, listed=None, **devices):
    orders = loads(source, listed, **devices)
    return {name: load.stage and (load.stage.first_layer, load.stage.last_layer) for name, load in orders.items()}


def planned_by_worker(load: Load, device):
    devices = Devices(worker_settings(max_prefill_tokens=device.max_prefill_tokens, left_to_backend=("limit",)), None)
    devices.offered = (device,)
    own, spec = devices.settings_for(load, "w"), spec_of(load.source.path)
    spec = stage_spec(spec, load.stage.layers, is_head=load.stage.is_head) if load.stage else spec
    context = own.model.context_length or spec.context_length
    held = PROCESS_BYTES + (VOCABULARY_ENTRY_BYTES * spec.vocab_size if spec.head else 0)
    return _plan_memory(spec, own, context, own.engine.max_memory - held, frees_windows=True)


@pytest.mark.parametrize("name", PUBLISHED)
@settings(max_examples=8, deadline=None)
@given(
    context=st.sampled_from([None, 1000, 32_768, 131_072]),
    options=st.sampled_from([{}, {"quantization": "int4"}, {"quantization": "int8", "experts_from_disk": True}]),
    prefill=st.sampled_from([512, 4096]),
    share=st.sampled_from([1, 0.8, 1.02, 1.1, 4]),
)
def test_whatever_is_placed_loads_with_the_promised_context(name, context, options, prefill, share):
    source = source_of(name)
    listed = options | {"context_length": context and min(context, source.context_length)}
    least = Sizing(Listing(name="m", source=source, **listed)).least_memory(
        device := replace(cpu(0), max_prefill_tokens=prefill)
    )
    device = replace(device, memory=int(share * least))
    placed = loads(source, listed, a=device, b=device, c=device)
    assert len(placed) == 1 or share < 1
    for load in placed.values():
        assert 16 * planned_by_worker(load, device).blocks >= (listed["context_length"] or 2048)


def test_a_hybrid_gets_a_whole_context_for_each_sequence_that_was_asked_for():
    (load,) = loads(source_of("Qwen3.5-4B"), {"context_length": 32_768, "concurrency": 4}, a=cpu(99 * GIB)).values()
    layout = planned_by_worker(load, cpu(99 * GIB))
    assert 16 * layout.blocks == 4 * 32_768 and layout.state_slots >= 4


def test_sliding_window_layers_are_not_charged_for_the_whole_context():
    listed = {"quantization": "int4", "context_length": 32_768}
    assert layers(source_of("Gemma 4 31B"), listed, a=cpu(27 * GIB), b=cpu(27 * GIB)) == {"a": None}
    assert len(layers(source_of("Gemma 4 31B"), listed, a=cpu(26 * GIB), b=cpu(26 * GIB))) == 2


def test_experts_that_are_read_from_disk_need_no_memory():
    source, small = source_of("Qwen3.5-35B-A3B"), cpu(8 * GIB)
    assert not loads(source, a=small)
    assert loads(source, {"experts_from_disk": True}, a=small)
    assert loads(source, a=replace(small, defaults=ModelOptions(experts_from_disk=True)))


def test_the_smaller_machine_is_the_head_if_the_last_layers_need_the_larger():
    source = source_of("Gemma 4 E2B")
    assert layers(source, large=cpu(4 * GIB), small=cpu(3 * GIB)) == {"small": (0, 12), "large": (13, 34)}
    assert layers(source, {"split": 2}, large=cpu(20 * GIB), small=cpu(3 * GIB))["small"][0] == 0


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gets_a_stage_only_of_a_family_that_cuda_runs(case):
    refusal = Sizing(Listing(name="m", source=source_of(case))).refusal(Target("g", 0, gpu(8), []), is_stage=True)
    assert (refusal and refusal.rstrip(".")) == obstacle(config_of(case), CudaWorker.check_spec)


@pytest.mark.parametrize("backend", ["cpu", "cuda", "mlx", "transformers", "vllm", "llama.cpp"])
def test_an_option_is_refused_where_the_worker_would_refuse_it(backend):
    source = source_of("llama")
    source = replace(source, files=(File("m.gguf", 1, ""),)) if backend == "llama.cpp" else source
    for name, value in {"quantization": "int4", "kv_cache_dtype": "float16", "experts_from_disk": True}.items():
        is_accepted = name in selection._worker_class(backend).accepts
        assert (source.footprint(LoadOptions(backend, **{name: value})).refusal is None) == is_accepted


def test_the_cpus_beside_gpus_take_only_what_can_run_nowhere_else():
    dense, hybrid = source_of("Phi-4-mini"), source_of("Qwen3.5-4B")  # of about 8 GiB; cuda runs the first
    assert layers(dense, {"replicas": 2}, gpu=gpu(24), host=host(64)) == {"gpu": None}
    assert layers(dense, gpu=gpu(7), host=host(64), cpu=cpu(4 * GIB)).keys() == {"cpu", "gpu"}
    both = layers(dense, gpu=gpu(7), host=host(64))
    assert both.keys() == {"host", "gpu"} and both["host"][0] == 0
    assert layers(hybrid, gpu=gpu(7), a=host(64), b=host(64)) == {"a": (0, 31)}
    assert layers(hybrid, gpu=gpu(7), a=host(6), b=host(6)).keys() == {"a", "b"}

    def refusal(source):
        return why_never(Sizing(Listing(name="m", source=source)), targets_of({"a": gpu(7), "b": gpu(7)}))

    assert "The first stage needs a CPU" in refusal(dense)
    assert "No device can take a stage. The cuda backend does not implement gated delta net" in refusal(hybrid)


def test_a_layout_of_ollamas_own_takes_the_memory_of_a_cpu():
    source = describe(str(Path(__file__).parents[2] / "workers/models/converted_by_ollama/gemma3-0.24.0.gguf"), None)
    card = replace(gpu(24), backends=frozenset({"cuda", "llama.cpp"}), host_memory=64 * GIB)
    mac = replace(cpu(GIB / 2), kind="apple", backends=frozenset({"cpu", "llama.cpp"}), host_memory=64 * GIB)
    assert layers(source, gpu=card, host=host(64)) == {"host": None}
    assert layers(source, gpu=card, host=host(64), cpu=cpu(4 * GIB)) == {"cpu": None}
    sizing = Sizing(Listing(name="m", source=source))
    assert sizing.bare_memory(mac) == sizing.bare_memory(cpu(GIB)) > mac.memory
    assert why_never(sizing, targets_of({"gpu": card})).endswith("Take its GGUF from Hugging Face.")
    unknown = replace(source, sizes=replace(source.sizes, obstacle="It is new. Try llama.cpp."))
    assert unknown.footprint(LoadOptions()).refusal == f"It is new, and {OLLAMAS_LAYOUT}"
    with pytest.raises(RequestError, match="Ollama's layout"):
        _with_settings(sizing.listing, ModelEntry(model_path="m", backend="llama.cpp"))


@pytest.fixture
def with_vision(tmp_path):
    """A Llama, wrapped as Mistral Small 3 is, with a vision model of 2 MiB."""
    folder = save_safetensors(tmp_path / "model")
    index, text = (json.loads((folder / name).read_text()) for name in ("model.safetensors.index.json", "config.json"))
    save_file({"vision_tower.weight": np.zeros(1 << 20, np.float16)}, folder / "vision.safetensors")
    index["weight_map"]["vision_tower.weight"] = "vision.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = {"model_type": "mistral3", "tie_word_embeddings": False, "text_config": text, "vision_config": {"a": 1}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("has_processor", [True, False])
@pytest.mark.parametrize("flags", [{}, {"quantization": "int8"}, {"experts_from_disk": True}, {"prompt_cache_size": 1}])
def test_a_model_that_takes_images_is_sized_for_the_backend_that_runs_it(
    with_vision, monkeypatch, flags, has_processor
):
    monkeypatch.setattr(selection, "run_check", lambda *_: None)  # the processor's libraries are there
    monkeypatch.setattr(selection, "is_apple_silicon", lambda: False)
    monkeypatch.setattr(selection.gpus, "has_nvidia_gpu", lambda: False)
    if not has_processor:
        (with_vision / "preprocessor_config.json").unlink()
    (devices := Devices(own := worker_settings(backend="cpu", **flags), None)).offer()
    (device,) = devices.offered
    device = replace(device, defaults=replace(device.defaults, backend="auto"))
    backend = selection.choose_backend(open_checkpoint(str(with_vision)), own).backend
    assert backend == ("transformers" if has_processor and not flags else "cpu")
    listing = Listing(name="m", source=describe(str(with_vision), None))
    footprint = Sizing(listing).footprint(device)
    assert footprint == Sizing(replace(listing, backend=backend)).footprint(device) and not footprint.refusal
    if backend == "transformers":
        assert footprint.head_bytes + sum(footprint.layer_bytes) == pytest.approx(listing.source.size, rel=0.01)
        assert "For text alone, --backend cpu needs" in why_never(Sizing(listing), targets_of({"a": cpu(GIB / 2)}))


def seeing(source):
    return replace(source, sizes=replace(source.sizes, vision=PartSizes(values=1 << 20, stored_bytes=2 << 20)))


def test_a_model_that_fits_but_for_a_setting_is_refused_and_not_split():
    dense, half = source_of("Phi-4-mini"), {"kv_cache_dtype": "float16"}
    mac = replace(cpu(32 * GIB), kind="apple", backends=frozenset({"cpu", "mlx"}))
    for source, backend, devices in [
        (dense, "cuda", {"a": gpu(24), "b": host(64)}),
        (dense, "mlx", {"a": mac}),
        (dense, "mlx", {"a": mac, "b": mac}),
        (seeing(dense), "transformers", {"a": cpu(32 * GIB), "b": cpu(32 * GIB)}),
    ]:
        listing = Listing(name="m", source=source, **half)
        reason = why_never(Sizing(listing), targets_of(devices))
        assert f"The {backend} backend has no --kv-cache-dtype" in reason and "GiB" not in reason
        plan = Planner([listing], targets_of(devices), {"m": RecentUse()})
        assert not plan.orders and plan.shortages["m"].reason == reason
        assert len(loads(source, half | {"backend": "cpu"}, **devices)) == 1
    assert len(layers(dense, half | {"split": 2}, a=mac, b=mac)) == 2
    without_mlx = replace(mac, backends=frozenset({"cpu"}))
    assert layers(dense, half, a=without_mlx, b=without_mlx) == {"a": None}
    small = targets_of({"a": replace(mac, memory=GIB)})
    assert "has no --kv-cache-dtype" in why_never(Sizing(Listing(name="m", source=dense, **half)), small)


def test_an_admin_is_warned_of_a_gpus_host_and_of_lost_images():
    def warnings(source, **devices):
        return expected_warnings(Sizing(Listing(name="m", source=source)), targets_of(devices))

    source = seeing(source_of("Qwen3.5-4B"))
    assert not warnings(source, gpu=gpu(24), box=host(64))
    slow, blind = warnings(source, gpu=gpu(7), box=host(64))
    assert "runs on the CPU of box" in slow and "text only" in blind
    assert warnings(source, a=cpu(6 * GIB), b=cpu(6 * GIB)) == [blind]


def test_transformers_expands_quantised_weights_only_on_a_cpu():
    layer = PartSizes(values=20 * GIB, stored_bytes=12 * GIB)
    source = Source(path="m", files=(), sizes=ModelSizes(head=PartSizes(), layers=(layer,), is_quantized=True))
    on_gpu, on_cpu = (source.footprint(LoadOptions("transformers", device)) for device in ("cuda", "cpu"))
    assert (on_gpu.layer_bytes, on_cpu.layer_bytes) == ((12 * GIB,), (40 * GIB,))


def test_a_spill_from_the_gpu_and_a_model_on_its_host_share_the_same_memory():
    card = replace(gpu(4), backends=frozenset({"llama.cpp"}), host_memory=20 * GIB)
    gguf = Listing(name="gguf", source=Source(path="g", files=(File("g.gguf", 20 * GIB, "g"),)))
    other = Listing(name="other", source=source_of("Qwen3.5-4B"))

    def plan(listings, runs=()):
        targets = [
            Target("box", index, device, [run for run in runs if run.device == index])
            for index, device in enumerate([card, host(20)])
        ]
        share_host_memory(targets, {listing.name: listing for listing in listings})
        return Planner(listings, targets, {listing.name: RecentUse() for listing in listings})

    for first, second in [(gguf, other), (other, gguf)]:
        ((_, load),) = plan([first, second]).orders
        assert load.model == first.name
        held = {name: getattr(load, name) for name in ("device", "memory", "stage", "options")}
        run = Run(worker="w", models=(load.model,), state="ready", digest=load.source.digest, **held)
        later = plan([second, first], [run])
        assert not later.orders and list(later.shortages) == [second.name]
    assert "of host memory beside the GPU" in later.shortages["gguf"].reason
