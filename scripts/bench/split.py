#!/usr/bin/env python3
"""A model in two stages of one thread each, against one whole worker of one thread and against llama.cpp's RPC.

Usage: split.py FILE.gguf [--rpc FOLDER] [--networks loopback,lan,slow] [--rounds 3] [--only whole,split,rpc,pause]
`--rpc` names the programs of a llama.cpp built with -DGGML_RPC=ON. The second stage, like the RPC server, lies behind
a proxy that adds the network's delay. `pause` kills a stage in mid-reply. Run nothing else meanwhile.
"""

import argparse
import asyncio
import itertools
import os
import random
import secrets
import signal
import socket
import statistics
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from servers import MUSTER, free_port, running, serving, wait_until
from split_rig import MODEL, Network, SplitRig

from muster.cli.bench.prompts import messages

NETWORKS = {"loopback": (float("inf"), 0.0), "lan": (1e9, 0.001), "slow": (1e8, 0.020)}  # bits a second, round trip
# Clients, and each one's tokens of prompt and of reply. The first two have the sizes of `load.py --small`,
# and `batch16` those of `batch` in `load.py --short`.
WORKLOADS = {"single": (1, 20, 64), "batch": (8, 30, 32), "batch16": (16, 120, 96), "prefill": (1, 1000, 1)}
PAUSE_PROMPT_TOKENS, TOKENS_BEFORE_KILL = 200, 10

Figures = dict[str, float]  # by workload: tokens a second, but prompts a second for `prefill`


async def timed(http: httpx.AsyncClient, clients: int, prompt_tokens: int, reply_tokens: int) -> float:
    """The seconds that a round of new prompts takes."""

    async def ask(seed: str, index: int) -> None:
        body = {"model": MODEL, "messages": messages(seed, index, shared_tokens=0, own_tokens=prompt_tokens)}
        body |= {"temperature": 0.7, "top_p": 0.9, "max_tokens": reply_tokens, "ignore_eos": True, "stream": True}
        assert '"length"' in (await http.post("/v1/chat/completions", json=body)).raise_for_status().text

    started, seed = time.perf_counter(), secrets.token_hex(4)
    await asyncio.gather(*(ask(seed, index) for index in range(clients)))
    return time.perf_counter() - started


async def measure(url: str, args: argparse.Namespace) -> Figures:
    figures = {}
    async with httpx.AsyncClient(base_url=url, timeout=1800, trust_env=False) as http:
        await timed(http, 1, 50, 4)
        for name in args.workloads.split(","):
            clients, _, reply_tokens = load = WORKLOADS[name]
            seconds = statistics.median([await timed(http, *load) for _ in range(args.rounds)])
            figures[name] = clients * reply_tokens / seconds
    return figures


def report(label: str, figures: Figures, whole: Figures) -> None:
    cells = []
    for name, speed in figures.items():
        figure = f"{1 / speed:.2f} s" if name == "prefill" else f"{speed:.1f} tokens/s"
        cells.append(f"{name} {figure}" + (f" ({speed / whole[name]:.2f}x)" if whole else ""))
    print(f"{label:24}{'; '.join(cells)}", flush=True)


async def on_each_network(label: str, network: Network, url: str, whole: Figures, args: argparse.Namespace) -> None:
    for name in args.networks.split(","):
        network.bits_per_second, network.round_trip_seconds = NETWORKS[name]
        report(f"{label}, {name}", await measure(url, args), whole)
    network.bits_per_second, network.round_trip_seconds = NETWORKS["loopback"]


async def pause_after_kill(rig: SplitRig, index: int, *, whole_machine: bool) -> float:
    """The longest gap in a stream whose stage number `index` is killed."""
    machine = (await rig.stages())[index]["machine"]
    prompt = random.choices(range(1000, 9000), k=PAUSE_PROMPT_TOKENS)
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 4 * TOKENS_BEFORE_KILL, "ignore_eos": True, "logprobs": 0}
    times = []
    async with rig.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        async for line in response.aiter_lines():
            assert '"error"' not in line, line
            if line.startswith("data: {"):
                times.append(time.perf_counter())
                if len(times) == TOKENS_BEFORE_KILL:
                    for process in rig.family(machine)[0 if whole_machine else 1 :]:
                        process.kill()
    return max(after - before for before, after in itertools.pairwise(times))


async def run_split(whole: Figures, args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        rig = SplitRig(stack, "--threads", 1)
        await rig.start(["a", "b"], args.model, split=2)
        print(f"stages: {(stages := await rig.stages())}", flush=True)
        if "split" in args.only:
            await on_each_network("two stages", rig.networks[stages[1]["machine"]], rig.url, whole, args)
        if "pause" in args.only:
            await rig.start_machine("spare")
            for label, index, whole_machine in ("second stage", 1, False), ("head", 0, False), ("machine", 1, True):
                print(f"pause, {label} killed: {await pause_after_kill(rig, index, whole_machine=whole_machine):.1f} s")


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


async def run_rpc(whole: Figures, args: argparse.Namespace) -> None:
    server, port = min(args.rpc.glob("*rpc-server")), free_port()
    await (network := Network(port)).start()
    command = [args.rpc / "llama-server", "-m", args.model, "--alias", MODEL, "-t", "1", "-np", "16", "-c", "32768"]
    command += ["--rpc", f"127.0.0.1:{network.port}", "-ngl", str(args.rpc_layers)]
    with ExitStack() as stack:
        stack.enter_context(running(server, "-H", "127.0.0.1", "-p", port, "-t", 1, log=subprocess.DEVNULL))
        wait_until(lambda: is_listening(port), "the RPC server")
        llama = await asyncio.to_thread(stack.enter_context, serving(command, "/health"))  # it loads through the proxy
        try:
            await on_each_network("llama.cpp RPC", network, llama.url, whole, args)
        finally:
            os.kill(llama.pid, signal.SIGKILL)  # a clean exit would wait for the proxy, which waits for this loop


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rpc", type=Path)
    parser.add_argument("--rpc-layers", type=int, default=12, help="how many layers the RPC server holds")
    parser.add_argument("--networks", default=",".join(NETWORKS))
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="whole,split,rpc,pause")
    args = parser.parse_args()

    whole: Figures = {}
    if "whole" in args.only:
        with serving([MUSTER, "up", args.model, "--model-names", MODEL, "--threads", "1"], "/ready") as server:
            report("one whole worker", whole := await measure(server.url, args), {})
    if "split" in args.only or "pause" in args.only:
        await run_split(whole, args)
    if "rpc" in args.only and args.rpc:
        await run_rpc(whole, args)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    asyncio.run(main())
