import contextlib
import shutil
import socket
import subprocess

from tests.support.processes import free_port, wait_for


@contextlib.contextmanager
def running_redis(port=None):
    """Yields its URL. It keeps nothing on disk."""
    program, port = shutil.which("redis-server"), port or free_port()
    assert program, "scripts/test installs redis-server"

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(listens)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()
