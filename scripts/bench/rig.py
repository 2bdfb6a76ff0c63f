"""A cluster of real processes on loopback, for benchmarks to break."""

import asyncio
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from servers import MUSTER, free_port, running

MODEL = "m"
_ADMIN = {"authorization": "Bearer admin"}


class Rig:
    """Callers use a gateway of its own, so the controller serves none."""

    def __init__(self, stack: ExitStack, model_path: str, threads: int = 1, limit: int = 8) -> None:
        self.port, self._controller_port = free_port(), free_port()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{self.port}", timeout=300, trust_env=False)
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._controller = f"http://127.0.0.1:{self._controller_port}"
        self._worker_flags = ["--model-path", model_path, "--threads", threads, "--limit-worker-concurrency", limit]

    async def start(self, workers: list[str]) -> None:
        self._start("controller", "launch-controller", "--port", self._controller_port, "--admin-key", "admin")
        flags = ["--port", self.port, "--controller-address", self._controller, "--admin-key", "admin"]
        self._start("gateway", "launch-gateway", *flags)
        for name in workers:
            self.start_worker(name)
        for name in workers:
            await self.until_serving(name)

    def start_worker(self, name: str) -> None:
        flags = ["--name", name, "--model-names", MODEL, "--backend", "cpu", "--controller-address", self._controller]
        self._start(name, "launch-worker", *self._worker_flags, *flags)

    def signal(self, name: str, number: int) -> None:
        parent = psutil.Process(self.processes[name].pid)
        for process in [parent, *parent.children(recursive=True)]:
            process.send_signal(number)

    async def workers(self) -> dict[str, dict[str, Any]]:
        with suppress(httpx.HTTPError):
            rows = (await self.http.get(f"{self._controller}/admin/workers", headers=_ADMIN)).json()["workers"]
            return {row["name"]: row for row in rows}
        return {}

    async def until_serving(self, name: str) -> None:
        """Through the gateway, and known to the controller."""
        body, headers = {"model": MODEL, "prompt": "a", "max_tokens": 1}, _ADMIN | {"x-muster-worker": name}
        async with asyncio.timeout(600):
            while True:
                with suppress(httpx.HTTPError):
                    is_listed = (await self.workers()).get(name, {}).get("state") == "ready"
                    if is_listed and (await self.http.post("/v1/completions", json=body, headers=headers)).is_success:
                        return
                await asyncio.sleep(0.2)

    def _start(self, name: str, program: str, *flags: object) -> None:
        with (self._folder / f"{name}.log").open("a") as log:
            command = running(MUSTER.with_name(program), *flags, "--state-dir", self._folder / "state", log=log)
            self.processes[name] = self._stack.enter_context(command)
