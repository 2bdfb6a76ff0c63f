"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "0" * 40


@contextlib.contextmanager
def running_hub(repositories, gated=()):
    """`repositories` maps a name to its files' contents. Yields the URL, and the files downloaded so far."""
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.removeprefix("/api/models").strip("/").replace(COMMIT, "main")
            name, _, file = path.partition("/resolve/main/")
            if name not in repositories:
                self.answer(401, b"", {"x-error-code": "RepoNotFound"})
            elif not file:
                siblings = [{"rfilename": file} for file in repositories[name]]
                self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode(), {})
            elif name in gated:
                self.answer(401, b"", {"x-error-code": "GatedRepo"})
            else:
                content = repositories[name][file]
                downloaded.extend([file] if self.command == "GET" else [])
                self.answer(200, content, {"x-repo-commit": COMMIT, "etag": hashlib.sha1(content).hexdigest()})

        def do_HEAD(self):
            self.do_GET()

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"content-length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()
