#!/usr/bin/env python3
"""Sends the same requests to three cpu workers twice: in peace, and while things are killed, frozen, drained and cut.

Usage: chaos.py [--model NAME] [--requests 2000] [--clients 12] [--seed 0]
The seed fixes the requests and the order of the faults. The requests are sent again until every kind of fault has
happened. The last line is JSON; the exit status is 1 if a request failed or differed, or anything leaked.
"""

import argparse
import asyncio
import itertools
import json
import random
import signal
import sys
from collections import Counter
from contextlib import ExitStack
from typing import Any

import httpx
from rig import MODEL, Rig

WORKERS = ["a", "b", "c"]
FAULTS = ["kill", "crash", "freeze", "drain", "cut", "controller"]
OUTAGE_SECONDS = 6  # longer than a link may be silent

Json = dict[str, Any]


def make_request(rng: random.Random, number: int) -> Json:
    topic = rng.choice(["a lighthouse", "🦩 and 🐙", "早上好", "the number seven"])
    text = f"Write about {topic}. " * rng.randint(1, 4)
    prompt = {"messages": [{"role": "user", "content": text}]} if rng.random() < 0.5 else {"prompt": text}
    options = [
        {"n": rng.randint(2, 3)},
        {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
        {"logprobs": 2} if "prompt" in prompt else {"logprobs": True, "top_logprobs": 2},
        {"echo": "prompt" in prompt},
        {"stop": [" the end of it all", " and then some", "e the s"]},  # often half matched
        {"logit_bias": dict.fromkeys(map(str, range(130, 180)), 8)},  # halves of characters, in SmolLM2's vocabulary
        {"stream": True, "stream_options": {"include_usage": True}},
        {"stream": True, "stream_options": {"include_usage": True}, "top_p": 0.9},
    ]
    request = {"model": MODEL, **prompt, "seed": number, "temperature": 1, "max_tokens": rng.randint(4, 48)}
    return request | {name: value for option in options if rng.random() < 0.3 for name, value in option.items()}


async def ask(http: httpx.AsyncClient, request: Json) -> tuple[object, int]:
    """All that the caller saw of each choice, with the usage; and how often the reply moved."""
    response = await http.post("/v1/completions" if "prompt" in request else "/v1/chat/completions", json=request)
    response.raise_for_status()
    lines = response.content.split(b"\n")
    parts = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")] or [response.json()]
    seen: dict[int, list[Any]] = {}
    for choice in (choice for part in parts for choice in part["choices"]):
        own, message = (
            seen.setdefault(choice["index"], ["", [], None]),
            choice.get("delta") or choice.get("message") or {},
        )
        scored = choice["logprobs"] or {}
        own[0] += choice.get("text") or message.get("content") or ""
        own[1] += scored.get("content") or zip(scored.get("tokens", ()), scored.get("top_logprobs", ()), strict=True)
        own[2] = choice["finish_reason"]
    usage = parts[-1]["usage"]
    return (seen, usage["prompt_tokens"], usage["completion_tokens"]), parts[-1]["muster"]["moves"]


async def inflict(rig: Rig, fault: str, name: str) -> None:
    """Returns once the cluster is whole again."""
    match fault:
        case "kill" | "drain":
            rig.signal(name, signal.SIGKILL) if fault == "kill" else rig.processes[name].terminate()
            status = await asyncio.to_thread(rig.processes[name].wait, 120)
            assert fault == "kill" or status == 0, "a drained worker exits with 0"
            rig.start_worker(name)
        case "crash":  # its supervisor starts it again
            rig.signal(name, signal.SIGKILL, only_children=True)
        case "freeze":
            rig.signal(name, signal.SIGSTOP)
            await asyncio.sleep(OUTAGE_SECONDS)
            rig.signal(name, signal.SIGCONT)
        case "cut":
            rig.relay.cut.add(name)
            await asyncio.sleep(OUTAGE_SECONDS)
            rig.relay.cut.remove(name)
        case "controller":
            rig.signal("controller", signal.SIGKILL)
            await asyncio.sleep(2)
            rig.start_controller()
    await asyncio.sleep(0.5)
    await rig.until_serving(name)


async def run(rig: Rig, requests: list[Json], client_count: int, rng: random.Random) -> Json:
    await rig.start(WORKERS)
    counts, faults, expected = Counter(), Counter(), {}

    async def in_peace(numbers: Any) -> None:
        for number in numbers:
            expected[number], _ = await ask(rig.http, requests[number])

    async def in_chaos(numbers: Any) -> None:
        while (number := next(numbers)) < len(requests) or len(faults) < len(FAULTS):
            counts["requests"] += 1
            try:
                seen, moves = await ask(rig.http, requests[number % len(requests)])
            except (httpx.HTTPError, KeyError) as error:
                print(f"Request {number} failed: {error!r}", flush=True)
                counts["failed"] += 1
            else:
                counts.update(differing=seen != expected[number % len(requests)], moved=moves > 0)

    numbers = iter(range(len(requests)))
    await asyncio.gather(*(in_peace(numbers) for _ in range(client_count)))
    numbers, order = itertools.count(), []
    clients = asyncio.gather(*(in_chaos(numbers) for _ in range(client_count)))
    while not clients.done():
        fault, name = (order := order or rng.sample(FAULTS, len(FAULTS))).pop(), rng.choice(WORKERS)
        print(f"{counts['requests']} requests: {fault} {name if fault != 'controller' else ''}", flush=True)
        await inflict(rig, fault, name)
        faults[fault] += 1
        await asyncio.wait([clients], timeout=rng.random())
    await clients

    for name in WORKERS:
        await rig.until_serving(name)
    await asyncio.sleep(2)  # for a heartbeat from after the last request
    # An idle worker times itself now and then, so of two looks the lower counts.
    looks = [(await rig.workers()).values(), await asyncio.sleep(1.5) or (await rig.workers()).values()]
    return {name: counts[name] for name in ("requests", "moved", "failed", "differing")} | {
        "leaked_slots": min(sum(row["running"] for row in rows) for rows in looks),
        "leaked_tokens": min(sum(row["used_tokens"] for row in rows) for rows in looks),
        "faults": faults,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that its processes are ended too
    rng = random.Random(args.seed)
    requests = [make_request(rng, number) for number in range(args.requests)]
    with ExitStack() as stack:
        result = asyncio.run(run(rig := Rig(stack, args.model), requests, args.clients, rng))
        print(*(tracebacks := rig.tracebacks()), json.dumps(result), sep="\n")
    sys.exit(any([*tracebacks, *(result[name] for name in ("failed", "differing", "leaked_slots", "leaked_tokens"))]))


if __name__ == "__main__":
    main()
