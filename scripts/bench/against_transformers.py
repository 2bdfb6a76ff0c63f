#!/usr/bin/env python3
"""Muster beside `transformers serve --continuous-batching`, in turns, on the workloads of load.py.

Usage: against_transformers.py PEER_ENVIRONMENT [--model NAME] [--rounds 3] [--only single,batch]
PEER_ENVIRONMENT is a virtual environment with torch, transformers[serving] and aiohttp. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

from servers import MUSTER, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="single,batch,chat,prefill")
    parser.add_argument("--load", type=Path, default=Path(__file__).with_name("load.py"))
    args = parser.parse_args()

    peer_flags = ["--continuous-batching", "--dtype", "float32", "--device", "cpu"]
    servers: dict[str, tuple[list[str | Path], str]] = {
        "muster": ([MUSTER, "up", args.model], "/ready"),
        "transformers": ([args.peer / "bin/transformers", "serve", args.model, *peer_flags], "/health"),
    }
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(args.rounds):
        for name, server in servers.items():
            with serving(*server) as (url, _):
                load = [args.peer / "bin/python", args.load, url, args.model, "--only", args.only, "--seed", str(seed)]
                for line in subprocess.check_output(load, text=True).splitlines():
                    print(name, line, flush=True)
                    result = json.loads(line)
                    figure = "first_token_median_s" if result["workload"] == "prefill" else "tokens_per_s"
                    figures[result["workload"]][name].append(result[figure])

    for workload, runs in figures.items():
        ours, theirs = (statistics.median(runs[name]) for name in servers)
        ratio = theirs / ours if workload == "prefill" else ours / theirs
        print(f"{workload}: muster {ours}, transformers {theirs}, {ratio:.1f} times as fast")


if __name__ == "__main__":
    main()
