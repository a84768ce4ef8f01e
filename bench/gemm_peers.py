"""Our GEMM beside the peers that live in Python: Triton, torch.mm and torch._grouped_mm."""

import functools
import random
from typing import Any

import torch

import triton_matmul
from bridge import Bridge
from timing import Contender, median_seconds, on_gpu, sets_for

# Groups, N and K, and the rows of all the groups together.
GROUPED = [(8, 14336, 4096, 512), (8, 14336, 4096, 16384), (64, 2048, 7168, 512), (64, 2048, 7168, 16384)]


def normal(*extents: int) -> torch.Tensor:
    return torch.randn(extents, dtype=torch.bfloat16)


def require_agreement(name: str, contender: Contender, c: torch.Tensor, wanted: torch.Tensor) -> None:
    """`contender` writes `c`. Both sides round once to bf16, so they differ by about a unit at most."""
    c.fill_(torch.nan)
    contender(0)
    if not (c - wanted).abs().max() <= wanted.abs().max() / 64:
        raise RuntimeError(f"{name} disagrees with PyTorch for a result of {tuple(c.shape)}")


def dense(bridge: Bridge, m: int, n: int, k: int) -> dict[str, float]:
    """Microseconds, by contender. Triton's is its best tile, timed afresh; it needs a GPU."""
    inputs = [(normal(m, k), normal(n, k)) for _ in range(sets_for(2 * (m + n) * k))]
    c = torch.empty(m, n, dtype=torch.bfloat16)
    wanted = (inputs[0][0].float() @ inputs[0][1].float().T).to(c.dtype)
    tensors = [[a, w.T, c, None] for a, w in inputs]
    plan = bridge.gemm(tensors[0])
    contenders: dict[str, Contender] = {
        "ours": lambda i: plan(tensors[i]),
        "torch": lambda i: torch.mm(inputs[i][0], inputs[i][1].T, out=c),
    }
    require_agreement("Wavesmith", contenders["ours"], c, wanted)

    if on_gpu():
        units = torch.cuda.get_device_properties(c.device).multi_processor_count

        def in_triton(tile: triton_matmul.Tile, i: int) -> None:
            triton_matmul.multiply(tile, inputs[i][0], inputs[i][1], c, units)

        tiles = triton_matmul.tiles_for(n, k)
        triton_matmul.compile_together(tiles, inputs[0][0], inputs[0][1], c)
        candidates = [functools.partial(in_triton, tile) for tile in tiles]
        search = median_seconds(candidates, len(inputs), is_search=True)
        contenders["triton"] = candidates[search.index(min(search))]
        require_agreement("Triton", contenders["triton"], c, wanted)

    seconds = median_seconds(list(contenders.values()), len(inputs))
    return {name: taken * 1e6 for name, taken in zip(contenders, seconds, strict=True)}


def uneven_sizes(groups: int, rows: int) -> list[int]:
    """Each row goes to a group, whose popularities are drawn from an exponential distribution."""
    draw = random.Random(0)
    chosen = draw.choices(range(groups), [draw.expovariate(1) for _ in range(groups)], k=rows)
    return [chosen.count(group) for group in range(groups)]


def grouped(bridge: Bridge, groups: int, n: int, k: int, rows: int) -> dict[str, Any]:
    sizes = uneven_sizes(groups, rows)
    on_device = torch.tensor(sizes, dtype=torch.int32)
    ends = on_device.cumsum(0, dtype=torch.int32)
    count = sets_for(2 * (rows + groups * n) * k)
    inputs = [(normal(rows, k), normal(groups, n, k).transpose(1, 2)) for _ in range(count)]
    c = torch.empty(rows, n, dtype=torch.bfloat16)
    tensors = [[a, b, c, on_device] for a, b in inputs]
    by_model = bridge.gemm(tensors[0])  # Before there is a winner to find.
    tuned = bridge.gemm(tensors[0], tune=True)
    contenders: dict[str, Contender] = {
        "ours": lambda i: tuned(tensors[i]),
        "model": lambda i: by_model(tensors[i]),
        "torch": lambda i: torch._grouped_mm(*inputs[i], offs=ends),
    }
    for name in ["ours", "model"]:
        require_agreement("Wavesmith", contenders[name], c, contenders["torch"](0))
    seconds = median_seconds(list(contenders.values()), count)
    times = {name: taken * 1e6 for name, taken in zip(contenders, seconds, strict=True)}
    return {"groups": groups, "n": n, "k": k, "sizes": sizes, **times}
