"""`muster.Runtime`, and through it the real models of the `transformers` backend."""

import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest
from transformers import AutoTokenizer

import muster
from tests.support.images import drawn, image_part, text_part
from tests.support.models import MINILM, damaged_copy, downloaded, reference_greedy, reference_model
from tests.support.processes import is_gone, wait_for

GPT2, VLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolVLM-256M-Instruct"


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(autouse=True)
def leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert all(map(is_gone, set(psutil.Process().children(recursive=True)) - before))


async def test_it_works_inside_a_running_event_loop_and_can_start_again(tiny_folder):
    runtime = muster.Runtime(tiny_folder, model_names=["a", "b"], api_keys="sesame", context_length=64)
    with pytest.raises(muster.MusterError, match="not running"):
        runtime.completion("Hi")
    before = set(psutil.Process().children(recursive=True))
    runtime.start()
    try:
        family = set(psutil.Process().children(recursive=True)) - before
        text = runtime.completion("Hi", max_tokens=5)["choices"][0]["text"]
        assert (
            "".join(chunk["choices"][0]["text"] for chunk in runtime.completion("Hi", max_tokens=5, stream=True))
            == text
        )
        said = runtime.chat_completion(user("Hi"), max_tokens=5)["choices"][0]["message"]["content"]
        chunks = runtime.chat_completion(user("Hi"), max_tokens=5, stream=True)
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == said
        assert [model.id for model in openai.OpenAI(base_url=f"{runtime.url}/v1", api_key="sesame").models.list()] == [
            "a",
            "b",
        ]
        with pytest.raises(muster.RequestError, match="64 tokens") as refusal:
            next(runtime.completion("Hi " * 99, stream=True))
        assert (refusal.value.problem.status, refusal.value.problem.code) == (400, "context_length_exceeded")
    finally:
        runtime.stop()
    assert family and all(map(is_gone, family))
    with runtime:
        assert runtime.completion("Hi", max_tokens=5)["choices"][0]["text"] == text


def test_what_cannot_start_raises():
    with pytest.raises(muster.SetupError, match="no folder"):
        muster.Runtime("./no/such/folder").start()
    with pytest.raises(TypeError, match="no option 'treads'"):
        muster.Runtime("m", treads=2)
    with pytest.raises(TypeError, match="'dtype'"):
        muster.Runtime("m", dtype="int3")
    with pytest.raises(ValueError, match="at least 1"):
        muster.Runtime("m", threads=0)


@pytest.fixture
def example(tmp_path):
    """A folder with the manual's example of a backend."""
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "BaseModelWorker" in block)
    assert len(code.splitlines()) <= 30
    (tmp_path / "parrot.py").write_text(code)
    return tmp_path


def test_the_manuals_backend_serves(machine, example):
    machine.start("muster", "up", "--backend", "parrot:Parrot", "--model-names", "parrot").until_output("Muster is up")
    reply = machine.sdk().chat.completions.create(model="parrot", messages=user("Pieces of eight"), max_tokens=2)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Pieces of ", "length")
    assert (reply.usage.total_tokens, reply.muster["backend"]) == (5, "parrot")
    with pytest.raises(openai.BadRequestError, match="Say something"):
        machine.sdk().completions.create(model="parrot", prompt=" ", stream=True)
    machine.close()


@pytest.mark.parametrize("ending", ["forgets to stop", "is killed"])
def test_a_script_needs_no_main_guard_and_leaves_nothing_behind(example, ending):
    (example / "script.py").write_text(
        "import muster\n"
        "runtime = muster.Runtime(backend='parrot:Parrot', model_names='parrot').start()\n"
        "print(runtime.completion('a b')['choices'][0]['text'], flush=True)\n"
        "input()\n"
    )
    with subprocess.Popen(
        [sys.executable, example / "script.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as script:
        assert script.stdout.readline() == b"a b \n"
        family = psutil.Process(script.pid).children(recursive=True)
        script.send_signal(signal.SIGKILL) if ending == "is killed" else script.communicate(b"\n", timeout=60)
    wait_for(lambda: all(map(is_gone, family)), 30)


def test_gpt2_completes_as_transformers_does_and_chats_only_with_a_template():
    folder = downloaded(GPT2)
    tokenizer, prompts = (
        AutoTokenizer.from_pretrained(folder),
        ["Hello", "The old lighthouse keeper said that", "1, 2, 3,"],
    )
    expected = [
        tokenizer.decode(reference_greedy(reference_model(folder), tokenizer.encode(each), 12)[0]) for each in prompts
    ]
    with muster.Runtime(GPT2) as runtime:
        reply = runtime.completion(prompts, max_tokens=12, temperature=0)
        assert ([choice["text"] for choice in reply["choices"]], reply["muster"]["backend"]) == (
            expected,
            "transformers",
        )
        with pytest.raises(muster.RequestError, match="--chat-template"):
            runtime.chat_completion(user("Hello"))
        with pytest.raises(muster.RequestError, match="1024 tokens"):
            runtime.completion([1] * 1024)
    with muster.Runtime(GPT2, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}") as runtime:
        reply = runtime.chat_completion(user("Hello"), max_tokens=12, temperature=0)
        assert reply["choices"][0]["message"]["content"] == expected[0]


def test_a_vision_model_sees_a_drawn_picture():
    with muster.Runtime(VLM) as runtime:

        def ask(*images, question="What colour is the circle?"):
            parts = [*(image_part(image, detail="low") for image in images), text_part(question)]
            reply = runtime.chat_completion(user(parts), max_tokens=8, temperature=0)
            return reply["choices"][0]["message"]["content"].lower(), reply["usage"]

        with ThreadPoolExecutor() as pool:
            (red, usage), (blue, _) = pool.map(ask, [drawn("red"), drawn("blue", format="JPEG")])
        assert "red" in red and "blue" in blue
        again, reused = ask(drawn("red"))
        assert again == red and reused["prompt_tokens_details"]["cached_tokens"] > 64
        _, typed = ask(drawn("red"), question="What colour is the circle?<image><end_of_utterance>")
        assert 6 < typed["prompt_tokens"] - usage["prompt_tokens"] < 30  # as text
        assert ask(question="Say hello.")[0]
        with pytest.raises(muster.RequestError, match="Image 2"):
            ask(drawn(), b"not an image")
        with pytest.raises(muster.RequestError, match="8192 tokens"):
            runtime.chat_completion(user([image_part(drawn())] * 20))


def test_encode_and_verify_an_embedding_model(machine, tmp_path):
    with muster.Runtime(MINILM, port=machine.port, state_dir=machine.state, name="good") as runtime:
        cat, kitten, tax = np.array(runtime.encode(["A cat", "A kitten", "Income tax"]))
        assert cat @ kitten > 0.6 > cat @ tax
        assert runtime.encode("A cat") == pytest.approx(cat, abs=1e-5)

        damaged = damaged_copy(downloaded(MINILM), tmp_path / "damaged", "encoder.layer.3.output.dense.weight", 0.05)
        machine.start("launch-worker", "--name", "bad", "--model-path", damaged, "--model-names", MINILM).until_output(
            "is serving"
        )
        assert machine.start("muster", "verify", MINILM).error_line().endswith("the reference: bad.")
        assert f"Name one of: {MINILM}" in machine.start("muster", "verify", "typo").error_line()
        assert "admin key is wrong" in machine.start("muster", "verify", MINILM, "--admin-key", "guess").error_line()
    assert "Cannot reach the controller" in machine.start("muster", "verify", MINILM).error_line()
    machine.close()
