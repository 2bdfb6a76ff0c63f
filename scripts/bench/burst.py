#!/usr/bin/env python3
"""A burst of 3,000 streams at one attached worker, and what a new request costs beside few and beside all of them.

Usage: burst.py [--streams 3000] [--limit 12000]
The gateway and the worker are real; the server behind it sends each stream a token a second. The exit status is 1 if
a stream failed or was wrong, or the worker was lost. Run nothing else meanwhile.
"""

import argparse
import asyncio
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import uvloop
from servers import MUSTER, running, wait_until
from simulated.engine import Machine
from simulated.server import MODEL, Server
from streams import post_stream
from watched import WatchedController

FEW = 100
PROBES = 300
HELD = "held"
PATIENCE_SECONDS = 300


class Upstream(Server):
    """It counts aloud until the streams are released, and then ends with how far it has come."""

    def __init__(self) -> None:
        super().__init__(Machine(prefill=1, decode=1))
        self.is_released = False
        self.may_speak = asyncio.Event()

    async def _events(self, body: dict[str, Any]) -> AsyncIterator[str]:
        def event(text: str, finish: str | None = None) -> str:
            choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
            return f"data: {json.dumps({'choices': [choice]})}\n\n"

        count = 0
        while body["messages"][-1]["content"] == HELD and not self.is_released:
            yield event(f"{count} ")
            count += 1
            await asyncio.sleep(1)
            await self.may_speak.wait()
        yield event(f"of {count}", "stop") + "data: [DONE]\n\n"


async def is_right(port: int, content: str, first_tokens: list[float]) -> bool:
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}], "stream": True}
    text, started = "", time.monotonic()
    try:
        async for event in post_stream(port, "/v1/chat/completions", body):
            if (piece := event["choices"][0]["delta"].get("content", "")) and not text:
                first_tokens.append(time.monotonic() - started)
            text += piece
    except (OSError, KeyError):
        return False
    return text.split() == [*map(str, range(count := len(text.split()) - 2)), "of", str(count)]


async def burst(port: int, upstream: Upstream, size: int, watched: dict[str, psutil.Process]) -> int:
    """Returns how many replies were not right."""
    upstream.is_released, first_tokens = False, list[float]()
    upstream.may_speak.set()
    streams = [asyncio.create_task(is_right(port, HELD, first_tokens)) for _ in range(size)]
    while len(first_tokens) + sum(stream.done() for stream in streams) < size:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    waits = f"{statistics.median(first_tokens):.1f} s at the median, {max(first_tokens):.1f} s at most"
    print(f"{len(first_tokens)} of {size} streams have a first token: {waits}", flush=True)
    await asyncio.sleep(6)  # longer than a link may be silent

    upstream.may_speak.clear()  # so that all the time that is spent is the new requests'
    await asyncio.sleep(3)
    before = {name: sum(process.cpu_times()[:2]) for name, process in watched.items()}
    probes = [await is_right(port, "Hello", []) for _ in range(PROBES)]
    costs = (
        f"{(sum(each.cpu_times()[:2]) - before[name]) / PROBES * 1e3:.1f} ms at the {name}"
        for name, each in watched.items()
    )
    print(f"beside them, a new request takes {' and '.join(costs)}", flush=True)

    upstream.is_released = True
    upstream.may_speak.set()
    return [*probes, *await asyncio.gather(*streams)].count(False)


async def run(stack: ExitStack, folder: Path, controller: WatchedController, args: argparse.Namespace) -> int:
    listener, upstream = socket.create_server(("127.0.0.1", 0), backlog=4096), Upstream()
    serving = asyncio.create_task(upstream.serve(listener))
    flags = ["--upstream", f"127.0.0.1:{listener.getsockname()[1]}", "--limit-worker-concurrency", args.limit]
    flags += ["--controller-address", controller.url, "--join-token", "t", "--state-dir", folder]
    agent = stack.enter_context(running(MUSTER.with_name("launch-worker"), *flags, log=subprocess.DEVNULL))
    await asyncio.to_thread(wait_until, controller.ready_workers, "the worker")
    watched = {"gateway": controller.process, "worker": psutil.Process(agent.pid).children()[0]}
    async with asyncio.timeout(PATIENCE_SECONDS):
        bad = sum([await burst(controller.port, upstream, size, watched) for size in (FEW, args.streams)])
    lost = controller.stop().lost_workers
    print(f"{bad} replies failed or were wrong; the worker was lost {lost} times")
    serving.cancel()
    return bad + lost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=3000)
    parser.add_argument("--limit", type=int, default=12_000)
    args = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sys.exit(bool(uvloop.run(run(stack, folder, WatchedController(stack, folder), args))))


if __name__ == "__main__":
    main()
