"""The thread pool that shares a kernel's work.

Numba's own pools need OpenMP, which slim images and Macs lack, or else take longer to start than a small
matmul takes to compute. They also wait for every thread. Here the caller posts a job in a shared array and starts on
it; helpers join if they are free, and all take items until none is left. So a core that is busy with the gateway
or with another worker delays nobody.

Each thread has a range of a job's items, and takes from the others' only when its own is done. It then reads memory
in one long stream, which is faster than taking turns, and mostly finds its own results in its cache.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from muster.workers.backends.cpu.kernels.jit import Function, intrinsic, kernel
from muster.workers.backends.cpu.kernels.simd import Ints, emit_data
from muster.workers.backends.cpu.kernels.tasks import emit_arguments, emit_task, run_task

PoolState = Ints

# The cells of a pool's state. Those that different threads write lie in different cache lines.
_EPOCH, _TASK, _ARGUMENTS, _WAKE_PIPE, _HELPERS = range(5)  # the epoch is odd while a job is open
_HELPING, _JOINED, _SLEEPERS, _CELLS = 16, 32, 48, 64
_RANGE_CELLS = 16  # for each thread, at the state's end; the first counts the items taken from its range

_YIELDS_BEFORE_SLEEP = 1000  # bridges the gap between two kernels, but not between two requests
_SPINS_BEFORE_YIELD = 50_000

_yield = types.ExternalFunction("sched_yield", types.intc())
_read = types.ExternalFunction("read", types.intp(types.intc, types.uintp, types.uintp))
_write = types.ExternalFunction("write", types.intp(types.intc, types.uintp, types.uintp))


class ThreadPool:
    """The thread that calls the kernels, and `threads - 1` helpers, which end with this object."""

    def __init__(self, threads: int) -> None:
        self.state: PoolState = np.zeros(2 * _CELLS + threads * _RANGE_CELLS, np.int64)
        self.state[_HELPERS] = threads - 1
        self.threads = threads

    def start(self) -> None:
        """Starts the helpers. Until then, the calling thread works alone."""
        if self.state[_WAKE_PIPE]:
            return
        pipe, self.state[_WAKE_PIPE] = os.pipe()
        weakref.finalize(self, os.close, int(self.state[_WAKE_PIPE])).atexit = False
        _help(self.state, -1)  # returns at once, compiled
        for _ in range(self.threads - 1):
            threading.Thread(target=_help_until_closed, args=[self.state, os.dup(pipe)], daemon=True).start()
        os.close(pipe)


def _help_until_closed(pool: PoolState, pipe: int) -> None:
    _help(pool, pipe)
    os.close(pipe)


def _atomic(emit_operation: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    @intrinsic
    def operate(_: Any, pool: Any, cell: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return emit_operation(builder, builder.gep(emit_data(context, builder, pool, args[0]), [args[1]]), args[2])

        return types.int64(pool, types.int64, types.int64), emit

    return operate


# Each returns what the cell held before.
_add = _atomic(lambda builder, cell, value: builder.atomic_rmw("add", cell, value, "seq_cst"))
_swap = _atomic(lambda builder, cell, value: builder.atomic_rmw("xchg", cell, value, "seq_cst"))
_peek = _atomic(lambda builder, cell, _: builder.load_atomic(cell, "seq_cst", 8))


@kernel
def join_job(pool: PoolState) -> int:
    """This thread's number in the job: 0 for the first to ask, and so on."""
    return _add(pool, _JOINED, 1)  # type: ignore[no-any-return]


@kernel
def next_item(pool: PoolState, thread: int, count: int) -> int:
    """One of the job's `count` items that no thread has had, or `count` if none is left."""
    threads = thread_count(pool)
    for step in range(threads):
        owner = (thread + step) % threads
        first, stop, taken = owner * count // threads, (owner + 1) * count // threads, _range_cell(pool, owner)
        if first + _peek(pool, taken, 0) < stop:
            item = first + _add(pool, taken, 1)
            if item < stop:
                return item  # type: ignore[no-any-return]
    return count


@kernel
def _range_cell(pool: PoolState, thread: int) -> int:
    return len(pool) - (thread + 1) * _RANGE_CELLS


@kernel
def thread_count(pool: PoolState) -> int:
    return pool[_HELPERS] + 1  # type: ignore[no-any-return]


@kernel
def alone_unless(pool: PoolState, is_worth_sharing: bool) -> PoolState:
    """The pool's state, or else its second half, which no helper watches."""
    return pool[0 if is_worth_sharing else _CELLS :]


def _lead(pool: PoolState, task: int, arguments: int) -> None:
    pool[_TASK], pool[_ARGUMENTS], pool[_JOINED] = task, arguments, 0
    for thread in range(thread_count(pool)):
        pool[_range_cell(pool, thread)] = 0
    _add(pool, _EPOCH, 1)
    if _peek(pool, _SLEEPERS, 0):
        for _ in range(_swap(pool, _SLEEPERS, 0)):
            _write(pool[_WAKE_PIPE], pool.ctypes.data, 1)
    failed = run_task(task, arguments)
    _add(pool, _EPOCH, 1)
    spins = 0
    while _peek(pool, _HELPING, 0):
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            _yield()
    if failed:
        raise MemoryError("a kernel could not allocate its scratch space")


@kernel
def _help(pool: PoolState, pipe: int) -> None:
    byte, last_epoch, idle = np.empty(1, np.uint8), 0, 0
    while pipe >= 0:
        epoch = _peek(pool, _EPOCH, 0)
        if epoch % 2 and epoch != last_epoch:
            _add(pool, _HELPING, 1)
            if _peek(pool, _EPOCH, 0) == epoch:  # still open, so the leader will wait for us
                run_task(pool[_TASK], pool[_ARGUMENTS])
            _add(pool, _HELPING, -1)
            last_epoch, idle = epoch, 0
        elif idle < _YIELDS_BEFORE_SLEEP:
            idle += 1
            _yield()
        else:
            _add(pool, _SLEEPERS, 1)
            if _read(pipe, byte.ctypes.data, 1) == 0:
                return
            idle = 0


def parallel(function: Function) -> Function:
    """Makes a function that kernels can call, and that every free thread of the pool then runs.

    It takes the pool's state first, and must allocate whatever it needs before it takes an item.
    """
    body = kernel(function)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (argument_types,), (values,) = signature.args, args
        job = [emit_task(context, builder, body, argument_types), emit_arguments(builder, values)]
        lead = types.void(argument_types[0], types.int64, types.int64)
        context.compile_internal(builder, _lead, lead, [builder.extract_value(values, 0), *job])

    @intrinsic
    def run_on_pool(_: Any, *arguments: Any) -> Any:
        return types.void(types.StarArgTuple(tuple(map(types.unliteral, arguments)))), emit

    return run_on_pool  # type: ignore[return-value]
