"""Weights on their way through a controller, with real agents and sockets."""

import asyncio
import contextlib
import itertools
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from muster.common.errors import SetupError
from muster.common.protocol.machines import Hold
from muster.common.protocol.manifests import PIECE_BYTES
from muster.common.protocol.messages import FILES_PATH
from muster.workers.checkpoints.locations import hub
from muster.workers.checkpoints.locations.folder import files_in
from muster.workers.node.agent import Agent
from muster.workers.runtime.identity import Identity
from muster.workers.store.copying import Supplier, TransferError, copy
from muster.workers.store.manifest import describe
from tests.support.cluster import ADMIN, error_of, eventually, worker_settings
from tests.support.hub import hub_in_process
from tests.support.machines import ScriptedMachine
from tests.support.parrot import save_parrot
from tests.workers.store.test_stages import save_safetensors, stage_bytes

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    return save_parrot(tmp_path / "model", "word", megabytes=4)


@pytest.fixture
async def link(cluster, tmp_path):
    """Links a machine that runs nothing."""
    async with contextlib.AsyncExitStack() as stack:

        async def link(name, **options):
            agent = Agent(worker_settings(cluster.url, name=name, state_dir=str(tmp_path / name)), **options)
            await stack.enter_async_context(agent.file_transfer.opened())
            stack.push_async_callback(asyncio.wait, [serving := asyncio.create_task(agent.serve())])
            stack.callback(serving.cancel)
            await eventually(
                lambda: any(each.name == name and each.status.obeys for each in cluster.controller.machines)
            )
            return agent

        yield link


@pytest.fixture
async def listed(cluster, link, folder):
    """As another machine sees it, which has no such folder."""
    await link("controller", is_file_server=True)
    assert (await cluster.admin("POST", "models", model_path=str(folder), name="m")).is_success
    return replace(describe(str(folder), None), path="/elsewhere")


