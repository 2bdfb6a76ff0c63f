"""The listed models: those that an admin has added, for the controller to place."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from muster.common.errors import Problem, RequestError, excerpt
from muster.common.protocol.machines import ModelOptions
from muster.common.protocol.manifests import Source
from muster.controller.store.ledger import Changes, Ledger

_KIND = "model"


class Listing(Struct, frozen=True, kw_only=True):
    """One listed model. This is stored. A field added here needs a default."""

    name: str
    source: Source
    version: str = "0"  # of its weights
    aliases: tuple[str, ...] = ()
    replicas: int = 1
    on_demand: bool = False
    idle_timeout: float | None = None
    added_at: float = 0.0
    # The fields of `ModelOptions`:
    memory: int | None = None
    split: int | None = None
    quantization: str | None = None
    dtype: str | None = None
    kv_cache_dtype: str | None = None
    context_length: int | None = None
    backend: str | None = None
    concurrency: int | None = None
    experts_from_disk: bool | None = None

    @property
    def options(self) -> ModelOptions:
        return ModelOptions(**{name: getattr(self, name) for name in ModelOptions.__struct_fields__})

    @property
    def build_id(self) -> tuple[str, str, ModelOptions]:
        """What a worker is started with. If this changes, its process must be replaced."""
        return self.source.digest, self.version, self.options

    def with_weights(self, source: Source) -> Self:
        return replace(self, source=source, version=source.version)


def listing_changes(listings: Iterable[Listing], removed: Iterable[str] = ()) -> Changes:
    changes: Changes = {(_KIND, name): None for name in removed}
    return changes | {(_KIND, listing.name): listing for listing in listings}


class Catalog:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        ledger.on_change.append(self._reload)
        self._reload()

    def find(self, name: str) -> Listing | None:
        """The listed model with this name or alias."""
        return self.listings.get(name) or next((each for each in self.listings.values() if name in each.aliases), None)

    def require(self, name: str) -> Listing:
        if listing := self.find(name):
            return listing
        message = f"No model {excerpt(name)} has been added. Those that have: {', '.join(self.listings) or 'none'}."
        raise RequestError(Problem(404, "model_not_found", message, "model"))

    async def put(self, listing: Listing, *, is_edit: bool = False) -> None:
        """An edit is refused if another controller has removed the model meanwhile."""

        def decide() -> Changes:
            if is_edit:
                self.require(listing.name)
            return listing_changes([listing])

        await self.ledger.transact(decide)

    def _reload(self) -> None:
        stored = self.ledger.values(_KIND, Listing)
        listings = sorted(filter(None, stored.values()), key=lambda listing: listing.added_at)
        self.listings = {listing.name: listing for listing in listings}
        self.sources = {listing.source.digest: listing.source for listing in listings}
        self.removed = stored.keys() - self.listings.keys()
