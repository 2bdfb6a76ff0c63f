"""Plainer forms of a chat, for templates that take a system message only at the start, or only turns that alternate."""

from collections.abc import Iterator
from itertools import groupby

from msgspec.structs import replace

from common.generation import Message, joined

_SYSTEM = ("system", "developer")


def forms_of(messages: list[Message]) -> Iterator[list[Message]]:
    """The chat as it is, then ever plainer. Every text keeps its place."""
    yield messages
    opening = next((index for index, message in enumerate(messages) if message.role not in _SYSTEM), len(messages))
    system = [replace(message, role="system") for message in messages[:opening]]
    yield _merged([*system, *map(_from_user, messages[opening:])])
    if opening:
        yield _merged(list(map(_from_user, messages)))


def _from_user(message: Message) -> Message:
    return replace(message, role="user") if message.role in _SYSTEM else message


def _merged(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        merged += run if role == "tool" else [joined(run)]
    return merged
