"""`muster apply`: making the listed models and the keys' limits match a desired state, all at once or not at all."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from muster.common.errors import RequestError
from muster.common.protocol.admin import DesiredState, KeyLimits
from muster.common.protocol.keys import Key
from muster.controller.auth.keys import LIMITS, key_changes, with_limits
from muster.controller.catalog import Listing
from muster.controller.core import Controller
from muster.controller.models.editing import SETTINGS
from muster.controller.names import checked_name, unknown_model_warnings

_Kind = Literal["model", "key"]


class Change(Struct):
    kind: _Kind
    name: str
    action: Literal["add", "change", "remove", "keep"]  # `keep`: it is not in the file, and nothing is pruned
    fields: dict[str, tuple[Any, Any]] = {}  # before and after


def export(controller: Controller) -> dict[str, Any]:
    """Today's state, as `apply` takes it. It holds no secret."""
    return {
        "models": {name: _without_defaults(_model_fields(each)) for name, each in controller.catalog.listings.items()},
        "keys": {key.name: _without_defaults(_key_fields(key)) for key in _made_keys(controller)},
    }


async def apply(controller: Controller, desired: DesiredState) -> dict[str, Any]:
    """Everything is checked before anything changes. An error names its place in the file."""
    listed, editor = dict(controller.catalog.listings), controller.editor
    keys = _edited_keys(controller, desired)
    listings: dict[str, Listing] = {}
    for name, entry in desired.models.items():
        with _at("models", name):
            listings[name] = await editor.listing_for(checked_name("name", name), entry)
            editor.check_fit(listings[name])
    unnamed = [name for name in listed if name not in listings]
    after = listings if desired.prune else listed | listings
    for name, listing in listings.items():
        with _at("models", name):
            editor.check_names(listing, after.values())
    others = [key for key in _made_keys(controller) if desired.keys is not None and key.name not in desired.keys]

    changes = [
        *(
            _change("model", name, _model_fields(listed.get(name)), _model_fields(new))
            for name, new in listings.items()
        ),
        *(_change("key", old.name, _key_fields(old), _key_fields(new)) for old, new in keys),
    ]
    changes = [change for change in changes if change.fields]
    changed = [listings[change.name] for change in changes if change.kind == "model"]
    absent: list[tuple[_Kind, str]] = [*(("model", name) for name in unnamed), *(("key", key.name) for key in others)]
    changes += [Change(kind, name, "remove" if desired.prune else "keep") for kind, name in absent]
    served = {*(name for each in after.values() for name in (each.name, *each.aliases))}
    served |= controller.served_names() - {name for each in listed.values() for name in (each.name, *each.aliases)}
    warnings = [warning for _, key in keys for warning in unknown_model_warnings(key, served)]
    warnings += [warning for listing in changed for warning in controller.placer.preview(listing)["warnings"]]

    def decide_keys() -> dict[tuple[str, str], object]:
        """Worked out anew: a key that was revoked while models loaded must stay so."""
        now = time.time()
        edited = [replace(new, edited_at=now) for old, new in _edited_keys(controller, desired) if new != old]
        pruned = [key for key in _made_keys(controller) if desired.prune and key in others]
        return key_changes([*edited, *(replace(key, revoked_at=now) for key in pruned)])

    if not desired.dry_run and any(change.action != "keep" for change in changes):
        await editor.commit(changed, unnamed if desired.prune else (), decide_keys)
        for change in changes:
            if change.kind == "key" and change.action != "keep":
                kind, what = ("key_revoked", "revoked") if change.action == "remove" else ("key_edited", "changed")
                controller.events.add(kind, change.name, f"The key {change.name} has been {what}.")
    return {"dry_run": desired.dry_run, "changes": changes, "warnings": warnings}


def _edited_keys(controller: Controller, desired: DesiredState) -> list[tuple[Key, Key]]:
    """Each key that the file names, before and after. A file makes no key: its secret would end up in a log."""
    pairs = []
    for name, limits in (desired.keys or {}).items():
        with _at("keys", name):
            if all(key.name != name for key in controller.keys.every()):
                raise RequestError.invalid(None, "There is no such key. Make it first, with `muster keys create`.")
            if limits.expires_in is not None:
                raise RequestError.invalid("expires_in", "It would move at every run. Give `expires_at`, as a date.")
            old = controller.keys.editable(name)
            pairs.append((old, with_limits(old, _with_same_expiry(limits, old))))
    return pairs


def _with_same_expiry(limits: KeyLimits, key: Key) -> KeyLimits:
    """A file states it to the second."""
    is_same = limits.expires_at and key.expires_at and abs(limits.expires_at - key.expires_at) < 1
    return replace(limits, expires_at=key.expires_at) if is_same else limits


def _made_keys(controller: Controller) -> list[Key]:
    """The active keys that `muster keys create` made."""
    return [key for key in controller.keys.every() if key.state == "active" and key.created_at is not None]


def _model_fields(listing: Listing | None) -> dict[str, Any]:
    if listing is None:
        return {}
    where = {"model_path": listing.source.path, "revision": listing.source.revision}
    return where | {name: getattr(listing, name) for name in SETTINGS}


def _key_fields(key: Key) -> dict[str, Any]:
    return {name: getattr(key, name) for name in LIMITS}


def _without_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value and (name, value) != ("replicas", 1)}


def _change(kind: _Kind, name: str, old: dict[str, Any], new: dict[str, Any]) -> Change:
    if not old:
        return Change(kind, name, "add", {field: (None, value) for field, value in _without_defaults(new).items()})
    return Change(kind, name, "change", {field: (old[field], new[field]) for field in new if old[field] != new[field]})


@contextlib.contextmanager
def _at(section: str, name: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        problem = error.problem
        is_bare = name.isascii() and name.replace("-", "").replace("_", "").isalnum()
        place = f"{section}.{name if is_bare else msgspec.json.encode(name).decode()}"
        place += f".{problem.param}" if problem.param not in (None, "name") else ""
        raise RequestError(replace(problem, message=f"{place}: {problem.message}", param=place)) from None
