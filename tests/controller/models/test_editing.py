"""A model's own settings: adding with them, trying them dry, editing them, and removing the model."""

import asyncio

from msgspec.structs import replace

from muster.common.protocol.machines import Load, ModelOptions, Swap
from muster.common.protocol.manifests import LoadOptions
from muster.controller.placement import placer
from muster.controller.store.sqlite_store import SqliteStore
from tests.support.cluster import error_of, eventually, running_cluster
from tests.support.machines import GIB, ScriptedMachine, cpu, weights


def machines(cluster, **sizes):
    return [ScriptedMachine(cluster.controller, name, gib * GIB) for name, gib in sizes.items()]


async def add(cluster, path="layered", **settings):
    return await cluster.admin("POST", "models", model_path=path, name="m", **settings)


async def edit(cluster, **settings):
    return await cluster.admin("PATCH", "models/m", **settings)


async def test_an_edit_changes_only_what_it_names_and_restarts_workers_only_if_it_must(cluster):
    (machine,) = machines(cluster, a=16)
    before = (await add(cluster, aliases=["n"], quantization="int8", context_length=4096)).json()
    assert (await edit(cluster, aliases=["o"])).is_success and not any(isinstance(o, Swap) for o in machine.orders)
    after = (await edit(cluster, quantization=None, concurrency=2)).json()
    assert {name for name in before if before[name] != after[name]} == {
        *("aliases", "quantization", "concurrency", "memory_needed", "workers")
    }
    assert machine.runs["a.m"].options == ModelOptions(context_length=4096, concurrency=2)
    assert machine.runs["a.m"].memory > 12 * GIB > before["workers"][0]["memory"]

    assert (await edit(cluster, idle_timeout=60)).json()["on_demand"]
    assert (await edit(cluster, on_demand=False)).json()["idle_timeout"] is None


async def test_a_bad_edit_changes_nothing(cluster):
    (machine,) = machines(cluster, a=16)
    before = (await add(cluster, aliases=["n"])).json()
    machine.fails_to_load = lambda order: order.options.kv_cache_dtype == "float16"
    for settings, words in [
        ({"kv_cache_dtype": "float16"}, "m keeps its old settings. Worker a.m: It fails."),
        ({"dtype": "float32"}, "needs 24.6 GiB of memory"),
        ({"context_length": 9000}, "a context of 8,192 tokens"),
        ({"backend": "vllm"}, "a cannot run the vllm backend"),
        ({"backend": "os:system"}, "`backend` is not valid"),
        ({"memory": GIB}, "needs at least 12.6 GiB"),
        ({"quantisation": "int8"}, "unknown field"),
    ]:
        refused = await edit(cluster, **settings)
        assert refused.status_code == 400 and words in refused.json()["error"]["message"]
    assert (await cluster.admin("GET", "models")).json()["models"] == [before]
    assert "is an alias of m" in (await cluster.admin("PATCH", "models/n", replicas=2)).text


async def test_settings_that_outgrow_a_machine_move_the_model_before_the_old_worker_ends(cluster):
    (small,) = machines(cluster, small=8)
    await add(cluster, quantization="int8")
    (large,), alive = machines(cluster, large=16), []

    async def look():
        alive.append(bool(small.runs))

    large.before[Load] = look
    assert [row["machine"] for row in (await edit(cluster, quantization=None)).json()["workers"]] == ["large"]
    assert alive == [True]


async def test_a_split_model_is_edited_and_updated_as_a_group_and_goes_back_if_that_fails(cluster):
    first, second = machines(cluster, a=8, b=8)
    stages = [{"machine": "a", "layers": [0, 5]}, {"machine": "b", "layers": [6, 11]}]
    assert (await add(cluster)).json()["stages"] == stages
    assert (await edit(cluster, concurrency=3)).json()["stages"] == stages
    assert first.runs["a.m"].options == second.runs["b.m"].options == ModelOptions(concurrency=3)
    assert (await cluster.admin("POST", "update_weights", model_path="layered-2")).json()["success"]
    version = weights("layered-2").version
    assert first.versions == second.versions == [version]

    second.fails_to_load = lambda order: order.source.path == "layered-3"
    assert "b.m: It fails" in (await cluster.admin("POST", "update_weights", model_path="layered-3")).json()["message"]
    await eventually(lambda: first.versions == second.versions == [version])
    assert (await edit(cluster, quantization="int8")).json()["stages"] == []


