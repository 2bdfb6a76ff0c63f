#!/usr/bin/env python3
"""A backend's throughput at 16 streams against one: the `batch` and `single` workloads of load.py, in one run.

Usage: batching.py LOAD_ENVIRONMENT [--backend transformers] [--model NAME] [--rounds 3]
LOAD_ENVIRONMENT is a virtual environment with aiohttp and tokenizers. Run nothing else meanwhile.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from servers import MUSTER, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--backend", default="transformers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    speeds: dict[str, list[float]] = {"single": [], "batch": []}
    with serving([MUSTER, "up", args.model, "--backend", args.backend], "/ready") as (url, _):
        load = [args.environment / "bin/python", Path(__file__).with_name("load.py"), url, args.model]
        for seed in range(args.rounds):
            output = subprocess.check_output([*load, "--only", ",".join(speeds), "--seed", str(seed)], text=True)
            print(output, end="", flush=True)
            for result in map(json.loads, output.splitlines()):
                speeds[result["workload"]].append(result["tokens_per_s"])

    single, batch = map(statistics.median, speeds.values())
    print(f"{args.backend}: {single} tokens a second for one stream, {batch} for sixteen, {batch / single:.1f} times")


if __name__ == "__main__":
    main()