def pieces_of(folder, asked, fault=lambda offset, piece: piece):
    async def get_piece(span):
        file, offset, _ = span
        piece = (folder / describe(str(folder), None).files[file].name).read_bytes()[offset : offset + PIECE_BYTES]
        asked.append((file, offset // PIECE_BYTES))
        return fault(offset, piece)

    return Supplier(get_piece)


async def copied(folder, *how):
    await copy(source := describe(str(folder), None), folder.parent / "copies", pieces_of(folder, *how), lambda _: None)
    return (folder.parent / "copies" / source.digest / WEIGHTS).read_bytes()


async def test_a_copy_that_broke_off_goes_on_from_its_last_whole_piece(folder):
    def break_off(offset, piece):
        if offset >= 2 * PIECE_BYTES:
            raise TransferError("It broke off.")
        return piece

    with pytest.raises(TransferError):
        await copied(folder, [], break_off)
    (draft,) = folder.parent.glob("copies/*/*.part")
    draft.write_bytes(draft.read_bytes() + b"half a piece")
    assert await copied(folder, asked := []) == (folder / WEIGHTS).read_bytes()
    assert asked == [(1, 2), (1, 3), (1, 4)]


async def test_a_damaged_copy_is_never_used_and_is_made_again(folder):
    with pytest.raises(TransferError, match=f"{WEIGHTS} of .* arrived damaged"):
        await copied(folder, [], lambda offset, piece: bytes(len(piece)) if offset == PIECE_BYTES else piece)
    assert not list(folder.parent.glob(f"copies/*/{WEIGHTS}*"))
    assert await copied(folder, []) == (folder / WEIGHTS).read_bytes()

    (weights,) = folder.parent.glob(f"copies/*/{WEIGHTS}")
    os.truncate(weights, 100)
    assert await copied(folder, []) == (folder / WEIGHTS).read_bytes()


async def test_a_disk_without_room_is_found_out_before_the_first_piece(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=PIECE_BYTES))
    with pytest.raises(SetupError, match=r"needs 4 MiB more on the disk of .* and 1 MiB is free"):
        await copied(folder, asked := [])
    assert not asked


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs Linux's /dev/full")
async def test_a_disk_that_fills_up_meanwhile_keeps_what_has_arrived(folder):
    (draft := folder.parent / "copies" / describe(str(folder), None).digest / f"{WEIGHTS}.part").parent.mkdir(
        parents=True
    )
    draft.symlink_to("/dev/full")
    with pytest.raises(SetupError, match=r"No space left on device\. Free some space"):
        await copied(folder, [])
    draft.unlink()
    assert await copied(folder, asked := []) == (folder / WEIGHTS).read_bytes() and (0, 0) not in asked


async def test_a_holder_whose_files_were_written_over_is_passed_over(link, listed, folder):
    original = (await (await link("first")).file_transfer.obtain(listed) / WEIGHTS).read_bytes()
    assert original == (folder / WEIGHTS).read_bytes()
    save_parrot(folder, "other", megabytes=4)  # as a trainer does
    assert (await (await link("second")).file_transfer.obtain(listed) / WEIGHTS).read_bytes() == original

    for machine in ("first", "second"):
        shutil.rmtree(folder.parent / machine / "models")
    with pytest.raises(SetupError, match=r"No machine has .* as it was listed"):
        await (await link("third")).file_transfer.obtain(listed)


async def test_only_the_files_of_listed_models_are_read_and_only_with_the_join_token(cluster, listed, folder):
    async def get(route, headers=None, **query):
        member = Identity(worker_settings()).headers()
        return await cluster.http.get(f"{FILES_PATH}{route}", headers=headers or member, params=query)

    unlisted = describe(str(save_parrot(folder.parent / "private", "secret")), None)
    assert (await get(f"/{listed.digest}/0-0")).content == (folder / "config.json").read_bytes()
    assert [(await get("", path=path)).status_code for path in (str(folder), unlisted.path)] == [200, 404]
    assert error_of(await get(f"/{listed.digest}/0-0", ADMIN)) == (401, "invalid_join_token")
    for path in (
        f"{unlisted.digest}/0-0",
        *(f"{listed.digest}/{at}" for at in ("2-0", "-1-0", "0-999", "config.json")),
    ):
        assert error_of(await get(f"/{path}")) == (404, "model_not_listed")
    await cluster.admin("DELETE", "models/m")
    assert error_of(await get(f"/{listed.digest}/0-0")) == (404, "model_not_listed")


async def test_a_removed_models_copy_is_deleted_unless_a_worker_names_it(cluster, link, listed):
    idle, serving = await link("idle"), await link("serving")
    spare, needed = await idle.file_transfer.obtain(listed), await serving.file_transfer.obtain(listed)
    serving.workers.add_own(worker_settings(model_path=str(needed)))
    await cluster.admin("DELETE", "models/m")
    await eventually(lambda: not spare.exists())
    assert await serving.file_transfer.obtain(listed) == needed


async def test_nothing_odd_in_a_folder_stops_the_machine_that_reads_it(cluster, link, folder):
    sizes = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "head_dim"), 2**31 - 1)
    save_parrot(folder, "word", model_type="\ud800", **sizes)
    os.mkfifo(folder / "pipe.txt"), (folder / "folder.json").mkdir()
    with contextlib.suppress(OSError):  # macOS allows no such name
        (folder / os.fsdecode(b"caf\xe9.txt")).touch()
    await link("controller", is_file_server=True)
    assert (await cluster.admin("POST", "models", model_path=str(folder), name="m")).is_success
    assert [file.name for file in cluster.controller.catalog.find("m").source.files] == ["config.json", WEIGHTS]