async def test_a_dry_run_says_whether_and_where_it_would_fit(cluster):
    first, _ = machines(cluster, a=7, b=5)
    too_large = (await add(cluster, dry_run=True)).json()
    assert not too_large["fits"] and "int8" in too_large["reason"]
    whole = (await add(cluster, quantization="int8", dry_run=True)).json()
    assert [(row["machine"], row["layers"]) for row in whole["placement"]] == [("a", None)] and whole["fits"]
    longer = (await add(cluster, quantization="int8", context_length=8192, dry_run=True)).json()
    token_bytes = sum(weights("layered").footprint(LoadOptions(quantization="int8")).layer_token_bytes)
    assert longer["memory_needed"] - whole["memory_needed"] == (8192 - 2048) * token_bytes
    assert not cluster.controller.catalog.listings and not first.runs

    await add(cluster, quantization="int8")
    split = (await edit(cluster, split=2, dry_run=True)).json()
    assert [row["layers"] for row in split["placement"]] == [[0, 5], [6, 11]] and not first.runs["a.m"].stage


async def test_a_request_for_a_group_with_nowhere_to_go_waits_for_the_queues_timeout():
    async with running_cluster(queue_timeout=0.5) as cluster:
        _, second = machines(cluster, a=8, b=8)
        await add(cluster)
        second.unlink()
        await eventually(lambda: cluster.controller.placer.shortages)
        waiting = cluster.complete()
        await cluster.until_queued(1)
        assert (
            error_of(await waiting) == (503, "queue_timeout")
            and "held part of the model is away" in (await waiting).text
        )
        assert (await cluster.admin("GET", "models")).json()["models"][0]["state"] == "waiting"


async def test_a_restarted_controller_forms_no_second_group_and_deletes_an_absent_machines_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(placer, "SETTLING_SECONDS", 0.3)
    async with running_cluster(store=SqliteStore(tmp_path / "db")) as cluster:
        everyone = machines(cluster, a=8, b=8, c=8, d=8)
        await add(cluster)
        await cluster.admin("POST", "models", model_path="gone", on_demand=True)
        away = everyone[-1]
        away.unlink()
        away.copies = (weights("gone").digest, "of another cluster")
        await cluster.admin("DELETE", "models/x?name=gone")
    before = [dict(machine.runs) for machine in everyone]
    async with running_cluster(store=SqliteStore(tmp_path / "db")) as cluster:
        for machine in reversed(everyone):  # the spares come first
            machine.link_to(cluster.controller)
            await asyncio.sleep(0)
        await eventually(lambda: away.copies == ("of another cluster",))
        await cluster.controller.placer.place()
        assert [machine.runs for machine in everyone] == before


async def test_the_cpu_beside_a_gpu_is_listed_apart_and_a_model_on_it_is_warned_of(cluster):
    (machine,) = machines(cluster, box=24)
    card = replace(cpu(24 * GIB), kind="cuda", gpus=(0,), backends=frozenset({"cuda"}))
    machine.devices = (card, replace(cpu(64 * GIB), is_gpu_host=True, defaults=ModelOptions(backend="cpu")))
    machine.report()
    (row,) = (await cluster.admin("GET", "machines")).json()["machines"]
    assert [device["kind"] for device in row["devices"]] == ["cuda"] and row["host"]["memory"] == 64 * GIB
    assert "The cuda backend has no --kv-cache-dtype" in (await add(cluster, kv_cache_dtype="float16")).text
    assert (await add(cluster, dry_run=True)).json()["warnings"] == []
    (warning,) = (await add(cluster, kv_cache_dtype="float16", backend="cpu")).json()["warnings"]
    assert "on the CPU of box" in warning
