"""The weight cache, through the packer."""

import os
import resource
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from muster.common.errors import SetupError
from muster.workers.backends.cpu.packing import weights
from muster.workers.backends.cpu.packing.cache import WeightCache
from muster.workers.backends.cpu.packing.weights import Packer
from muster.workers.backends.cpu.precision import Precision
from muster.workers.checkpoints.tensor import StoredTensor
from tests.support.matmul_blocks import random_tensor
from tests.support.matmul_runs import multiply, normal, pack

pytestmark = pytest.mark.slow

TENSORS = [random_tensor("Q8_0", 256, 512, seed=seed) for seed in range(3)]
X = normal(3, 512)


@pytest.fixture(scope="module")
def expected():
    return multiply(pack(TENSORS[0]), X)


@pytest.fixture
def folder(tmp_path, monkeypatch, expected):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(weights, "SMALLEST_CACHED", 0)
    return tmp_path / "muster/weights"


@pytest.fixture
def packings(monkeypatch):
    """The tensors that were packed, and not mapped."""
    packed, pack_panels = [], weights.pack_panels
    monkeypatch.setattr(
        weights, "pack_panels", lambda tensor, *rest: packed.append(tensor) or pack_panels(tensor, *rest)
    )
    return packed


def stored(tensor, path, version="1"):
    path.write_bytes(tensor.read())
    return StoredTensor(tensor.format, tensor.shape, path, 0, version)


def test_a_second_start_maps_what_the_first_packed(folder, packings, expected):
    for _ in range(2):
        assert np.array_equal(multiply(pack(TENSORS[0]), X), expected)
    assert len(packings) == 1


def test_a_changed_file_or_precision_is_packed_anew(folder, tmp_path, expected):
    pack(stored(TENSORS[1], tmp_path / "model"))
    assert np.array_equal(multiply(pack(stored(TENSORS[0], tmp_path / "model", version="2")), X), expected)
    floats = random_tensor("F32", 32, 512)
    assert not np.array_equal(multiply(pack(floats), X), multiply(pack(floats, precision=Precision(bits=8)), X))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1],
        lambda data: data[:5000] + bytes(4096) + data[9096:],
        lambda data: data[:777] + bytes([data[777] ^ 1]) + data[778:],
        lambda data: data[:-60] + bytes([data[-60] ^ 1]) + data[-59:],
        lambda data: data[64:],
    ],
    ids=["empty", "halved", "a byte short", "a lost page", "a bit of a weight", "a bit of the index", "shifted"],
)
def test_a_damaged_file_is_rebuilt(folder, expected, damage, caplog):
    pack(TENSORS[0])
    (path,) = folder.glob("*.packed")
    path.write_bytes(damage(sound := path.read_bytes()))
    assert np.array_equal(multiply(pack(TENSORS[0]), X), expected)
    assert path.read_bytes() == sound and "damaged" in caplog.text


def test_what_a_killed_worker_or_a_removed_model_left_is_removed(folder, tmp_path):
    pack(stored(TENSORS[0], tmp_path / "model"))
    pack(stored(TENSORS[1], tmp_path / "kept", version="2"))
    (folder / "abc.partial").write_bytes(b"half")
    (tmp_path / "model").unlink()
    WeightCache().remove_orphans()
    assert [path.suffix for path in folder.iterdir() if path.suffix != ".lock"] == [".packed"]


def test_the_least_used_file_is_evicted_but_never_one_in_use(folder, packings, caplog):
    room_for_two = Precision(weight_cache_size=int(2.5 * TENSORS[0].nbytes))
    for index in (0, 1, 0, 2):
        for path in folder.glob("*.packed"):
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        pack(TENSORS[index], precision=room_for_two)
    in_use = [pack(TENSORS[index], precision=room_for_two) for index in (0, 2)]
    assert packings == TENSORS
    files = set(folder.glob("*.packed"))
    pack(TENSORS[1], precision=room_for_two)
    assert set(folder.glob("*.packed")) == files and len(files) == len(in_use)
    assert "--weight-cache-size is too small" in caplog.text


def test_by_default_files_are_evicted_to_keep_a_tenth_of_the_disk_free(folder, monkeypatch, caplog):
    size, others = TENSORS[0].nbytes, 87.5

    def disk_usage(path):
        free = (100 - others) * size - sum(each.stat().st_size for each in folder.iterdir())
        return SimpleNamespace(total=100 * size, free=free)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    for tensor in TENSORS:
        pack(tensor)
    assert len(files := set(folder.glob("*.packed"))) == 2 and not caplog.text
    others = 89.5
    pack(random_tensor("Q8_0", 256, 512, seed=9))
    assert set(folder.glob("*.packed")) == files and "of the disk free" in caplog.text


def test_files_of_other_packing_code_go_when_a_model_is_packed(folder, monkeypatch):
    pack(TENSORS[0])
    (old,) = folder.glob("*.packed")
    WeightCache().remove_orphans()
    assert old.exists()
    monkeypatch.setattr(weights, "source_hash", lambda module: "upgraded")
    pack(TENSORS[1])
    assert not old.exists()


def test_a_disk_that_fills_while_writing_falls_back_to_memory(folder, expected, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (TENSORS[0].nbytes // 2, limits[1]))
    try:
        linear = pack(TENSORS[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert np.array_equal(multiply(linear, X), expected) and "packed in memory" in caplog.text
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}


def test_experts_beyond_memory_need_the_file(folder):
    packer = Packer(Precision(weight_cache_size=1000), exceeds_memory=True)
    packer.pack(TENSORS[0])
    with pytest.raises(SetupError, match=r"--weight-cache-size is too small.*--experts-from-disk"):
        packer.finish()


def test_experts_beyond_memory_may_take_more_than_the_default_share_of_the_disk(folder, monkeypatch):
    disk = SimpleNamespace(total=8 << 30, free=7 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)

    def fetch(size, *, exceeds_memory):
        return WeightCache().fetch(str(size), size, [], lambda: [np.ones(64, np.uint8)], exceeds_memory=exceeds_memory)

    with pytest.raises(OSError, match="by default a quarter of the disk, is too small"):
        fetch(5 << 30, exceeds_memory=False)
    assert fetch(5 << 30, exceeds_memory=True).data.sum() == 64
    with pytest.raises(OSError, match=r"would leave under 1\.0 GiB of the disk free"):
        fetch(7 << 30, exceeds_memory=True)


def test_a_file_beyond_the_default_limit_is_not_counted_in_it(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 20, free=8 << 30))
    for key, size in {"first": 1 << 10, "experts": 1 << 19, "second": 1 << 10}.items():
        WeightCache().fetch(key, size, [], lambda size=size: [np.ones(size, np.uint8)], exceeds_memory=key == "experts")
    assert {path.stem for path in folder.glob("*.packed")} == {"first", "experts", "second"}


def test_workers_that_start_at_once_pack_once(folder, packings, expected):
    with ThreadPoolExecutor(4) as workers:  # each opens the files for itself, so their locks exclude as processes' do
        linears = list(workers.map(pack, [TENSORS[0]] * 4))
    assert len(packings) == 1 and all(np.array_equal(multiply(each, X), expected) for each in linears)


def test_packing_takes_bounded_memory(folder, tmp_path):
    with (tmp_path / "experts").open("wb") as file:
        file.truncate(size := 64 * 1024 * 1024 // 32 * 34)
    tracemalloc.start()
    pack(StoredTensor("Q8_0", (64, 1024, 1024), tmp_path / "experts", 0, "1"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 4 and next(folder.glob("*.packed")).stat().st_size > size
