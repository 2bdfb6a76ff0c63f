"""The sizes of the paged cache's three pools: full-attention blocks, sliding-window blocks and recurrent states."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

from muster.common.cache_pools import (
    BLOCK_SIZE,
    DEFAULT_PREFILL_TOKENS,
    FEWEST_STATE_SLOTS,
    LEAST_CACHE_TOKENS,
    pool_blocks,
)
from muster.common.errors import SetupError
from muster.common.sizes import readable_size
from muster.workers.engine.cache.snapshots import FEWEST_SAVED
from muster.workers.settings import DEFAULT_LIMIT, EngineSettings

_FEWEST_TOKENS = 256
_MOST_SNAPSHOTS = 32  # state slots beyond one for each running sequence
_STATE_BYTES_A_BLOCK = 2 << 20  # a snapshot's memory must save a block's work for each so many bytes...
_LATEST_FIRST_SNAPSHOT = 8  # ...but this many blocks are worth any
_STATE_SHARE = 0.5  # of the cache's memory, at most


class CacheLayout(NamedTuple):
    blocks: int  # for full attention. They index the prefix cache, so a model without such layers has them too
    block_size: int = BLOCK_SIZE
    window: int | None = None  # in tokens
    window_blocks: int = 0  # with block 0, which stands for every block behind the window and is never written
    state_slots: int = 0  # 0 for a model without recurrent layers
    first_snapshot: int = FEWEST_SAVED  # in blocks; a shorter prefix is computed again

    @classmethod
    def of_tokens(
        cls,
        tokens: int,
        *,
        window: int | None = None,
        is_recurrent: bool = False,
        max_prefill_tokens: int = DEFAULT_PREFILL_TOKENS,
    ) -> Self:
        """A layout in which one sequence of `tokens` fits."""
        blocks, window_blocks = pool_blocks(tokens, window, max_prefill_tokens)
        return cls(blocks, BLOCK_SIZE, window, window_blocks, DEFAULT_LIMIT + _MOST_SNAPSHOTS if is_recurrent else 0)


class CacheCosts(NamedTuple):
    """Bytes are summed over the layers that this process holds. `window` and `is_recurrent` are the whole model's."""

    token_bytes: int  # keys and values of one token, in the full-attention layers
    window: int | None = None  # the largest sliding window, in tokens
    window_token_bytes: int = 0  # keys and values of one token, in the sliding-window layers
    state_bytes: int = 0  # one state slot
    is_recurrent: bool = False  # implied by `state_bytes`

    @property
    def least_bytes(self) -> int:
        """What the smallest useful cache takes."""
        smallest = CacheLayout.of_tokens(_FEWEST_TOKENS, window=self.window)
        return self.bytes_of(smallest._replace(state_slots=FEWEST_STATE_SLOTS))

    @property
    def first_snapshot(self) -> int:
        """Large states are not kept for short chats, which would evict those of long ones."""
        return min(max(self.state_bytes // _STATE_BYTES_A_BLOCK, FEWEST_SAVED), _LATEST_FIRST_SNAPSHOT)

    def bytes_of(self, layout: CacheLayout) -> int:
        paged = layout.blocks * self.token_bytes + layout.window_blocks * self.window_token_bytes
        return paged * layout.block_size + layout.state_slots * self.state_bytes


class HostArray(Protocol):
    """A C-contiguous array in host memory, such as NumPy's. A slice's `data` is a writable memoryview."""

    @property
    def size(self) -> int: ...

    def __getitem__(self, index: slice, /) -> Any: ...


class CacheArrays(NamedTuple):
    """A runner's cache tensors in host memory, by pool. Axis 0 of each is the block, or the state slot."""

    full: list[HostArray]
    window: list[HostArray]
    state: list[HostArray]


def plan_cache(
    costs: CacheCosts, spare_bytes: int, settings: EngineSettings, context_length: int, *, is_promised: bool = False
) -> CacheLayout:
    """The cache for a runner with `spare_bytes` free beside its weights, which is at least `costs.least_bytes`.

    The context `is_promised` if the operator asked for it. Further state slots then get only what it leaves.
    """
    budget = max(int(spare_bytes * settings.memory_share), costs.least_bytes)

    def paged_layout(tokens: int) -> CacheLayout:
        return CacheLayout.of_tokens(tokens, window=costs.window, max_prefill_tokens=settings.max_prefill_tokens)

    state_slots = settings.limit + _MOST_SNAPSHOTS if costs.state_bytes or costs.is_recurrent else 0
    if costs.state_bytes:
        affordable = FEWEST_STATE_SLOTS + int((budget - costs.least_bytes) * _STATE_SHARE) // costs.state_bytes
        for tokens, sequences in _promises(settings, context_length, is_promised=is_promised):
            left = (budget - costs.bytes_of(paged_layout(tokens))) // costs.state_bytes
            if left >= max(sequences, FEWEST_STATE_SLOTS):
                affordable = max(sequences, min(affordable, left))
                break
        state_slots = min(state_slots, affordable)

    def layout_of(tokens: int) -> CacheLayout:
        return paged_layout(tokens)._replace(state_slots=state_slots, first_snapshot=costs.first_snapshot)

    def most_tokens(wanted: int, size: int) -> int:
        blocks = range(1, -(-wanted // BLOCK_SIZE) + 1)
        return BLOCK_SIZE * bisect_right(blocks, size, key=lambda count: costs.bytes_of(layout_of(count * BLOCK_SIZE)))

    if (asked := settings.max_total_tokens) is None:
        return layout_of(most_tokens(settings.limit * context_length, budget))
    if (needed := costs.bytes_of(layout_of(asked))) > spare_bytes:
        raise SetupError(
            f"--max-total-tokens {asked} needs {readable_size(needed)} of memory, and {readable_size(spare_bytes)} "
            f"is free beside the weights. Use {most_tokens(asked, spare_bytes)} or fewer."
        )
    return layout_of(asked)


def _promises(settings: EngineSettings, context_length: int, *, is_promised: bool) -> Iterator[tuple[int, int]]:
    """The tokens and sequences that the placer may have reserved for, the most first."""
    if is_promised:
        if "limit" not in settings.left_to_backend:
            yield settings.limit * context_length, settings.limit
        yield context_length, 1
    yield min(context_length, LEAST_CACHE_TOKENS), 1
