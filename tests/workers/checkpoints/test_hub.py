"""Which faults of the hub are waited out when a repository is listed."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from muster.common.errors import SetupError
from muster.workers.checkpoints.locations import hub

NAME = hub.HubName("us/m")


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "time", SimpleNamespace(sleep=(waits := []).append))
    return waits


def test_a_listing_is_tried_again_only_after_a_fault_that_may_pass(waits, monkeypatch):
    statuses = iter([503, None, 429, 200, 404])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if status := next(statuses) if self.path == "/api/models/us/m" else 404:  # or else it hangs up
                self.send_response(status)
                self.end_headers()
                self.wfile.write(b'{"id": "us/m", "sha": "0", "siblings": [{"rfilename": "config.json"}]}')

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        assert list(hub.list_repository(NAME)[1]) == ["config.json"] and len(waits) == 3
        with pytest.raises(SetupError, match="Check the name"):
            hub.list_repository(NAME)
        assert len(waits) == 3
        server.shutdown()


def test_a_hub_that_cannot_be_reached_is_not_waited_for(waits, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        with pytest.raises(SetupError, match="downloading it failed"):
            hub.list_repository(NAME)
    assert not waits
