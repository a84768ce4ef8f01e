"""The gated delta rule of linear attention, a chunk of tokens at a time.

For each token the state decays, S = exp(gate)·S; learns, S += β·kᵀ(v - k·S); and is read, out = q·S. Within a
chunk, the corrections β(v - k·S) depend on each other through a triangular system, whose inverse is built
from ever larger diagonal blocks. A block of threads keeps some columns of one head's state in its registers.
`chunk` is a power of two.
"""

import sys

import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def gated_delta_rule(
    q: TensorParam,
    k: TensorParam,
    v: TensorParam,
    gates: TensorParam,
    betas: TensorParam,
    out: TensorParam,
    key_dim: Const[int],
    values: Const[int] = 32,
    chunk: Const[int] = 64,
    stages: Const[int] = 2,
) -> None:
    head, part, i, j = ws.block_id(1), ws.block_id(0), ws.iota((chunk, 1), 0), ws.iota((1, chunk), 1)
    inputs = [ws.tiles(tensor, (head, None, 0), (chunk, key_dim)) for tensor in (q, k)]
    state, dtype = ws.zeros((key_dim, values)), q.dtype
    for step, (q_tile, k_tile) in ws.pipelined(ws.ceil_div(q.shape[1], chunk), inputs, stages):
        gate, beta = (ws.load(tensor, (head, step), (1, chunk)).T for tensor in (gates, betas))
        g, g_last = gate.cumsum(axis=0), gate.sum()
        decay = ws.where(j <= i, ws.fast_exp(g - g.T), 0)
        a = ws.where(j < i, ws.dot(k_tile, k_tile.T) * decay * beta, 0)
        # Each level joins the inverses of two neighbouring diagonal blocks of I + a.
        inverse = ws.where(i == j, 1, ws.where((i ^ j) == 1, -a, 0))
        for level in range(1, chunk.bit_length() - 1):
            corner, known = ws.where((i ^ j) >> level == 1, -a, 0).to(dtype), inverse.to(dtype)
            inverse = ws.dot(ws.dot(known, corner).to(dtype), known, inverse)
        old, v_tile = state.to(dtype), ws.load(v, (head, step, part), (chunk, values))
        errors = (v_tile.to(ws.f32) - ws.dot(k_tile, old) * ws.fast_exp(g)) * beta
        updates = ws.dot(inverse.to(dtype), errors.to(dtype))
        scores, earlier = (ws.dot(q_tile, k_tile.T) * decay).to(dtype), ws.dot(q_tile, old) * ws.fast_exp(g)
        ws.store(out, (head, step, part), ws.dot(scores, updates.to(dtype), earlier))
        state = ws.dot(k_tile.T, (updates * ws.fast_exp(g_last - g)).to(dtype), state * ws.fast_exp(g_last))


def check(device: ws.Device) -> None:
    random, (length, dim) = np.random.default_rng(0), (40, 32)
    q, k, v = random.standard_normal((3, 1, length, dim))
    q, k = (x / np.linalg.norm(x, axis=2, keepdims=True) for x in (q, k + 1))  # The keys are alike.
    q, k, v = (x.astype(np.float16) for x in (q, k, v))
    gates, betas = (random.uniform(*bounds, (1, length)).astype(np.float32) for bounds in [(-0.1, 0), (0, 1)])
    out = np.empty_like(v)
    gated_delta_rule[dim // 16, 1](q, k, v, gates, betas, out, dim, 16, chunk=16, threads=128, device=device)

    state = np.zeros((dim, dim))
    for t in range(length):
        state *= np.exp(gates[0, t])
        state += betas[0, t] * np.outer(k[0, t], v[0, t] - k[0, t] @ state)
        np.testing.assert_allclose(out[0, t], q[0, t] @ state, atol=3e-3)


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
