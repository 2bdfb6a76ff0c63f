"""Several gateways and controllers, a real Redis, and TLS on every link."""

import re
import shutil
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis

from tests.support.processes import free_port, wait_for

REQUEST = {"model": "m", "prompt": "Hi", "seed": 1, "temperature": 1, "max_tokens": 200, "ignore_eos": True}
PASSWORD = "open-sesame"


@pytest.fixture
def trust(machine):
    """Makes a private authority, and a certificate of its own for loopback."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        "-keyout ca.key -out ca.pem -subj /CN=ours -addext keyUsage=keyCertSign",
        "-keyout key.pem -out cert.pem -subj /CN=box -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(
            f"openssl req -x509 {key} {arguments}".split(), cwd=machine.folder, check=True, capture_output=True
        )
    return ssl.create_default_context(cafile=machine.folder / "ca.pem")


def start_redis(machine, *flags):
    program = shutil.which("redis-server")
    assert program, "scripts/test installs redis-server"
    server = machine.start(program, "--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD, *flags)
    return server.until_output("Ready to accept")


def start_worker(machine, folder, *flags, **options):
    return machine.start(
        "launch-worker", "--model-path", folder, "--model-names", "m", "--name", "w", *flags, **options
    )


def test_a_gateway_takes_the_clusters_keys_and_serves_on_without_its_controller(machine, tiny_folder):
    port, key = free_port(), {"authorization": "Bearer sesame"}
    url = f"http://127.0.0.1:{port}"
    gateway = machine.start("launch-gateway", "--port", port).until_output("Cannot reach the controller")
    controller = machine.start("launch-controller", "--api-keys", "sesame")
    worker = start_worker(machine, tiny_folder, "--limit-worker-concurrency", 2).until_output("is serving")
    gateway.until_output("A gateway is up")
    wait_for(lambda: machine.http.get(f"{url}/ready").is_success)
    assert machine.http.get(f"{url}/v1/models").status_code == 401

    def ask(base):
        return machine.http.post(f"{base}/v1/completions", json=REQUEST, headers=key).json()["choices"][0]["text"]

    with ThreadPoolExecutor(8) as pool:  # the two gateways race for two slots
        assert len(texts := set(pool.map(ask, [machine.url, url] * 8))) == 1

    controller.signal_all(signal.SIGKILL)
    assert {ask(url)} == texts
    gateway.signal_all(signal.SIGKILL)
    machine.start("launch-controller", "--api-keys", "sesame")
    gateway = machine.start("launch-gateway", "--port", port).until_output("A gateway is up")
    wait_for(lambda: machine.http.get(f"{url}/ready").is_success)

    with machine.http.stream(
        "POST", f"{url}/v1/completions", json=REQUEST | {"stream": True, "max_tokens": 2000}, headers=key
    ) as stream:
        gateway.process.terminate()
        assert stream.read().endswith(b"data: [DONE]\n\n")
    assert gateway.process.wait(30) == 0
    assert "Traceback" not in worker.output + gateway.output
    assert "admin key is wrong" in machine.start("launch-gateway", "--port", port, "--admin-key", "guess").error_line()


def test_a_gateway_that_is_open_to_the_network_has_a_key_even_if_its_controller_has_none(machine, tmp_path):
    machine.start("launch-controller").until_output("Muster is up")
    port, elsewhere = free_port(), ["--state-dir", tmp_path / "elsewhere", "--admin-key", machine.admin_key]
    flags = ["--host", "0.0.0.0", "--port", port, "--advertise-address", f"127.0.0.1:{port}", *elsewhere]
    key = re.search(r"API key: (\S+)", machine.start("launch-gateway", *flags).until_output("API key").output)[1]
    for given, status in [("none", 401), (key, 200)]:
        response = machine.http.get(f"http://127.0.0.1:{port}/v1/models", headers={"authorization": f"Bearer {given}"})
        assert response.status_code == status


def test_two_controllers_on_redis_outlast_each_other_and_redis_over_tls(machine, tiny_folder, trust, tmp_path):
    redis_port, ports = free_port(), {name: free_port() for name in ("a", "b", "gateway")}
    urls = {name: f"https://127.0.0.1:{port}" for name, port in ports.items()}
    http = httpx.Client(verify=trust, trust_env=False, timeout=60)
    env = {"MUSTER_SSL_CA_CERTS": "ca.pem", "MUSTER_SSL_CERTFILE": "cert.pem", "MUSTER_SSL_KEYFILE": "key.pem"}
    env |= {
        "MUSTER_REDIS_URL": f"rediss://:{PASSWORD}@127.0.0.1:{redis_port}/0",
        "MUSTER_CONTROLLER_ADDRESS": urls["a"],
    }
    redis_flags = (
        f"--port 0 --tls-port {redis_port} --tls-cert-file cert.pem --tls-key-file key.pem --tls-auth-clients no"
    )

    def start_controller(name):
        state = machine.state if name == "a" else tmp_path / name
        return machine.start("launch-controller", "--port", ports[name], "--state-dir", state, env=env)

    def state_at(name):
        rows = http.get(f"{urls[name]}/admin/workers", headers={"authorization": f"Bearer {machine.admin_key}"}).json()
        return rows["workers"] and rows["workers"][0]["state"]

    def until_ready(*names):
        wait_for(lambda: all(http.get(f"{urls[name]}/ready").is_success for name in names))

    first = start_controller("a").until_output("waits for it")
    server = start_redis(machine, *redis_flags.split())
    first.until_output("Muster is up")
    second = start_controller("b").until_output("Muster is up")
    assert (tmp_path / "b/admin-key").read_text() == (machine.state / "admin-key").read_text()
    machine.start("launch-gateway", "--port", ports["gateway"], env=env).until_output("A gateway is up")
    doubter = start_worker(machine, tiny_folder, "--controller-address", urls["a"]).until_output("--ssl-ca-certs")
    doubter.signal_all(signal.SIGKILL)
    worker = start_worker(machine, tiny_folder, env=env).until_output("is serving")  # it is told of only one
    until_ready("a", "b", "gateway")
    assert state_at("a") == "ready" and wait_for(lambda: state_at("b") == "ready")

    def keep_asking(name):
        replies = []
        while not is_done:
            replies.append(http.post(f"{urls[name]}/v1/completions", json=REQUEST).json())
        return replies

    is_done = False
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_asking, name) for name in ("b", "gateway")]
        try:
            server.signal_all(signal.SIGKILL)
            second.until_output("Cannot use Redis")
            first.signal_all(signal.SIGKILL)
            worker.until_output("Lost the controller")
            first = start_controller("a").until_output("Muster is up")  # from its copies of the secrets
            start_redis(machine, *redis_flags.split())  # empty
            first.until_output("is back"), second.until_output("is back")
            until_ready("a")
        finally:
            is_done = True
    replies = [reply for caller in callers for reply in caller.result()]
    assert {(reply["choices"][0]["text"], reply["muster"]["moves"]) for reply in replies} == {
        (replies[0]["choices"][0]["text"], 0)
    }
    assert PASSWORD not in first.output + second.output

    first.signal_all(signal.SIGKILL)
    worker.family()[1].kill()  # the next child still knows of the controller that it was not given
    worker.until_output("is serving", times=2)
    wait_for(lambda: state_at("b") == "ready")
    drain = machine.start("muster", "drain", "w", "--controller-address", f"{urls['a']},{urls['b']}", env=env)
    assert (drain.process.wait(60), worker.process.wait(60)) == (0, 0), drain.output


def test_redis_that_cannot_be_used_says_why_and_loses_nothing(machine):
    start_redis(machine, "--port", port := free_port())
    url = f"redis://:{PASSWORD}@127.0.0.1:{port}"
    for invalid in ("box:6379", f"{url}?timeout=5"):
        assert "is not valid" in machine.start("launch-controller", "--redis-url", invalid).error_line()
    wrong = machine.start("launch-controller", "--redis-url", url.replace(PASSWORD, "guess")).error_line()
    assert "refuses the user or password" in wrong and "guess" not in wrong

    machine.start("launch-controller").until_output("Muster is up").press_ctrl_c()
    own_key = machine.admin_key
    with redis.Redis.from_url(url) as store:
        store.hset("muster:secrets", "admin-key", "theirs")
        machine.start("launch-controller", "--redis-url", url).until_output("Muster is up").press_ctrl_c()
        (replaced,) = machine.state.glob("admin-key.replaced-*")
        assert (machine.admin_key, replaced.read_text().strip()) == ("theirs", own_key)
        store.set("muster:format", "2")
    assert "Upgrade Muster" in machine.start("launch-controller", "--redis-url", url).error_line()


def test_a_new_controller_gives_running_ones_time_to_refill_an_empty_redis(machine):
    url = f"redis://:{PASSWORD}@127.0.0.1:{(port := free_port())}"
    controller = machine.start("launch-controller", "--redis-url", url).until_output("waits for it")
    start_redis(machine, "--port", port)
    with redis.Redis.from_url(url) as store:
        wait_for(lambda: store.get("muster:format"))  # it has looked, and found no secrets
        for name in ("admin-key", "join-token"):
            store.hsetnx("muster:secrets", name, "the-true-one")
    controller.until_output("Muster is up")
    assert machine.admin_key == "the-true-one"


def test_a_gateway_takes_the_keys_of_every_live_controller(machine):
    ports, secrets = [free_port() for _ in range(3)], ["--admin-key", "admin", "--join-token", "token"]
    for port in ports[:2]:
        machine.start("launch-controller", "--port", port, "--api-keys", f"key{port}", *secrets)
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports[:2])
    gateway = machine.start("launch-gateway", "--port", ports[2], "--controller-address", addresses, *secrets[:2])
    gateway.until_output("A gateway is up")

    def takes(port):
        headers = {"authorization": f"Bearer key{port}"}
        return machine.http.get(f"http://127.0.0.1:{ports[2]}/v1/models", headers=headers).is_success

    wait_for(lambda: all(takes(port) for port in ports[:2] * 5), 30)
    assert not takes(ports[2])
