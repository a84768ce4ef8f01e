"""The softmax of each row. A block holds one row in its registers."""

import math
import sys

import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def softmax(x: TensorParam, y: TensorParam, columns: Const[int]) -> None:
    row = ws.load(x, (ws.block_id(), 0), (1, columns), fill=-math.inf)
    e = ws.exp(row - row.max(axis=1))
    ws.store(y, (ws.block_id(), 0), e / e.sum(axis=1))


def check(device: ws.Device) -> None:
    logits = 10 * np.random.default_rng(0).standard_normal((3, 781), np.float32)
    probabilities = np.empty_like(logits)
    softmax[len(logits)](logits, probabilities, columns=781, device=device)

    e = np.exp(logits.astype(np.float64))
    np.testing.assert_allclose(probabilities, e / e.sum(axis=1, keepdims=True), rtol=2e-5)


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
