"""A reference-counted allocator of cache blocks (or state slots), with an LRU index of their contents by hash."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Entry:
    """A published block. Its contents do not change for as long as the pool's index has this very object."""

    key: bytes
    block: int


class BlockPool:
    def __init__(self, size: int, first: int = 0) -> None:
        """The blocks are numbered from `first`."""
        self.size = size
        self._references: Counter[int] = Counter()
        self._empty: list[int] = []
        self._untouched = iter(range(first, first + size))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published but not held, in order of eviction
        self._by_key: dict[bytes, Entry] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._references)

    def __contains__(self, key: object) -> bool:
        return key in self._by_key

    def entry(self, key: bytes) -> Entry | None:
        """Safe to call from any thread."""
        return self._by_key.get(key)

    def count_idle(self, keys: Iterable[bytes]) -> int:
        return sum(self._by_key[key].block in self._idle for key in keys)

    def hold(self, key: bytes) -> int:
        """Takes a reference to a published block."""
        block = self._by_key[key].block
        self._idle.pop(block, None)
        self._references[block] += 1
        return block

    def refresh(self, keys: Iterable[bytes]) -> None:
        """Makes published blocks the last to be evicted."""
        for key in keys:
            self.release(self.hold(key))

    def allocate(self) -> int:
        # Used memory comes before new pages, and new pages before a prefix that someone may want again.
        block = self._empty.pop() if self._empty else next(self._untouched, None)
        if block is None:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._references[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block for reuse. It replaces an idle block of the same contents, but not a held one."""
        self.discard(key)
        if key not in self._by_key:
            self._by_key[key], self._keys[block] = Entry(key, block), key

    def discard(self, key: bytes) -> None:
        """Frees the block with these contents, unless it is held."""
        if (entry := self._by_key.get(key)) and entry.block in self._idle:
            del self._by_key[key], self._keys[entry.block], self._idle[entry.block]
            self._empty.append(entry.block)

    def release(self, block: int, *, evict_first: bool = False) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        del self._references[block]
        if block in self._keys:
            self._idle[block] = None
            self._idle.move_to_end(block, last=not evict_first)
        else:
            self._empty.append(block)
