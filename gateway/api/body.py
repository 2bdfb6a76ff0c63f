"""Reading a JSON body, within the limits and without holding up the streams beside it."""

import asyncio
import codecs
import re
from collections.abc import Callable
from typing import TypeVar

import msgspec
from starlette.requests import Request

from common import limits
from common.errors import Problem, RequestError

Body = TypeVar("Body")
Result = TypeVar("Result")

_INLINE_BYTES = 64 << 10
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_BRACES_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_SLICE_BYTES = 1 << 20


async def parse_body(request: Request, shape: type[Body], translate: Callable[[Body], Result]) -> tuple[Result, int]:
    """`translate` of the body as a `shape`, and the body's size."""
    raw = await _read(request)

    def parse() -> Result:
        return translate(_decode(raw, shape))

    return parse() if len(raw) <= _INLINE_BYTES else await asyncio.to_thread(parse), len(raw)


async def _read(request: Request) -> bytes:
    too_large = Problem(413, "body_too_large", f"The body is over {limits.BODY_BYTES >> 20} MiB. Send less.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise RequestError(too_large)
    pieces: list[bytes] = []
    size, more = 0, True
    while more:
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                message = await request.receive()
        except TimeoutError:
            stalled = f"No more of the body came for {limits.STALL_SECONDS:g} s. Send the request again."
            raise RequestError(Problem(408, "upload_stalled", stalled)) from None
        if message["type"] == "http.disconnect":
            raise RequestError.invalid(None, "The caller hung up before the body was complete.")
        pieces.append(message.get("body", b""))
        size, more = size + len(pieces[-1]), message.get("more_body", False)
        if size > limits.BODY_BYTES:
            raise RequestError(too_large)
    return b"".join(pieces).removeprefix(codecs.BOM_UTF8)


def _decode(raw: bytes, shape: type[Body]) -> Body:
    too_deep = f"The body is nested more than {limits.JSON_DEPTH} levels deep. Flatten it."
    try:
        body = msgspec.json.decode(raw, type=shape)
    except msgspec.ValidationError as error:
        raise _wrong_shape(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError.invalid(None, f"The body is not valid JSON in UTF-8: {error}.", "invalid_json") from None
    except RecursionError:
        raise RequestError.invalid(None, too_deep, "json_too_deep") from None
    if is_deeper_than(raw, limits.JSON_DEPTH):
        raise RequestError.invalid(None, too_deep, "json_too_deep")
    return body


def _wrong_shape(complaint: str) -> RequestError:
    fault, _, place = complaint.partition(" - at `$.")
    param = place.rstrip("`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(.+)`", fault):
        param = f"{param}.{missing[1]}".lstrip(".")
        return RequestError.invalid(param, f"`{param}` is required.", "missing_required_parameter")
    subject = f"`{param}`" if param else "The body"
    return RequestError.invalid(param or None, f"{subject} is not valid: {fault[0].lower()}{fault[1:200]}.")


def is_deeper_than(json: bytes, depth: int) -> bool:
    """For valid JSON. It works on whole byte strings, since a loop over 32 MiB in Python takes seconds."""
    if json.count(b"[") + json.count(b"{") <= depth:
        return False
    marks = json.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_BRACES_AS_BRACKETS, _ALL_BUT_STRUCTURE)
    outside, in_string = [], False
    for start in range(0, len(marks), _SLICE_BYTES):
        runs = marks[start : start + _SLICE_BYTES].split(b'"')
        outside.append(b"".join(runs[in_string::2]))
        in_string ^= len(runs) % 2 == 0
    brackets = b"".join(outside)
    for _ in range(depth):
        brackets = brackets.replace(b"[]", b"")  # peels off the innermost level
    return bool(brackets)
