"""`for index in items(pool, count)`: the items of a parallel job that fall to this thread."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from muster.workers.backends.cpu.kernels.jit import intrinsic, without_reference_count
from muster.workers.backends.cpu.kernels.thread_pool import join_job, next_item

_POOL = types.int64[::1]


class _ItemsType(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Items", types.int64)


class _ItemsModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: _ItemsType) -> None:
        super().__init__(manager, numba_type, [("pool", _POOL), ("thread", types.int64), ("count", types.int64)])


@intrinsic
def items(_: Any, pool: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        borrowed = without_reference_count(context, builder, pool, args[0])
        thread = context.compile_internal(builder, lambda pool: join_job(pool), types.int64(_POOL), [borrowed])
        return cgutils.pack_struct(builder, [borrowed, thread, args[1]])

    return _ItemsType()(pool, types.int64), emit


def _next_item(pool: Any, thread: int, count: int) -> int:
    return next_item(pool, thread, count)


def _emit_next(context: Any, builder: Any, _: Any, args: Any, result: Any) -> None:
    pool, thread, count = cgutils.unpack_tuple(builder, args[0], 3)
    signature = types.int64(_POOL, types.int64, types.int64)
    index = context.compile_internal(builder, _next_item, signature, [pool, thread, count])
    result.set_valid(builder.icmp_signed("<", index, count))
    result.yield_(index)


register_model(_ItemsType)(_ItemsModel)
lower_builtin("iternext", _ItemsType)(iternext_impl(RefType.UNTRACKED)(_emit_next))
