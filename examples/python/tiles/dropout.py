"""Dropout that stores no mask: the seed gives the same one again, whatever the block size or the chip."""

import sys

import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def dropout(x: TensorParam, y: TensorParam, p: float, seed: int, block: Const[int] = 2048) -> None:
    is_kept = ws.rand(seed, (0, ws.block_id()), (1, block)) >= p
    values = ws.load(x, ws.block_id(), (1, block)).to(ws.f32)
    ws.store(y, ws.block_id(), ws.where(is_kept, values * (1 / (1 - p)), 0))


def philox(counters: np.ndarray, seed: int) -> np.ndarray:
    """The four words of Philox4x32-10 for each counter, side by side."""
    low = 0xFFFFFFFF
    a, b, c, d = np.outer([1, 0, 0, 0], counters).astype(np.uint64)
    for i in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        keys = (seed + i * 0x9E3779B9) & low, ((seed >> 32) + i * 0xBB67AE85) & low
        a, b, c, d = (second >> 32) ^ b ^ keys[0], second & low, (first >> 32) ^ d ^ keys[1], first & low
    return np.stack([a, b, c, d], axis=1).ravel()


def check(device: ws.Device) -> None:
    x, seed = np.random.default_rng(0).standard_normal(3000).astype(np.float16), 2**40 + 7
    y = np.empty_like(x)
    dropout[ws.ceil_div(len(x), 2048)](x, y, 0.75, seed, device=device)

    is_kept = philox(np.arange(len(x) // 4), seed) / 2**32 >= 0.75
    np.testing.assert_array_equal(y, np.where(is_kept, 4 * x, 0))


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
