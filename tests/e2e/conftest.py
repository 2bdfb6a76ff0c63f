import contextlib

import pytest

from tests.support.models import save_random_model
from tests.support.processes import Machine


@pytest.fixture
def machine(tmp_path):
    with contextlib.closing(Machine(tmp_path)) as machine:
        yield machine


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, smol_folder):
    """A random model with a real tokenizer, for tests that need a worker but not its wit."""
    folder = tmp_path_factory.mktemp("tiny")
    save_random_model(folder, dtype="bfloat16", vocab_size=49_152, tokenizer_from=smol_folder)
    (folder / "generation_config.json").write_text('{"do_sample": false}')  # so no reply ends early by chance
    return folder
