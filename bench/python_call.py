"""The host time of one call from Python, ours beside PyTorch's, as a Markdown table. It needs a GPU."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional

import wavesmith
import wavesmith.torch

CALLS = 200  # Too few to fill the GPU's queue, which would make a call wait.
ROUNDS = 41


def on_gpu(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def microseconds(contenders: list[Callable[[], object]]) -> list[float]:
    """The median over rounds, in which they take turns."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for call, taken in zip(contenders, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            taken.append((time.perf_counter() - start) / CALLS * 1e6)
    return [statistics.median(taken) for taken in samples]


def row(name: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    print("| {} | {:.1f} | {:.1f} |".format(name, *microseconds([ours, theirs])), flush=True)


def product_rows(m: int, n: int, k: int) -> None:
    a, b, out = on_gpu(m, k), on_gpu(n, k).T, on_gpu(m, n)
    shape = f"{m}\N{MULTIPLICATION SIGN}{n}\N{MULTIPLICATION SIGN}{k}"
    row(f"`gemm`, `mm`: {shape}", lambda: wavesmith.gemm(a, b), lambda: torch.mm(a, b))
    row("the same with `out=`", lambda: wavesmith.gemm(a, b, out=out), lambda: torch.mm(a, b, out=out))


def operator_rows() -> None:
    x, q = on_gpu(128, 128), on_gpu(1, 8, 128, 128)
    gain, sdpa = x[0], functional.scaled_dot_product_attention
    row("`linear`, `no_grad`", lambda: wavesmith.torch.linear(x, x), lambda: functional.linear(x, x))
    row("`attention`, `no_grad`", lambda: wavesmith.torch.attention(q, q, q), lambda: sdpa(q, q, q))
    row(
        "`rms_norm`, `no_grad`",
        lambda: wavesmith.torch.rms_norm(x, [128], gain),
        lambda: functional.rms_norm(x, [128], gain),
    )


def main() -> None:
    print("| Call | Ours, µs | PyTorch's, µs |\n|---|---|---|")
    for shape in [(128, 128, 128), (16, 4096, 4096), (4096, 4096, 4096), (16, 256, 65536)]:
        product_rows(*shape)
    with torch.no_grad():
        operator_rows()


if __name__ == "__main__":
    main()
