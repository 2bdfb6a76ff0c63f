#!/usr/bin/env python3
"""The pause in a stream whose worker is killed or frozen, beside the time that the next worker needs to read it.

Usage: pause.py [--model NAME] [--rounds 3]
Run nothing else meanwhile.
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import statistics
import time
from contextlib import ExitStack

from rig import MODEL, Rig

PROMPT_TOKENS, TOKENS_BEFORE_FAULT, REPLY_TOKENS = 500, 30, 100


async def gaps(rig: Rig, prompt_tokens: int, fault: int | None) -> tuple[list[float], str]:
    """The seconds before each piece of a reply to a new prompt, and the worker that was struck."""
    prompt = random.choices(range(1000, 9000), k=prompt_tokens)
    body = {"model": MODEL, "prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True, "stream": True}
    async with rig.http.stream("POST", "/v1/completions", json=body | {"logprobs": 0}) as response:
        name, times, tokens = response.headers["x-muster-worker"], [time.perf_counter()], 0
        async for line in response.aiter_lines():
            if line.startswith('data: {"id"'):
                times.append(time.perf_counter())
                scored = json.loads(line.removeprefix("data: "))["choices"][0]["logprobs"]
                before, tokens = tokens, tokens + len(scored["tokens"] if scored else ())  # a piece may have several
                if fault and before < TOKENS_BEFORE_FAULT <= tokens:
                    rig.signal(name, fault)
    assert tokens == REPLY_TOKENS
    return [after - before for before, after in itertools.pairwise(times)], name


async def run(rig: Rig, rounds: int) -> None:
    await rig.start(["a", "b"])
    for label, fault in [("kill", signal.SIGKILL), ("freeze", signal.SIGSTOP)]:
        pauses, prefills = [], []
        for _ in range(rounds):
            prefills.append((await gaps(rig, PROMPT_TOKENS + TOKENS_BEFORE_FAULT, None))[0][0])
            between, name = await gaps(rig, PROMPT_TOKENS, fault)
            pauses.append(max(between[1:]))
            rig.start_worker(name) if fault == signal.SIGKILL else rig.signal(name, signal.SIGCONT)
            await rig.until_serving(name)
        beyond = [pause - prefill for pause, prefill in zip(pauses, prefills, strict=True)]
        print(
            f"{label}: a pause of {statistics.median(pauses):.2f} s, a prefill of {statistics.median(prefills):.2f} s; "
            f"beyond the prefill {statistics.median(beyond):.2f} s, at most {max(beyond):.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with ExitStack() as stack:
        asyncio.run(run(Rig(stack, args.model), args.rounds))


if __name__ == "__main__":
    main()
