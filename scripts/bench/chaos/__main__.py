"""Sends requests to a cluster of tiny models while it is killed, frozen, drained, revoked and cut, and checks it all.

Usage: python scripts/bench/chaos FOLDER [--requests 100000] [--seed 0]
FOLDER gets every process's log, `faults.txt`, `findings.txt` and `result.json`. The exit status is 1 if there is any
finding. It needs `redis-server` and `llama-server` on PATH.
"""

import argparse
import json
import shutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

import uvloop

sys.path[0] = str(Path(__file__).resolve().parents[1])  # for this package, and what the benchmarks share

from chaos.run import Plan, Run  # noqa: E402


def print_table(title: str, rows: Mapping[str, Mapping[str, int]]) -> None:
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    print(f"\n{title:20}", *(f"{name:>9}" for name in columns))
    for label, row in rows.items():
        print(f"{label:20}", *(f"{row.get(name, 0):>{max(9, len(name))}}" for name in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new or empty one")
    parser.add_argument("--requests", type=int, default=100_000, help="whole replies; more if a fault has met none")
    parser.add_argument("--distinct", type=int, default=750, help="requests in each model's pool")
    parser.add_argument("--rest", type=float, default=12, help="mean seconds between two faults of a lane")
    parser.add_argument("--minutes", type=float, default=40, help="after which no more faults or requests begin")
    parser.add_argument("--seed", type=int, default=0)
    args = vars(parser.parse_args())

    folder = args.pop("folder").resolve()
    if missing := [program for program in ("redis-server", "llama-server") if not shutil.which(program)]:
        sys.exit(f"{missing[0]} is not on PATH. Run scripts/setup-redis and scripts/setup-llama-cpp.")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty. Name a new folder.")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so that its processes end too
    result, findings = uvloop.run(Run(Plan(**args), folder).result())

    (folder / "result.json").write_text(json.dumps(result, indent=2))
    (folder / "findings.txt").write_text("".join(f"{kind}: {detail}\n" for kind, detail in findings))
    result.pop("held_at_last", None)
    for title in ("models", "faults"):
        print_table(title, result.pop(title, {}))
    print("", *(f"{kind}: {detail:.300}" for kind, detail in findings[:10]), json.dumps(result), sep="\n")
    sys.exit(bool(findings))


main()
