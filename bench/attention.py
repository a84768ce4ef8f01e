"""Times attention beside PyTorch's cuDNN and FlashAttention-2, and paged decode beside a device copy.

It prints the tables of docs/attention.md, and ends with status 1 if an error of ours is over twice PyTorch's.
"""

import argparse
import csv
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bridge import Bridge
from timing import median_seconds, on_gpu, sets_for

TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
DECODE_HEADS, DECODE_KEY_HEADS, DECODE_HEAD_SIZE, PAGE_SIZE = 32, 8, 128, 16


@dataclass
class Result:
    is_accurate: bool
    over_cudnn: float = 0
    over_flash: float = 0


def pytorch(backend: SDPBackend, tensors: list[torch.Tensor], causal: bool = False) -> torch.Tensor:
    q, k, v = tensors[:3]
    with sdpa_kernel(backend if on_gpu() else SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def compare(exact: torch.Tensor, ours: torch.Tensor, peers: list[torch.Tensor]) -> tuple[bool, str]:
    """Our largest and root-mean-square errors, each against that of the better peer."""

    def errors(found: torch.Tensor) -> tuple[float, float]:
        difference = found.double() - exact
        return float(difference.abs().max()), float(difference.square().mean().sqrt())

    largest, typical = errors(ours)
    their_largest, their_typical = (min(column) for column in zip(*map(errors, peers), strict=True))
    is_accurate = largest <= 2 * their_largest and typical <= 2 * their_typical
    return is_accurate, f"{largest:.1e} | {largest / their_largest:.2f} | {typical / their_typical:.2f}"


def measure_forward(bridge: Bridge, shape: list[int], causal: bool, dtype: str) -> Result:
    output = torch.full(shape, torch.nan, dtype=TYPES[dtype])
    sets = [[*torch.randn(3, *shape, dtype=output.dtype), output] for _ in range(sets_for(3 * output.nbytes))]
    plan = bridge.attention(sets[0], causal)
    plan(sets[0])
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]

    def first_and_last_heads(x: torch.Tensor) -> torch.Tensor:
        return x.flatten(0, 1)[None, [0, -1]]

    is_accurate, errors = compare(
        pytorch(SDPBackend.MATH, [first_and_last_heads(x).double() for x in sets[0]], causal),
        first_and_last_heads(output),
        [first_and_last_heads(pytorch(backend, sets[0], causal)) for backend in backends],
    )
    is_accurate &= bool(output.isfinite().all())
    seconds = median_seconds(
        [
            lambda i: plan(sets[i]),
            lambda i: pytorch(backends[0], sets[i], causal),
            lambda i: pytorch(backends[1], sets[i], causal),
        ],
        len(sets),
    )
    flops = (2 if causal else 4) * output.numel() * shape[2]
    result = Result(is_accurate, seconds[1] / seconds[0], seconds[2] / seconds[0])
    print(
        f"| {', '.join(map(str, shape))}{', causal' if causal else ''} | {dtype} "
        f"| {' | '.join(f'{flops / time / 1e12:.0f}' for time in seconds)} "
        f"| {result.over_cudnn:.2f} | {result.over_flash:.2f} | {errors} |",
        flush=True,
    )
    return result


def measure_decode(bridge: Bridge, batch: int, keys: int, cache_type: str) -> Result:
    pages = -(-keys // PAGE_SIZE)
    element = torch.float8_e4m3fn if cache_type == "e4m3" else torch.bfloat16
    shape = (2, batch * pages, PAGE_SIZE, DECODE_KEY_HEADS, DECODE_HEAD_SIZE)
    copy = torch.empty(shape, dtype=element)
    caches = [torch.randn(shape, dtype=torch.bfloat16).to(element) for _ in range(sets_for(copy.nbytes))]
    table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
    q = torch.randn(batch, DECODE_HEADS, DECODE_HEAD_SIZE, dtype=torch.bfloat16)
    output = torch.full_like(q, torch.nan)
    lengths = torch.full((batch,), keys, dtype=torch.int32)
    sets = [[q, *cache.transpose(2, 3), output, table, lengths] for cache in caches]
    plan = bridge.decode(sets[0])
    plan(sets[0])

    # The last sequence, laid out for PyTorch. A group's heads stand in for queries, which shares their keys.
    dense = [x.bfloat16()[table[-1].long()].flatten(0, 1)[None, :keys].transpose(1, 2) for x in caches[0]]
    last = [q[-1].view(1, DECODE_KEY_HEADS, -1, DECODE_HEAD_SIZE), *dense]
    is_accurate, errors = compare(
        pytorch(SDPBackend.MATH, [x.double() for x in last]),
        output[-1].view_as(last[0]),
        [pytorch(SDPBackend.FLASH_ATTENTION, last)],
    )
    # The driver's copy is sometimes slower than a kernel that moves the same bytes, and the faster counts.
    ours, *copying = median_seconds(
        [
            lambda i: plan(sets[i]),
            lambda i: copy.copy_(caches[i]),
            lambda i: torch.bitwise_not(caches[i].view(torch.int32), out=copy.view(torch.int32)),
        ],
        len(sets),
    )
    speed, copy_speed = copy.nbytes * keys / (pages * PAGE_SIZE) / ours, 2 * copy.nbytes / min(copying)
    print(
        f"| {batch} | {keys} | {cache_type} | {ours * 1e6:.1f} | {speed / 1e9:.0f} | {copy_speed / 1e9:.0f} "
        f"| {speed / copy_speed:.0%} | {errors} |",
        flush=True,
    )
    return Result(is_accurate and bool(output.isfinite().all()))


def print_heading(*columns: str) -> None:
    columns += ("Largest error", "Over PyTorch's", "RMS over PyTorch's")
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[1] / "build")
    parser.add_argument("--device", default="cuda", help="cuda, or a simulator to try the script out")
    parser.add_argument("--shapes", type=Path, default=Path(__file__).with_name("attention_shapes.csv"))
    parser.add_argument("--dtype", nargs="+", choices=TYPES, default=["bf16"])
    parser.add_argument("--decode", type=int, nargs=2, action="append", metavar=("BATCH", "KEYS"))
    options = parser.parse_args()
    with options.shapes.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))

    torch.manual_seed(0)
    groups: dict[str, list[Result]] = {}
    with Bridge(options.build, options.device) as bridge:
        print(f"{bridge.description}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
        print_heading("Shape", "Type", "TFLOP/s", "cuDNN", "FlashAttention-2", "Over cuDNN", "Over FA-2")
        for dtype in options.dtype:
            for row in rows:
                shape = [int(row[column]) for column in ("batch", "heads", "length", "head_size")]
                result = measure_forward(bridge, shape, row.get("causal") == "1", dtype)
                groups.setdefault(f"{row.get('group', 'all')}, {dtype}", []).append(result)
        for name, results in groups.items():
            over_cudnn = statistics.geometric_mean(result.over_cudnn for result in results)
            over_flash = statistics.geometric_mean(result.over_flash for result in results)
            print(f"| Geometric mean of {name} | | | | | {over_cudnn:.3f} | {over_flash:.3f} | | | |")

        print_heading("Batch", "Keys", "Cache", "µs", "GB/s", "A copy's", "Of a copy")
        groups["decode"] = [
            measure_decode(bridge, batch, keys, cache_type)
            for cache_type in ("bf16", "e4m3")
            for batch, keys in options.decode or [(32, 4096), (1, 131072)]
        ]
    return 0 if all(result.is_accurate for results in groups.values() for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
