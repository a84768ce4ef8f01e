"""Measures Wavesmith on an NVIDIA GPU, and writes docs/performance.md.

The results are kept in docs/performance.json, and the page is made from those. Each section runs in a
process of its own, and is saved as soon as it ends. One that fails or runs out of time keeps its old figures,
and makes the status 1. Measuring needs PyTorch, Triton, and a build with the Python package.
"""

import argparse
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import performance_page
import results

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
DATA = "performance.json"


class Measurement(NamedTuple):
    module: str
    function: str  # It takes a `harness.Machine`, and gives a `results.Section`.
    timeout: float  # In seconds.


MEASUREMENTS = {
    "gemm": Measurement("gemm", "measure_dense", 600),
    "gemm-unfitted": Measurement("gemm_unfitted", "measure", 150),
    "gemm-fp8": Measurement("gemm", "measure_fp8", 300),
    "gemm-types": Measurement("gemm", "measure_types", 240),
    "gemm-swiglu": Measurement("gemm", "measure_swiglu", 90),
    "gemm-grouped": Measurement("gemm", "measure_grouped", 120),
    "int4": Measurement("quantized", "measure_int4", 400),
    "mxfp4": Measurement("quantized", "measure_mxfp4", 300),
    "attention": Measurement("serving_attention", "measure_prefill", 90),
    "attention-f16": Measurement("serving_attention", "measure_prefill_f16", 90),
    "one-query": Measurement("serving_attention", "measure_few_queries", 90),
    "attention-masks": Measurement("serving_attention", "measure_masks", 90),
    "attention-backward": Measurement("attention_backward", "measure", 300),
    "paged-attention": Measurement("serving_attention", "measure_paged", 90),
    "mla": Measurement("serving_attention", "measure_mla", 90),
    "fp8-decode": Measurement("serving_attention", "measure_fp8_decode", 90),
    "sm_80-gemm": Measurement("ampere", "measure_gemm", 120),
    "sm_80-attention": Measurement("ampere", "measure_attention", 60),
    "kv-cache": Measurement("kv_cache", "measure", 60),
    "moe-decode": Measurement("moe", "measure_decode", 180),
    "moe-prefill": Measurement("moe", "measure_prefill", 400),
    "norms": Measurement("norms", "measure", 45),
    "norm-gradients": Measurement("norm_gradients", "measure", 180),
    "activations": Measurement("activations", "measure", 90),
    "routing": Measurement("activations", "measure_routing", 60),
    "sampling": Measurement("sampling", "measure", 400),
    "conv2d": Measurement("convolution", "measure_forward", 400),
    "conv2d-data": Measurement("convolution", "measure_data", 400),
    "conv2d-weight": Measurement("convolution", "measure_weight", 400),
    "tiles": Measurement("tiles", "measure", 120),
    "tiles-code": Measurement("tiles", "measure_code", 90),
    "llama": Measurement("llama", "measure", 90),
    "decode-kernels": Measurement("decode", "measure", 120),
    "whole-model": Measurement("whole_model", "measure", 300),
    "whole-model-baseline": Measurement("whole_model", "measure_baseline", 400),
    "host-time": Measurement("host_time", "measure", 40),
    "compile": Measurement("compile_time", "measure_one_kernel", 90),
    "cold-start": Measurement("compile_time", "measure_cold_start", 60),
}


def measure_and_save(name: str, options: argparse.Namespace) -> None:
    """Runs in the section's own process."""
    os.setpgid(0, 0)  # So that a timeout also ends the programs that it has started.
    machine = importlib.import_module("harness").Machine(options.smoke, options.build)
    module, function, _ = MEASUREMENTS[name]
    section = getattr(importlib.import_module(module), function)(machine)
    section.setup = section.setup or machine.setup()
    results.save(results.load(options.out / DATA) | {name: section}, options.out / DATA)


def run_isolated(name: str, options: argparse.Namespace) -> str:
    """Gives the outcome. A kernel's fault or hang then costs only this section."""
    process = multiprocessing.get_context("fork").Process(target=measure_and_save, args=(name, options))
    process.start()
    assert process.pid is not None
    try:
        process.join(options.timeout or MEASUREMENTS[name].timeout)
    finally:
        is_late = process.is_alive()
        if is_late:
            os.setpgid(process.pid, process.pid)  # It may not have come so far itself.
            os.killpg(process.pid, signal.SIGKILL)
            process.join()
    if is_late:
        return "TIMED OUT"
    return "done" if process.exitcode == 0 else "FAILED"


def prepare(build: Path, scratch: Path) -> None:
    """Sets up what all sections inherit. It must not open the GPU, or they could not use it."""
    sys.path.insert(0, str(build / "python"))
    tempfile.tempdir = str(scratch)  # A section that is killed then leaves no file behind.
    os.environ["WAVESMITH_CACHE_DIR"] = str(scratch / "wavesmith")
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
    torch = importlib.import_module("torch")  # It takes seconds, so it is done once.
    # PyTorch brings cuBLASLt along, for the command line to find.
    libraries = Path(str(torch.__file__)).parents[1].glob("nvidia/*/lib/libcublasLt.so*")
    folders = [os.environ.get("LD_LIBRARY_PATH", ""), *(str(path.parent) for path in libraries)]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument(
        "--only",
        nargs="+",
        choices=MEASUREMENTS,
        default=list(MEASUREMENTS),
        metavar="SECTION",
        help=f"measure these, in this order: {', '.join(MEASUREMENTS)}",
    )
    chosen.add_argument("--render", action="store_true", help="measure nothing, which needs no GPU")
    parser.add_argument(
        "--out", type=Path, default=DOCS, help="the folder for the data, the page and the chart"
    )
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build folder")
    parser.add_argument("--timeout", type=float, help="in seconds, in place of each section's own")
    parser.add_argument(
        "--smoke", action="store_true", help="try the code out with tiny sizes on the simulator"
    )
    options = parser.parse_args()
    if options.smoke and options.out.resolve() == DOCS:
        parser.error("a simulator's times do not belong in the manual; name another folder with --out")
    options.build = options.build.resolve()
    return options


def main() -> int:
    options = parse_arguments()
    data = options.out / DATA
    if not data.exists():
        options.out.mkdir(parents=True, exist_ok=True)
        results.save(results.load(DOCS / DATA), data)

    def render() -> None:
        performance_page.write(results.load(data), DOCS / "performance.md", options.out)

    render()
    if options.render:
        return 0
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        prepare(options.build, Path(scratch))
        for name in options.only:
            start = time.monotonic()
            outcomes.append(run_isolated(name, options))
            print(
                f"{name}: {outcomes[-1]} after {time.monotonic() - start:.0f} s\n",
                file=sys.stderr,
                flush=True,
            )
            render()
    return 0 if set(outcomes) == {"done"} else 1


if __name__ == "__main__":
    sys.exit(main())
