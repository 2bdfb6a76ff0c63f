"""Adding and removing models."""

import time

from common.admin import NewModel
from common.errors import Problem, RequestError, excerpt
from common.sizes import readable_size
from controller.events import Events
from controller.models.catalog import Catalog, Listing
from controller.models.placer import Placer
from controller.models.relay import Relay
from controller.models.updates import Updates
from controller.names import checked_name


class Editor:
    def __init__(self, catalog: Catalog, relay: Relay, placer: Placer, updates: Updates, events: Events) -> None:
        self._catalog = catalog
        self._relay = relay
        self._placer = placer
        self._updates = updates
        self._events = events

    async def add(self, asked: NewModel) -> Listing:
        """Adding one again changes its settings, and leaves its weights."""
        name = checked_name("name", asked.name or asked.model_path)
        aliases = tuple(checked_name("aliases", alias) for alias in dict.fromkeys(asked.aliases) if alias != name)
        with self._updates.alone(name):
            old = self._catalog.listings.get(name)
            if old and (old.source.path, old.source.revision) != (asked.model_path, asked.revision):
                message = (
                    f"{excerpt(name)} is already {old.source.path}. Choose another name, or give it new weights with "
                    "`muster models update`."
                )
                raise RequestError(Problem(409, "name_in_use", message, "name"))
            source = old.source if old else await self._relay.survey(asked.model_path, asked.revision)
            listing = Listing(
                name=name,
                source=source,
                # A worker of an earlier model of this name may still drain, and must not hand a reply to this one.
                version=old.version if old else source.digest[:12] if name in self._catalog.removed else "0",
                aliases=aliases,
                replicas=asked.replicas,
                on_demand=asked.on_demand or asked.idle_timeout is not None,
                idle_timeout=asked.idle_timeout,
                memory=asked.memory,
                added_at=old.added_at if old else time.time(),
            )
            self._check_names(listing)
            self._check_size(listing)
            await self._catalog.put(listing)
        self._events.add("model_added", name, f"The model {name} has been {'changed' if old else 'added'}.")
        await self._placer.place()
        return listing

    async def remove(self, name: str) -> Listing:
        listing = self._catalog.require(name)
        if listing.name != name:
            message = f"{excerpt(name)} is an alias of {listing.name}. Remove that, or add it again without the alias."
            raise RequestError.invalid("model", message)
        with self._updates.alone(name):
            await self._catalog.delete(name)
        self._events.add("model_removed", name, f"The model {name} has been removed.")
        await self._placer.place()
        self._relay.discard([listing.source.digest])
        return listing

    def _check_names(self, listing: Listing) -> None:
        for name in (listing.name, *listing.aliases):
            if (other := self._catalog.find(name)) and other.name != listing.name:
                message = f"{excerpt(name)} already names the model {other.name}. Choose another."
                raise RequestError(Problem(409, "name_in_use", message, "name" if name == listing.name else "aliases"))

    def _check_size(self, listing: Listing) -> None:
        """With no machine at all it is listed, and waits for one."""
        if listing.memory and listing.memory < (least := listing.source.least_memory):
            raise RequestError.invalid("memory", f"{listing.name} needs at least {readable_size(least)}. Give it that.")
        largest = max(self._placer.spots(), key=lambda spot: spot.capacity, default=None)
        if largest and largest.capacity < listing.least_memory:
            message = (
                f"{listing.name} needs {readable_size(listing.least_memory)} of memory, and the largest machine, "
                f"{largest.machine}, has {readable_size(largest.capacity)}. "
                "Add a larger one, or choose a smaller model."
            )
            raise RequestError.invalid("model_path", message, "model_too_large")
