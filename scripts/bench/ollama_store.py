"""Ollama's own server, on a store of its own, for making models with `ollama create`. It contacts no registry."""

import json
import os
import subprocess
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from servers import answers, free_port, running, wait_until


class Ollama(NamedTuple):
    command: list[str]
    url: str

    def create(self, name: str, source: Path, lines: str = "", *options: str) -> str | None:
        """From a folder or a GGUF file, with further lines of a Modelfile. Returns Ollama's complaint, if any."""
        modelfile = source.with_name(f"{source.name}.Modelfile")
        modelfile.write_text(f"FROM {source.resolve()}\n{lines}\n")
        done = subprocess.run(
            [*self.command, "create", name, "-f", modelfile, *options], capture_output=True, text=True, check=False
        )
        return done.stderr.rpartition("Error: ")[2].strip() if done.returncode else None

    def version(self) -> str:
        with urllib.request.urlopen(f"{self.url}/api/version") as reply:
            return str(json.load(reply)["version"])

    def post(self, route: str, **body: object) -> Any:
        with urllib.request.urlopen(self.url + route, json.dumps(body).encode()) as reply:
            return json.load(reply)


@contextmanager
def ollama(program: str, scratch: Path) -> Iterator[Ollama]:
    """Muster, in this process, then reads the same store."""
    address = f"127.0.0.1:{free_port()}"
    os.environ["OLLAMA_MODELS"] = str(scratch / "store")
    command = ["env", f"HOME={scratch}", f"OLLAMA_HOST={address}", "OLLAMA_NO_CLOUD=1", program]
    with (scratch / "ollama.log").open("w") as log, running(*command, "serve", log=log):
        wait_until(lambda: answers(f"http://{address}"), "Ollama")
        yield Ollama(command, f"http://{address}")
