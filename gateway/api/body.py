"""Reading a JSON body, within the limits and without holding up the streams beside it."""

import asyncio
import codecs
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request

from common import limits
from common.errors import Problem, RequestError
from gateway.api.json_input import decode, is_deeper_than, too_deep

Body = TypeVar("Body")
Result = TypeVar("Result")

_INLINE_BYTES = 64 << 10


async def parse_body(request: Request, shape: type[Body], translate: Callable[[Body], Result]) -> tuple[Result, int]:
    """`translate` of the body as a `shape`, and the body's size."""
    raw = await _read(request)

    def parse() -> Result:
        body = decode(raw, shape)
        if is_deeper_than(raw, limits.JSON_DEPTH):
            raise too_deep()
        return translate(body)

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
