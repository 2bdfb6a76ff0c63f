"""A rank other than 0. It holds no link, tokenizer or scheduler: it computes its part of each step that it is sent."""

import asyncio
import ctypes
import pkgutil
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
import uvloop

from common.errors import first_of
from workers.parallel.meeting import meet
from workers.parallel.pulse import watch_pulses
from workers.parallel.ranks import Assignment, keep_local_ranks
from workers.sources import open_model

if TYPE_CHECKING:
    from workers.backends.decoder_worker import DecoderWorker

_PR_SET_PDEATHSIG = 1


def main(encoded_assignment: bytes, tell_parent: Callable[[str], None]) -> None:
    if sys.platform == "linux":  # a frozen rank would not see its parent go, and would keep its GPU
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    uvloop.new_event_loop().run_until_complete(
        follow(msgspec.json.decode(encoded_assignment, type=Assignment), tell_parent)
    )


async def follow(assignment: Assignment, tell_parent: Callable[[str], None]) -> NoReturn:
    """Raises once the group has ended. The first rank of a machine also starts the others there."""
    settings, rank = assignment.settings, assignment.rank
    store: Future[Any] = Future()
    ending: Future[NoReturn] = Future()
    has_loaded = threading.Event()

    def compute() -> None:
        try:
            from workers.parallel.group import Group

            kind: type[DecoderWorker] = pkgutil.resolve_name(assignment.worker_class)
            checkpoint, size = open_model(settings), settings.tensor_parallel_size
            meet(assignment.address, rank, size, kind.claim_device(settings, rank), store.set_result)
            runner, _ = kind.load_rank(settings, checkpoint, 0, group := Group(rank, size))
            has_loaded.set()
            tell_parent("following")
            while True:
                runner.compute(group.next_plan())
        except Exception as error:
            ending.set_exception(error)

    async def watch() -> NoReturn:
        await watch_pulses(await asyncio.wrap_future(store), rank, settings.tensor_parallel_size, has_loaded.is_set)

    threading.Thread(target=compute, name="rank", daemon=True).start()
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(watch())
            if rank % settings.ranks_per_node == 0:
                tasks.create_task(keep_local_ranks(assignment))
            await asyncio.shield(asyncio.wrap_future(ending))
    except ExceptionGroup as failures:
        raise first_of(failures) from None
