"""The host memory of a machine with GPUs, which its CPU's models share with what llama.cpp spills from the GPUs."""

from collections.abc import Mapping, Sequence

from muster.controller.catalog import Listing
from muster.controller.placement.sizing import Sizing
from muster.controller.placement.targets import Target


def share_host_memory(targets: Sequence[Target], listings: Mapping[str, Listing]) -> None:
    """Links each GPU with the CPU beside it, and works out what its model has spilled there."""
    hosts = {target.machine: target for target in targets if target.device.is_gpu_host}
    for host in hosts.values():
        host.hosted = []
    for gpu in targets:
        if gpu.device.gpus and gpu.machine in hosts:
            gpu.host = hosts[gpu.machine]
            gpu.host.hosted.append(gpu)
            whole = (run for run in gpu.runs if not run.stage and run.models[0] in listings)
            gpu.spill = sum(Sizing(listings[run.models[0]]).spill(gpu.device, run.memory) for run in whole)
