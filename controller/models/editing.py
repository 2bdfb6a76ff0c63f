"""Adding, editing and removing listed models."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import asdict, replace

from muster.common.errors import Problem, RequestError, excerpt
from muster.common.protocol.admin import ModelEdit, ModelEntry, NewModel, named_fields
from muster.common.protocol.manifests import OLLAMAS_LAYOUT, Source
from muster.controller.catalog import Catalog, Listing, listing_changes
from muster.controller.events import Events
from muster.controller.models.relay import FileRelay
from muster.controller.models.updates import Updates, check_replaceable
from muster.controller.names import checked_name
from muster.controller.placement.placer import Placer
from muster.controller.registry import Registry
from muster.controller.store.ledger import Changes

SETTINGS = tuple(name for name in ModelEntry.__struct_fields__ if name not in ("model_path", "revision"))


class Editor:
    def __init__(
        self, catalog: Catalog, registry: Registry, relay: FileRelay, placer: Placer, updates: Updates, events: Events
    ) -> None:
        self._catalog = catalog
        self._registry = registry
        self._relay = relay
        self._placer = placer
        self._updates = updates
        self._events = events

    async def added(self, asked: NewModel) -> Listing:
        """What adding it would list. Adding one again replaces its settings, and leaves its weights."""
        name = checked_name("name", asked.name or asked.model_path)
        old = self._catalog.listings.get(name)
        if old and (old.source.path, old.source.revision) != (asked.model_path, asked.revision):
            message = (
                f"{excerpt(name)} is already {old.source.path}. Choose another name, or give it new weights with "
                "`muster models update`."
            )
            raise RequestError(Problem(409, "name_in_use", message, "name"))
        return await self.listing_for(name, asked)

    def edited(self, name: str, asked: ModelEdit) -> Listing:
        """What the edit would list."""
        old, named = self._require(name), named_fields(asked)
        if "on_demand" in named and not named["on_demand"]:
            named.setdefault("idle_timeout", None)
        kept = {setting: getattr(old, setting) for setting in SETTINGS}
        given = {setting: value for setting, value in (kept | named).items() if value is not None}
        return _with_settings(old, ModelEntry(model_path=old.source.path, **given))

    async def listing_for(self, name: str, entry: ModelEntry) -> Listing:
        """A machine reads the checkpoint, unless the model is already listed with that path."""
        old = self._catalog.listings.get(name)
        if old and (old.source.path, old.source.revision) == (entry.model_path, entry.revision):
            return _with_settings(old, entry)
        source = await self._relay.describe(entry.model_path, entry.revision, is_update=old is not None)
        return _with_settings(self._with_source(name, source), entry)

    def check_fit(self, listing: Listing) -> None:
        """Refuses a new build that cannot fit.

        Other changes, such as an alias, are allowed while its machines are away.
        """
        old = self._catalog.listings.get(listing.name)
        if old is None or old.build_id != listing.build_id:
            self._placer.check_size(listing)

    def check_names(self, listing: Listing, others: Collection[Listing]) -> None:
        for name in (listing.name, *listing.aliases):
            if other := next((o for o in others if o.name != listing.name and name in (o.name, *o.aliases)), None):
                message = f"{excerpt(name)} already names the model {other.name}. Choose another."
                raise RequestError(Problem(409, "name_in_use", message, "name" if name == listing.name else "aliases"))
        listed = self._catalog.listings
        for status in self._registry.statuses():
            if status.state != "draining" and (taken := (set(status.models) - listed.keys()) & set(listing.aliases)):
                message = f"{excerpt(min(taken))} is served by the worker {status.name}. Drain that, or choose another."
                raise RequestError(Problem(409, "name_in_use", message, "aliases"))

    async def save(self, listing: Listing) -> None:
        self.check_fit(listing)
        await self.commit([listing])

    async def remove(self, name: str) -> Listing:
        listing = self._require(name)
        await self.commit([], [listing.name])
        return listing

    async def commit(
        self, listings: Sequence[Listing], removed: Sequence[str] = (), also: Callable[[], Changes] = dict
    ) -> None:
        """All or none, with the records that `also` returns. Running models load their new builds first."""
        before, rolled = dict(self._catalog.listings), list[Listing]()

        def decide() -> Changes:
            after = {name: each for name, each in self._catalog.listings.items() if name not in removed}
            after |= {listing.name: listing for listing in listings}
            for listing in listings:
                if listing.name in before:
                    self._catalog.require(listing.name)  # another controller may have removed it
                now = self._catalog.listings.get(listing.name)
                if now and now.added_at != listing.added_at:
                    message = f"Another model named {excerpt(listing.name)} has just been added. Choose another name."
                    raise RequestError(Problem(409, "name_in_use", message, "name"))
                self.check_names(listing, after.values())
            return listing_changes(listings, removed) | also()

        with self._updates.exclusively([*(listing.name for listing in listings), *removed]):
            decide()
            try:
                for new in listings:
                    if (old := before.get(new.name)) and old.build_id != new.build_id:
                        await self._updates.roll_out(replace(new, aliases=old.aliases))
                        rolled.append(old)
                await self._catalog.ledger.transact(decide)
            except RequestError:
                for old in rolled:
                    with contextlib.suppress(RequestError):  # it has been logged
                        await self._updates.roll_out(old)
                await self._relay.discard(each.source.digest for each in listings if each.name in before)
                raise
        for listing in listings:
            what = "changed" if listing.name in before else "added"
            self._events.add("model_added", listing.name, f"The model {listing.name} has been {what}.")
        for name in removed:
            self._events.add("model_removed", name, f"The model {name} has been removed.")
        await self._placer.place()
        touched = (*removed, *(listing.name for listing in listings))
        await self._relay.discard(before[name].source.digest for name in touched if name in before)
        await self._catalog.ledger.until_spread()

    def _require(self, name: str) -> Listing:
        listing = self._catalog.require(name)
        if listing.name != name:
            message = (
                f"{excerpt(name)} is an alias of {listing.name}. Use that name; `muster models edit` sets aliases."
            )
            raise RequestError.invalid("model", message)
        return listing

    def _with_source(self, name: str, source: Source) -> Listing:
        if old := self._catalog.listings.get(name):
            check_replaceable(old.source, source)
            return replace(old, source=source) if source.digest == old.source.digest else old.with_weights(source)
        # A worker of an earlier model of this name may still drain, and must not hand a reply to this one.
        version = source.version if name in self._catalog.removed else "0"
        return Listing(name=name, source=source, version=version, added_at=time.time())


def _with_settings(listing: Listing, entry: ModelEntry) -> Listing:
    longest = listing.source.context_length
    if longest and (entry.context_length or 0) > longest:
        message = f"{listing.name} was made for a context of {longest:,} tokens. Ask for that, or less."
        raise RequestError.invalid("context_length", message)
    if entry.quantization and listing.source.is_gguf:
        message = "A GGUF file is quantised already. Add another file of it, such as `owner/repo:Q4_K_M`."
        raise RequestError.invalid("quantization", message)
    if entry.backend == "llama.cpp" and listing.source.is_ollamas_own:
        raise RequestError.invalid("backend", OLLAMAS_LAYOUT)
    settings = {name: value for name, value in asdict(entry).items() if name in SETTINGS}
    aliases = tuple(checked_name("aliases", alias) for alias in dict.fromkeys(entry.aliases) if alias != listing.name)
    on_demand = entry.on_demand or entry.idle_timeout is not None
    return replace(listing, **settings | {"aliases": aliases, "on_demand": on_demand})
