"""A model split over real machines gives one machine's replies, while its stages are killed, frozen and drained."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.gguf_files import write_llama
from tests.support.processes import wait_for

STORY = "Once upon a time there was a prompt that several requests shared. " * 2
REQUESTS = [
    {"prompt": STORY + "One", "temperature": 0, "logprobs": 2},
    {"prompt": STORY + "Two", "temperature": 0.9, "seed": 1, "n": 2},
    {"prompt": "Three", "temperature": 1, "seed": 2, "extra_body": {"guided_regex": "[a-m ]{150}"}},
]


def test_no_reply_changes_when_a_stage_or_the_head_is_lost(site):
    model = write_llama(site.folder / "model.gguf", layers=4)
    site.start_controller("--queue-timeout", 5)
    site.join("whole", "--model-path", model, "--model-names", "whole", "--threads", 1, backend="cpu")
    machines = {name: site.join(name, "--threads", 1, backend="cpu") for name in ("a", "b", "c")}
    site.until_machines("whole", *machines)
    site.muster("models", "add", model, "--name", "split", "--split", 2)
    site.until_state("whole", "ready")
    create = site.sdk().completions.create

    def reply(name, request):
        return create(model=name, max_tokens=150, logit_bias={"2": -100}, **request).choices

    def holder(index):
        return machines[site.model("split")["stages"][index]["machine"]]

    expected, answered, is_done = [reply("whole", request) for request in REQUESTS], [], False
    assert [stage["layers"] for stage in site.model("split")["stages"]] in ([[0, 1], [2, 3]], [[0, 0], [1, 3]])

    def keep_asking(number):
        while not is_done:
            assert reply("split", REQUESTS[number]) == expected[number]
            answered.append(number)

    def until_more_are_answered():
        count = len(answered) + 2 * len(REQUESTS)
        wait_for(lambda: len(answered) > count or any(caller.done() for caller in callers))

    frozen = None

    def freeze():
        nonlocal frozen
        (frozen := holder(1)).signal_all(signal.SIGSTOP)

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_asking, number) for number in range(len(REQUESTS))]
        try:
            until_more_are_answered()
            for strike in (
                lambda: holder(1).family()[1].kill(),
                lambda: holder(0).family()[1].kill(),
                freeze,  # the spare machine takes its layers
                lambda: holder(1).process.send_signal(signal.SIGTERM),  # the head's machine is the only one left
            ):
                strike()
                until_more_are_answered()
        finally:
            is_done = True
    for caller in callers:
        caller.result()

    # With nowhere to go, callers are told so. The model comes back with the frozen machine.
    last = holder(0)
    stream = create(model="split", prompt="Hi", max_tokens=2000, n=4, logit_bias={"2": -100}, stream=True)
    next(stream)
    last.signal_all(signal.SIGKILL)
    with pytest.raises(openai.APIError, match="No worker could take the request within 5 s"):
        list(stream)
    assert site.ask("split").status_code == 503
    frozen.signal_all(signal.SIGCONT)
    wait_for(lambda: site.model("split")["state"] == "ready")
    assert reply("split", REQUESTS[0]) == expected[0]
