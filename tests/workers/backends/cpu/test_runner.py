"""The runner under tensor parallelism, and scoring a prompt."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from muster.workers.backends.cpu.kernels.thread_pool import ThreadPool
from muster.workers.backends.cpu.precision import Precision
from muster.workers.backends.cpu.runner import CpuRunner
from muster.workers.engine.scheduler import Scheduler
from muster.workers.models.forward_batch import build_forward_batch
from muster.workers.models.sharding import shard_spec
from muster.workers.parallel.tensor.group import Group
from tests.support.cpu import Run, cpu_runner, layout_for, new_sequence, prompt_logits, spec_of
from tests.support.families import prompt_of, save_case
from tests.support.gguf_files import write_llama
from tests.support.models import save_random_model

PROMPT = [token % 200 for token in prompt_of(150)]


class ThreadGroup(Group):
    """Ranks that are threads. tests/e2e/test_tensor_parallel.py has the ones that are processes."""

    def __init__(self, rank, posted, barrier):
        super().__init__(rank, barrier.parties)
        self._posted, self._barrier = posted, barrier

    def _exchange(self, array):
        self._posted[self.rank] = array.copy()
        self._barrier.wait()
        every = [self._posted[rank] for rank in range(self.size)]
        self._barrier.wait()
        return every

    def all_reduce(self, array):
        array[:] = sum(self._exchange(array))
        return array

    def all_gather(self, columns, width):
        return np.hstack(self._exchange(np.pad(columns, [(0, 0), (0, width - columns.shape[1])])))


def sharded_logits(spec, size):
    layout, posted, barrier = layout_for(spec, 256), {}, threading.Barrier(size, timeout=60)
    ranks = [
        CpuRunner(shard_spec(spec, rank, size), layout, Precision(), ThreadPool(1), ThreadGroup(rank, posted, barrier))
        for rank in range(size)
    ]
    scheduler = Scheduler(ranks[0].cache)
    scheduler.add(new_sequence(PROMPT, 1))
    batch = build_forward_batch(scheduler.schedule(512), ranks[0].cache)
    batch = batch._replace(logits_indices=np.arange(0, len(PROMPT), 2))
    with ThreadPoolExecutor(size) as threads:
        first, *others = threads.map(lambda runner: runner.compute(batch), ranks)
    assert all(np.array_equal(first, other) for other in others)
    return first


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("case", ["llama", "gemma3_text", "granite"])
def test_ranks_give_the_logits_of_the_whole(tmp_path, case, size):
    save_case(tmp_path, case)
    spec = spec_of(tmp_path)
    assert np.abs(sharded_logits(spec, size) - prompt_logits(spec, PROMPT)[::2]).max() < 1e-4


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_ranks_share_a_quantised_gguf(tmp_path, format):
    write_llama(path := tmp_path / "model.gguf", format, hidden=256)
    whole = prompt_logits(path, PROMPT)[::2]
    # Sums in another order round some activations the other way.
    assert (sharded_logits(spec_of(path), 2) - whole).std() < 0.03 * whole.std()


def test_a_prompt_is_scored_a_few_rows_at_a_time_beside_other_requests(tmp_path):
    write_llama(path := tmp_path / "model.gguf", "F16")
    runner, logits = cpu_runner(path), prompt_logits(path, PROMPT)
    scored, plain = new_sequence(PROMPT, 1, logprobs=0), new_sequence(PROMPT[1:9], 1)
    scored.prompt_logprobs = []
    scheduler = Scheduler(runner.cache)
    for sequence in (scored, plain):
        scheduler.add(sequence)
    while not scheduler.is_idle:
        batch = scheduler.schedule(512)
        scheduler.record(batch, runner.collect(runner.submit(batch)))
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    found = [each.chosen for each in scored.prompt_logprobs]
    assert found == pytest.approx(expected[np.arange(len(PROMPT) - 1), PROMPT[1:]], abs=1e-4)
    assert scored.token_ids[-1] == logits[-1].argmax()
    assert plain.token_ids[-1] == prompt_logits(path, PROMPT[1:9])[-1].argmax()


def test_a_trainer_may_save_over_the_safetensors_that_are_served(tmp_path):
    runner = cpu_runner(folder := save_random_model(tmp_path))
    before = Run(runner, [PROMPT], 4).logits
    (weights := folder / "model.safetensors").write_bytes(bytes(weights.stat().st_size))
    assert np.array_equal(Run(runner, [PROMPT], 4).logits, before)
