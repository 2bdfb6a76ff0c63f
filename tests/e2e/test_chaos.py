import json
import sys
from pathlib import Path

CHAOS = Path(__file__).parents[2] / "scripts/bench/chaos.py"


def test_a_short_chaos_run(machine, tiny_folder):
    run = machine.start(sys.executable, CHAOS, "--model", tiny_folder, "--requests", 60, "--clients", 4, "--seed", 1)
    assert run.process.wait(800) == 0, run.output
    result = json.loads(run.output.splitlines()[-1])
    assert (result["failed"], result["differing"], result["leaked_slots"], result["leaked_tokens"]) == (0, 0, 0, 0)
    assert result["faults"].keys() == {"kill", "crash", "freeze", "drain", "cut", "controller"}
    assert result["requests"] >= 60 and result["moved"] > 0
