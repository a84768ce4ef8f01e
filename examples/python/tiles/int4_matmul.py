"""C = A·Wᵀ for a few rows of A, where W holds two int4 in each byte and has a scale for each group along K.

It computes Cᵀ = W·Aᵀ, so that the unpacked weights go straight from registers into the product.
"""

import sys

import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def int4_matmul(
    a: TensorParam,
    w: TensorParam,
    scales: TensorParam,
    c: TensorParam,
    group: Const[int],
    tile_m: Const[int] = 16,
    tile_n: Const[int] = 64,
    stages: Const[int] = 3,
) -> None:
    row, column = ws.block_id(0), ws.block_id(1)
    inputs = [ws.tiles(a, (row, None), (tile_m, group)), ws.tiles(w, (column, None), (tile_n, group // 2))]
    sums = ws.zeros((tile_n, tile_m))
    for step, (a_tile, packed) in ws.pipelined(scales.shape[0], inputs, stages):
        weights = ws.unpack4(ws.load(packed), ws.Format4.int4, a.dtype)
        sums = ws.dot(weights * ws.load(scales, (step, column), (1, tile_n)).T, a_tile.T, sums)
    ws.store(c, (row, column), sums.T)


def check(device: ws.Device) -> None:
    random, (m, n, k, group) = np.random.default_rng(0), (5, 80, 256, 64)
    a, w = random.integers(-4, 5, (m, k)).astype(np.float16), random.integers(-8, 8, (n, k))
    scales = (2.0 ** random.integers(-2, 2, (k // group, n))).astype(np.float16)  # All sums are then exact.
    packed, c = (w[:, ::2] & 15 | w[:, 1::2] << 4).astype(np.uint8), np.empty((m, n), np.float32)
    grid = ws.ceil_div(m, 16), ws.ceil_div(n, 64)
    int4_matmul[grid](a, packed, scales, c, group, threads=128, device=device)
    np.testing.assert_array_equal(c, a @ (w.T * scales.repeat(group, axis=0)))


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
