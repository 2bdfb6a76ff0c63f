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
    assert all(counts["in_flight"] for counts in result["faults"].values())
    for counts in result["models"].values():
        assert all(counts[name] for name in ("moved", "stream", "n")) and counts["tools"] + counts["response_format"]
