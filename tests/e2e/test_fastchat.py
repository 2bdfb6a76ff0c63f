"""Both sides of FastChat's protocol as real processes, each speaking it to the other."""

import httpx

from tests.support.processes import free_port, wait_for

STORY = [{"role": "user", "content": "Tell me a story."}]


def test_a_worker_on_its_port_joins_through_the_bridge_and_answers_as_it_does_natively(machine, tiny_folder):
    port = free_port()
    machine.start("launch-controller", "--allow_fastchat_workers=127.0.0.1").until_output("Muster is up")
    flags = ["--model_path", tiny_folder, "--model-names", "m", "--name", "own", "--threads", 1]
    worker = machine.start("launch-worker", *flags, "--port", port).until_output("is serving")
    machine.http.post("/register_worker", json={"worker_name": f"http://127.0.0.1:{port}"}).raise_for_status()
    machine.until_state(bridged := f"fastchat-127.0.0.1-{port}", "ready")
    wait_for(lambda: machine.http.get("/ready").is_success)

    own, through = (
        machine.sdk_for(name).chat.completions.create(model="m", messages=STORY, max_tokens=12, temperature=0)
        for name in ("own", bridged)
    )
    assert (through.choices, through.usage.total_tokens) == (own.choices, own.usage.total_tokens)
    scored = {"prompt": "The sea is", "max_new_tokens": 2, "logprobs": 1}
    frame = httpx.post(f"http://127.0.0.1:{port}/worker_generate", json=scored, trust_env=False).json()
    assert "".join(frame["logprobs"]["tokens"]) == frame["text"] and frame["logprobs"]["token_logprobs"][0] is None

    assert (
        f"Port {port} is in use" in machine.start("launch-worker", *flags, "--no-register", "--port", port).error_line()
    )
    assert "Add --port" in machine.start("launch-worker", *flags, "--conv_template", "x").error_line()
    worker.process.terminate()
    assert worker.process.wait(60) == 0 and "Traceback" not in worker.output
