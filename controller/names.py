"""The names that an admin gives to keys and models."""

from common.errors import RequestError, excerpt
from common.printable import printable


def checked_name(field: str, name: str) -> str:
    if printable(name) != name or name != name.strip():
        message = f"`{field}` is {excerpt(name)}. Use no control characters, and no space at either end."
        raise RequestError.invalid(field, message)
    return name
