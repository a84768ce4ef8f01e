"""C = A·Wᵀ in int8, with a scale for each row of A and of W."""

import sys

import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def int8_matmul(
    a: TensorParam,
    w: TensorParam,
    a_scales: TensorParam,
    w_scales: TensorParam,
    c: TensorParam,
    tile_m: Const[int] = 64,
    tile_n: Const[int] = 64,
    tile_k: Const[int] = 64,
    stages: Const[int] = 3,
) -> None:
    row, column = ws.block_id(0), ws.block_id(1)
    # None marks the axis that the loop goes along.
    inputs = [ws.tiles(a, (row, None), (tile_m, tile_k)), ws.tiles(w, (column, None), (tile_n, tile_k))]
    sums = ws.zeros((tile_m, tile_n), ws.i32)
    for _, (a_tile, w_tile) in ws.pipelined(ws.ceil_div(a.shape[1], tile_k), inputs, stages):
        sums = ws.dot(a_tile, w_tile.T, sums)
    scales = ws.load(a_scales, row, (tile_m, 1)) * ws.load(w_scales, column, (1, tile_n))
    ws.store(c, (row, column), sums.to(ws.f32) * scales)


def check(device: ws.Device) -> None:
    random, (m, n, k) = np.random.default_rng(0), (70, 48, 208)
    a, w = (random.integers(-128, 128, (rows, k), np.int8) for rows in (m, n))
    a_scales, w_scales = (random.uniform(0.5, 2, rows).astype(np.float32) for rows in (m, n))
    c = np.empty((m, n), np.float32)
    int8_matmul[ws.ceil_div(m, 64), ws.ceil_div(n, 64)](a, w, a_scales, w_scales, c, device=device)
    np.testing.assert_allclose(c, a.astype(int) @ w.T * np.outer(a_scales, w_scales), rtol=1e-6)


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
