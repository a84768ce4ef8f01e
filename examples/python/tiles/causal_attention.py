"""Causal flash attention. The tensors are [head, token, dim], and `keys` divides `queries`."""

import math
import sys

import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def causal_attention(
    q: TensorParam,
    k: TensorParam,
    v: TensorParam,
    out: TensorParam,
    scale: float,
    dim: Const[int],
    queries: Const[int] = 64,
    keys: Const[int] = 32,
    stages: Const[int] = 2,
) -> None:
    head, row = ws.block_id(1), ws.grid_size(0) - 1 - ws.block_id(0)  # The longest rows start first.
    q_tile = ws.load(q, (head, row, 0), (queries, dim))
    inputs = [ws.tiles(tensor, (head, None, 0), (keys, dim)) for tensor in (k, v)]
    largest, total = ws.full((queries, 1), -math.inf), ws.zeros((queries, 1))
    sums, scale = ws.zeros((queries, dim)), scale * math.log2(math.e)
    diagonal = row * (queries // keys)
    for step, (k_tile, v_tile) in ws.pipelined(diagonal + queries // keys, inputs, stages):
        scores = ws.dot(q_tile, k_tile.T)
        if step >= diagonal:
            key = ws.iota((1, keys), 1) + (step - diagonal) * keys
            scores = ws.where(key <= ws.iota((queries, 1), 0), scores, -math.inf)
        new_largest = ws.max(largest, scores.max(axis=1) * scale)
        p, shrink = ws.fast_exp2(ws.fma(scores, scale, -new_largest)), ws.fast_exp2(largest - new_largest)
        largest, total = new_largest, total * shrink + p.sum(axis=1)
        sums = ws.dot(p.to(v.dtype), v_tile, sums * shrink)
    ws.store(out, (head, row, 0), ws.fast_divide(sums, total))


def check(device: ws.Device) -> None:
    heads, length, dim = 2, 75, 32
    q, k, v = np.random.default_rng(0).standard_normal((3, heads, length, dim)).astype(np.float16)
    out = np.empty_like(q)
    causal_attention[ws.ceil_div(length, 64), heads](q, k, v, out, dim**-0.5, dim, threads=128, device=device)

    p = np.tril(np.exp(q.astype(float) @ k.swapaxes(1, 2) * dim**-0.5))
    np.testing.assert_allclose(out, p @ v / p.sum(axis=2, keepdims=True), atol=3e-3)


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
