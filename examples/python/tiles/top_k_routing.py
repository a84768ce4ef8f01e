"""The router of a mixture of experts: each token's k best experts, and the softmax of their logits."""

import sys

import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def top_k_routing(
    logits: TensorParam,
    weights: TensorParam,
    chosen: TensorParam,
    experts: Const[int],
    k: Const[int],
    tokens: Const[int] = 16,
) -> None:
    best, indices = ws.top_k(ws.load(logits, (ws.block_id(), 0), (tokens, experts)), k, axis=1)
    e = ws.fast_exp(best.to(ws.f32) - best.max(axis=1).to(ws.f32))
    ws.store(weights, (ws.block_id(), 0), ws.fast_divide(e, e.sum(axis=1)))
    ws.store(chosen, (ws.block_id(), 0), indices)


def check(device: ws.Device) -> None:
    logits = (
        np.random.default_rng(0).standard_normal((21, 60)).round(1).astype(np.float16) + 0.01
    )  # With ties.
    weights, chosen = np.empty((21, 4), np.float32), np.empty((21, 4), np.int32)
    top_k_routing[ws.ceil_div(len(logits), 16)](logits, weights, chosen, experts=60, k=4, device=device)

    np.testing.assert_array_equal(chosen, np.argsort(-logits, axis=1, kind="stable")[:, :4])
    e = np.exp(np.take_along_axis(logits, chosen, axis=1).astype(np.float64))
    np.testing.assert_allclose(weights, e / e.sum(axis=1, keepdims=True), rtol=1e-5)


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
