"""An engine that only sleeps: continuous batching, chunked prefill and a prefix cache, at set speeds.

A token is a word. A reply follows from the last message alone, so no router can tell its length beforehand.
"""

import asyncio
import math
import random
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Machine:
    prefill: float  # tokens a second
    decode: float  # tokens a second, for a stream that is alone
    slowdown: float = 0.05  # what each further stream adds to a step, as a share of a lone one
    prefill_chunk: int = 256
    slots: int = 16
    cache_tokens: int = 50_000
    flush_seconds: float = 0.1  # tokens are sent in bunches, so that many fleets can be simulated on two cores

    def step_seconds(self, streams: int) -> float:
        return (1 + self.slowdown * (streams - 1)) / self.decode if streams else 0


def words(rng: random.Random, count: int) -> list[str]:
    return [f"{rng.randrange(4096):03x}" for _ in range(count)]  # with its space, four characters, as in English


def reply_to(message: str) -> list[str]:
    return words(rng := random.Random(message), reply_length(rng))


def reply_length(rng: random.Random) -> int:
    """Log-normal, with a median of 100 and at most 500."""
    return min(500, math.ceil(rng.lognormvariate(math.log(100), 0.6)))


@dataclass(eq=False)
class Stream:
    prompt: list[str]
    reply: list[str]
    cached: int = 0
    computed: int = 0
    made: int = 0
    sent: int = 0
    last_sent: float = 0.0
    pieces: asyncio.Queue[list[str]] = field(default_factory=asyncio.Queue)


class Engine:
    def __init__(self, machine: Machine, on_step: Callable[[int, int, float], None] = lambda *_: None) -> None:
        """`on_step` is told each step's streams, prompt tokens, and seconds by the clock."""
        self.machine = machine
        self.running: list[Stream] = []
        self.waiting: deque[Stream] = deque()
        self._on_step = on_step
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._stepping: asyncio.Task[None] | None = None

    async def generate(self, stream: Stream) -> AsyncIterator[list[str]]:
        self.waiting.append(stream)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())
        try:
            received = 0
            while received < len(stream.reply):
                received += len(piece := await stream.pieces.get())
                yield piece
        finally:
            for streams in (self.waiting, self.running):
                if stream in streams:
                    streams.remove(stream)

    async def _run(self) -> None:
        due = started = time.monotonic()  # steps end on schedule, so the timer's lateness does not add up
        while self.running or self.waiting:
            while self.waiting and len(self.running) < self.machine.slots:
                self.running.append(stream := self.waiting.popleft())
                stream.cached = stream.computed = self._cached(stream.prompt[:-1])
            decoding, budget = (
                sum(each.computed == len(each.prompt) for each in self.running),
                self.machine.prefill_chunk,
            )
            for stream in self.running:
                budget -= (share := min(budget, len(stream.prompt) - stream.computed))
                stream.computed += share
            due += self.machine.step_seconds(decoding) + (self.machine.prefill_chunk - budget) / self.machine.prefill
            await asyncio.sleep(due - time.monotonic())
            now = time.monotonic()
            self._on_step(decoding, self.machine.prefill_chunk - budget, now - started)
            started = now
            for stream in [each for each in self.running if each.computed == len(each.prompt)]:
                self._advance(stream, now)

    def _advance(self, stream: Stream, now: float) -> None:
        stream.made += 1
        is_done = stream.made >= len(stream.reply)
        if is_done or stream.made == 1:
            self._remember(stream.prompt + stream.reply[: stream.made])
        if is_done or now - stream.last_sent >= self.machine.flush_seconds:
            stream.pieces.put_nowait(stream.reply[stream.sent : stream.made])
            stream.sent, stream.last_sent = stream.made, now
        if is_done:
            self.running.remove(stream)

    def _cached(self, tokens: list[str]) -> int:
        keys = _block_keys(tokens)
        return BLOCK_TOKENS * next((index for index, key in enumerate(keys) if key not in self._blocks), len(keys))

    def _remember(self, tokens: list[str]) -> None:
        for key in reversed(_block_keys(tokens)):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) * BLOCK_TOKENS > self.machine.cache_tokens:
            self._blocks.popitem(last=False)


def _block_keys(tokens: list[str]) -> list[int]:
    keys = [0]
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        keys.append(hash((keys[-1], *tokens[end - BLOCK_TOKENS : end])))
    return keys[1:]
