"""One model over several processes. Without GPUs the ranks talk over gloo, which shows that it is right, not fast."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import muster
from tests.support.gpus import GPUS
from tests.support.models import FAMILIES, SMOL, save_random_model
from tests.support.processes import free_port, is_gone, wait_for

STORY = [{"role": "user", "content": "Tell me a story about a lighthouse."}]
GREEDY = {"model": "m", "messages": STORY, "temperature": 0}


def start(machine, name, model, *flags):
    return machine.start(
        "launch-worker", "--model-path", model, "--model-names", "m", "--name", name, "--threads", 1, *flags
    )


def two_nodes():
    return f"--backend cpu --tensor-parallel-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:{free_port()}".split()


def ranks_of(command):
    return command.family()[1:]


def weight_bytes(process):
    """Not its whole size: only ranks load torch, which outweighs half of so small a model."""
    return sum(region.size for region in process.memory_maps() if "muster/weights" in region.path)


def test_two_ranks_say_what_one_does_and_each_holds_less(machine, smol_folder):
    machine.start("launch-controller")
    whole, halves = (
        start(machine, name, SMOL, "--backend", "cpu", "--num-gpus", ranks)
        for name, ranks in (("whole", 1), ("halves", 2))
    )
    for worker in (whole, halves):
        worker.until_output("is serving")

    def say(name, **options):
        return [
            each.message.content for each in machine.sdk_for(name).chat.completions.create(**GREEDY | options).choices
        ]

    (alone,), ranks = ranks_of(whole), ranks_of(halves)
    saved = [(weight_bytes(alone) - weight_bytes(rank)) >> 20 for rank in ranks]
    print(f"The ranks take {saved} MiB less than one alone")
    assert len(saved) == 2 and min(saved) > 80  # of about 200 MiB of packed weights
    assert "Rank 0 of 2 holds 47% of the weights" in halves.output and "Rank 1 of 2 holds 53%" in halves.output
    assert say("halves", max_tokens=40) == say("whole", max_tokens=40)
    sampled = {"n": 3, "seed": 1, "temperature": 1, "max_tokens": 8}
    assert say("halves", **sampled) == say("whole", **sampled)


@pytest.mark.parametrize(
    ("backend", "family", "ranks"),
    [
        ("cpu", "qwen3, tuned yarn, biases", 3),  # more ranks than key/value heads
        pytest.param("cuda", "llama, biases, sharded", 2, marks=[pytest.mark.gpu(count=2)] if GPUS else []),
    ],
)
def test_a_runtime_starts_its_ranks_and_they_score_as_one(tmp_path, smol_folder, backend, family, ranks):
    folder = save_random_model(
        tmp_path, **FAMILIES[family] | {"shard_size": "1GB"}, vocab_size=49_200, tokenizer_from=smol_folder
    )
    sizes = {"dtype": "float32", "limit_worker_concurrency": 3, "max_prefill_tokens": 16, "context_length": 64}

    def scores(**options):
        with muster.Runtime(folder, threads=1, **sizes, **options) as runtime:
            prompts = [[5, 49_151, 30_000] * 9, [24_600, 7]]
            reply = runtime.completion(prompts, echo=True, logprobs=0, max_tokens=6, temperature=0)
        return [score for choice in reply["choices"] for score in choice["logprobs"]["token_logprobs"][1:]]

    with ThreadPoolExecutor(2) as pool:
        shared, alone = pool.map(
            lambda options: scores(**options), [{"backend": backend, "tensor_parallel_size": ranks}, {"backend": "cpu"}]
        )
    assert len(shared) == 39 and shared == pytest.approx(alone, abs=1e-3)


def test_a_dead_or_frozen_rank_ends_the_group_and_its_reply_goes_on_elsewhere(machine, tiny_folder):
    machine.start("launch-controller")
    group = start(machine, "group", tiny_folder, "--backend", "cpu", "--tensor-parallel-size", 2).until_output(
        "is serving"
    )
    asked = GREEDY | {"max_tokens": 400, "logit_bias": {"100": 100}}
    spare = None
    for round, (fault, words) in enumerate(
        [(signal.SIGKILL, "ank"), (signal.SIGSTOP, "Rank 1 of this model has been silent")]
    ):
        group.until_output("is serving", times=round + 1)
        ranks = ranks_of(group)
        stream = iter(
            machine.sdk().chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
        )
        next(stream), next(stream)
        ranks[1].send_signal(fault)
        spare = spare or start(machine, "spare", tiny_folder, "--backend", "cpu")
        *_, last = stream
        assert (last.usage.completion_tokens, last.muster["moves"]) == (400, 1)
        wait_for(lambda ranks=ranks: all(map(is_gone, ranks)))
        group.until_output(words)
        spare.process.terminate()
        spare.process.wait(30)
        spare = None
    ranks = ranks_of(group.until_output("is serving", times=3))
    if sys.platform == "linux":
        ranks[1].send_signal(signal.SIGSTOP)  # even then
    group.process.kill()
    wait_for(lambda: all(map(is_gone, ranks)), 20)
    assert len(ranks) == 2 and "Traceback" not in group.output


def test_nodes_meet_in_any_order_and_again_after_one_is_lost(machine, tiny_folder):
    machine.start("launch-controller")
    flags = two_nodes()
    second = start(machine, "b", tiny_folder, *flags, "--node-rank", 1).until_output("Waiting for node 0")
    first = start(machine, "a", tiny_folder, *flags, "--max-total-tokens", 320).until_output("is serving")
    before = machine.sdk().chat.completions.create(**GREEDY, max_tokens=8).choices
    assert list(machine.workers()) == ["a"] and machine.workers()["a"]["max_total_tokens"] == 320

    (leader,) = ranks_of(first)
    leader.kill()
    first.until_output("is serving", times=2)
    assert machine.sdk().chat.completions.create(**GREEDY, max_tokens=8).choices == before
    assert second.output.count("Node 1 holds its part") == 2 and "Traceback" not in first.output + second.output


def test_nodes_that_differ_say_so(machine, tiny_folder):
    flags = two_nodes()
    nodes = [
        start(machine, "a", tiny_folder, *flags),
        start(machine, "b", tiny_folder, *flags, "--node-rank", 1, "--dtype", "float32"),
    ]
    assert any("The nodes differ" in line for line in [node.error_line() for node in nodes])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--nnodes", 2, "--tensor-parallel-size", 2], "--dist-init-addr"),
        (["--nnodes", 2, "--tensor-parallel-size", 3], "multiple of 2"),
        (["--node-rank", 1], "count from 0"),
        (["--gpus", "0;1"], "such as 0,1"),
        (["--backend", "cpu", "--tensor-parallel-size", 7], "6 attention heads"),
        (["--backend", "cuda"], "The cuda backend cannot run"),
    ],
)
def test_what_cannot_work_is_one_line(machine, tiny_folder, flags, words):
    env = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    assert words in machine.start("launch-worker", "--model-path", tiny_folder, *flags, env=env).error_line()
