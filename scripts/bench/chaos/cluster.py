"""The cluster, as real processes on loopback: Redis, two controllers, a gateway, and machines behind a relay."""

import asyncio
import itertools
import os
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from servers import MUSTER

from chaos.history import Holdings, Json
from chaos.relay import Relay
from chaos.workload import MODELS, write_models

CONTROLLERS = ["controller-a", "controller-b"]
STAGES = 2
# One machine of a model is struck at a time, so another can always take over.
MACHINES = {
    name: [f"{name}-{letter}" for letter in "abc"[: STAGES + 1 if model.split_of else 2]]
    for name, model in MODELS.items()
}

_ADMIN_KEY = "admin"
_MARK = "CHAOS_FOLDER"  # in the environment of every process of a run, whatever becomes of its parent
_RECOVERY_SECONDS = 180


class StuckError(Exception):
    """The cluster did not do what it should, in all the time that it was given."""


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.relay = Relay()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.join_tokens: dict[str, str] = {}  # by machine
        servers = ["gateway", *CONTROLLERS]
        ports = iter(_unassigned_ports(2 * len(servers) + 1))
        self.ports = {name: next(ports) for name in [*servers, "redis"]}
        self._relayed = {name: next(ports) for name in servers}
        self._http = httpx.AsyncClient(
            headers={"authorization": f"Bearer {_ADMIN_KEY}"},
            limits=httpx.Limits(max_keepalive_connections=0),  # which would count among a server's descriptors
            timeout=5,
            trust_env=False,
        )
        self._models = folder / "models"
        self._turns = itertools.cycle(CONTROLLERS)
        self._key_numbers = itertools.count()

    async def start_all(self) -> None:
        for name, port in self._relayed.items():
            await self.relay.open(port, self.ports[name])
        for name in ["redis", *CONTROLLERS, "gateway"]:
            self.start(name)
        await asyncio.to_thread(write_models, self._models)
        token = (await self.admin("GET", "/admin/join-token"))["join_token"]
        self.join_tokens = dict.fromkeys(itertools.chain(*MACHINES.values()), token)
        # Each model's first worker starts before the next, so that a kernel which is not cached is compiled only once.
        for name, model in MODELS.items():
            if model.backend == "cpu" and not model.split_of:
                first, *others = MACHINES[name]
                self.start(first)
                await self.until(f"{first} serves", partial(self._serves, name, first))
            else:
                others = MACHINES[name]
            for other in others:
                self.start(other)
        for name, model in MODELS.items():
            if model.split_of:
                await self.until(f"the machines of {name} have joined", partial(self._are_listed, MACHINES[name]))
                listing = {"name": name, "model_path": str(self._models / model.file), "split": STAGES}
                await self.admin("POST", "/admin/models", listing)
        for name in MODELS:
            await self.until_whole(name)

    def start(self, name: str) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MUSTER_")}
        environment |= {_MARK: str(self.folder), "MUSTER_STATE_DIR": str(self.folder / "state" / name)}
        environment["PYTHONFAULTHANDLER"] = "1"
        with (self.folder / f"{name}.log").open("a") as log:
            command = list(map(str, self._command(name)))
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, env=environment, process_group=0)

    async def close(self) -> None:
        self.relay.close()
        for process in self._marked():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for started in self.processes.values():
            started.kill()  # Redis writes its title over its environment
            started.wait()
        await asyncio.sleep(0.2)  # for the relay's connections to end

    def family(self, name: str) -> list[psutil.Process]:
        """Each process comes before its children."""
        parent = psutil.Process(self.processes[name].pid)
        return [parent, *parent.children(recursive=True)]

    async def admin(self, method: str, path: str, body: object = None) -> Json:
        """Asks the controllers in turn, until one is up and has its Redis."""

        async def attempt() -> httpx.Response | None:
            response = await self._http.request(method, self._url(next(self._turns), path), json=body)
            return None if response.status_code == 503 else response

        response = await self.until(f"a controller answers {method} {path}", attempt)
        return response.raise_for_status().json()

    async def create_key(self, stem: str) -> tuple[str, str]:
        """Its name and its secret, once the gateway takes it."""

        async def create() -> Json | None:  # under a new name each time, since a lost answer leaves one taken
            body = {"name": f"{stem}-{next(self._key_numbers)}"}
            response = await self._http.post(self._url(next(self._turns), "/admin/keys"), json=body)
            return None if response.status_code == 503 else response.raise_for_status().json()

        async def is_taken() -> bool:
            headers = {"authorization": f"Bearer {made['key']}"}
            return (await self._http.get(self._url("gateway", "/v1/models"), headers=headers)).is_success

        made = await self.until("a key is made", create)
        await self.until(f"the gateway takes the key {made['name']}", is_taken)
        return made["name"], made["key"]

    async def stages(self, model: str) -> list[str]:
        """The machines of a split model, the head first. Empty unless it is ready."""
        (listed,) = (row for row in (await self.admin("GET", "/admin/models"))["models"] if row["name"] == model)
        return [stage["machine"] for stage in listed["stages"] or ()] if listed["state"] == "ready" else []

    async def until_whole(self, model: str) -> None:
        async def is_whole() -> bool:
            if not await self._are_listed(MACHINES[model]):
                return False
            if MODELS[model].split_of:
                stages = await self.stages(model)
                return len(stages) == STAGES and await self._serves(model, f"{stages[0]}.{model}")
            return all([await self._serves(model, name) for name in MACHINES[model]])

        await self.until(f"every machine of {model} serves", is_whole)

    async def until_controlled(self) -> None:
        """Each controller has Redis, and is linked to the gateway."""

        async def is_linked(controller: str) -> bool:
            usage, status = [
                await self._http.get(self._url(controller, f"/admin/{each}")) for each in ("usage", "status")
            ]
            return usage.is_success and f":{self._relayed['gateway']}" in str(status.json().get("gateways"))

        for controller in CONTROLLERS:
            await self.until(f"{controller} has Redis and the gateway", partial(is_linked, controller))

    async def until_exit(self, name: str) -> int:
        async def has_exited() -> bool:
            return self.processes[name].poll() is not None

        await self.until(f"{name} exits", has_exited)
        return self.processes[name].returncode

    async def until(self, what: str, attempt: Callable[[], Awaitable[Any]]) -> Any:
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if result := await attempt():
                    return result
            await asyncio.sleep(0.3)
        raise StuckError(f"Waited {_RECOVERY_SECONDS} s in vain until {what}.")

    async def usage(self) -> dict[str, list[Json]]:
        """By controller."""
        answers = {name: await self._http.get(self._url(name, "/admin/usage"), timeout=60) for name in CONTROLLERS}
        return {name: answer.raise_for_status().json()["usage"] for name, answer in answers.items()}

    async def holdings(self) -> Holdings:
        held = Holdings(Counter(), Counter(), Counter(), Counter())
        metrics = (await self._http.get(self._url("gateway", "/metrics"), timeout=60)).raise_for_status().text
        for sample in (sample for family in text_string_to_metric_families(metrics) for sample in family.samples):
            if sample.name in ("muster_worker_running", "muster_running_requests", "muster_queued_requests"):
                held.slots[sample.labels.get("worker", "gateway")] += int(sample.value)
            elif sample.name == "muster_worker_cache_used_tokens":
                held.cache_tokens[sample.labels["worker"]] += int(sample.value)
        groups = MACHINES | {name: [name] for name in self._relayed}
        group_of = {each: group for group, names in groups.items() for name in names for each in self.family(name)}
        for process in {*self._marked(), *group_of} - set(self.family("redis")):
            with suppress(psutil.NoSuchProcess):
                held.descriptors[group_of.get(process, "stray")] += self._descriptors(process)
                held.processes[group_of.get(process, "stray")] += 1
        return held

    def _descriptors(self, process: psutil.Process) -> int:
        """But for connections to Redis, whose pool keeps as many as were ever in use at once."""
        pooled = [each for each in process.net_connections("tcp4") if each.raddr[1:] == (self.ports["redis"],)]
        return process.num_fds() - len(pooled)

    def _command(self, name: str) -> list[object]:
        if name == "redis":  # it keeps nothing, so the controllers must refill it
            return ["redis-server", "--bind", "127.0.0.1", "--port", self.ports[name], "--save", ""]
        controllers = ["--controller-address", ",".join(f"127.0.0.1:{self._relayed[each]}" for each in CONTROLLERS)]
        if name in self._relayed:
            flags = ["--port", self.ports[name], "--advertise-address", f"127.0.0.1:{self._relayed[name]}"]
            flags += ["--admin-key", _ADMIN_KEY]
            if name == "gateway":
                return [MUSTER.with_name("launch-gateway"), *flags, *controllers]
            redis = f"redis://127.0.0.1:{self.ports['redis']}"
            return [MUSTER.with_name("launch-controller"), *flags, "--redis-url", redis]
        model = MODELS[served := name.rpartition("-")[0]]
        flags = ["--name", name, "--join-token", self.join_tokens[name], *controllers, "--backend", model.backend]
        flags += ["--threads", 1, "--limit-worker-concurrency", model.slots]
        own = [] if model.split_of else ["--model-path", self._models / model.file, "--model-names", served]
        return [MUSTER.with_name("launch-worker"), *flags, *own]

    async def _are_listed(self, machines: list[str]) -> bool:
        self._check_running(machines)
        rows = (await self.admin("GET", "/admin/machines"))["machines"]
        return {row["name"] for row in rows if row["state"] == "ready"} >= set(machines)

    def _check_running(self, names: list[str]) -> None:
        for name in names:
            if (status := self.processes[name].poll()) is not None:
                raise StuckError(f"{name} has exited with {status}. Its log says why.")

    async def _serves(self, model: str, worker: str) -> bool:
        self._check_running([worker.partition(".")[0]])
        body, headers = {"model": model, "prompt": "a", "max_tokens": 1}, {"x-muster-worker": worker}
        return (await self._http.post(self._url("gateway", "/v1/completions"), json=body, headers=headers)).is_success

    def _marked(self) -> list[psutil.Process]:
        every = psutil.process_iter(["environ"], ad_value={})
        return [process for process in every if (process.info["environ"] or {}).get(_MARK) == str(self.folder)]

    def _url(self, server: str, path: str) -> str:
        return f"http://127.0.0.1:{self.ports[server]}{path}"


def _unassigned_ports(count: int) -> list[int]:
    """Free ones below those that the system gives to connections, which could take a server's while it restarts."""
    ports: list[int] = []
    with ExitStack() as probes:
        for port in itertools.count(20_000 + os.getpid() % 1000 * 10):
            with suppress(OSError):
                probes.enter_context(socket.create_server(("127.0.0.1", port)))
                ports.append(port)
            if len(ports) == count:
                break
    return ports
