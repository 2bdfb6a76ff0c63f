"""The workers and stages on this machine, each under its supervisor, and the orders that change them."""

import asyncio
import contextlib
import hashlib
import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from muster.common.errors import SetupError
from muster.common.protocol.machines import Load, Swap
from muster.common.protocol.manifests import Build, Source
from muster.workers.node.devices import Devices, memory_used
from muster.workers.node.supervisor import Supervisor, WorkerSpec
from muster.workers.settings import WorkerSettings
from muster.workers.store.manifest import build_in, local_paths
from muster.workers.store.threads import in_background
from muster.workers.store.transfer import FileTransfer

logger = logging.getLogger(__name__)

_MEMORY_STEP = 8 << 20  # so that a report does not change with every page


class LocalWorkers:
    def __init__(self, name: str, devices: Devices, file_transfer: FileTransfer, on_change: Callable[[], None]) -> None:
        self.supervisors: dict[str, Supervisor] = {}  # by worker
        self._name = name
        self._devices = devices
        self._file_transfer = file_transfer
        self._on_change = on_change
        self._builds: dict[str, Build] = {}  # by worker: what new weights must match

    def add_own(self, settings: WorkerSettings) -> Supervisor:
        """The worker of --model-path."""
        supervisor = Supervisor(WorkerSpec(settings), self._file_transfer.obtain, self._on_change)
        self.supervisors[settings.link.name] = supervisor
        return supervisor

    def place(self, order: Load) -> Supervisor | None:
        """A new supervisor, to be given to `keep`. None if a stage that is here has been given other layers."""
        name = self._worker_name(order)
        old = self.supervisors.get(name)
        is_restart = old and order.stage and old.spec.stage and old.spec.stage.group == order.stage.group
        if (old and (old.is_leaving or not is_restart)) or not 0 <= order.device < len(self._devices.offered):
            raise SetupError(f"{self._name} cannot take {order.model} on its device {order.device} now.")
        if old:
            old.restart_as(self._spec(order, name))
            return None
        supervisor = Supervisor(self._spec(order, name), self._file_transfer.obtain, self._on_change, order.device)
        self.supervisors[name] = supervisor
        return supervisor

    async def keep(self, supervisor: Supervisor) -> None:
        """Runs it until it has been drained."""
        name = supervisor.spec.settings.link.name
        noting = asyncio.create_task(self._note_build(supervisor))
        try:
            await supervisor.run()
        finally:
            noting.cancel()
            del self.supervisors[name]
            self._builds.pop(name, None)
            self._on_change()

    def find(self, worker: str) -> Supervisor:
        if worker not in self.supervisors:
            raise SetupError(f"{self._name} no longer runs the worker {worker}.")
        return self.supervisors[worker]

    def need(self, digest: str) -> bool:
        """Whether a worker that stays would load that copy again after a crash."""
        specs = (each.spec for each in self.supervisors.values() if not each.is_leaving)
        return digest in (
            spec.source.digest if spec.source else Path(spec.settings.model.model_path).name for spec in specs
        )

    async def measure_memory(self) -> None:
        for supervisor in list(self.supervisors.values()):
            on_gpu = supervisor.device is not None and bool(self._devices.offered[supervisor.device].gpus)
            used = await asyncio.to_thread(memory_used, supervisor.pids, on_gpu=on_gpu) if supervisor.pids else 0
            supervisor.memory_used = used and round(used / _MEMORY_STEP) * _MEMORY_STEP

    async def prepare(self, worker: str, source: Source) -> None:
        folder = await self.find(worker).fetch(source)
        new = await in_background(lambda: build_in(folder))
        if (old := self._builds.get(worker)) and (objection := old.objection_to(new)):
            raise SetupError(f"{source.path} {objection}")

    async def swap(self, order: Swap) -> None:
        supervisor = self.find(order.worker)
        old, source = supervisor.spec, order.source
        if supervisor.device is None:
            new = WorkerSpec(old.settings.updated(weights_version=order.version), source)
        else:
            model, memory = old.settings.model_names[0], order.memory or old.memory
            new = self._spec(Load(model, source, order.version, supervisor.device, memory, order.options), order.worker)
        if new.build_id != old.build_id:
            await self.prepare(order.worker, source)
            await self._swap(supervisor, new, source)

    async def revert(self, worker: str, version: str) -> None:
        supervisor = self.find(worker)
        if supervisor.spec.source and supervisor.spec.settings.weights_version == version:
            await self._swap(supervisor, supervisor.previous, supervisor.spec.source)

    def _spec(self, order: Load, name: str) -> WorkerSpec:
        return WorkerSpec(
            self._devices.settings_for(order, name), order.source, order.memory, order.options, order.stage
        )

    def _unreserved(self, supervisor: Supervisor) -> int | None:
        """What its device has for one more worker, if it was placed."""
        if supervisor.device is None:
            return None
        device = self._devices.offered[supervisor.device]
        neighbours = (each for each in self.supervisors.values() if each.device == supervisor.device)
        return device.memory - device.overhead - sum(each.spec.memory + device.overhead for each in neighbours)

    async def _swap(self, supervisor: Supervisor, spec: WorkerSpec, alike: Source) -> None:
        unreserved = self._unreserved(supervisor)
        beside = await in_background(
            lambda: self._devices.has_room_beside(spec.settings, alike, spec.memory, unreserved)
        )
        how = "beside the old" if beside else "in place of the old, as two copies do not fit; requests wait meanwhile"
        logger.info("Worker %s starts a new process %s.", spec.settings.link.name, how)
        await supervisor.swap(spec, beside=beside)

    async def _note_build(self, supervisor: Supervisor) -> None:
        """Records a worker's build as soon as it serves: a trainer may write its next checkpoint over this one."""
        await supervisor.has_served.wait()
        spec, model = supervisor.spec, supervisor.spec.settings.model
        if not spec.is_swappable or spec.stage:
            return
        with contextlib.suppress(SetupError):  # a backend of the user's own may read anything
            if spec.source:
                paths = [await supervisor.fetch(spec.source)]
            else:
                paths = await in_background(lambda: local_paths(model.model_path, model.revision))
            for path in paths:
                architecture, parts = await in_background(partial(build_in, path))
                self._builds[spec.settings.link.name] = Build(architecture, parts - _given_by_flags(spec.settings))

    def _worker_name(self, order: Load) -> str:
        """A placed worker's name. It goes into headers and paths, and no two models may share it."""
        model = order.model
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,40}", model):
            stem = re.sub(r"[^A-Za-z0-9._]+", "-", model.rstrip("/").rpartition("/")[2])[:35]
            model = f"{stem}-{hashlib.sha256(model.encode()).hexdigest()[:4]}"
        is_alone = order.device == 0 and sum(not device.is_gpu_host for device in self._devices.offered) <= 1
        return f"{self._name}.{model}" + ("" if is_alone else f".{order.device}")


def _given_by_flags(settings: WorkerSettings) -> set[str]:
    if settings.model.tokenizer_path:
        return {"tokenizer", "chat template"}
    return {"chat template"} if settings.model.chat_template else set()
