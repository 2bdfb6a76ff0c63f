"""Sliding-window and recurrent layers, which can resume only where a snapshot was left."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.workers.engine.cache.layout import CacheCosts, CacheLayout
from muster.workers.engine.cache.paged import PagedCache
from muster.workers.engine.speculation.ngram import NgramDrafter
from muster.workers.engine.stepper import Stepper
from tests.support.cpu import new_sequence
from tests.support.runners import PagedRunner, expected_reply, is_unheld, run_to_end

END, THINK = 900, 901
KINDS = {
    "window": {"window": 40, "window_blocks": 60},
    "recurrent": {"state_slots": 12},
    "both": {"window": 40, "window_blocks": 60, "state_slots": 12},
}
each_kind = pytest.mark.parametrize("pools", KINDS.values(), ids=KINDS)


class PipelinedRunner(PagedRunner):
    """It has several steps in flight, and loses its stages after the steps in `losses`."""

    most_prefill_tokens = 1000

    def __init__(self, *sizes, stages, losses, **pools):
        super().__init__(*sizes, **pools)
        self.stages, self._losses = stages, set(losses)

    @property
    def is_intact(self):
        return self.steps not in self._losses

    def reconnect(self):
        self._losses.remove(self.steps)
        self.cache = PagedCache(self.cache.layout)
        for array in (array for pool in self.cache_arrays for array in pool):
            array[:] = 0
        return True


requests = st.fixed_dictionaries(
    {
        "continues": st.none() | st.integers(0, 7),  # begins as that earlier request's prompt and reply, so far
        "kept": st.integers(0, 40),
        "new": st.lists(st.integers(0, 2), min_size=1, max_size=12),
        "length": st.integers(1, 10),
        "stops": st.sampled_from([(), (), (2,)]),
        "is_flex": st.sampled_from([False, False, True]),
        "arrives": st.integers(0, 30),
        "leaves_after": st.none() | st.integers(0, 10),
    }
)
LONGEST = 40 + 12 + 10


@given(
    plan=st.lists(requests, min_size=1, max_size=8),
    block_size=st.integers(1, 4),
    spare=st.sampled_from([0, 3, 100]),
    window=st.none() | st.integers(1, 12),
    state_slots=st.sampled_from([0, 2, 3, 6, 30]),
    budget=st.integers(1, 20),
    stages=st.integers(1, 3),
    losses=st.sets(st.integers(1, 40), max_size=2),
)
def test_any_traffic_gets_the_right_replies_and_leaks_nothing(
    plan, block_size, spare, window, state_slots, budget, stages, losses
):
    lookahead, pools = 3, {"state_slots": state_slots}
    if window:
        pools |= {"window": window, "window_blocks": (window + lookahead) // block_size + 4 + spare}
    sizes = -(-LONGEST // block_size) + spare, block_size, lookahead
    runner = (
        PagedRunner(*sizes, **pools) if stages == 1 else PipelinedRunner(*sizes, stages=stages, losses=losses, **pools)
    )
    stepper, sequences, prompts = Stepper(runner, budget, NgramDrafter()), {}, {}
    for now in range(5000):
        for index, request in enumerate(plan):
            if request["arrives"] == now:
                earlier = sequences[request["continues"]].token_ids if request["continues"] in sequences else [0] * 20
                prompts[index] = earlier[: request["kept"]] + request["new"]
                options = {"stop_token_ids": request["stops"], "is_flex": request["is_flex"]}
                sequences[index] = new_sequence(prompts[index], request["length"], **options)
                stepper.scheduler.add(sequences[index])
            if request["leaves_after"] == now - request["arrives"]:
                stepper.scheduler.remove(sequences[index])
        if stepper.is_idle and len(sequences) == len(plan):
            break
        stepper.step()
    assert stepper.is_idle and is_unheld(runner.cache)
    assert not (state_slots and runner.drafted_tokens)
    for index, request in enumerate(plan):
        reply = sequences[index].token_ids[len(prompts[index]) :]
        expected = expected_reply(prompts[index], request["length"], request["stops"])
        assert reply == (expected if request["leaves_after"] is None else expected[: len(reply)])


def message(first, length):
    return [*(first + at % 50 for at in range(length)), END]


def ask(stepper, prompt, length=100, turn_start=0):
    sequence = new_sequence(prompt, length, stop_token_ids=(END,))
    sequence.turn_start = turn_start
    (reply,) = run_to_end(stepper, [sequence])
    assert reply == expected_reply(prompt, length)
    return sequence


@each_kind
def test_the_next_turn_resumes_at_the_end_of_the_reply(pools):
    stepper = Stepper(PagedRunner(300, 16, **pools), 256)
    first = ask(stepper, message(100, 500) + message(200, 300))
    assert ask(stepper, first.token_ids + message(300, 50)).cached_tokens == (len(first.token_ids) - 1) // 16 * 16


@each_kind
def test_a_turn_without_the_last_reasoning_resumes_at_the_last_message(pools):
    stepper, history = Stepper(PagedRunner(300, 16, **pools), 256), message(100, 500)
    for turn in range(6):
        earlier, history = len(history), history + message(200 + turn, 190)
        sequence = ask(stepper, [*history, 5, 6, THINK, 7], 200)
        assert turn == 0 or sequence.cached_tokens == (earlier - 24) // 16 * 16
        history += [5, 6, *message(400, 20)]  # the reply, as the template gives it from then on


@each_kind
@pytest.mark.parametrize("joins_at", [0, 20], ids=["from its start", "after a failover"])
def test_a_long_tool_loop_keeps_the_system_text_and_the_start_of_its_turn(pools, joins_at):
    stepper, system = Stepper(PagedRunner(900, 16, **pools), 256), message(100, 500)
    turn = history = system + message(200, 200) + message(250, 200) + message(300, 300)
    for step in range(40):
        if step >= joins_at:
            history = ask(stepper, [*history, 5, 6, THINK], 60, len(turn) if step else 0).token_ids
        history = history + message(400 + step, 100)
    assert ask(stepper, [*turn, 5, 6, *message(600, 90)], 5).cached_tokens == (len(turn) - 1) // 16 * 16
    assert ask(stepper, system + message(700, 90), 5).cached_tokens == 500 // 16 * 16


def test_short_chats_leave_no_large_snapshots():
    costs = CacheCosts(token_bytes=1024, state_bytes=19 << 20)
    stepper = Stepper(PagedRunner(300, 16, state_slots=4, first_snapshot=costs.first_snapshot), 256)
    long = ask(stepper, message(100, 500))
    for index in range(10):
        ask(stepper, message(200 + index, 70), 30)
    assert ask(stepper, long.token_ids + message(300, 50)).cached_tokens == (len(long.token_ids) - 1) // 16 * 16


@each_kind
def test_a_new_conversation_resumes_at_the_end_of_the_system_text(pools):
    stepper, system = Stepper(PagedRunner(300, 16, **pools), 256), message(100, 700)
    ask(stepper, system + message(200, 400))
    assert ask(stepper, system + message(300, 400)).cached_tokens == 700 // 16 * 16


@each_kind
def test_a_shared_prefix_without_an_end_token_is_reused_from_its_second_return(pools):
    stepper, document = Stepper(PagedRunner(300, 16, **pools), 256), message(100, 640)[:-1]
    cached = [ask(stepper, document + [200 + index] * 200, 5).cached_tokens for index in range(3)]
    assert cached == [0, 0, 640]


@each_kind
def test_an_edit_in_a_long_prompt_resumes_at_a_stride(pools):
    stepper, document = Stepper(PagedRunner(600, 16, **pools), 256), message(100, 3000)[:-1]
    ask(stepper, document, 5)
    assert ask(stepper, [*document[:2500], 5, *document[2501:]], 5).cached_tokens == 2048


@each_kind
def test_choices_that_arrive_together_compute_their_prompt_once(pools):
    runner, prompt = PagedRunner(300, 16, **pools), message(100, 650)[:-1]
    sequences = [new_sequence(prompt, 3) for _ in range(4)]
    assert run_to_end(Stepper(runner, 256), sequences) == [expected_reply(prompt, 3)] * 4
    assert [sequence.cached_tokens for sequence in sequences] == [0, 640, 640, 640]


def test_a_long_sequence_takes_only_a_window_of_sliding_blocks():
    layout = CacheLayout.of_tokens(40_000, window=128)
    assert layout.window_blocks <= layout.blocks // 4 + 1
    runner = PagedRunner(200, 16, window=64, window_blocks=200)
    run_to_end(Stepper(runner, 32), [new_sequence(message(100, 1900), 100)])
    assert runner.cache_arrays.window[0].any(axis=1).sum() <= 16  # of the 125 that the sequence went through
