"""Lazy views give what NumPy gives for the same operations."""

import os

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from muster.common.errors import SetupError
from muster.workers.checkpoints.formats import FORMATS
from muster.workers.checkpoints.tensor import concatenate, from_array, from_bytes, mxfp4, stack
from muster.workers.checkpoints.weight_source import WeightSource

VALUES = np.random.default_rng(0).integers(-100, 100, (3, 10, 64)).astype(np.float32)  # exact in every float format
ORDER = [7, 0, 3, 3]


@pytest.fixture
def path(tmp_path):
    save_file({"experts": VALUES.astype(np.float16), "vector": VALUES[0, 0]}, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def stored(path, name="experts"):
    return WeightSource.from_safetensors({}, [path]).tensor(name)


VIEWS = {
    "whole": (lambda t: t, lambda a: a),
    "rows": (lambda t: t.rows(slice(2, 7)), lambda a: a[:, 2:7]),
    "rows by index": (lambda t: t.rows(ORDER), lambda a: a[:, ORDER]),
    "no rows": (lambda t: t.rows(slice(0, 0)), lambda a: a[:, :0]),
    "experts": (lambda t: t.take([2, 0], axis=0), lambda a: a[[2, 0]]),
    "one expert": (lambda t: t.expert(1), lambda a: a[1]),
    "columns": (lambda t: t.columns(slice(5, 40)), lambda a: a[..., 5:40]),
    "columns by index": (lambda t: t.columns(ORDER), lambda a: a[..., ORDER]),
    "transposed": (lambda t: t.transpose().rows(slice(1, None, 2)), lambda a: a.swapaxes(1, 2)[:, 1::2]),
    "reshaped": (lambda t: t.reshape(-1, 48).rows(ORDER), lambda a: a.reshape(-1, 48)[ORDER]),
    "of a vector": (lambda t: t.expert(0).expert(1).rows(ORDER), lambda a: a[0, 1, ORDER]),
    "mapped": (lambda t: t.map("1 + x", lambda x: 1 + x), lambda a: 1 + a),
    "bfloat16": (lambda t: t.astype("BF16"), lambda a: a),
    "stacked": (lambda t: stack([t.expert(2), t.expert(0).astype("BF16")]), lambda a: a[[2, 0]]),
    "joined": (
        lambda t: concatenate([t.rows(ORDER), t]).rows(slice(2, 9)),
        lambda a: np.concatenate([a[:, ORDER], a], axis=1)[:, 2:9],
    ),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_equals_numpys(path, name):
    view, expected = VIEWS[name][0](stored(path)), VIEWS[name][1](VALUES)
    assert view.shape == expected.shape and view.nbytes == view.read().nbytes
    assert np.array_equal(view.to_float32(), expected)


def test_keys_tell_views_apart_and_follow_the_file(path):
    keys = [view(stored(path)).key for view, _ in VIEWS.values()]
    assert len(set(keys)) == len(keys)
    assert keys == [view(stored(path)).key for view, _ in VIEWS.values()]
    save_file({"experts": -VALUES.astype(np.float16), "vector": VALUES[0, 0]}, path)
    assert not set(keys) & {view(stored(path)).key for view, _ in VIEWS.values()}


def test_a_row_reader_outlives_its_file(path):
    read = concatenate([stored(path).expert(2), stored(path).expert(0)]).row_reader()
    os.link(path, linked := path.with_name("linked"))
    linked.rename(path.with_name("moved")).chmod(0o400)
    path.unlink()
    path.write_bytes(b"another file")
    assert np.array_equal(read(np.array([12, 3, 3])), np.concatenate([VALUES[2], VALUES[0]])[[12, 3, 3]])


@pytest.mark.parametrize("kept", [1, 0.1])
def test_a_row_reader_refuses_a_file_that_was_written_over(path, kept):
    os.utime(path, (0, 0))
    read = stored(path).expert(2).row_reader()
    path.write_bytes(bytes(int(kept * path.stat().st_size)))
    with pytest.raises(SetupError, match="was changed while it was served"):
        read(np.array([3]))


def test_a_row_reader_with_a_copy_goes_on_when_its_file_is_written_over(path, tmp_path):
    read = stored(path).expert(2).row_reader(tmp_path / "copies")
    path.write_bytes(b"the next checkpoint")
    assert np.array_equal(read(np.array([3, 0])), VALUES[2][[3, 0]])
    assert not any((tmp_path / "copies").iterdir())


def test_bfloat16_rounds_to_the_nearest_even():
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20], np.float32)
    assert from_array(values, "BF16").to_float32().tolist() == [1, 1 + 2**-6, 1 + 2**-7]


def test_whole_blocks_are_cut_without_changing_the_format():
    data = gguf.quantize(VALUES, gguf.GGMLQuantizationType.Q4_0)
    cut = from_bytes("Q4_0", VALUES.shape, data).columns(slice(32, 64))
    assert cut.format == "Q4_0" and np.array_equal(cut.read(), data[..., 18:])


def test_mxfp4_from_safetensors_takes_ggufs_layout():
    random = np.random.default_rng(0)
    codes, exponents = random.integers(0, 16, (2, 3, 2, 32), np.uint8), random.integers(120, 130, (2, 3, 2), np.uint8)
    blocks = codes[..., 0::2] | codes[..., 1::2] << 4
    tensor = mxfp4(from_bytes("U8", blocks.shape, blocks), from_bytes("U8", exponents.shape, exponents))
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    expected = np.concatenate([levels, -levels])[codes] * 2.0 ** (exponents[..., None].astype(int) - 127)
    assert np.array_equal(gguf.dequantize(tensor.read(), gguf.GGMLQuantizationType.MXFP4), expected.reshape(2, 3, 64))


def test_the_formats_have_the_gguf_packages_numbers_and_sizes():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":  # no file holds it, and the package still has its old size
            assert FORMATS[kind.name] == (*sizes, kind.value)
