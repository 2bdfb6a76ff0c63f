#!/usr/bin/env python3
"""Capped free machines serve a model that fits none of them, added with no settings: each one's layers and peak memory.

Usage: split_memory.py [--model NAME] [--machines 3] [--max-memory 2.5GiB] [--threads 1]
A machine's memory is the sum of the resident peaks of its agent and its stage, from their start to the last reply.
It fails unless the model is split, answers, and keeps every machine within its cap.
"""

import argparse
import asyncio
import re
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from split_rig import MODEL, SplitRig

from muster.common.sizes import readable_size
from muster.flags import size_of

QUESTION = "What is the capital of France? Answer in one sentence."
FILLER = "The river runs past the mill, and the miller counts his sacks. " * 40  # more than one step's prefill
STREAMS = 3


def peak_bytes(process: psutil.Process) -> int:
    """Linux keeps the peak. Elsewhere it is the present size, of which `watch` keeps the largest."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) << 10
    return int(process.memory_info().rss)


def note_peaks(rig: SplitRig, peaks: dict[str, int]) -> None:
    for name in peaks.keys() & rig.processes.keys():
        with suppress(psutil.Error):
            peaks[name] = max(peaks[name], sum(map(peak_bytes, rig.family(name))))


async def watch(rig: SplitRig, peaks: dict[str, int]) -> None:
    while True:
        note_peaks(rig, peaks)
        await asyncio.sleep(0.5)


async def ask(rig: SplitRig, text: str) -> str:
    body = {"model": MODEL, "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 16}
    answer = await rig.http.post("/v1/chat/completions", json=body)
    assert answer.is_success, answer.text
    return str(answer.json()["choices"][0]["message"]["content"])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--machines", type=int, default=3)
    parser.add_argument("--max-memory", default="2.5GiB")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    cap = size_of("--max-memory", args.max_memory)
    assert cap

    peaks = {f"m{index}": 0 for index in range(args.machines)}
    with ExitStack() as stack:
        rig = SplitRig(stack, "--threads", args.threads, "--max-memory", args.max_memory)
        watching = asyncio.create_task(watch(rig, peaks))
        await rig.start(list(peaks), args.model)
        replies = await asyncio.gather(ask(rig, FILLER + QUESTION), *(ask(rig, QUESTION) for _ in range(STREAMS)))
        watching.cancel()
        note_peaks(rig, peaks)
        (model,) = await rig.listed("models")

    print(f"{args.model}, {readable_size(model['size'])}, answers: {replies[-1]!r}")
    print(f"| Machine | Layers | Reserved, MiB | Peak, MiB, of {cap >> 20} |\n|---|---|---|---|")
    held = {worker["machine"]: worker for worker in model["workers"]}
    for name, peak in peaks.items():
        worker = held.get(name, {"layers": None, "memory": 0})
        layers = "{}-{}".format(*worker["layers"]) if worker["layers"] else "all" if name in held else "none"
        print(f"| {name} | {layers} | {worker['memory'] >> 20} | {peak >> 20} |")
    has_restarted = any(worker["restarts"] for worker in held.values())
    sys.exit(len(model["stages"]) < 2 or not all(replies) or has_restarted or max(peaks.values()) > cap)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended too
    asyncio.run(main())
