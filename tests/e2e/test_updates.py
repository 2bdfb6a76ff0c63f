"""Live weight updates under load, with real processes."""

from tests.support.parrot import save_parrot
from tests.support.processes import wait_for


def test_a_lone_worker_without_room_for_two_copies_fails_no_request(site):
    site.start_controller("--queue-timeout", 0.5)  # shorter than any swap
    old, new, broken = (save_parrot(site.folder / word, word) for word in ("old", "new", "broken"))
    wider, longer = save_parrot(site.folder / "wider", "x", hidden_size=9), save_parrot(site.folder / "longer", "x", 1)
    (cut := save_parrot(site.folder / "cut", "x") / "model.safetensors").write_bytes(cut.read_bytes()[:-1])
    for folder in (old, new, broken):
        (folder / "tokenizer.json").write_text("{}")
    worker = site.join("w", "--model-path", old, "--model-names", "m", "--max-memory", "1GiB").until_output(
        "is serving"
    )

    with site.under_load("m") as replies:
        for path, words in [
            (site.folder / "missing", "There is no folder"),
            (wider, "its `hidden_size` is 9"),
            (longer, "its `tensors`"),
            (cut.parent, "is damaged"),
            (save_parrot(site.folder / "bare", "x"), "has no tokenizer"),
            (broken, "These weights are broken"),
        ]:
            result = site.admin("POST", "update_weights", model="m", model_path=str(path))
            assert (result.status_code, result.json()["success"]) == (400, False) and words in result.json()["message"]
            assert site.words("m") == {"old"}
        assert worker.output.count("two copies do not fit") == 1  # the others were found out beforehand
        assert "w: It serves the new weights" in site.muster("models", "update", "m", new)
        assert site.words("m") == {"new"} and len(worker.family()) == 2
    assert all(words in ({"old"}, {"new"}) for words in replies)

    worker.family()[1].kill()
    worker.until_output("is serving", times=4)
    assert site.words("m") == {"new"}
    assert site.admin("POST", "update_weights", model="nothing", model_path=str(new)).status_code == 404


def test_workers_are_updated_in_turn_or_not_at_all(site):
    site.start_controller()
    for word in ("old", "new", "not-b"):
        save_parrot(site.folder / "models" / word, word)
    site.admin("POST", "models", model_path="models/old", name="m")
    free = site.join("a")
    fixed = site.join("b", "--model-path", "models/old", "--model-names", "m")  # which it gets through the cluster
    for worker in (free, fixed):
        worker.until_output("is serving")

    with site.under_load("m") as replies:
        result = site.admin("POST", "update_weights", model="m", model_path="models/not-b").json()
        assert not result["success"] and [(each["name"], each["message"]) for each in result["workers"]] == [
            ("a.m", "It is back on the old weights."),
            ("b", "These weights are broken."),
        ]
        assert site.words("m") == {"old"} and site.model("m")["model_path"] == "models/old"
        result = site.admin("POST", "update_weights", model_path="models/new").json()
        assert result["success"] and [each["success"] for each in result["workers"]] == [True, True]
        assert {row["weights_version"] for row in site.workers().values()} == {site.model("m")["version"]} != {"0"}
        assert site.words("m") == {"new"}
    assert all(len(words) == 1 for words in replies) and "beside the old" in free.output
    wait_for(lambda: len(free.family()) == 2 and len(list((site.folder / "a/state/models").iterdir())) == 1)
    assert "worker_lost" not in site.admin("GET", "status").text
