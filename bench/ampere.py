"""Races the sm_80 target against other kernels that use only Ampere's instructions, on any card."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import wavesmith
from harness import BY_THE_METHOD, Contender, Machine, require_accuracy
from results import Section, Table, shape_text
from triton_matmul import Tile, banded

NO_AMPERE_CARD = "The card was made to run `sm_80`, so no figure here is from an Ampere or Ada card."
TILES = [
    Tile(128, 256, 64, 8, 3),
    Tile(256, 128, 64, 8, 3),
    Tile(128, 256, 32, 8, 4),
    Tile(128, 128, 64, 4, 3),
    Tile(128, 128, 32, 4, 4),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 64, 4, 5),
    Tile(64, 32, 128, 4, 4),
    Tile(16, 64, 128, 4, 5),
    Tile(16, 32, 256, 2, 4),
]
GEMM_SHAPES = [
    (8192, 8192, 8192),
    (4096, 4096, 4096),
    (2048, 14336, 4096),
    (8192, 4096, 1024),
    (2048, 2048, 2048),
    (1024, 1024, 1024),
    (512, 4096, 14336),
    (128, 8192, 8192),
    (16, 14336, 4096),
]
# The batch, the heads, the sequence length and the head size.
ATTENTION_SHAPES = [
    (16, 16, 1024, 128),
    (4, 16, 4096, 128),
    (1, 16, 16384, 128),
    (16, 32, 1024, 64),
    (4, 32, 4096, 64),
]


@triton.jit
def whole_steps_kernel(
    a: tl.tensor, w: tl.tensor, c: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
) -> None:  # fmt: skip
    """K is a multiple of the step, and rows past the end wrap round, so that no load has a mask."""
    row, column = banded(tl.program_id(0), tl.cdiv(m, tile_m), tl.cdiv(n, tile_n))
    rows = row * tile_m + tl.arange(0, tile_m)[:, None]
    columns = column * tile_n + tl.arange(0, tile_n)[None, :]
    depths = tl.arange(0, tile_k)
    sums = tl.zeros((tile_m, tile_n), tl.float32)
    a_at, w_at = a + rows % m * k + depths[None, :], w + columns % n * k + depths[:, None]
    for _ in range(k // tile_k):
        sums = tl.dot(tl.load(a_at), tl.load(w_at), sums)
        a_at += tile_k
        w_at += tile_k
    tl.store(c + rows * n + columns, sums.to(c.dtype.element_ty), (rows < m) & (columns < n))


def triton_gemm(tile: Tile, a: Any, w: Any, c: Any, compile_only: bool = False) -> Any:
    (m, k), n = a.shape, w.shape[0]
    grid = (triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n),)
    return whole_steps_kernel.run(
        a, w, c, m, n, k, grid=grid, warmup=compile_only, **tile.constants(), **tile.options()
    )


def compile_triton(machine: Machine) -> None:
    os.environ["DISABLE_MMA_V3"] = "1"
    square = machine.normal(256, 256)
    with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
        for tile in TILES:
            triton_gemm(tile, square, square, square, compile_only=True)
    if any(
        "wgmma" in triton_gemm(tile, square, square, square, compile_only=True).asm["ptx"] for tile in TILES
    ):
        raise RuntimeError("this Triton ignores DISABLE_MMA_V3")
    machine.versions.append(f"Triton {triton.__version__}")


def run_sm_80(machine: Machine) -> None:
    os.environ["WAVESMITH_CUDA_TARGET"] = "sm_80"
    machine.device_name = machine.pick("cuda", "sim:sm_80")


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float((found.double() - exact).norm() / exact.norm())


def race_gemm(machine: Machine, m: int, n: int, k: int) -> tuple[float, float]:
    """Our time with the cost model's configuration, and Triton's with its best tile."""
    sets = machine.sets_for(2 * (m + n) * k)
    a, w = ([machine.normal(rows, k) for _ in range(sets)] for rows in (m, n))
    c = machine.normal(m, n)

    def ours(i: int) -> object:
        return wavesmith.ops.gemm(a[i], w[i].T, out=c, device=machine.pick(None, machine.device))

    def theirs(tile: Tile) -> Contender:
        return lambda i: triton_gemm(tile, a[i], w[i], c)

    ours(0)
    exact = a[0][-16:].double() @ w[0].double().T
    require_accuracy("the GEMM", relative_error(c[-16:], exact), relative_error(exact.bfloat16(), exact))
    if machine.is_smoke:
        [seconds] = machine.device_seconds([ours], sets)
        return seconds, seconds
    rivals = [theirs(tile) for tile in TILES if tile.m <= max(m, 64) and (tile.m >= 64 or m < 512)]
    search = machine.device_seconds(rivals, sets, is_search=True)
    our_seconds, their_seconds = machine.device_seconds([ours, rivals[search.index(min(search))]], sets)
    return our_seconds, their_seconds


def race_attention(machine: Machine, shape: tuple[int, ...], causal: bool) -> tuple[float, float]:
    q, k, v, out = (machine.normal(*shape) for _ in range(4))

    def ours(_: int) -> object:
        return wavesmith.ops.attention(q, k, v, causal, machine.pick(None, machine.device), out=out)

    def theirs(_: int) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=causal)

    ours(0)
    last_q, last_k, last_v = (x[-1:, -1:].double() for x in (q, k, v))
    exact = scaled_dot_product_attention(last_q, last_k, last_v, is_causal=causal)
    require_accuracy("attention", *(relative_error(x[-1:, -1:], exact) for x in (out, theirs(0))))
    our_seconds, their_seconds = machine.device_seconds([ours, theirs], 1)
    return our_seconds, their_seconds


def table_of(
    columns: list[str], rival: str, rows: list[tuple[list[object], float, tuple[float, float]]]
) -> Table:
    table = Table([*columns, "Wavesmith, TFLOP/s", f"{rival}, TFLOP/s", "Speed ratio"])
    for cells, flops, (ours, theirs) in rows:
        table.add(
            *cells, f"{flops / ours / 1e12:.0f}", f"{flops / theirs / 1e12:.0f}", f"{theirs / ours:.2f}"
        )
    mean = statistics.geometric_mean(theirs / ours for _, _, (ours, theirs) in rows)
    table.add("Geometric mean", *[""] * (len(columns) + 1), f"{mean:.2f}")
    return table


def measure_gemm(machine: Machine) -> Section:
    run_sm_80(machine)
    if not machine.is_smoke:
        compile_triton(machine)
    rows: list[tuple[list[object], float, tuple[float, float]]] = [
        ([shape_text((m, n, k))], 2.0 * m * n * k, race_gemm(machine, m, n, k))
        for m, n, k in machine.pick(GEMM_SHAPES, [(16, 64, 64)])
    ]
    return Section(
        f"""bf16 C = A·Wᵀ with the cost model's configuration, {BY_THE_METHOD}. Triton has wgmma turned off
        (`DISABLE_MMA_V3=1`), masks no load, and takes the best of up to {len(TILES)} tiles for each shape,
        without
        split-K. {NO_AMPERE_CARD}""",
        [table_of([shape_text("MNK")], "Triton", rows)],
    )


def measure_attention(machine: Machine) -> Section:
    run_sm_80(machine)
    rows: list[tuple[list[object], float, tuple[float, float]]] = []
    for shape in machine.pick(ATTENTION_SHAPES, [(1, 1, 16, 64)]):
        batch, heads, length, size = shape
        for causal in (False, True):
            flops = (2.0 if causal else 4.0) * batch * heads * length**2 * size
            rows.append(
                (
                    [shape_text(shape), "yes" if causal else "no"],
                    flops,
                    race_attention(machine, shape, causal),
                )
            )
    return Section(
        f"""bf16 forward attention, {BY_THE_METHOD}. The rival is PyTorch's FlashAttention-2,
        which uses `mma.sync`
        and `cp.async` on every card. {NO_AMPERE_CARD}""",
        [table_of(["Batch, heads, length, head size", "Causal"], "FlashAttention-2", rows)],
    )
