"""A server's errors, in whichever shape it has them, as problems of ours."""

import re
from typing import Any

import msgspec

from common.errors import TOO_LONG, Problem

WRONG_KEY = "upstream_key"

_OVERFLOW = re.compile(r"context.(length|size|window)|max(imum)?.(allowed|model).len", re.IGNORECASE)
_LONGEST_MESSAGE = 1000


def problem_of(status: int | None, body: bytes) -> Problem:
    """An error within a stream has no `status`, but may state one."""
    error = _error_in(body)
    stated, param = error.get("code"), error.get("param")
    status = status or (stated if isinstance(stated, int) else 502)
    message = str(error.get("message") or f"The attached server answered {status}.")[:_LONGEST_MESSAGE]
    if status in (401, 403):  # the caller's own key was good, and the server's message may quote ours
        return Problem(502, WRONG_KEY, "The attached server refuses its worker's key. Correct --upstream-key.")
    if not 400 <= status < 600:
        return Problem(502, "upstream_error", f"The attached server answered {status}. Check --upstream.")
    if status == 501:  # such as embeddings, from a llama-server that was started for chat
        return Problem(400, "unsupported_parameter", message)
    code = stated if isinstance(stated, str) else "upstream_error"
    if status < 500 and _OVERFLOW.search(f"{error.get('type')} {code} {message}"):
        status, code = 400, TOO_LONG
    return Problem(status, code, message, param if isinstance(param, str) else None)


def _error_in(body: bytes) -> dict[str, Any]:
    try:
        error = msgspec.json.decode(body)
    except ValueError:
        return {"message": body.decode(errors="replace").strip()}
    if isinstance(error, dict):  # under `error` as at OpenAI, under FastAPI's `detail`, or flat as at SGLang
        error = error.get("error") or error.get("detail") or error
    return error if isinstance(error, dict) else {"message": error}