async def test_a_hub_cache_without_the_weights_leaves_the_answer_to_other_machines(cluster, link, folder, monkeypatch):
    (folder / WEIGHTS).unlink()
    monkeypatch.setattr(hub, "cached_snapshot", lambda _: (folder, files_in(folder)))
    monkeypatch.setattr(hub, "list_repository", Mock(side_effect=SetupError("The hub is out of reach.")))
    await link("controller", is_file_server=True)
    ScriptedMachine(cluster.controller, "holder")
    assert (await cluster.admin("POST", "models", model_path="us/tiny")).is_success
    assert "has no model.safetensors" in (await cluster.admin("POST", "models", model_path=str(folder))).text


async def test_weights_that_were_saved_without_the_chat_template_are_refused(cluster, link, folder):
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    await link("controller", is_file_server=True)
    await cluster.admin("POST", "models", model_path=str(folder), name="m")
    new = save_parrot(folder.parent / "new", "other", megabytes=4)
    assert "has no chat template" in (await cluster.admin("POST", "update_weights", model_path=str(new))).text
    (new / "chat_template.jinja").write_text("{{ messages }}")
    assert "No worker had to load" in (await cluster.admin("POST", "update_weights", model_path=str(new))).text


async def test_a_folder_that_is_gone_is_not_looked_for_on_the_hub(link, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(hub, "list_repository", download := Mock())
    source = describe(folder.name, None)
    shutil.rmtree(folder)
    with pytest.raises(SetupError, match="No machine has model as it was listed"):
        await (await link("machine")).file_transfer.obtain(source)
    download.assert_not_called()


@pytest.fixture
async def on_the_hub(cluster, link, tmp_path, monkeypatch):
    """A listed model that no machine has, and the downloads that a peer has been asked for."""
    folder, asked, carry_out = save_safetensors(tmp_path / "layers"), [], Agent._carry_out

    async def noting(agent, url, task):
        asked.extend([task] if isinstance(task, Hold) and task.may_download else [])
        return await carry_out(agent, url, task)

    monkeypatch.setattr(Agent, "_carry_out", noting)
    monkeypatch.setattr(hub, "_RETRY_SECONDS", (0, 0))
    with hub_in_process(monkeypatch, tmp_path / "hub") as server:
        server.repositories["us/m"] = {file.name: file.read_bytes() for file in folder.iterdir()}
        await link("controller", is_file_server=True)
        assert (await cluster.admin("POST", "models", model_path="us/m", name="m")).is_success
        source, transfer = cluster.controller.catalog.find("m").source, (await link("stage")).file_transfer
        yield SimpleNamespace(
            server=server, folder=folder, asked=asked, obtain=lambda layers: transfer.obtain(source, layers=layers)
        )


@pytest.mark.parametrize("failures", [[True], [False, False, True], [False] * 2 + [True] * 3])
async def test_a_stage_tries_the_hub_again_and_makes_no_peer_download_the_model(on_the_hub, failures):
    on_the_hub.server.failures = left = iter(failures)
    assert stage_bytes(await on_the_hub.obtain(range(3, 4)), range(3, 4)) == stage_bytes(on_the_hub.folder, range(3, 4))
    assert not on_the_hub.asked and not list(left)


@pytest.mark.parametrize("is_hub_down", [False, True])
async def test_a_stages_full_disk_makes_no_peer_download_the_model(on_the_hub, monkeypatch, is_hub_down):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    on_the_hub.server.failures = itertools.repeat(is_hub_down)
    with pytest.raises(SetupError, match="more on the disk of"):
        await on_the_hub.obtain(range(3, 4))
    assert not on_the_hub.asked


async def test_a_stage_that_cannot_reach_the_hub_gets_its_layers_through_a_peer(on_the_hub):
    on_the_hub.server.failures = (not on_the_hub.asked for _ in itertools.count())
    assert stage_bytes(await on_the_hub.obtain(range(3, 4)), range(3, 4)) == stage_bytes(on_the_hub.folder, range(3, 4))
    assert len(on_the_hub.asked) == 1
