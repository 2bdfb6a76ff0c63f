"""A controller as a real process, and other machines beside it that share none of its folders."""

import contextlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.support.parrot import BACKEND
from tests.support.processes import BIN, Machine, wait_for


class Site(Machine):
    def __init__(self, folder):
        super().__init__(folder)
        self._others = []

    def start_controller(self, *flags):
        self.controller = self.start("launch-controller", *flags, env=self.offline(self.folder)).until_output("is up")
        return self

    def offline(self, folder):
        return {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "HF_HUB_CACHE": str(folder / "hub/hub")}

    def join(self, name, *flags, backend=BACKEND, env=None):
        """`launch-worker` in a working folder, a state folder and a hub cache of its own."""
        (folder := self.folder / name).mkdir(exist_ok=True)
        self._others.append(other := Machine(folder))
        token = self.admin("GET", "join-token").json()["join_token"]
        ours = ["--name", name, "--backend", backend, "--controller-address", self.url, "--join-token", token]
        return other.start("launch-worker", *ours, *flags, env=self.offline(folder) | (env or {}))

    def admin(self, method, path, **body):
        headers = {"authorization": f"Bearer {self.admin_key}"}
        return self.http.request(method, f"/admin/{path}", json=body or None, headers=headers)

    def muster(self, *arguments, status=0, typed=None):
        env = {name: value for name, value in os.environ.items() if not name.startswith("MUSTER_")}
        env |= {"MUSTER_STATE_DIR": str(self.state), "MUSTER_CONTROLLER_ADDRESS": self.url}
        command = [BIN / "muster", *map(str, arguments)]
        done = subprocess.run(command, env=env, input=typed, capture_output=True, text=True, timeout=120)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    def model(self, name):
        return next(row for row in self.admin("GET", "models").json()["models"] if row["name"] == name)

    def until_machines(self, *names):
        wait_for(lambda: {row["name"] for row in self.admin("GET", "machines").json()["machines"]} == set(names))

    def ask(self, model, tokens=2, **options):
        return self.http.post("/v1/completions", json={"model": model, "prompt": "Hi", "max_tokens": tokens}, **options)

    def words(self, model, tokens=2):
        """Those of a streamed reply, which must end well."""
        body = {"model": model, "prompt": "Hi", "max_tokens": tokens, "stream": True}
        *lines, last = filter(None, self.http.post("/v1/completions", json=body).text.splitlines())
        assert last == "data: [DONE]", last
        words = "".join(json.loads(line[6:])["choices"][0]["text"] for line in lines if line[0] != ":").split()
        assert len(words) == tokens
        return set(words)

    @contextlib.contextmanager
    def under_load(self, model):
        """Yields a list, which afterwards holds the words of each reply."""
        replies, is_done = [], False

        def keep_asking(tokens):
            while not is_done:
                replies.append(self.words(model, tokens))

        with ThreadPoolExecutor() as pool:
            callers = [pool.submit(keep_asking, tokens) for tokens in (2, 30, 80)]
            try:
                wait_for(lambda: replies or any(caller.done() for caller in callers))
                yield replies
            finally:
                is_done = True
        for caller in callers:
            caller.result()

    def close(self):
        for other in self._others:
            other.close()
        super().close()
