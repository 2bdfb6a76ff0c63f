#!/usr/bin/env python3
"""One controller and gateway under 1,000 simulated workers and 10,000 open streams: memory, and time to route.

Usage: scale.py [--workers 1000] [--streams 10000] [--seconds 60]
The exit status is 1 if a reply failed or was wrong, or a worker was lost. Run nothing else meanwhile.
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import uvloop
from servers import peak_memory, running, wait_until
from simulated.engine import reply_to, words
from simulated.server import MODEL
from streams import post_stream
from watched import WatchedController

REPLY_TOKENS = 40
SYSTEM_PROMPT = " ".join(words(random.Random(0), 300))
RAMP_SECONDS = 40  # over which the conversations begin
PATIENCE_SECONDS = 300  # for one reply


async def converse(port: int, number: int, until: float, counts: Counter[str]) -> None:
    rng = random.Random(number)
    await asyncio.sleep(RAMP_SECONDS * rng.random())
    messages = [{"role": "system", "content": SYSTEM_PROMPT}]
    while True:
        messages.append({"role": "user", "content": (said := " ".join(words(rng, 40)))})
        body = {"model": MODEL, "messages": messages, "stream": True, "max_tokens": REPLY_TOKENS}
        text, is_open = "", False
        counts["sent"] += 1
        counts["most sent"] = max(counts["most sent"], counts["sent"])
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                async for event in post_stream(port, "/v1/chat/completions", body):
                    if not is_open:
                        counts["open"] += 1
                        counts["most open"], is_open = max(counts["most open"], counts["open"]), True
                    text += event["choices"][0]["delta"].get("content", "")
        except (OSError, KeyError):
            counts["failed"] += 1
            return
        finally:
            counts.subtract(sent=1, open=int(is_open))
        counts["right" if text.split() == reply_to(said)[:REPLY_TOKENS] else "wrong"] += 1
        messages.append({"role": "assistant", "content": text})
        if time.monotonic() > until:
            return


async def load(port: int, streams: int, seconds: float) -> Counter[str]:
    counts, until = Counter[str](), time.monotonic() + seconds
    await asyncio.gather(*(converse(port, number, until, counts) for number in range(streams)))
    return counts


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=60, help="after which no conversation takes another turn")
    args = parser.parse_args()

    with ExitStack() as stack:
        controller = WatchedController(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        fleet = [Path(__file__).with_name("fleet.py"), "crawling", "--copies", args.workers]
        fleet += ["--controller", controller.url, "--join-token", "t"]
        started = time.monotonic()
        stack.enter_context(running(sys.executable, *fleet, log=subprocess.DEVNULL))
        wait_until(lambda: time.sleep(1) or controller.ready_workers() == args.workers, "the workers")
        print(f"{args.workers} workers are ready after {time.monotonic() - started:.0f} s", flush=True)

        started, spent = time.monotonic(), cpu_seconds(controller.process)
        counts = uvloop.run(load(controller.port, args.streams, args.seconds))
        seconds, spent = time.monotonic() - started, cpu_seconds(controller.process) - spent
        peak, record = peak_memory(controller.process.pid), controller.stop()
    cuts = [1e3 * cut for cut in statistics.quantiles(record.routing_seconds, n=100)]
    print(
        f"{counts['most sent']} requests at once, {counts['most open']} streaming; {record.lost_workers} workers lost"
    )
    print(f"{counts['right']} replies right, {counts['wrong']} wrong, {counts['failed']} failed, in {seconds:.0f} s")
    print(f"peak memory {peak / 1e6:.0f} MB; {spent / seconds:.2f} of a core")
    print(
        f"routing: median {cuts[49]:.2f} ms, p99 {cuts[98]:.2f} ms, longest {max(record.routing_seconds) * 1e3:.2f} ms"
    )
    sys.exit(bool(counts["wrong"] or counts["failed"] or record.lost_workers))


if __name__ == "__main__":
    main()
