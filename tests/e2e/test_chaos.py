"""A short chaos run. Its exit status also says that every kind of fault met a reply."""

import json
import sys
from pathlib import Path

CHAOS = Path(__file__).parents[2] / "scripts/bench/chaos"


def test_a_short_chaos_run(machine, tmp_path):
    flags = ["--requests", 1000, "--distinct", 40, "--rest", 0.5, "--minutes", 8, "--seed", 1]
    run = machine.start(sys.executable, CHAOS, tmp_path / "run", *flags)
    assert run.process.wait(800) == 0, run.output
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["whole_replies"] >= 1000 and not result["findings"]
    assert result["planted"] == {"dropped": ["altered"], "repeated": ["altered"]}
    held = result["held_at_last"]
    assert list(held["cache_tokens"].values()) == [0] * 9 and sum(held["slots"].values()) == 0 < len(held["slots"])
    assert held["processes"]["supervised"] == 8  # twice an agent, a worker, llama-server and its keeper
    assert all(counts["in_flight"] for counts in result["faults"].values())
    for counts in result["models"].values():
        assert all(counts[name] for name in ("moved", "stream", "tools", "response_format", "n"))
