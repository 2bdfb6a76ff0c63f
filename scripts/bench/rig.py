"""A cluster of real processes on loopback, for benchmarks to break."""

import asyncio
import re
import subprocess
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from servers import MUSTER, free_port, running

MODEL = "m"
_ADMIN = {"authorization": "Bearer admin"}


class Relay:
    """The network between the workers and a gateway. The links of a worker in `cut` go dead, without a word."""

    def __init__(self, gateway_port: int) -> None:
        self.port = free_port()
        self.cut: set[str] = set()
        self._gateway_port = gateway_port

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", self.port)

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.CancelledError), closing(writer):
            head = await reader.readuntil(b"\r\n\r\n")
            name = re.findall(rb"x-muster-worker: (\S+)", head)[0].decode()
            if name not in self.cut:
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._gateway_port)
                far_writer.write(head)
                await asyncio.gather(self._carry(name, reader, far_writer), self._carry(name, far_reader, writer))

    async def _carry(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            while True:
                data = await reader.read(1 << 16)
                while name in self.cut:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                if not data:
                    return
                writer.write(data)


class Rig:
    """Callers use a gateway of its own, so the controller serves none."""

    def __init__(self, stack: ExitStack, model_path: str, threads: int = 1, limit: int = 8) -> None:
        self.port, self._controller_port = free_port(), free_port()
        self.relay = Relay(self.port)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{self.port}", timeout=300, trust_env=False)
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._controller = f"http://127.0.0.1:{self._controller_port}"
        self._worker_flags = ["--model-path", model_path, "--threads", threads, "--limit-worker-concurrency", limit]

    async def start(self, workers: list[str]) -> None:
        await self.relay.start()
        self.start_controller()
        advertised = ["--advertise-address", f"127.0.0.1:{self.relay.port}", "--admin-key", "admin"]
        self._start(
            "gateway", "launch-gateway", "--port", self.port, "--controller-address", self._controller, *advertised
        )
        for name in workers:
            self.start_worker(name)
        for name in workers:
            await self.until_serving(name)

    def start_controller(self) -> None:
        self._start("controller", "launch-controller", "--port", self._controller_port, "--admin-key", "admin")

    def start_worker(self, name: str) -> None:
        flags = ["--name", name, "--model-names", MODEL, "--backend", "cpu", "--controller-address", self._controller]
        self._start(name, "launch-worker", *self._worker_flags, *flags)

    def signal(self, name: str, number: int, *, only_children: bool = False) -> None:
        parent = psutil.Process(self.processes[name].pid)
        for process in [*([] if only_children else [parent]), *parent.children(recursive=True)]:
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

    def tracebacks(self) -> list[str]:
        return [text for log in self._folder.glob("*.log") if "Traceback" in (text := log.read_text())]

    def _start(self, name: str, program: str, *flags: object) -> None:
        with (self._folder / f"{name}.log").open("a") as log:
            command = running(MUSTER.with_name(program), *flags, "--state-dir", self._folder / "state", log=log)
            self.processes[name] = self._stack.enter_context(command)
