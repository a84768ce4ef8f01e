"""C = A·Wᵀ in Triton, as a peer: persistent through TMA, or with plain pointers for any pitch."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int

    def constants(self) -> dict[str, int]:
        return {"tile_m": self.m, "tile_n": self.n, "tile_k": self.k}

    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


TMA_TILES = [
    Tile(128, 256, 64, 8, 3),
    Tile(128, 256, 64, 8, 4),
    Tile(256, 128, 64, 8, 4),
    Tile(128, 128, 64, 4, 5),
    Tile(128, 128, 128, 8, 3),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 32, 256, 4, 4),
    Tile(16, 64, 256, 4, 5),
    Tile(32, 256, 64, 4, 5),
]
POINTER_TILES = [Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 3), Tile(128, 128, 32, 4, 4)]


@triton.jit
def banded(index: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Goes down bands of 8 rows of tiles, so that those in flight share operands in L2."""
    top = index // (8 * columns) * 8
    height = tl.minimum(rows - top, 8)
    within = index - top * columns
    return top + within % height, within // height


@triton.jit(do_not_specialize=["m", "n", "k"])
def tma_kernel(
    a: tl.tensor, w: tl.tensor, c: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.cdiv(m, tile_m), tl.cdiv(n, tile_n)
    for index in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        row, column = banded(index, rows, columns)
        sums = tl.zeros((tile_m, tile_n), tl.float32)
        for step in range(tl.cdiv(k, tile_k)):
            a_tile = a.load([row * tile_m, step * tile_k])
            sums = tl.dot(a_tile, w.load([column * tile_n, step * tile_k]).T, sums)
        # Storing half at a time leaves shared memory for one more stage.
        left, right = sums.reshape(tile_m, 2, tile_n // 2).permute(0, 2, 1).split()
        c.store([row * tile_m, column * tile_n], left.to(c.dtype))
        c.store([row * tile_m, column * tile_n + tile_n // 2], right.to(c.dtype))


@triton.jit
def pointer_kernel(
    a: tl.tensor, w: tl.tensor, c: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr,
) -> None:  # fmt: skip
    row, column = banded(tl.program_id(0), tl.cdiv(m, tile_m), tl.cdiv(n, tile_n))
    rows = row * tile_m + tl.arange(0, tile_m)[:, None]
    columns = column * tile_n + tl.arange(0, tile_n)[None, :]
    depths = tl.arange(0, tile_k)
    sums = tl.zeros((tile_m, tile_n), tl.float32)
    # Rows past the end wrap round, so that the loop masks K alone.
    a_at, w_at = a + rows % m * k + depths[None, :], w + columns % n * k + depths[:, None]
    for step in range(tl.cdiv(k, tile_k)):
        left = k - step * tile_k
        a_tile = tl.load(a_at, depths[None, :] < left, other=0)
        sums = tl.dot(a_tile, tl.load(w_at, depths[:, None] < left, other=0), sums)
        a_at += tile_k
        w_at += tile_k
    tl.store(c + rows * n + columns, sums.to(c.dtype.element_ty), (rows < m) & (columns < n))


def suits_tma(n: int, k: int) -> bool:
    return n % 8 == 0 and k % 8 == 0


def tiles_for(n: int, k: int) -> list[Tile]:
    return TMA_TILES if suits_tma(n, k) else POINTER_TILES


def multiply(tile: Tile, a: Any, w: Any, c: Any, units: int, compile_only: bool = False) -> None:
    """On dense PyTorch tensors of under 2³¹ elements, and a chip with so many compute units."""
    (m, k), n = a.shape, w.shape[0]
    kernel, blocks = pointer_kernel, triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n)
    if suits_tma(n, k):
        kernel, blocks = tma_kernel, min(blocks, units)
        a = TensorDescriptor.from_tensor(a, [tile.m, tile.k])
        w = TensorDescriptor.from_tensor(w, [tile.n, tile.k])
        c = TensorDescriptor.from_tensor(c, [tile.m, tile.n // 2])
    kernel.run(a, w, c, m, n, k, grid=(blocks,), warmup=compile_only, **tile.constants(), **tile.options())


def compile_together(tiles: Sequence[Tile], a: Any, w: Any, c: Any) -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
        for tile in tiles:
            multiply(tile, a, w, c, 1, compile_only=True)


def compile_afresh(target: str, tile: Tile) -> Any:
    """For aligned bf16, through TMA on sm_90a and pointers on AMD. It needs no GPU."""
    if target == "sm_90a":
        kernel, chip, aligned = tma_kernel, GPUTarget("cuda", 90, 32), 0
        boxes = [(tile.m, tile.k), (tile.n, tile.k), (tile.m, tile.n // 2)]
        types = [f"tensordesc<bf16[{rows}, {columns}]>" for rows, columns in boxes]
    else:
        kernel, chip, aligned = pointer_kernel, GPUTarget("hip", target, 64), 6
        types = ["*bf16"] * 3
    signature = dict(zip(kernel.arg_names, types + ["i32"] * 3 + ["constexpr"] * 3, strict=True))
    promises = {(index,): [["tt.divisibility", 16]] for index in range(aligned)}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        return triton.compile(ASTSource(kernel, signature, tile.constants(), promises), chip, tile.options())
