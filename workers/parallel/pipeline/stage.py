"""A stage other than the head. It holds no tokenizer or scheduler: it runs its layers on each step that it is sent."""

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NoReturn, Protocol

from msgspec.structs import replace

from muster.common.link.connection import Link
from muster.common.process.children import SendEvent
from muster.common.protocol.machines import Stage
from muster.common.protocol.messages import LinkMessage
from muster.common.protocol.pipeline import Activations, Dissolve, Epoch, Form, Member
from muster.workers.engine.engine import STUCK_SECONDS
from muster.workers.models.forward_batch import ForwardBatch
from muster.workers.parallel.pipeline.frames import (
    Bounds,
    Hidden,
    MalformedFrameError,
    decode_batch,
    decode_hidden,
    encode_hidden,
)
from muster.workers.parallel.pipeline.links import RelayLinks
from muster.workers.runtime.events import Following, KnownControllers
from muster.workers.settings import LinkSettings

logger = logging.getLogger(__name__)

_STUCK_SECONDS = 0.75 * STUCK_SECONDS  # sooner than the head gives up, whose crash would be blamed on its requests
_STUCK_CHECKS = 20


class StageRunner(Protocol):
    def run_layers(self, batch: ForwardBatch, hidden: Hidden, /) -> Hidden:
        """[tokens, width] in and out. It may work in place."""

    def run_last_layers(self, batch: ForwardBatch, hidden: Hidden, /) -> Hidden:
        """Only the rows whose logits are wanted, which may save some work on the others."""


def new_member(name: str, stage: Stage, bounds: Bounds) -> Member:
    layout = bounds.layout
    return Member(
        name=name,
        boot=secrets.token_hex(8),
        stage=stage,
        context_length=bounds.context_length,
        blocks=layout.blocks,
        window_blocks=layout.window_blocks,
        state_slots=layout.state_slots,
    )


class StageServer:
    def __init__(self, settings: LinkSettings, stage: Stage) -> None:
        self.member: Member | None = None
        self._name = settings.name
        self._stage = stage
        self._links = RelayLinks(settings, self, logs_joining=True)
        self._loop = asyncio.get_running_loop()
        self._epoch: Epoch | None = None
        self._link: Link | None = None  # to the relay of that epoch
        self._next_step = 0
        self._steps: SimpleQueue[Activations] = SimpleQueue()
        self._computing: Activations | None = None

    async def run(self, load: Callable[[], tuple[StageRunner, Bounds]], send_event: SendEvent) -> NoReturn:
        """`load` is called on the thread that computes. The stage dials meanwhile, to find a wrong secret early."""
        failure: Future[NoReturn] = Future()

        def compute() -> None:
            try:
                runner, bounds = load()
                self._loop.call_soon_threadsafe(self._offer, bounds, send_event)
                self._compute_forever(runner, bounds)
            except Exception as error:
                failure.set_exception(error)

        threading.Thread(target=compute, name="stage", daemon=True).start()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._links.run(lambda urls: send_event(KnownControllers(urls))))
            tasks.create_task(self._watch())
            await asyncio.shield(asyncio.wrap_future(failure))

    def hear(self, link: Link, message: LinkMessage) -> None:
        match message:
            case Form():
                self._join(link, message)
            case Activations(epoch, step) if epoch == self._epoch and link is self._link:  # any other is stale
                if step == self._next_step:
                    self._next_step += 1
                    self._steps.put(message)
                else:
                    self._refuse(epoch, f"step {step} in place of {self._next_step}")
            case Dissolve(epoch) if epoch == self._epoch:
                self._enter(None, None)

    def lose(self, link: Link) -> None:
        if link is self._link:
            self._enter(None, None)

    def _offer(self, bounds: Bounds, send_event: SendEvent) -> None:
        self.member = new_member(self._name, self._stage, bounds)
        self._links.announce()
        send_event(Following())

    def _join(self, link: Link, form: Form) -> None:
        """Joins a ring.

        Only the present head may take the stage from one that still stands, and only for a later epoch.
        """
        new, old = form.epoch, self._epoch
        if new.group != self._stage.group or (old and (old.head != new.head or old.number >= new.number)):
            link.send(Dissolve(new, f"stage {self._name} serves another ring"))
            return
        if old and self._link:
            self._link.send(Dissolve(old, "its head has formed another"))
        self._enter(new, link)
        link.send(form)

    def _enter(self, epoch: Epoch | None, link: Link | None) -> None:
        self._epoch, self._link, self._next_step = epoch, link, 0
        if self.member:
            self.member = replace(self.member, serves=epoch.head if epoch else None)
            self._links.announce()

    def _refuse(self, epoch: Epoch, what: str) -> None:
        logger.warning("Stage %s refuses %s.", self._name, what)
        if epoch == self._epoch and self._link:
            self._link.send(Dissolve(epoch, f"stage {self._name} was sent {what}"))
            self._enter(None, None)

    def _pass_on(self, message: Activations) -> None:
        if message.epoch == self._epoch and self._link:
            self._link.send(message)

    def _compute_forever(self, runner: StageRunner, bounds: Bounds) -> NoReturn:
        while True:
            self._computing = None
            self._computing = message = self._steps.get()
            if message.epoch != self._epoch:
                continue
            try:
                batch = decode_batch(message.batch, bounds)
                hidden = decode_hidden(message.hidden, len(batch.token_ids), bounds.width)
            except MalformedFrameError as error:
                self._loop.call_soon_threadsafe(self._refuse, message.epoch, str(error))
                continue
            if self._stage.last_layer + 1 == self._stage.layer_count:
                message = replace(message, batch=b"", hidden=encode_hidden(runner.run_last_layers(batch, hidden)))
            else:
                message = replace(message, hidden=encode_hidden(runner.run_layers(batch, hidden)))
            self._loop.call_soon_threadsafe(self._pass_on, message)

    async def _watch(self) -> NoReturn:
        """Raises if one step takes too long. It counts its own ticks, since a machine that slept is not stuck."""
        stalled = 0
        while stalled < _STUCK_CHECKS:
            step = self._computing
            await asyncio.sleep(_STUCK_SECONDS / _STUCK_CHECKS)
            stalled = stalled + 1 if step is not None and step is self._computing else 0
        raise RuntimeError(f"the stage has finished no step for {_STUCK_SECONDS:g} s")
