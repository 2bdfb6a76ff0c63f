"""A controller and free machines on loopback that share one model, each machine behind a network of its own."""

import asyncio
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
from network import Network
from servers import MUSTER, START_SECONDS, answers, free_port, running

MODEL = "m"
_ADMIN = {"authorization": "Bearer admin"}


class SplitRig:
    def __init__(self, stack: ExitStack, *machine_flags: object) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.AsyncClient(base_url=self.url, timeout=600, trust_env=False)
        self.networks: dict[str, Network] = {}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._stack = stack
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._machine_flags = machine_flags

    async def start(self, machines: list[str], model_path: str, **options: object) -> None:
        """`options` are those of `POST /admin/models`, such as `split`."""
        secrets = ["--admin-key", "admin", "--join-token", "join"]
        self._start("controller", "launch-controller", "--port", self.port, "--queue-timeout", 300, *secrets)
        async with asyncio.timeout(START_SECONDS):
            while not await asyncio.to_thread(answers, f"{self.url}/health"):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            for count, name in enumerate(machines, 1):  # in turn, since each measures its speed as it starts
                await self.start_machine(name)
                while len(await self.listed("machines")) < count:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        path = str(Path(model_path).resolve()) if Path(model_path).exists() else model_path  # noqa: ASYNC240
        added = await self.http.post(
            "/admin/models", json={"model_path": path, "name": MODEL, **options}, headers=_ADMIN
        )
        assert added.is_success, added.text
        await self.until_serving()

    async def start_machine(self, name: str) -> None:
        if name not in self.networks:
            self.networks[name] = Network(self.port)
            await self.networks[name].start()
        address = f"http://127.0.0.1:{self.networks[name].port}"
        flags = ["--name", name, "--controller-address", address, "--join-token", "join", *self._machine_flags]
        self._start(name, "launch-worker", *flags)

    async def listed(self, kind: str) -> list[dict[str, Any]]:
        with suppress(httpx.HTTPError):
            return (await self.http.get(f"/admin/{kind}", headers=_ADMIN)).json()[kind]
        return []

    async def stages(self) -> list[dict[str, Any]]:
        """Each one's `machine` and `layers`, the head first."""
        return (await self.listed("models"))[0]["stages"]

    async def until_serving(self) -> None:
        answer = await self.http.post("/v1/completions", json={"model": MODEL, "prompt": "a", "max_tokens": 1})
        assert answer.is_success, f"{answer.text}\n{self.logs()}"

    def family(self, name: str) -> list[psutil.Process]:
        """The machine's agent, then its stages."""
        agent = psutil.Process(self.processes[name].pid)
        return [agent, *agent.children(recursive=True)]

    def logs(self) -> str:
        return "\n".join(f"== {log.stem}\n{log.read_text()}" for log in sorted(self._folder.glob("*.log")))

    def _start(self, name: str, program: str, *flags: object) -> None:
        with (self._folder / f"{name}.log").open("a") as log:
            command = running(MUSTER.with_name(program), *flags, "--state-dir", self._folder / name, log=log)
            self.processes[name] = self._stack.enter_context(command)
