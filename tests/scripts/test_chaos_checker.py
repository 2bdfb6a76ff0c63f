"""The chaos run's checker finds each kind of fault in a history, and none in a sound one."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
from chaos.checker import Checker, leaks, troubles
from chaos.coverage import by_fault, gaps
from chaos.history import Choice, Fault, History, Holdings, Reply, Tokens
from chaos.workload import TOOLS

PERSON = '{"who": "baker", "age": 7}'
PLAIN = {"max_tokens": 4}
POOLS = {
    "hybrid": [PLAIN],
    "split": [PLAIN],
    "supervised": [PLAIN | {"logit_bias": {}}, {"response_format": {}}, {"tools": TOOLS}],
}
REVOKED = {"ada": (9.0, 10.0)}


def reply(model="hybrid", number=0, text="abcd", calls=None, logprobs=(1, 2), finishes=("length",), **fields):
    choices = {0: Choice(text, calls or {}, list(logprobs), list(finishes))}
    usual = {"began": 1, "ended": 2, "worker": f"{model}-a", "choices": choices, "tokens": Tokens(7, 4, 0)}
    return Reply(model, number, "ada", **usual | fields)


def part(text, **fields):
    return reply(text=text, logprobs=[1], finishes=[], tokens=None, **fields)


CHECKER = Checker(POOLS, {"hybrid": {0: reply()}, "supervised": {number: reply("supervised") for number in range(3)}})


@pytest.mark.parametrize(
    ("seen", "kind"),
    [
        (reply(), None),
        (reply(tokens=Tokens(7, 4, 6), moves=2), None),
        (reply(text="abd"), "altered"),
        (reply(text="abbcd"), "altered"),
        (reply("split", text="abce"), "altered"),
        (reply(logprobs=[1, 3]), "altered"),
        (reply(finishes=["stop"]), "altered"),
        (reply(tokens=Tokens(7, 5, 0)), "altered"),
        (reply(finishes=["length", "length"]), "malformed"),
        (reply(choices={}), "malformed"),
        (reply(tokens=None), "malformed"),
        (part("ab", error="worker_lost"), "lost"),
        (part("ab", is_hung_up=True), None),
        (part("ac", is_hung_up=True), "altered"),
        (part("ab", error="invalid_api_key"), "lost"),  # before its key was revoked
        (part("ab", error="invalid_api_key", ended=9.5), None),
        (reply(began=11.9, ended=12), None),
        (reply(began=12.1, ended=13), "revoked key served"),
        (reply("supervised", text="wxyz"), None),
        (reply("supervised", text="wxz"), "malformed"),
        (reply("supervised", tokens=Tokens(7, 3, 0)), "malformed"),
        (reply("supervised", tokens=Tokens(9, 4, 0)), "altered"),
        (reply("supervised", 1, PERSON), None),
        (reply("supervised", 1, PERSON.replace("7", "777")), "malformed"),
        (reply("supervised", 2, calls={0: ["greet", PERSON]}), None),
        (reply("supervised", 2, calls={0: ["greetgreet", PERSON]}), "malformed"),
        (reply("supervised", 2, calls={0: ["greet", PERSON[:-1]]}), "malformed"),
    ],
)
def test_replies(seen, kind):
    assert [finding.kind for finding in CHECKER.replies([seen], REVOKED)] == ([kind] if kind else [])


def test_usage_is_exact_but_for_what_a_caller_left_unread():
    def found(replies, requests, prompt, completion):
        counts = {"requests": requests, "prompt_tokens": prompt, "completion_tokens": completion, "cached_tokens": 0}
        rows = [{"key": "ada", "model": "hybrid", **counts}] if requests else []
        return [finding.detail for finding in CHECKER.usage(History(replies), rows)]

    assert found([reply(), reply()], 2, 14, 8) == []
    assert found([reply(), reply()], 2, 14, 9) == ["ada has 9 completion_tokens of hybrid, not 8."]
    assert len(found([reply()], 0, 0, 0)) == len(found([], 1, 7, 4)) == 3
    with_hang_up = [reply(), part("a", is_hung_up=True)]
    assert found(with_hang_up, 2, 14, 5) == found(with_hang_up, 2, 14, 8) == []
    assert found(with_hang_up, 2, 14, 9) == ["ada has 9 completion_tokens of hybrid, not 4 to 8."]
    assert len(found(with_hang_up, 1, 7, 4)) == 2
    assert found(with_hang_up, 2, 9, 5) == ["ada has 9 prompt_tokens of hybrid, not 14."]
    assert found([reply(), reply(choices={}, tokens=None, error="invalid_api_key")], 2, 9, 4) == []


@pytest.mark.parametrize(
    ("field", "holder", "detail"),
    [
        ("slots", "w", "w holds 1 slots."),
        ("cache_tokens", "w", "w holds 1 cache tokens."),
        ("processes", "dense", "dense has 5 processes, and had 4."),
        ("processes", "stray", "stray has 1 processes, and had 0."),
        ("descriptors", "gateway", "gateway has 31 descriptors, and had 30."),
    ],
)
def test_leaks(field, holder, detail):
    after = deepcopy(before := Holdings({"w": 0}, {"w": 0}, {"dense": 4}, {"gateway": 30}))
    assert not list(leaks(before, after))
    getattr(after, field)[holder] = getattr(before, field).get(holder, 0) + 1
    assert [finding.detail for finding in leaks(before, after)] == [detail]


@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("The process of m was killed by SIGKILL; starting it again in 0.5 s.", 0),
        ("llama-server exited with status 137. Its own output, above, says why; starting it again in 1 s.", 0),
        ("The process of m was killed by SIGSEGV; starting it again in 0.5 s.", 1),
        ("llama-server exited with status 134. Its own output, above, says why; starting it again in 1 s.", 1),
        ("Request 5f failed with KeyError:", 1),
        ("Traceback (most recent call last):", 1),
    ],
)
def test_logs(line, count):
    assert len(list(troubles("w.log", f"Joined.\n{line}\n"))) == count


def test_a_fault_that_meets_no_reply_leaves_the_run_untested():
    struck, elsewhere = reply(moves=1, first_piece_at=1.2), reply(worker="hybrid-b")
    fault = Fault("kill machine", "hybrid-a", 1.5, [struck, elsewhere], ended=math.inf, model="hybrid")
    history = History([struck, elsewhere], faults=[fault])
    assert by_fault(history)["kill machine"] == {"injected": 1, "in_flight": 1, "resumed": 1, "midstream": 1, "cut": 0}
    untested = "No reply met the fault `kill machine`."
    assert untested not in [finding.detail for finding in gaps(history)]
    assert untested in [finding.detail for finding in gaps(History([elsewhere], faults=[replace(fault, in_flight=[])]))]
