#!/usr/bin/env python3
"""Request time through Muster and through other routers, each in front of its own copy of a simulated fleet.

Usage: routers.py FLEETS [--vllm-router PATH] [--sglang-router PATH] [--smg PATH] [--only REGEX] [--at-once 8]
Each PATH is a virtual environment that has that router. The engines only sleep, so several routers can be measured at
once; the processor's load is printed, and should stay well under 100%. Run nothing else meanwhile.
"""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import uvloop
from servers import MUSTER, answers, free_port, running, wait_until
from simulated import scenario
from simulated.engine import reply_to
from simulated.server import MODEL
from streams import post_stream

FLEET = [sys.executable, Path(__file__).with_name("fleet.py")]
# Every policy that weighs load or affinity, and round robin. Each gets a conversation's id in the header that it reads.
POLICIES = {
    "vllm-router": ["cache_aware", "power_of_two", "sticky_least_loaded", "consistent_hash", "round_robin"],
    "sglang-router": ["cache_aware", "power_of_two", "manual", "round_robin"],
    "smg": ["cache_aware", "power_of_two", "least_load", "prefix_hash"],
}
PROGRAMS = {
    "vllm-router": ["vllm-router"],
    "sglang-router": ["python", "-m", "sglang_router.launch_router"],
    "smg": ["smg", "launch"],
}
SESSION_HEADERS = ("x-session-id", "x-smg-routing-key")

Start = Callable[[ExitStack, str], int]  # given a fleet's name, returns the router's port


def quietly(stack: ExitStack, *command: object) -> None:
    stack.enter_context(running(*command, log=subprocess.DEVNULL))


def muster(*, attached: bool) -> Start:
    def start(stack: ExitStack, fleet: str) -> int:
        port, state = free_port(), stack.enter_context(tempfile.TemporaryDirectory())
        quietly(stack, MUSTER.with_name("launch-controller"), "--port", port, "--state-dir", state, "--join-token", "t")
        servers = ["--ports", ",".join(str(free_port()) for _ in scenario.FLEETS[fleet])] if attached else []
        quietly(stack, *FLEET, fleet, "--controller", f"http://127.0.0.1:{port}", "--join-token", "t", *servers)
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/ready"), "Muster")
        return port

    return start


def vllm_style_command(program: list[object], port: int, metrics_port: int, worker_ports: list[int]) -> list[object]:
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
    urls = [f"http://127.0.0.1:{each}" for each in worker_ports]
    return [*program, "--host", "127.0.0.1", "--port", port, *metrics, "--worker-urls", *urls]


def peer(environment: Path, router: str, policy: str) -> Start:
    def start(stack: ExitStack, fleet: str) -> int:
        ports = [free_port() for _ in scenario.FLEETS[fleet]]
        stack.enter_context(running(*FLEET, fleet, "--ports", ",".join(map(str, ports))))
        wait_until(lambda: answers(f"http://127.0.0.1:{ports[-1]}/health"), "the fleet")
        (program, *words), port = PROGRAMS[router], free_port()
        command = vllm_style_command([environment / "bin" / program, *words], port, free_port(), ports)
        quietly(stack, *command, "--policy", policy)
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/readiness"), f"{router} {policy}")
        return port

    return start


async def request_time(port: int, arrival: scenario.Arrival, start: float) -> tuple[float, bool]:
    """Its seconds, and whether the reply was right. One that fails counts as lasting to the end of the run."""
    await asyncio.sleep((sent := start + arrival.at) - time.monotonic())
    end, text = start + scenario.SECONDS + scenario.PATIENCE_SECONDS, ""
    body = {"model": MODEL, "messages": arrival.messages, "stream": True}
    with suppress(OSError):  # and TimeoutError
        async with asyncio.timeout(end - time.monotonic()):
            headers = dict.fromkeys(SESSION_HEADERS, f"conversation-{arrival.conversation}")
            async for event in post_stream(port, "/v1/chat/completions", body, headers):
                text += "".join(choice["delta"].get("content") or "" for choice in event.get("choices", ()))
    is_right = text.split() == reply_to(arrival.messages[-1]["content"])
    return (time.monotonic() if is_right else end) - sent, is_right


async def measure(port: int, arrivals: list[scenario.Arrival], start: float) -> dict[str, float]:
    results = await asyncio.gather(*(request_time(port, arrival, start) for arrival in arrivals))
    counted = [result for result, each in zip(results, arrivals, strict=True) if each.at >= scenario.WARM_UP_SECONDS]
    cuts = statistics.quantiles([seconds for seconds, _ in counted], n=20)
    unanswered = sum(not is_right for _, is_right in counted)
    return {"requests": len(counted), "unanswered": unanswered, "p50": round(cuts[9], 3), "p95": round(cuts[18], 3)}


async def measure_all(ports: list[int], workloads: list[list[scenario.Arrival]]) -> list[dict[str, float]]:
    # Staggered, so that the routers do not all want the processor for the same arrival.
    start = time.monotonic() + 0.1
    return await asyncio.gather(*(measure(port, workloads[at], start + 0.013 * at) for at, port in enumerate(ports)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fleets", type=lambda text: text.split(","), help=f"among {', '.join(scenario.FLEETS)}")
    for router in POLICIES:
        parser.add_argument(f"--{router}", type=Path, dest=router)
    parser.add_argument("--only", default="")
    parser.add_argument("--at-once", type=int, default=8)
    parser.add_argument("--seeds", type=lambda text: list(map(int, text.split(","))), default=scenario.SEEDS)
    args = parser.parse_args()

    starts = {"muster": muster(attached=False), "muster attached": muster(attached=True)}
    for router, policies in POLICIES.items():
        if environment := getattr(args, router):
            starts |= {f"{router} {policy}": peer(environment, router, policy) for policy in policies}
    names = [name for name in starts if re.search(args.only, name)]
    runs = [(fleet, seed, name) for fleet in args.fleets for seed in args.seeds for name in names]
    p95s = defaultdict(list)
    for first in range(0, len(runs), args.at_once):
        with ExitStack() as stack:
            group = runs[first : first + args.at_once]
            ports = [starts[name](stack, fleet) for fleet, _, name in group]
            time.sleep(5)  # for every worker to be known to its router
            psutil.cpu_percent()
            results = uvloop.run(measure_all(ports, [scenario.arrivals(fleet, seed) for fleet, seed, _ in group]))
            load = psutil.cpu_percent()
        for (fleet, seed, name), result in zip(group, results, strict=True):
            print(json.dumps({"fleet": fleet, "seed": seed, "router": name, **result, "cpu_percent": load}), flush=True)
            p95s[fleet, name].append(result["p95"])
    for (fleet, name), each in p95s.items():
        print(f"{fleet:10} {name:34} p95 {statistics.median(each):6.2f} s  ({min(each):.2f} to {max(each):.2f})")


if __name__ == "__main__":
    main()
