"""What a free machine offers, how it keeps its models, and the file by which a probe knows that it is ready."""

import asyncio
import os
import sys
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from muster.common.errors import SetupError
from muster.common.protocol.machines import DeviceInfo, Load, ModelOptions, Stage, Swap
from muster.common.protocol.manifests import File, LoadOptions, Source
from muster.workers.node.agent import Agent
from muster.workers.node.devices import Devices
from muster.workers.node.readiness import marking_ready
from muster.workers.store.manifest import describe
from tests.support.cluster import eventually, worker_settings
from tests.support.machines import weights
from tests.support.parrot import BACKEND, save_parrot

GIB = 1 << 30


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    rows = "0, GPU-aaaa, NVIDIA L4, 20480, 10240", "1, GPU-bbbb, NVIDIA H100 80GB HBM3, 81920, 81000"
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("muster.workers.backends.gpus.torch_obstacles", lambda count: [None] * count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def measured(max_memory=None, **settings):
    (devices := Devices(worker_settings(**{"backend": "cuda"} | settings), max_memory)).offer()
    return devices


def test_each_gpu_is_a_device_and_a_model_takes_only_its_share(two_gpus):
    small, large = (devices := measured()).offered
    assert (small.name, small.memory, large.memory) == ("NVIDIA L4", 10 * GIB, 72 * GIB) and small.speed < large.speed
    settings = devices.settings_for(Load("m", Source(path="p", files=()), "0", device=1, memory=18 * GIB), "w")
    assert (settings.gpus, settings.gpu_memory_utilization) == ((1,), 0.25)


def test_the_cpu_beside_a_gpu_is_offered_to_stages_and_renames_no_worker(two_gpus):
    agent = Agent(worker_settings(name="w", backend="auto", gpus=(1,)), 8 * GIB)
    agent.devices.offer()
    assert [(each.kind, each.is_gpu_host) for each in agent.devices.offered] == [("cuda", False), ("cpu", True)]
    on_gpu, on_cpu = (
        agent.workers.place(Load("m", weights("layered"), "0", device, GIB, stage=stage)).spec.settings
        for device, stage in enumerate([Stage("g", 4, 11, 12), Stage("g", 0, 3, 12)])
    )
    assert (on_gpu.name, on_gpu.backend, on_cpu.name, on_cpu.backend) == ("w.m", "cuda", "w.m.1", "cpu")


def test_a_placed_llama_server_gets_the_cache_that_was_reserved():
    source = replace(weights("layered"), files=(File("m.gguf", 12 * GIB, "m"),))
    devices = Devices(worker_settings(backend="auto"), None)
    devices.offered = (DeviceInfo(kind="apple", name="", memory=16 * GIB, speed=1, backends=frozenset({"llama.cpp"})),)
    memory = source.footprint(LoadOptions("llama.cpp")).memory(4096)
    assert devices.settings_for(Load("m", source, "0", device=0, memory=memory), "w").engine.max_total_tokens == 4096


def test_flags_and_the_environment_choose_the_devices(two_gpus, monkeypatch):
    assert [(each.gpus, each.memory) for each in measured(tensor_parallel_size=2).offered] == [((0, 1), 20 * GIB)]
    assert [(each.gpus, each.memory) for each in measured(GIB, gpus=(1,)).offered] == [((1,), GIB)]
    assert [each.kind for each in measured(backend="cpu").offered] == ["cpu"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-bb")
    assert [(each.gpus, each.memory) for each in measured().offered] == [((0,), 72 * GIB)]
    with pytest.raises(SetupError, match="needs as many GPUs, and there are 1"):
        measured(tensor_parallel_size=2)


def checkpoint(folder, megabytes=0):
    return describe(
        str(save_parrot(folder / str(megabytes), "word", megabytes, n_layer=1, n_head=1, head_dim=128)), None
    )


def placed(source, options=ModelOptions(), stage=None, **flags):  # noqa: B008
    """A machine of 2 GiB with one model in 1 GiB, which is not started."""
    agent = Agent(worker_settings(name="w", **{"backend": "cpu"} | flags), 2 * GIB)
    agent.devices.offer()
    return agent.workers, agent.workers.place(Load("m", source, "0", 0, GIB, options, stage))


def test_a_models_own_settings_come_before_the_machines_flags_and_its_memory_is_its_cap(tmp_path):
    flags = {"quantization": "int4", "dtype": "float16", "limit": 4, "context_length": 99}
    _, supervisor = placed(checkpoint(tmp_path), ModelOptions(quantization="int8", concurrency=2), **flags)
    settings = supervisor.spec.settings
    assert (settings.quantization, settings.dtype, settings.limit, settings.context_length) == (
        "int8",
        "float16",
        2,
        99,
    )
    assert settings.max_memory == GIB


def test_a_backend_of_the_users_own_is_told_its_cache_in_tokens(tmp_path):
    _, supervisor = placed(source := checkpoint(tmp_path), backend=BACKEND)
    assert supervisor.spec.settings.max_total_tokens == (GIB - (768 << 20) - source.size) // 1024


def test_a_worker_with_its_own_model_is_held_to_the_cap_on_a_gpu_too(two_gpus):
    settings = Devices(own := worker_settings(gpus=(1,)), 20 * GIB).capped(own)
    assert (settings.max_memory, settings.gpu_memory_utilization) == (20 * GIB, 0.25)


async def test_a_new_process_starts_beside_the_old_only_within_the_cap(tmp_path):
    workers, supervisor = placed(checkpoint(tmp_path))
    supervisor.swap = AsyncMock()
    for memory in (GIB, GIB + 1):
        await workers.swap(Swap("w.m", checkpoint(tmp_path, 1), "1", memory))
    swaps = [(call.args[0].settings.max_memory, call.kwargs["beside"]) for call in supervisor.swap.call_args_list]
    assert swaps == [(GIB, True), (GIB + 1, False)]


def test_a_stage_is_given_other_layers_only_by_its_own_group(tmp_path):
    workers, supervisor = placed(source := checkpoint(tmp_path), stage=Stage("g", 2, 3, 4), backend="auto")
    assert (supervisor.spec.settings.stage.layers, supervisor.spec.settings.backend) == (range(2, 4), "cpu")
    with pytest.raises(SetupError, match="cannot take m"):
        workers.place(Load("m", source, "0", 0, GIB, stage=Stage("another", 0, 3, 4)))
    assert workers.place(Load("m", source, "0", 0, GIB, stage=Stage("g", 0, 3, 4))) is None
    assert supervisor.status().stage.layers == range(4) and supervisor.spec.settings.stage is None  # a whole worker


async def test_a_process_that_cannot_be_started_is_tried_again_with_a_reason(tmp_path, monkeypatch):
    runs, supervisor = placed(checkpoint(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    keeping = asyncio.create_task(runs.keep(supervisor))
    await eventually(lambda: supervisor.status().failures >= 2 or keeping.done())
    assert "could not be started: No such file" in supervisor.status().reason
    supervisor.drain()
    await keeping


async def test_the_ready_file_follows_the_machine_and_is_never_one_of_the_users(tmp_path):
    class Machine:
        is_ready = False

    (path := tmp_path / "ready").touch()  # as a killed process leaves it
    async with marking_ready(machine := Machine(), path):
        assert not path.exists()
        machine.is_ready = True
        await eventually(path.exists)
    assert not path.exists()

    path.write_text("mine")
    for bad, words in ((path, "holds something"), (tmp_path, "holds something"), (path / "below", "Cannot write")):
        with pytest.raises(SetupError, match=words):
            await marking_ready(Agent(worker_settings()), bad).__aenter__()
    assert path.read_text() == "mine"
