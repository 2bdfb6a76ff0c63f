"""A real controller and its gateway, in a process that times each routing decision and notes each lost worker."""

import json
import resource
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from servers import answers, free_port, running, wait_until


class Record(NamedTuple):
    routing_seconds: list[float]
    lost_workers: int


class WatchedController:
    """It and the files in `folder` last as long as `stack`."""

    def __init__(self, stack: ExitStack, folder: Path) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 16), most))  # for all that this process starts too
        self.port = free_port()
        self.url, self._record = f"http://127.0.0.1:{self.port}", folder / "record.json"
        flags = ["--port", self.port, "--state-dir", folder, "--join-token", "t", "--admin-key", "a"]
        log = stack.enter_context((folder / "controller.log").open("w"))
        self._started = stack.enter_context(running(sys.executable, __file__, self._record, *flags, log=log))
        self.process = psutil.Process(self._started.pid)
        wait_until(lambda: answers(f"{self.url}/health"), "the controller")

    def ready_workers(self) -> int:
        headers = {"authorization": "Bearer a"}
        rows = httpx.get(f"{self.url}/admin/workers", headers=headers, timeout=120, trust_env=False).json()["workers"]
        return sum(row["state"] == "ready" for row in rows)

    def stop(self) -> Record:
        stopped_at = time.time()
        self._started.send_signal(signal.SIGINT)
        self._started.wait()
        seconds, losses = json.loads(self._record.read_text())
        return Record(seconds, sum(at < stopped_at for at in losses))


def _serve(record: Path, flags: list[str]) -> None:
    from muster.cli.commands import launch_controller
    from muster.gateway.routing.router import Router
    from muster.gateway.scheduling.dispatcher import Dispatcher

    choose, leave, seconds, losses = Router.choose, Dispatcher.leave, [], []

    def timed(*arguments: Any) -> Any:
        started = time.thread_time()  # the fleet and the clients share these cores, and their turns are not ours
        chosen = choose(*arguments)
        seconds.append(time.thread_time() - started)
        return chosen

    def noted(*arguments: Any, **options: Any) -> None:
        losses.append(time.time())
        leave(*arguments, **options)

    Router.choose, Dispatcher.leave = timed, noted
    try:
        launch_controller(flags)
    finally:
        record.write_text(json.dumps([seconds, losses]))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), sys.argv[2:])
