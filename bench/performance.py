"""Measures the GEMM on an NVIDIA GPU, and writes the chart and the tables of docs/performance.md.

It needs PyTorch and Triton, and `make build-all`. It tunes in a cache of its own. A part that fails leaves
its table as it was, and makes the status 1.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton

import gemm_peers
import performance_page
import triton_matmul
from bridge import Bridge
from performance_page import Json

ROOT = Path(__file__).resolve().parents[1]
PARTS = ["bf16", "peers", "fp8", "swiglu", "grouped", "compile"]
SWIGLU = (4096, 28672, 4096)
COMPILED_TILES = {
    "sm_90a": triton_matmul.Tile(128, 256, 64, 8, 4),
    "gfx950": triton_matmul.Tile(256, 256, 64, 8, 2),
}


def milliseconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - start) * 1e3


class Measurements:
    """Has a method for each of PARTS."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.results: Json = {"versions": f"PyTorch {torch.__version__}, Triton {triton.__version__}"}
        # A simulator only tries the script out, so the fixed shapes shrink.
        self.divisor = 1 if options.device == "cuda" else 64
        os.environ["WAVESMITH_CACHE_DIR"] = str(scratch / "wavesmith")
        os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
        # PyTorch brings cuBLASLt along.
        folders = [
            path.parent for path in Path(torch.__file__).parents[1].glob("nvidia/*/lib/libcublasLt.so*")
        ]
        paths = [os.environ.get("LD_LIBRARY_PATH", ""), *map(str, folders)]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))

    def wavesmith(self, *words: object) -> Any:
        command = [self.options.build / "wavesmith", *map(str, words), "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    def bench(self, shapes: Path, *words: str) -> Any:
        tuning = ["--tune", "--candidates", self.options.candidates]
        return self.wavesmith(
            "bench", "gemm", "--shapes", shapes, "--device", self.options.device, *tuning, *words
        )

    def bf16(self) -> Any:
        return self.bench(self.options.shapes)

    def peers(self) -> Any:
        shapes = [row["shape"] for row in self.results["bf16"]["rows"]]
        with Bridge(self.options.build, self.options.device) as bridge:
            return [gemm_peers.dense(bridge, shape["m"], shape["n"], shape["k"]) for shape in shapes]

    def fp8(self) -> Any:
        modes = {"accurate sums": [], "fast sums": ["--fast-fp8-sums"]}
        words = ["--group", "large", "--dtype", "e4m3"]
        return {name: self.bench(self.options.shapes, *words, *flags) for name, flags in modes.items()}

    def swiglu(self) -> Any:
        shapes = self.scratch / "swiglu.csv"
        shapes.write_text("m,n,k\n" + ",".join(str(size // self.divisor) for size in SWIGLU))
        return self.bench(shapes, "--epilogue", "swiglu")

    def grouped(self) -> Any:
        with Bridge(self.options.build, self.options.device) as bridge:
            return [
                gemm_peers.grouped(bridge, groups, *(size // self.divisor for size in sizes))
                for groups, *sizes in gemm_peers.GROUPED
            ]

    def compile(self) -> Any:
        return [self.compile_for(target, tile) for target, tile in COMPILED_TILES.items()]

    def compile_for(self, target: str, tile: triton_matmul.Tile) -> Json:
        """Ours is a fresh process each time. Triton has compiled before in this one."""
        words = ["compile", "gemm", "--target", target, "--shape", "8192x8192x8192", "--out-dtype", "bf16"]
        words += ["--tile", f"{tile.m}x{tile.n}"]
        stages = []

        def ours() -> None:
            stages.append(sum(self.wavesmith(*words, "--no-cache")["milliseconds"].values()))

        triton_matmul.compile_afresh(target, tile)
        pairs = [
            (milliseconds_of(ours), milliseconds_of(triton_matmul.compile_afresh, target, tile))
            for _ in range(3)
        ]
        self.wavesmith(*words)
        return {
            "target": target,
            "tile": [tile.m, tile.n],
            "stages": statistics.median(stages),
            "command": statistics.median(pair[0] for pair in pairs),
            "triton": statistics.median(pair[1] for pair in pairs),
            "disk_hit": statistics.median(
                self.wavesmith(*words)["milliseconds"]["disk cache"] for _ in range(3)
            ),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--shapes", type=Path, default=ROOT / "bench/shapes.csv")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "docs", help="the folder for the page and the chart"
    )
    parser.add_argument("--json", type=Path, help="also save every measurement here, after each part")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--candidates", type=int, default=16, help="how many the tuner times for each dense shape"
    )
    parser.add_argument("--device", default="cuda", help="cuda, or sim:sm_90a to try the script out")
    options = parser.parse_args()
    if "peers" in options.parts and "bf16" not in options.parts:
        parser.error("the peers are compared through bf16's results, so they need that part too")
    if options.device != "cuda" and options.out.resolve() == ROOT / "docs":
        parser.error("a simulator's times do not belong in the manual; name another folder with --out")
    options.out.mkdir(parents=True, exist_ok=True)

    status = 0
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        measurements = Measurements(options, Path(scratch))
        results = measurements.results
        for part in (part for part in PARTS if part in options.parts):
            start = time.monotonic()
            try:
                results[part] = getattr(measurements, part)()
            except Exception:  # The other parts take minutes, and are worth keeping.
                traceback.print_exc()
                status = 1
            outcome = "done" if part in results else "FAILED"
            print(f"{part}: {outcome} after {time.monotonic() - start:.0f} s", file=sys.stderr)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    print(*performance_page.sections(results).values(), sep="\n")
    performance_page.write(results, ROOT / "docs/performance.md", options.out)
    return status


if __name__ == "__main__":
    sys.exit(main())
