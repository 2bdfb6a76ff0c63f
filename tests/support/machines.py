"""Free machines that run no process: each order takes effect at once, unless a test steps in."""

import asyncio

from msgspec.structs import replace

from muster.common.protocol.machines import (
    AGENT_VERSION,
    Describe,
    DeviceInfo,
    Discard,
    Load,
    MachineStatus,
    Outcome,
    Revert,
    Run,
    Swap,
    Unload,
)
from muster.common.protocol.manifests import File, ModelSizes, PartSizes, Source

GIB = 1 << 30


def weights(path):
    """`layered` has 12 layers of 1 GiB in 16 bits, each with a cache of 1 KiB a token. It can be split anywhere."""
    size = GIB * {"wide": 2, "huge": 8}.get(path, 1)
    if not path.startswith("layered"):
        return Source(path=path, files=(File("model.safetensors", size, path),))
    held = {"auto": GIB, "bfloat16": GIB, "float32": 2 * GIB, "int8": GIB // 2, "int4": GIB // 4}
    layer = PartSizes(values=GIB // 2, stored_bytes=GIB, cpu_bytes=held, kv_values=256)
    sizes = ModelSizes(head=PartSizes(), layers=(layer,) * 12, cuts=tuple(range(12)))
    return Source(path=path, files=(File("model.safetensors", 12 * GIB, path),), context_length=8192, sizes=sizes)


def cpu(memory, speed=1):
    return DeviceInfo(kind="cpu", name="cpu", memory=int(memory), speed=speed, backends=frozenset({"cpu"}))


class ScriptedMachine:
    """`before` has a coroutine for each kind of order that a test waits in, or fails by returning an error."""

    def __init__(self, controller, name, memory=8 * GIB, speed=1):
        self.runs, self.before, self._previous, self._tasks = {}, {}, {}, set()
        self.name, self.orders, self.copies, self.fails_to_load = name, [], (), lambda order: False
        self.devices = (cpu(memory, speed),)
        self.link_to(controller)

    @property
    def versions(self):
        return [run.version for run in self.runs.values()]

    def link_to(self, controller):
        self._controller, self._machine = controller, controller.machines.join(self.name, self.name, "127.0.0.1")
        self._machine.link = self
        self.report()

    def unlink(self):
        self._controller.machines.on_lost(self._machine, "it was cut off")

    def report(self):
        state = {
            "obeys": self._controller.addresses.started_at,
            "runs": tuple(self.runs.values()),
            "copies": self.copies,
        }
        status = MachineStatus(name=self.name, devices=self.devices, agent_version=AGENT_VERSION, **state)
        self._controller.machines.on_status(self._machine, status)

    def send(self, order):
        self.orders.append(order.task)
        self._tasks.add(asyncio.create_task(self._answer(order)))

    async def _answer(self, order):
        task, step_in = order.task, self.before.get(type(order.task))
        error = (await step_in() if step_in else None) or self._carry_out(task)
        if isinstance(task, Describe) and task.path == "missing":
            error = "There is no folder missing."
        self.report()
        source = weights(task.path) if isinstance(task, Describe) and not error else None
        self._machine.on_outcome(Outcome(order.number, error, source=source))

    def _carry_out(self, task):
        if hasattr(task, "worker") and task.worker not in self.runs:
            return "It no longer runs that worker."
        match task:
            case Load(model, source, version, device, memory, options, stage):
                worker, held = f"{self.name}.{model}", {"digest": source.digest, "version": version, "options": options}
                how = {"state": "failed", "failures": 1, "reason": "It fails."} if self.fails_to_load(task) else {}
                where = {"state": "ready", "device": device, "memory": memory, "stage": stage}
                self.runs[worker] = Run(worker=worker, models=(model,), **held | where | how)
            case Unload(worker):
                del self.runs[worker]
            case Swap(worker, source, version, memory, options):
                if self.fails_to_load(task):
                    return "It fails."
                self._previous[worker], new = (
                    self.runs[worker],
                    {"version": version, "memory": memory, "options": options},
                )
                self.runs[worker] = replace(self.runs[worker], digest=source.digest, **new)
            case Revert(worker):
                self.runs[worker] = self._previous[worker]
            case Discard(digest):
                self.copies = tuple(each for each in self.copies if each != digest)
        return None
