"""A `cpu` worker, an `mlx` worker and a real `transformers serve`, under one name, with SmolLM2-135M-Instruct."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import SMOL, damaged_copy
from tests.support.processes import Machine, free_port

CAPITAL = {"model": "smol", "prompt": "The capital of France is", "temperature": 0, "max_tokens": 4}
VERIFY = ("muster", "verify", "smol", "--model-path", SMOL)


@pytest.fixture(scope="module")
def machine(tmp_path_factory, smol_folder):
    with contextlib.closing(Machine(tmp_path_factory.mktemp("mixed"))) as machine:
        port, common = free_port(), ["--model-path", SMOL, "--model-names", "smol", "--limit-worker-concurrency", 1]
        machine.server = machine.start(
            "transformers", "serve", SMOL, "--host", "127.0.0.1", "--port", port, "--dtype", "float32"
        )
        machine.start("launch-controller")
        workers = {
            "cpu": ["--backend", "cpu"],
            "mlx": ["--backend", "mlx", "--dtype", "float32", "--context-length", 48],  # slow without Apple's GPU
            "openai": ["--backend", "openai", "--upstream", f"http://127.0.0.1:{port}/v1"],
        }
        for command in [
            machine.start("launch-worker", "--name", name, *common, *flags) for name, flags in workers.items()
        ]:
            command.until_output("is serving")
        yield machine


def test_all_three_answer_alike_under_one_name(machine):
    sdk = machine.sdk()
    assert [(model.id, model.context_length) for model in sdk.models.list()] == [("smol", 8192)]
    with ThreadPoolExecutor(6) as pool:  # twice what the workers take at once
        replies = list(pool.map(lambda _: sdk.completions.create(**CAPITAL), range(6)))
    # A request may wait for a fast worker rather than take a slow one, so each is also asked by name.
    replies += [machine.sdk_for(name).completions.create(**CAPITAL) for name in ("cpu", "mlx", "openai")]
    assert [reply.muster["backend"] for reply in replies[6:]] == ["cpu", "mlx", "openai"]
    assert {(reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.total_tokens) for reply in replies} == {
        (" Paris. Paris is", "length", 9)
    }


def test_a_request_passes_over_the_workers_that_cannot_honour_it(machine):
    sdk = machine.sdk()
    with ThreadPoolExecutor(3) as pool:
        scored = pool.map(lambda _: sdk.completions.create(**CAPITAL | {"prompt": " cat" * 60}, logprobs=1), range(3))
        assert {reply.muster["worker"] for reply in scored} == {"cpu"}
    chat = {"model": "smol", "messages": [{"role": "user", "content": " cat" * 60}], "max_tokens": 2}
    assert sdk.chat.completions.create(**chat, response_format={"type": "json_object"}).muster["worker"] == "cpu"
    with pytest.raises(openai.BadRequestError, match="grammars"):
        machine.sdk_for("openai").chat.completions.create(**chat, response_format={"type": "json_object"})


def test_the_real_server_streams_refuses_and_is_cancelled(machine):
    sdk, story = machine.sdk_for("openai"), [{"role": "user", "content": "Tell me a very long story."}]
    chat = {"model": "smol", "messages": story, "temperature": 0}
    *chunks, last = sdk.chat.completions.create(
        **chat, max_tokens=8, stream=True, stream_options={"include_usage": True}
    )
    ours = machine.sdk_for("cpu").chat.completions.create(**chat, max_tokens=8)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ours.choices[0].message.content
    assert last.usage.total_tokens == ours.usage.total_tokens

    with pytest.raises(openai.BadRequestError, match="8192") as refusal:
        sdk.completions.create(model="smol", prompt=" cat" * 9000, stream=True)
    assert refusal.value.code == "context_length_exceeded"

    # It runs one request at a time, so the next is answered only if the endless one has really been stopped.
    with sdk.chat.completions.create(**chat, max_tokens=8000, logit_bias={2: -100}, stream=True) as endless:
        next(chunk for chunk in endless if chunk.choices[0].delta.content)
    assert sdk.completions.create(**CAPITAL).choices[0].text == " Paris. Paris is"


def test_verify_passes_sound_workers_and_catches_damaged_weights(machine, smol_folder, tmp_path):
    damaged = damaged_copy(smol_folder, tmp_path / "damaged", "model.layers.15.mlp.up_proj.weight", scale=0.05)
    sound = machine.start(*VERIFY, "--max-prompt-tokens", 300)
    assert sound.process.wait(600) == 0, sound.output
    assert all(f"{name} ({name}, " in sound.output for name in ("cpu", "mlx", "openai"))
    assert sound.output.count(" ok") == 3 + 2 + 3  # the scripts are too long for the mlx worker's context

    assert machine.start("muster", "drain", "mlx").process.wait(60) == 0  # checking it takes most of the time
    worker = machine.start("launch-worker", "--name", "bad", "--model-path", damaged, "--model-names", "smol")
    worker.until_output("is serving")
    caught = machine.start(*VERIFY, "--max-prompt-tokens", 16, "--json")
    assert caught.error_line().endswith("do not agree with the reference: bad.")
    report, _ = json.JSONDecoder().raw_decode(caught.output[caught.output.index("{") :])
    assert {row["name"]: row["passed"] for row in report["workers"]} == {
        "bad": False,
        "cpu": True,
        "openai": True,
    }
    worker.press_ctrl_c()


def test_the_attached_worker_leaves_routing_with_its_server(machine):
    machine.server.signal_all(signal.SIGKILL)
    with ThreadPoolExecutor(3) as pool:  # at once: some reach it before it has noticed
        replies = list(pool.map(lambda _: machine.sdk().completions.create(**CAPITAL), range(3)))
    assert {reply.choices[0].text for reply in replies} == {" Paris. Paris is"}
    machine.until_state("openai", "lost")
