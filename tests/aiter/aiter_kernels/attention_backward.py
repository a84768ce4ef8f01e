"""The main kernel of attention backward on [batch, heads, tokens, 128] in bf16, full or causal.

It adds dQ to a buffer by atomics of 32 or 16 bits, and gives dK and dV for each query head.
"""

import math
import re
from pathlib import Path

import numpy as np

from .launch import Case, Kernel, Launch, Tensor, listed, tiles
from .tensors import BF16, F32, normal, wide

SIZE = 128


def kernels(folder: Path) -> list[Kernel]:
    """Those for a dense batch. gfx942 has three roundings, of which this takes AITER's default."""
    patterns = {"gfx942": "a(16|32)_rtna", "gfx950": "a(16|32)_psskddv"}
    return [
        kernel
        for kernel in listed(folder, "fmha_v3_bwd/fmha_bwd_dqdkdv.csv")
        if re.fullmatch(f"bwd_hd128_bf16(_causal)?_{patterns[kernel.chip]}", kernel.path.stem)
    ]


def launch(kernel: Kernel, batch: int, heads: int, kv_heads: int, length: int) -> Launch:
    """The scale is 1/√128."""
    row = 2 * SIZE
    rows = batch * heads * length
    q, d_o, dk, dv = (Tensor(name, rows * row) for name in ("q", "d_o", "dk", "dv"))
    k, v = (Tensor(name, batch * kv_heads * length * row) for name in "kv")
    dq = Tensor("dq", rows * row * (2 if kernel["atomic32"] else 1))
    # In bytes: the strides of a head, a sequence and a token.
    of_q, of_k = ((length * row, count * length * row, row) for count in (heads, kv_heads))
    arguments = [
        *(dq, dk, dv, q, k, v, d_o, Tensor("lse", 4 * rows), Tensor("deltas", 4 * rows)),
        *(SIZE**-0.5, math.log2(math.e), length, kernel["ts"] * row, *of_q, heads // kv_heads, *of_k, row),
        *(
            length,
            SIZE,
            SIZE,
            heads,
            *of_k,
            *of_q,
            *of_q[:2],
            *of_q,
            4 * length,
            None,
            None,
            None,
            None,
            length,
        ),
    ]
    # A causal block takes a tile of keys from each end.
    blocks = tiles(tiles(length, kernel["ts"]), 2 if kernel["mask"] else 1)
    return Launch(kernel, (blocks, heads, batch), 256, arguments)


def case(kernel: Kernel) -> Case:
    """The 16-bit forms leave dQ in an order of their own, so only their dK and dV are compared."""
    random = np.random.default_rng(0)
    batch, heads, length = 1, 2, 320
    inputs = {
        name: normal(random, BF16, batch, count, length, SIZE)
        for name, count in (("q", heads), ("k", 1), ("v", 1), ("d_o", heads))
    }
    q, k, v, d_o = map(wide, inputs.values())
    scores = SIZE**-0.5 * q @ k.mT
    if kernel["mask"]:
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    lse = np.log(np.exp(scores).sum(-1, keepdims=True))
    weights = np.exp(scores - lse)
    deltas = (d_o * (weights @ v)).sum(-1, keepdims=True)
    of_products = SIZE**-0.5 * weights * (d_o @ v.mT - deltas)
    expected = {"dk": of_products.mT @ q, "dv": weights.mT @ d_o}
    if kernel["atomic32"]:
        expected["dq"] = of_products @ k

    def side_by_side(*outputs: np.ndarray) -> np.ndarray:
        types = (BF16, BF16, F32)
        return np.hstack(
            [wide(raw.view(t)).reshape(-1, SIZE) for raw, t in zip(outputs, types, strict=False)]
        )

    return Case(
        launch(kernel, batch, heads, 1, length),
        inputs=inputs | {"lse": lse.astype(F32), "deltas": deltas.astype(F32)},
        outputs=list(expected),
        result=side_by_side,
        expected=np.concatenate(list(expected.values()), axis=-1),
        tolerance=0.01,
    )
