"""Times the norms beside a device copy and PyTorch, and compares both sides' errors with f64.

It prints the table of docs/norms.md, and ends with status 1 if an error of ours is over twice PyTorch's.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch.nn import functional

from bridge import ELEMENTS, Bridge, Plan
from timing import Contender, median_seconds, sets_for

KERNELS = ["rms", "rms + residual", "layer", "softmax"]
TYPES = {name: dtype for dtype, name in ELEMENTS.items() if dtype.is_floating_point}
CHECKED_ROWS = 512


def pytorch_norm(kind: str, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    if kind == "rms":
        return functional.rms_norm(x, weight.shape, weight, 1e-5)
    if kind == "layer":
        return functional.layer_norm(x, weight.shape, weight, bias, 1e-5)
    return torch.softmax(x, -1)


def measure(bridge: Bridge, kernel: str, dtype: str, rows: int, columns: int, threads: list[int]) -> bool:
    """Prints a row of the table for each count of threads, and says whether the errors are in bounds."""
    kind, _, adds = kernel.partition(" + ")
    weight, bias = torch.randn(2, columns, dtype=TYPES[dtype])
    weight, bias = weight.clone(), bias.clone()
    # The residual lies beside x and the sum beside y, so that one copy moves the same bytes as the kernel.
    outputs = torch.empty(2 if adds else 1, rows, columns, dtype=TYPES[dtype])
    inputs = [torch.randn_like(outputs) for _ in range(sets_for(outputs.nbytes))]
    affine = [None if kind == "softmax" else weight, bias if kind == "layer" else None]
    tensors = [[x[0], outputs[0], *affine, *([x[1], outputs[1]] if adds else [None, None])] for x in inputs]

    def summed(i: int) -> torch.Tensor:
        return inputs[i][0] + inputs[i][1] if adds else inputs[i][0]

    def theirs(i: int) -> torch.Tensor:
        return pytorch_norm(kind, summed(i), weight, bias)

    exact = pytorch_norm(kind, summed(0)[-CHECKED_ROWS:].double(), weight.double(), bias.double())

    def error_of(y: torch.Tensor) -> float:
        return float((y[-CHECKED_ROWS:].double() - exact).abs().max())

    is_accurate = True
    for count in threads:
        plan = bridge.norm(kind, tensors[0], count)
        outputs.fill_(torch.nan)
        plan(tensors[0])
        error, their_error = error_of(outputs[0]), error_of(theirs(0))
        is_accurate &= error <= 2 * their_error

        def ours(i: int, plan: Plan = plan) -> None:
            plan(tensors[i])

        # In a graph, a large memcpy may go to a copy engine, which is slower than a kernel that copies.
        copies: list[Contender] = [
            lambda i: outputs.copy_(inputs[i]),
            lambda i: torch.neg(inputs[i], out=outputs),
        ]
        us, pytorch, *copying = median_seconds([ours, theirs, *copies], len(inputs))
        copy = min(copying)
        print(
            f"| {kernel}{f', {count} threads' if count else ''} | {dtype} | {rows}\u00d7{columns} "
            f"| {us * 1e6:.1f} | {2 * outputs.nbytes / us / 1e9:.0f} | {copy / us:.0%} | {pytorch / us:.2f} "
            f"| {error:.1e} | {their_error:.1e} |",
            flush=True,
        )
    return is_accurate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--device", default="cuda", help="cuda, or a simulator to try the script out")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--dtype", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--threads", type=int, nargs="+", default=[0], help="for a row; 0 is the default")
    options = parser.parse_args()

    torch.manual_seed(0)
    with Bridge(options.build, options.device) as bridge:
        print(f"{bridge.description}, PyTorch {torch.__version__}\n")
        print("| Kernel | Type | Shape | µs | GB/s | Of a copy | Over PyTorch | Error | PyTorch's |")
        print("|---" * 9 + "|")
        accurate = [
            measure(bridge, kernel, dtype, rows, columns, options.threads)
            for rows, columns in options.shape or [(16384, 8192)]
            for dtype in options.dtype
            for kernel in KERNELS
        ]
    return 0 if all(accurate) else 1


if __name__ == "__main__":
    sys.exit(main())
