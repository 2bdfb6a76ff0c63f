"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

COMMIT = "0" * 40
HEADER_BYTES = 1 << 20


@contextlib.contextmanager
def running_hub(repositories, gated=(), requests=None, is_failing=lambda: False):
    """`repositories` maps a name to its files' contents. Yields the URL, and the files downloaded to their end so far.

    `requests` collects the path of every request, and the bytes of its answer. A range gets a 503 if it `is_failing`.
    """
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(self.path).removeprefix("/api/models").strip("/").replace(COMMIT, "main")
            name, _, file = path.removesuffix("/revision/main").partition("/resolve/main/")
            if name not in repositories:
                self.answer(401, b"", {"x-error-code": "RepoNotFound"})
            elif not file:
                siblings = [{"rfilename": file} for file in repositories[name]]
                self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode(), {})
            elif name in gated:
                self.answer(401, b"", {"x-error-code": "GatedRepo"})
            elif "range" in self.headers and is_failing():
                self.answer(503, b"", {})
            elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
                start, end, content = int(wanted[1]), int(wanted[2]) + 1, repositories[name][file]
                # A reader of headers begins with a range too, and that is all of a small file.
                downloaded.extend([file] if end >= len(content) and end - start > HEADER_BYTES else [])
                self.answer(206, content[start:end], {})
            else:
                content = repositories[name][file]
                downloaded.extend([file] if self.command == "GET" else [])
                digest = hashlib.sha256 if file.endswith((".gguf", ".safetensors")) else hashlib.sha1
                self.answer(200, content, {"x-repo-commit": COMMIT, "etag": digest(content).hexdigest()})

        def do_HEAD(self):
            self.do_GET()

        def answer(self, status, body, headers):
            if requests is not None:
                requests.append((self.path, len(body) if self.command == "GET" else 0))
            self.send_response(status)
            for name, value in (headers | {"content-length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()


@contextlib.contextmanager
def hub_in_process(monkeypatch, cache):
    """Points this process's hub library at a stand-in. Yields its `repositories`, `downloaded` and `requests`.

    Set its `failures` to an iterator that says, for each range request in turn, whether it fails.
    """
    from huggingface_hub import constants

    hub = SimpleNamespace(repositories={}, requests=[], failures=iter(()))
    with running_hub(hub.repositories, (), hub.requests, lambda: next(hub.failures, False)) as (url, hub.downloaded):
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
