"""Starting a server for a benchmark, and ending it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MUSTER = Path(sys.executable).with_name("muster")
START_SECONDS = 600


@contextmanager
def serving(command: list[str | Path], ready_path: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as state, tempfile.TemporaryFile("w+") as log:
        arguments = [*command, "--host", "127.0.0.1", "--port", str(port)]
        server = subprocess.Popen(arguments, stdout=log, stderr=log, env=os.environ | {"MUSTER_STATE_DIR": state})
        try:
            deadline = time.monotonic() + START_SECONDS
            while not answers(url + ready_path):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()}")
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()
            server.wait()


def answers(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False
