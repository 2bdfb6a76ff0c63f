"""One request, over a connection of its own. It never tries again, so whatever the cluster loses shows."""

import asyncio
import json
import time
from contextlib import aclosing

from streams import post

from chaos.history import Choice, Json, Reply, Tokens

PATIENCE_SECONDS = 240


async def ask(port: int, secret: str, request: Json, reply: Reply, *, hangs_up: bool = False) -> None:
    """Fills in the reply as it comes. With `hangs_up`, a stream is left at its first piece."""
    path = "/v1/completions" if "prompt" in request else "/v1/chat/completions"
    try:
        async with (
            asyncio.timeout(PATIENCE_SECONDS),
            post(port, path, request, {"authorization": f"Bearer {secret}"}) as response,
        ):
            reply.id, reply.worker = (response.headers.get(name, "") for name in ("x-request-id", "x-muster-worker"))
            if "content-length" in response.headers:
                _add(reply, json.loads(await response.read()))
                return
            async with aclosing(response.events()) as events:
                async for event in events:
                    _add(reply, event)
                    if hangs_up and reply.choices and not reply.error:
                        reply.is_hung_up = True
                        return
            if not response.is_done:
                reply.error = reply.error or "the stream ended without [DONE]"
    except OSError as error:
        reply.error = repr(error)
    finally:
        reply.ended = time.monotonic()


def _add(reply: Reply, event: Json) -> None:
    if error := event.get("error"):
        reply.error = error["code"]
        return
    if not reply.choices:
        reply.first_piece_at = time.monotonic()
    for piece in event["choices"]:
        _extend(reply.choices.setdefault(piece["index"], Choice()), piece)
    if usage := event.get("usage"):
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        reply.tokens = Tokens(usage["prompt_tokens"], usage["completion_tokens"], cached)
    if provenance := event.get("muster"):
        reply.moves = provenance["moves"]


def _extend(choice: Choice, piece: Json) -> None:
    message, scored = piece.get("delta") or piece.get("message") or {}, piece["logprobs"] or {}
    choice.text += piece.get("text") or message.get("content") or ""
    for position, call in enumerate(message.get("tool_calls", ())):
        own = choice.calls.setdefault(call.get("index", position), ["", ""])
        own[0] += call["function"].get("name", "")
        own[1] += call["function"]["arguments"]
    columns = (scored.get(name, ()) for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"))
    choice.logprobs += [hash(repr(entry)) for entry in scored.get("content") or zip(*columns, strict=True)]
    if piece["finish_reason"]:
        choice.finishes.append(piece["finish_reason"])
