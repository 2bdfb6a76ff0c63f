"""Serving the page and its files."""

import asyncio
import hashlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fastapi import APIRouter, HTTPException, Request, Response

from gateway.keyring import Keyring

_STATIC = Path(__file__).with_name("static")
# Not `mimetypes`, whose answers depend on the machine: a browser refuses a module of the wrong type.
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
# With Trusted Types the browser itself refuses any markup that has not been through the sanitiser.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types dompurify"
)
_HEADERS = {
    "cache-control": "no-cache",  # so an upgrade never mixes old modules with new
    "content-security-policy": _POLICY,
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class _File(NamedTuple):
    content: bytes
    media_type: str
    etag: str


def web_routes(keyring: Keyring) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def page() -> Response:
        """Ollama's clients also ask for it, to see whether the server is up."""
        file = (await asyncio.to_thread(_files))["index.html"]
        # Told so, the page asks for a key without first making a request that is counted as an error.
        content = file.content if keyring.is_open else file.content.replace(b'data-api="open"', b'data-api="keyed"')
        return Response(content, headers=_HEADERS, media_type=file.media_type)

    @router.get("/web/{name:path}")
    async def asset(http: Request, name: str) -> Response:
        if (file := (await asyncio.to_thread(_files)).get(name)) is None:
            raise HTTPException(404)
        headers = _HEADERS | {"etag": file.etag}
        if file.etag in http.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(file.content, headers=headers, media_type=file.media_type)

    return router


@cache
def _files() -> dict[str, _File]:
    """A caller's path is only ever looked up here, and never reaches the file system."""
    return {path.relative_to(_STATIC).as_posix(): _read(path) for path in _STATIC.rglob("*") if path.is_file()}


def _read(path: Path) -> _File:
    content = path.read_bytes()
    return _File(content, _TYPES.get(path.suffix, "text/plain"), f'"{hashlib.sha256(content).hexdigest()[:20]}"')
