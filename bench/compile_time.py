"""How long one kernel takes to compile, and how long a program with a cold cache waits for the compiler."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory

import torch

from harness import Machine
from results import Section, Table, shape_text

ROUNDS = 3


def measure_one_kernel(machine: Machine) -> Section:
    # The other measurement needs no Triton, which is slow to import.
    import triton

    import triton_matmul

    tiles = {
        "sm_90a": triton_matmul.Tile(128, 256, 64, 8, 4),
        "gfx950": triton_matmul.Tile(256, 256, 64, 8, 2),
    }
    columns = ["Our stages, ms", "Whole command, ms", "Triton, ms", "Command / Triton", "Disk hit, ms"]
    table = Table(["Target", "Tile", *columns])

    def add_row(target: str, tile: triton_matmul.Tile) -> None:
        words = ["compile", "gemm", "--target", target, "--shape", "8192x8192x8192", "--out-dtype", "bf16"]
        words += ["--tile", f"{tile.m}x{tile.n}"]
        stages = []

        def in_new_process() -> None:
            stages.append(sum(machine.command(*words, "--no-cache")["milliseconds"].values()))

        in_triton = partial(triton_matmul.compile_afresh, target, tile)
        in_triton()
        ours, theirs = machine.host_seconds([in_new_process, in_triton], ROUNDS, until_done=False)
        machine.command(*words)
        hit = statistics.median(machine.command(*words)["milliseconds"]["disk cache"] for _ in range(ROUNDS))
        times = (f"{taken:.0f}" for taken in (statistics.median(stages), ours * 1e3, theirs * 1e3))
        table.add(target, shape_text([tile.m, tile.n]), *times, f"{ours / theirs:.2f}", f"{hit:.2f}")

    for target, tile in machine.pick(tiles, {"gfx950": triton_matmul.Tile(64, 64, 32, 4, 2)}).items():
        add_row(target, tile)
    machine.versions.append(f"Triton {triton.__version__}")
    method = f"""Ours is `compile gemm --shape 8192x8192x8192 --no-cache` in a fresh process. Triton compiles
        the same tile in a process that has compiled before. Each figure is the median of {ROUNDS}."""
    return Section(method, [table])


def sweep(machine: Machine, largest_m: int, compiles_ahead: bool, cache: str) -> list[str]:
    """It must run in a new process, which has nothing in its caches."""
    import wavesmith.torch  # Only now, since a process that has touched the GPU cannot fork.

    os.environ["WAVESMITH_CACHE_DIR"] = cache
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    width = machine.pick(4096, 16)
    x, weight = machine.normal(largest_m, width), machine.normal(width, width)
    with torch.inference_mode():
        # Opening the device and loading Python's modules are no wait for the compiler.
        wavesmith.torch.rms_norm(x[:1], [width])
        machine.synchronize()
        first = wavesmith.plan_counts()
        plans_before, waits_before = first.plans_made, first.waits
        ahead = "-"
        if compiles_ahead:
            start = time.perf_counter()
            wavesmith.compile_ahead(lambda: wavesmith.torch.linear(x[:2], weight), largest_m)
            ahead = f"{time.perf_counter() - start:.2f}"
            waits_before = wavesmith.plan_counts().waits
        waited = 0.0
        for m in range(1, largest_m + 1):
            machine.synchronize()
            waits, start = wavesmith.plan_counts().waits, time.perf_counter()
            wavesmith.torch.linear(x[:m], weight)
            if wavesmith.plan_counts().waits > waits:
                waited += time.perf_counter() - start
    counts = wavesmith.plan_counts()
    return [ahead, str(counts.plans_made - plans_before), str(counts.waits - waits_before), f"{waited:.2f}"]


def measure_cold_start(machine: Machine) -> Section:
    largest_m = machine.pick(4096, 10)
    table = Table(["", "Compiling ahead, s", "Plans made", "Waits", "Waited, s"])
    for name, compiles_ahead in [("On demand", False), ("After compile_ahead", True)]:
        with (
            TemporaryDirectory() as cache,
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process,
        ):
            table.add(name, *process.submit(sweep, machine, largest_m, compiles_ahead, cache).result())
    method = f"""A new process with an empty compile cache calls `wavesmith.torch.linear` on one bf16 weight
        of 4,096 by 4,096, with every M from 1 to {largest_m:,}. It has made one call of another operator
        before. A wait is a call that finds no plan ready. The host has {len(os.sched_getaffinity(0))}
        cores."""
    return Section(method, [table])
