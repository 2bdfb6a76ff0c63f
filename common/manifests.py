"""A checkpoint, named by its content: wherever these very files lie, they are it."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

PIECE_BYTES = 1 << 20  # that travel in one request; nginx takes no larger body unless it is told to

_WORKING_BYTES = 768 << 20  # a model's process, beside its weights and its cache
_LEAST_CACHE_TOKENS = 2048
_USUAL_CACHE_TOKENS = 32_768
_USUAL_STREAMS = 16

# At most one folder deep, and never hidden or above: a machine writes under these names.
_FileName = Annotated[str, Meta(pattern=r"\A([^./\\\x00][^/\\\x00]*/)?[^./\\\x00][^/\\\x00]*\Z")]


class File(Struct, frozen=True, array_like=True):
    name: _FileName
    size: Annotated[int, Meta(ge=0)]
    sha256: str


class Source(Struct, frozen=True, kw_only=True):
    """This is stored. A field added here needs a default."""

    path: str  # a folder or a hub name, as the admin gave it
    revision: str | None = None
    files: tuple[File, ...]
    architecture: dict[str, str] = {}  # what other weights must share to replace these
    context_length: int | None = None
    token_bytes: int = 0  # of the cache

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.files)).hexdigest()[:32]

    @property
    def version(self) -> str:
        """The label of a model that has been updated to these weights."""
        return self.digest[:12]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def memory_for(self, cache_tokens: int) -> int:
        return self.size + _WORKING_BYTES + cache_tokens * self.token_bytes

    @property
    def least_memory(self) -> int:
        return self.memory_for(min(self.context_length or _LEAST_CACHE_TOKENS, _LEAST_CACHE_TOKENS))

    @property
    def usual_memory(self) -> int:
        return self.memory_for(min(_USUAL_STREAMS * (self.context_length or _USUAL_CACHE_TOKENS), _USUAL_CACHE_TOKENS))


def difference(old: dict[str, str], new: dict[str, str]) -> str | None:
    """The first between two architectures, as the end of a sentence. What only one states is not compared."""
    name = next((name for name in old if new.get(name, old[name]) != old[name]), None)
    return name and f"its `{name}` is {new[name]}, and that of the weights now served is {old[name]}"
