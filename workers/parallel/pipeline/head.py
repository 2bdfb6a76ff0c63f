"""The head's side of a split model: forming a ring of stages at a relay, and forming it again when one is lost."""

import asyncio
import logging
import threading
import time
from collections.abc import Iterable
from itertools import count
from queue import SimpleQueue
from typing import NoReturn

from msgspec.structs import replace

from muster.common.cache_pools import BLOCK_SIZE
from muster.common.link.connection import Link
from muster.common.protocol.machines import Stage
from muster.common.protocol.messages import LinkMessage
from muster.common.protocol.pipeline import Activations, Dissolve, Epoch, Form, Member, Members
from muster.workers.engine.cache.layout import CacheLayout
from muster.workers.engine.runner import CacheLostError
from muster.workers.parallel.pipeline.frames import Bounds
from muster.workers.parallel.pipeline.links import RelayLinks
from muster.workers.parallel.pipeline.stage import new_member
from muster.workers.settings import LinkSettings

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5  # before the same stages are tried again, so that a fault that recurs does not spin


class Ring:
    """One epoch. `send`, `receive` and `refuse` are for the engine's thread."""

    def __init__(self, epoch: Epoch, link: Link, members: list[Member]) -> None:
        self.epoch = epoch
        self.link = link
        self.members = members  # the head first
        self.returned: SimpleQueue[Activations | None] = SimpleQueue()  # None once the ring has ended
        self._loop = asyncio.get_running_loop()

    @property
    def capacity(self) -> int:
        """The ring's KV cache in tokens. A stage with a shorter context than the head's counts as holding only that."""
        head = self.members[0]
        shorter = [member.context_length for member in self.members if member.context_length < head.context_length]
        return min([*shorter, *(BLOCK_SIZE * member.blocks for member in self.members)])

    def shared_layout(self, own: CacheLayout) -> CacheLayout:
        """The head numbers the blocks for all, so each pool is as large as its smallest copy."""
        return own._replace(
            blocks=min(member.blocks for member in self.members),
            window_blocks=min(member.window_blocks or own.window_blocks for member in self.members),
            state_slots=min(member.state_slots or own.state_slots for member in self.members),
        )

    def send(self, step: int, batch: bytes, hidden: bytes) -> None:
        self._loop.call_soon_threadsafe(self.link.send, Activations(self.epoch, step, batch, hidden))

    def receive(self) -> Activations:
        if (message := self.returned.get()) is None:
            raise CacheLostError
        return message

    def refuse(self, what: str) -> NoReturn:
        """The relay ends the ring, and tells the head as it tells the stages."""
        self._loop.call_soon_threadsafe(self.link.send, Dissolve(self.epoch, f"the head was sent {what}"))
        raise CacheLostError


class PipelineHead:
    def __init__(self, settings: LinkSettings, stage: Stage) -> None:
        self.member: Member | None = None
        self.ring: Ring | None = None  # while every stage is in it
        self._name = settings.name
        self._stage = stage
        # The worker's own links have its plain name, and do the logging.
        self._links = RelayLinks(replace(settings, name=f"{settings.name}.stage"), self, logs_joining=False)
        self._forming: Ring | None = None
        self._ended: tuple[list[str], float] = [], 0.0  # the last ring's boots, and when they may be tried again
        self._epochs = count()
        self._has_changed = asyncio.Event()
        self._is_whole = threading.Event()

    async def run(self) -> NoReturn:
        await self._links.run()

    def offer(self, bounds: Bounds) -> None:
        """Announces the head to the relays, once its own layers are loaded."""
        stage = self._stage
        logger.info("Holding layers 0 to %d of %d; waiting for the other stages.", stage.last_layer, stage.layer_count)
        self.member = new_member(self._name, stage, bounds)
        self._links.announce()

    async def change_from(self, ring: Ring | None) -> Ring | None:
        """Waits until `ring` is no longer the present one."""
        while self.ring is ring:
            await self._has_changed.wait()
        return self.ring

    def wait_for_ring(self, seconds: float) -> Ring | None:
        """Blocks the engine's thread until there is a ring, or the time is up."""
        self._is_whole.wait(seconds)
        return self.ring

    def hear(self, link: Link, message: LinkMessage) -> None:
        ring = self.ring or self._forming
        if ring is None:
            if isinstance(message, Members):
                self._form(link, message.members)
        elif isinstance(message, Form | Activations | Dissolve) and message.epoch == ring.epoch:  # any other is stale
            if isinstance(message, Activations):
                ring.returned.put(message)
            elif isinstance(message, Dissolve):
                self._end(ring, message.reason)
            else:
                stages = (f"{m.name} ({m.stage.first_layer}-{m.stage.last_layer})" for m in ring.members)
                logger.info("The model's layers are all held: %s.", ", ".join(stages))
                self._set_ring(ring)

    def lose(self, link: Link) -> None:
        if (ring := self.ring or self._forming) and ring.link is link:
            self._end(ring, "the link to its gateway was lost")

    def _form(self, link: Link, candidates: Iterable[Member]) -> None:
        if not self.member or not (members := choose_ring(self.member, candidates)):
            return
        boots, (last_boots, retry_at) = [member.boot for member in members], self._ended
        if boots != last_boots or time.monotonic() >= retry_at:
            self._forming = Ring(Epoch(self._stage.group, self.member.boot, next(self._epochs)), link, members)
            link.send(Form(self._forming.epoch, tuple(boots)))

    def _end(self, ring: Ring, reason: str) -> None:
        if ring is self.ring:
            logger.warning("The split model is incomplete (%s). Its replies move, or wait for the stages.", reason)
        self._ended = [member.boot for member in ring.members], time.monotonic() + _RETRY_SECONDS
        self._set_ring(None)
        ring.returned.put(None)

    def _set_ring(self, ring: Ring | None) -> None:
        self.ring, self._forming = ring, None
        if ring:
            self._is_whole.set()
        else:
            self._is_whole.clear()
        self._has_changed.set()
        self._has_changed = asyncio.Event()


def choose_ring(head: Member, candidates: Iterable[Member]) -> list[Member] | None:
    """Stages whose layers follow the head's to the model's end, of those that serve no other head."""
    reaching = {head.stage.layers.stop: [head]}  # by the first layer that they lack
    for member in sorted(candidates, key=lambda member: member.stage.first_layer):
        if member.serves in (None, head.boot) and (before := reaching.get(member.stage.first_layer)):
            reaching.setdefault(member.stage.layers.stop, [*before, member])
    return reaching.get(head.stage.layer_count)
