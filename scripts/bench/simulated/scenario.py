"""The fleets and the workload."""

import random
from dataclasses import dataclass

from simulated.engine import Machine, reply_to, words

FAST = Machine(prefill=8000, decode=200)
MEDIUM = Machine(prefill=2000, decode=50)
SLOW = Machine(prefill=400, decode=10)


def _metronome(decode: float) -> Machine:
    return Machine(1e9, decode, slowdown=0, prefill_chunk=10**9, slots=2000, cache_tokens=10_000, flush_seconds=0)


FLEETS = {
    "mixed": [FAST, *[MEDIUM] * 2, *[SLOW] * 5],
    "equal": [MEDIUM] * 8,
    # What a slow machine does to a fleet. Both get the load of the first.
    "pair": [FAST] * 2,
    "pair+slow": [FAST, FAST, SLOW],
    "crawling": [Machine(prefill=2000, decode=1)],  # so that two cores can carry thousands of streams
    # These make 5,000 tokens a second for 200 streams and for 2,000, and send each on its own.
    "metronome": [_metronome(25)] * 4,
    "slow metronome": [_metronome(2.5)] * 4,
}
LOAD = 0.6  # of the fleet's capacity
SEEDS = (0, 1, 2)
WARM_UP_SECONDS = 10  # requests that arrive in them are not counted
SECONDS = 40  # of arrivals, with the warm-up
PATIENCE_SECONDS = 40  # after the last arrival; a request that is still open then counts with its time so far

_SYSTEM_PROMPTS, _SYSTEM_TOKENS = 4, 300
_TURNS = 4
_MESSAGE_TOKENS = (60, 240)
_SECONDS_BETWEEN_TURNS = (4, 8)
_MEAN_REPLY_TOKENS = 120


@dataclass(frozen=True)
class Arrival:
    at: float
    conversation: int
    messages: list[dict[str, str]]


def capacity(fleet: list[Machine]) -> float:
    """Requests a second, with every slot in use and only each new message to read."""
    new_tokens = sum(_MESSAGE_TOKENS) / 2
    return sum(
        1 / (new_tokens / each.prefill + _MEAN_REPLY_TOKENS * each.step_seconds(each.slots) / each.slots)
        for each in fleet
    )


def arrivals(fleet_name: str, seed: int) -> list[Arrival]:
    """Open loop: conversations start as a Poisson process, and each turn comes on time, answered or not."""
    rng, rate = random.Random(seed), LOAD * capacity(FLEETS[fleet_name.partition("+")[0]]) / _TURNS
    systems = [" ".join(words(rng, _SYSTEM_TOKENS)) for _ in range(_SYSTEM_PROMPTS)]
    found: list[Arrival] = []
    start, conversation = -_TURNS * max(_SECONDS_BETWEEN_TURNS), 0  # so that the load is steady from 0
    while (start := start + rng.expovariate(rate)) < SECONDS:
        messages, at, conversation = [{"role": "system", "content": rng.choice(systems)}], start, conversation + 1
        for _ in range(_TURNS):
            said = " ".join(words(rng, rng.randint(*_MESSAGE_TOKENS)))
            messages = [*messages, {"role": "user", "content": said}]
            if 0 <= at < SECONDS:
                found.append(Arrival(at, conversation, messages))
            messages = [*messages, {"role": "assistant", "content": " ".join(reply_to(said))}]
            at += rng.uniform(*_SECONDS_BETWEEN_TURNS)
    return sorted(found, key=lambda arrival: arrival.at)
