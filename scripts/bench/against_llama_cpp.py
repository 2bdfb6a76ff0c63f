#!/usr/bin/env python3
"""Muster through its gateway against llama-server, on the workloads of load.py, with speculation off in both.

Usage: against_llama_cpp.py LLAMA_BIN ENVIRONMENT [--model NAME] [--rounds 3] [--chart docs/speed.svg]
LLAMA_BIN is the folder with a llama-server and a llama-quantize that were built for this processor. ENVIRONMENT is a
virtual environment with aiohttp, gguf, matplotlib, torch and transformers. Run nothing else meanwhile.
"""

import argparse
import json
import secrets
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

from servers import MUSTER, peak_memory, serving

HERE = Path(__file__).parent
WORKLOADS = ("single", "batch", "chat", "prefill")
# By llama.cpp's format, the flags that make Muster its match.
PAIRS = {"F16": [], "Q8_0": ["--quantization", "int8"]}


def convert(args: argparse.Namespace, folder: Path) -> dict[str, Path]:
    files = {kind: folder / f"{args.model.replace('/', '--')}.{kind}.gguf" for kind in PAIRS}
    if not files["Q8_0"].exists():
        subprocess.run([args.environment / "bin/python", HERE / "to_gguf.py", args.model, files["F16"]], check=True)
        subprocess.run([args.llama_bin / "llama-quantize", *files.values(), "Q8_0"], check=True, capture_output=True)
    return files


def measure(args: argparse.Namespace, command: list[str | Path], ready_path: str, seed: str) -> dict[str, float]:
    started = time.perf_counter()
    with serving(command, ready_path) as server:
        body = json.dumps({"model": args.model, "prompt": "Hello", "max_tokens": 1}).encode()
        headers = {"content-type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/completions", body, headers)).close()
        figures = {"start": time.perf_counter() - started}
        load = [args.environment / "bin/python", HERE / "load.py", server.url, args.model, "--only", args.only]
        load += ["--short"] * args.short
        for result in map(json.loads, subprocess.check_output([*load, "--seed", seed], text=True).splitlines()):
            name = result["workload"]
            figures[name] = result["first_token_median_s" if name == "prefill" else "tokens_per_s"]
            figures[f"{name} tokens"] = result["output_tokens"]
        return figures | {"memory": peak_memory(server.pid) / 2**20}


def report(runs: dict[tuple[str, str], list[dict[str, float]]], workloads: list[str]) -> dict[str, dict[str, float]]:
    """Returns each pair's ratios."""
    ratios: dict[str, dict[str, float]] = defaultdict(dict)
    for kind in dict.fromkeys(kind for kind, _ in runs):
        print(f"\nAgainst {kind:<16}{'Muster':>26}{'llama.cpp':>26}{'ratio':>8}{'outputs':>9}")
        for name in (*workloads, "memory", "start"):
            sides = [[run[name] for run in runs[kind, side]] for side in ("muster", "llama.cpp")]
            cells = "".join(f"{statistics.median(v):.4g} ({min(v):.4g} to {max(v):.4g})".rjust(26) for v in sides)
            if name not in workloads:
                print(f"{'peak MiB' if name == 'memory' else 'start to first token, s':<24}{cells}")
                continue
            ours, theirs = map(statistics.median, sides)
            ratios[kind][name] = theirs / ours if name == "prefill" else ours / theirs
            counts = [sum(run[f"{name} tokens"] for run in runs[kind, side]) for side in ("muster", "llama.cpp")]
            label = f"{name}, {'s' if name == 'prefill' else 'tokens a second'}"
            print(f"{label:<24}{cells}{ratios[kind][name]:8.2f}{counts[0] / counts[1] - 1:+9.0%}")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_bin", type=Path)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one of the SmolLM2 family")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--short", action="store_true", help="give each client one conversation, for large models")
    parser.add_argument("--against", default=",".join(PAIRS))
    parser.add_argument("--gguf-dir", type=Path, help="where to keep the converted weights for the next run")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    args = parser.parse_args()

    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        files = convert(args, args.gguf_dir or Path(scratch))
        for number in range(args.rounds):
            seed = secrets.token_hex(4)
            for kind in args.against.split(","):
                ours = [MUSTER, "up", args.model, "--threads", args.threads, "--no-speculation", *PAIRS[kind]]
                theirs = [args.llama_bin / "llama-server", "-m", files[kind], "-t", args.threads]
                turns = [("muster", ours, "/ready"), ("llama.cpp", [*theirs, "-np", "16", "-c", "49152"], "/health")]
                for side, command, ready_path in turns[:: -1 if number % 2 else 1]:
                    runs[kind, side].append(figures := measure(args, command, ready_path, seed))
                    print(json.dumps({"against": kind, "server": side, "seed": seed, **figures}), flush=True)
    ratios = report(runs, args.only.split(","))
    if args.chart:
        command = [args.environment / "bin/python", HERE / "chart.py", args.chart, args.model.rpartition("/")[2]]
        subprocess.run(command, input=json.dumps(ratios), text=True, check=True)


if __name__ == "__main__":
    main()
