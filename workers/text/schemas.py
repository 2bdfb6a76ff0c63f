"""Keeping a reply to the properties that its schema lists.

JSON Schema allows others unless it says not, which few schemas do, and a weak model invents them without end. What
fits the closed schema fits the given one, so long as no two subschemas describe the same object.
"""

from collections.abc import Iterator
from typing import Any

_TABLES = ("properties", "patternProperties", "$defs", "definitions")
_CHILDREN = ("items", "prefixItems", "additionalProperties", "anyOf")
_LEAVE_OPEN = {"additionalProperties", "patternProperties", "minProperties"}
_OF_OBJECTS = {"properties", "required", *_LEAVE_OPEN}


def close_objects(schema: dict[str, Any]) -> None:
    nodes = list(_subschemas(schema))
    if any(map(_combines, nodes)):
        return
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        is_whole = (
            isinstance(listed, dict) and isinstance(required, list) and all(str(key) in listed for key in required)
        )
        if listed and is_whole and not _LEAVE_OPEN & node.keys():
            node["additionalProperties"] = False


def _combines(node: dict[str, Any]) -> bool:
    sources = [_OF_OBJECTS & node.keys(), "anyOf" in node, "$ref" in node]
    return "allOf" in node or "oneOf" in node or sum(map(bool, sources)) > 1


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        yield from _subschemas([node.get(key) for key in _CHILDREN])
        yield from _subschemas([list(node[key].values()) for key in _TABLES if isinstance(node.get(key), dict)])
