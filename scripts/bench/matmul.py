#!/usr/bin/env python3
"""A dense GGUF model's matmuls alone, and one stream against the floor that memory bandwidth sets.

Usage: matmul.py FILE.gguf... [--threads N] [--rows 1,16,256] [--in-memory]

The floor is the time to read the same packed bytes and do nothing with them, in the quickest of several ways.
The weights are mapped from the weight cache, or with --in-memory lie in anonymous huge pages.
Each matrix counts with its best time, so another process's work disturbs the figures little.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numba import carray
from numba.extending import intrinsic, types

from muster.workers.backends.cpu.kernels.items import items
from muster.workers.backends.cpu.kernels.jit import kernel
from muster.workers.backends.cpu.kernels.matmul.driver import ADDRESS, SIZE
from muster.workers.backends.cpu.kernels.matmul.matmul import SILU_GATE, WRITE, PackedLinear, matmul, spare_floats
from muster.workers.backends.cpu.kernels.simd import LANES, load, maximum, prefetch, splat, store
from muster.workers.backends.cpu.kernels.thread_pool import ThreadPool, parallel
from muster.workers.backends.cpu.packing.weights import Packer
from muster.workers.backends.cpu.precision import Precision
from muster.workers.checkpoints.weight_source import WeightSource

STRETCH = 1 << 14  # floats that a thread reads at a time


@intrinsic
def as_pointer(_, address):
    kind = types.CPointer(types.float32)
    return kind(types.int64), lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(kind))


@parallel
def read_stretches(pool, data, streams, distance, sink):
    for item in items(pool, -(-len(data) // STRETCH)):
        first = item * STRETCH
        gap, seen = min(STRETCH, len(data) - first) // (streams * LANES) * LANES, splat(0)
        for place in range(first, first + gap, LANES):
            for stream in range(streams):
                if distance:
                    prefetch(data, place + stream * gap + distance)
                seen = maximum(seen, load(data, place + stream * gap))
        store(sink, 0, seen)


@kernel
def read(pool, address, size, streams, distance):
    read_stretches(pool, carray(as_pointer(address), size // 4), streams, distance, np.empty(LANES, np.float32))


def pack_model(path: Path, threads: int, in_memory: bool) -> list[tuple[PackedLinear, int]]:
    """Each matmul of a step, and how it finishes."""
    tensors = WeightSource.from_gguf([path]).tensors
    packer, matmuls = Packer(Precision(weight_cache_size=0 if in_memory else None), threads), []
    for layer in range(sum(name.endswith("attn_q.weight") for name in tensors)):
        for names in ("attn_q attn_k attn_v", "attn_output", "ffn_gate ffn_up", "ffn_down"):
            parts, gated = [tensors[f"blk.{layer}.{name}.weight"] for name in names.split()], "gate" in names
            matmuls.append((packer.pack(*parts, gated=gated), SILU_GATE if gated else WRITE))
    matmuls.append((packer.pack(tensors.get("output.weight") or tensors["token_embd.weight"]), WRITE))
    packer.finish()
    return matmuls


def best_seconds(matmuls: list, run: Callable[[PackedLinear, int], None], rounds: int) -> float:
    times = np.empty((rounds, len(matmuls)))
    for round_, index in np.ndindex(times.shape):
        start = time.perf_counter()
        run(*matmuls[index])
        times[round_, index] = time.perf_counter() - start
    return times.min(0).sum()


def matmul_seconds(pool: ThreadPool, matmuls: list, rows: int) -> float:
    inputs, outputs = (max(getattr(linear, side) for linear, _ in matmuls) for side in ("inputs", "outputs"))
    x = np.random.default_rng(0).standard_normal((rows, inputs + LANES), np.float32)
    out, spare = np.empty((rows, outputs + LANES), np.float32), np.empty(spare_floats(rows, inputs), np.float32)

    def run(linear: PackedLinear, kind: int) -> None:
        matmul(pool.state, out, x, linear, (kind, 1.0, 0.0), spare)

    return best_seconds(matmuls, run, max(3, 24 // rows))


def floor_seconds(pool: ThreadPool, matmuls: list, streams: int, distance: int) -> float:
    def run(linear: PackedLinear, _: int) -> None:
        read(pool.state, linear.panels[0, ADDRESS], sizes[id(linear)], streams, distance)

    sizes = {id(linear): linear.panels[:, SIZE].sum() for linear, _ in matmuls}
    return best_seconds(matmuls, run, 8)


def report(path: Path, pool: ThreadPool, heights: list[int], in_memory: bool) -> None:
    start = time.perf_counter()
    matmuls = pack_model(path, pool.threads, in_memory)
    size = sum(linear.panels[:, SIZE].sum() for linear, _ in matmuls)
    print(f"{path.name}: {size / 2**20:.0f} MiB, packed or mapped in {time.perf_counter() - start:.2f} s")
    floor = min(floor_seconds(pool, matmuls, streams, distance) for streams in (1, 2, 4) for distance in (0, 1024))
    print(f"  reading alone: {floor * 1e3:.2f} ms, {size / floor / 1e9:.1f} GB/s, at most {1 / floor:.1f} tokens/s")
    for rows in heights:
        own = matmuls if rows <= 32 else matmuls[:-1]  # a prompt's tokens skip the head
        seconds = matmul_seconds(pool, own, rows)
        print(
            f"  {rows} rows: {seconds * 1e3:.2f} ms, {rows / seconds:.1f} tokens/s, {seconds / floor:.2f} of the floor"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rows", default="1,16,256")
    parser.add_argument("--in-memory", action="store_true")
    options = parser.parse_args()
    threads = ThreadPool(options.threads)
    threads.start()
    for file in options.files:
        report(file, threads, [int(each) for each in options.rows.split(",")], options.in_memory)
