"""Models on demand and their files' travels, with real processes."""

import signal

from tests.support.hub import running_hub
from tests.support.models import damaged_copy
from tests.support.parrot import save_parrot
from tests.support.processes import is_gone, wait_for


def test_models_are_placed_replaced_loaded_on_demand_and_unloaded(site):
    site.start_controller("--queue-timeout", 3)
    for word in ("red", "green", "broken"):
        save_parrot(site.folder / "models" / word, word, megabytes=3)
    (site.folder / "models/red/.env").write_text("not the model's")
    first = site.join("first", "--max-memory", "1GiB")  # room for one
    site.until_machines("first")
    assert site.ask("models/red").status_code == 404 and not (site.folder / "first/state/models").exists()
    too_large = site.muster("models", "add", site.folder / "models/red", "--memory", "2GiB", status=1)
    assert "needs 2.0 GiB of memory, and the largest machine, first, has 1.0 GiB" in too_large

    # A relative path is one that only the controller's machine has.
    for word, options in {"red": {"aliases": ["crimson"], "on_demand": True}, "green": {"idle_timeout": 1}}.items():
        assert site.admin("POST", "models", model_path=f"models/{word}", name=word, **options).json()["state"] == "idle"
    assert {model["id"] for model in site.http.get("/v1/models").json()["data"]} == {"red", "crimson", "green"}
    assert len(first.family()) == 1
    assert site.words("crimson") == {"red"}
    (copy,) = (site.folder / "first/state/models").iterdir()
    assert {file.name for file in copy.iterdir()} - {".lock"} == {"config.json", "model.safetensors"}
    _, red = first.family()
    assert site.words("green") == {"green"} and is_gone(red)
    wait_for(lambda: len(first.family()) == 1 and site.model("green")["state"] == "idle")

    site.admin("POST", "models", model_path="models/red", name="red")  # now always on
    assert site.words("red") == {"red"} and site.ask("crimson").status_code == 404
    site.admin("POST", "models", model_path="models/green", name="another", on_demand=True)
    assert "No machine has room" in site.ask("another").text
    first.family()[1].kill()
    assert site.words("red") == {"red"}
    assert "first.red was restarted (1 in all)" in (listed := site.muster("models", "list")) and "SIGKILL" in listed

    second = site.join("second", "--ready-file", ready := site.folder / "ready")
    wait_for(ready.exists)
    first.signal_all(signal.SIGKILL)
    assert site.ask("red").json()["muster"]["worker"] == "second.red"
    _, red = second.family()
    site.controller.signal_all(signal.SIGKILL)
    site.start_controller()
    assert site.words("red") == {"red"}

    failure = site.muster("models", "add", site.folder / "models/broken", "--name", "broken", status=1)
    assert "These weights are broken" in failure and "fails to load" in site.ask("broken").text
    assert not is_gone(red)  # the new controller left it where it was
    site.muster("models", "remove", "red")
    assert site.ask("red").status_code == 404
    wait_for(lambda: is_gone(red) and not (site.folder / "second/state/models" / copy.name).exists())
    assert "Machine second has left" in site.muster("drain", "second") and second.process.wait(30) == 0
    assert not ready.exists()
    assert "Traceback" not in first.output + second.output + site.controller.output


def test_a_real_model_is_downloaded_once_served_offline_and_given_new_weights(site, tiny_folder):
    def reply():
        body = {"model": "m", "prompt": "Once upon a time " * 20, "max_tokens": 8}
        answer = site.http.post("/v1/completions", json=body).json()
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return answer["choices"][0]["text"], answer["muster"]["worker"], cached

    site.start_controller()
    files = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    with running_hub({"us/tiny": files}) as (url, downloaded):
        online = site.join("online", env={"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": url})  # it only has to hold the files
        site.until_machines("online")
        assert site.admin("POST", "models", model_path="us/tiny", name="m", replicas=2).is_success
        online.until_output("is serving")
    assert downloaded.count("model.safetensors") == 1
    site.join("offline", backend="auto").until_output("through the cluster").until_output("on the cpu backend")
    online.process.terminate()
    assert online.process.wait(30) == 0
    old, worker, cached = reply()
    assert (worker, cached) == ("offline.m", 0) and reply()[2] > 0
    (copy,) = site.folder.glob("offline/state/models/*/model.safetensors")
    assert copy.read_bytes() == files["model.safetensors"]
    assert not list((site.folder / "offline").glob("hub/**/*.safetensors"))

    damaged_copy(tiny_folder, site.folder / "next", "model.layers.0.mlp.down_proj.weight", 5)
    assert site.admin("POST", "update_weights", model="m", model_path="next").json()["success"]
    text, worker, cached = reply()
    assert (worker, cached) == ("offline.m", 0) and text != old
