#!/usr/bin/env python3
"""Draws the README's chart. Usage: chart.py OUT.svg MODEL, with against_llama_cpp.py's ratios on standard input."""

import json
import sys

from matplotlib import rcParams
from matplotlib.figure import Figure

WORKLOADS = {
    "single": "One stream",
    "batch": "16 streams",
    "chat": "Chats with a shared prompt",
    "prefill": "A long prompt",
}
SERIES = {"F16": ("16-bit weights, against F16", "#8fb4e3"), "Q8_0": ("int8, against Q8_0", "#1f5fae")}


def main(out: str, model: str) -> None:
    ratios = json.load(sys.stdin)
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "muster"})
    axes = (figure := Figure(figsize=(7.5, 3.2), layout="constrained")).subplots()
    for offset, (kind, own) in zip((-0.2, 0.2), ratios.items(), strict=False):
        label, colour = SERIES[kind]
        bars = axes.barh([index + offset for index in range(len(own))], own.values(), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}", padding=3)
    axes.axvline(1, color="#333", linewidth=1, linestyle="--", label="llama.cpp")
    axes.set_yticks(range(len(own)), [WORKLOADS[name] for name in own])
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Muster's speed as a multiple of llama.cpp's, on {model}", loc="right", fontsize=11)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
