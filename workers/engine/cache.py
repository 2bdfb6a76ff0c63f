from typing import Protocol

from workers.engine.sequence import Sequence


class Cache(Protocol):
    """The scheduler's view of the key/value cache, whether that is paged or one for each sequence."""

    @property
    def capacity(self) -> int:
        """In tokens. A sequence of this length fits when it is alone."""

    @property
    def used(self) -> int:
        """The tokens' worth of room that admitted sequences hold."""

    def is_prefix_coming(self, sequence: Sequence) -> bool:
        """Whether an admitted sequence is about to compute tokens that this one could then reuse."""

    def admit(self, sequence: Sequence) -> bool:
        """Takes room for all its tokens, or none. Sets `computed` to the prefix found, never the last token."""

    def grow(self, sequence: Sequence) -> bool:
        """Takes room for the tokens that it has gained, or none."""

    def commit(self, sequence: Sequence) -> None:
        """Its `computed` tokens are final. Whatever was written beyond them is rolled back."""

    def release(self, sequence: Sequence) -> None: ...
