"""Keys, usage, metrics, logs, status and chat, with real processes."""

import json
import signal

from tests.support.metrics import metrics_in
from tests.support.parrot import save_parrot
from tests.support.processes import free_port, wait_for

SECRET_PROMPT = "my-secret-prompt"


def test_keys_outlast_a_killed_controller_and_everything_can_be_seen(site):
    site.start_controller("--log-format", "json")
    other = f"http://127.0.0.1:{(port := free_port())}"
    gateway = site.start("launch-gateway", "--port", port)
    watching = site.start("muster", "status", "--watch")
    word = save_parrot(site.folder / "model", "\x1b[2Jhello")
    worker = site.join("w", "--model-path", word, "--model-names", "[red]m", "--log-format", "json")
    secret = site.muster("keys", "create", "=ada", "--rpm", 100, "--expires", "30d").strip()
    watching.until_output("The key =ada has been made")
    site.controller.signal_all(signal.SIGKILL)
    site.start_controller("--log-format", "json")
    key, token = {"authorization": f"Bearer {secret}"}, site.admin("GET", "join-token").json()["join_token"]
    assert site.ask("[red]m").status_code == 401
    wait_for(
        lambda: (
            "A gateway is up" in gateway.output
            and all(site.http.get(f"{url}/ready").is_success for url in (site.url, other))
        )
    )

    body = {"model": "[red]m", "prompt": SECRET_PROMPT, "max_tokens": 5}
    ids = [
        site.http.post(f"{url}/v1/completions", json=body, headers=key).headers["x-request-id"]
        for url in (site.url, other)
    ]
    assert site.muster("chat", "--api-key", secret, typed=SECRET_PROMPT) == "\\x1b[2Jhello \\x1b[2Jhello \n"
    total = metrics_in(site.http.get("/metrics", headers=key))
    assert (total("completion_tokens_total"), total("inter_token_seconds_count"), total("worker_limit")) == (7, 5, 16)
    wait_for(lambda: "0/16" in site.muster("status"))  # as of the worker's last heartbeat
    (row,) = [line.split() for line in site.muster("status").splitlines() if line.startswith("w ")]
    assert row[:5] == ["w", "ready", "parrot", "[red]m", "0/16"]
    watching.until_output("first token in")  # so it has outlasted the first controller

    gateway.process.terminate()
    assert gateway.process.wait(30) == 0
    assert site.muster("keys", "usage", "--csv").splitlines()[1].endswith(',"[red]m",3,3,12,0')
    lines = [json.loads(line) for line in (worker.output + site.controller.output).splitlines()]
    assert {line["logger"] for line in lines if line.get("request_id") == ids[0]} == {
        "muster.gateway.auth.accounting",
        "muster.workers.runtime.session",
    }
    assert f"Request {ids[1]} for [red]m by =ada on w: ok" in gateway.output
    logged = json.dumps(lines) + gateway.output
    assert not any(text in logged for text in (SECRET_PROMPT, secret, token, site.admin_key))
    assert not any(secret.encode() in file.read_bytes() for file in site.state.iterdir())

    rotated = site.muster("keys", "rotate-join-token").split()[-1]
    assert (site.state / "join-token").read_text().strip() == rotated != token
    wait_for(lambda: list((site.folder / "w/state").glob("join-token.after-*")))
    site.controller.press_ctrl_c()
    site.start_controller("--join-token", token)  # the flag's is retired
    assert site.admin("GET", "join-token").json()["join_token"] == rotated
    site.until_state("w", "ready")


def test_controllers_on_redis_share_keys_models_and_usage_with_every_gateway(site, redis_url):
    ports, flags = [site.port, free_port(), free_port()], ["--redis-url", redis_url, "--join-token", "t"]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    site.state.mkdir()
    (site.state / "admin-key").write_text("admin")
    site.start_controller(*flags)
    site.start("launch-controller", "--port", ports[1], "--state-dir", site.folder / "second", *flags)
    site.start("launch-gateway", "--port", ports[2]).until_output("A gateway is up")
    site.join("free").until_output("Joined the controller", times=2)
    key = {"x-api-key": site.admin("POST", "keys", name="ada").json()["key"]}
    site.admin("POST", "models", model_path=str(save_parrot(site.folder / "m", "hi")), name="m", on_demand=True)

    def ask(url):
        return site.http.post(f"{url}/v1/completions", json={"model": "m", "prompt": "", "max_tokens": 1}, headers=key)

    wait_for(lambda: "m" in [each["id"] for each in site.http.get(f"{urls[1]}/v1/models", headers=key).json()["data"]])
    assert [ask(url).status_code for url in (urls[1], urls[0], urls[2])] == [200] * 3  # the younger one asks first
    wait_for(lambda: [row["requests"] for row in site.admin("GET", "usage").json()["usage"]] == [3])
    assert len(site.model("m")["workers"]) == 1

    site.http.delete(f"{urls[1]}/admin/keys/ada", headers={"x-api-key": "admin"})
    wait_for(lambda: {site.http.get(f"{url}/v1/models", headers=key).status_code for url in urls} == {401})
