"""The running sum along rows of any length. A block goes along one row, a tile at a time."""

import sys

import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def cumulative_sum(x: TensorParam, y: TensorParam, block: Const[int] = 1024) -> None:
    before: ws.Tile | float = 0.0
    for step in range(ws.ceil_div(x.shape[1], block)):
        sums = before + ws.load(x, (ws.block_id(), step), (1, block)).cumsum(axis=1)
        ws.store(y, (ws.block_id(), step), sums)
        before = sums[:, -1]


def check(device: ws.Device) -> None:
    x = np.random.default_rng(0).integers(-9, 10, (2, 2500)).astype(np.float32)  # These add up exactly.
    y = np.empty_like(x)
    cumulative_sum[len(x)](x, y, device=device)
    np.testing.assert_array_equal(y, x.cumsum(axis=1))


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
