"""The kernels of examples/python/tiles in Triton, by the same algorithms. Their tensors are contiguous."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def softmax(x: tensor, y: tensor, columns: constexpr, block: constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * columns + tl.arange(0, block)
    mask = tl.arange(0, block) < columns
    row = tl.load(x + offsets, mask, other=-float("inf"))
    e = tl.exp(row - tl.max(row))
    tl.store(y + offsets, e / tl.sum(e), mask)


@triton.jit
def rms_norm_fp8(
    x: tensor, residual: tensor, weight: tensor, total: tensor, y: tensor, scales: tensor, epsilon: tensor,
    columns: constexpr, largest: constexpr, block: constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, block)
    offsets, mask = tl.program_id(0).to(tl.int64) * columns + column, column < columns
    h = tl.load(x + offsets, mask, 0).to(tl.float32) + tl.load(residual + offsets, mask, 0).to(tl.float32)
    tl.store(total + offsets, h, mask)
    h *= tl.rsqrt(tl.sum(h * h) / columns + epsilon) * tl.load(weight + column, mask, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(h)), 1e-12) / largest
    tl.store(scales + tl.program_id(0), scale)
    tl.store(y + offsets, h * (1 / scale), mask)


@triton.jit
def dropout(x: tensor, y: tensor, n: tensor, p: tensor, seed: tensor, block: constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * block
    offsets = start + tl.arange(0, block)
    # `tl.rand` would use only one of the four words that Philox makes.
    r0, r1, r2, r3 = tl.randint4x(seed, start // 4 + tl.arange(0, block // 4))
    words = tl.interleave(tl.interleave(r0, r2), tl.interleave(r1, r3))
    is_kept = (words >> 8).to(tl.float32) * 2**-24 >= p
    values = tl.load(x + offsets, offsets < n).to(tl.float32)
    tl.store(y + offsets, tl.where(is_kept, values * (1 / (1 - p)), 0), offsets < n)


@triton.jit
def cumulative_sum(x: tensor, y: tensor, columns: tensor, block: constexpr) -> None:
    row, before = tl.program_id(0).to(tl.int64) * columns, 0.0
    for start in range(0, columns, block):
        column = start + tl.arange(0, block)
        part = tl.load(x + row + column, column < columns, other=0)
        tl.store(y + row + column, before + tl.cumsum(part), column < columns)
        before += tl.sum(part)


@triton.jit
def top_k_routing(
    logits: tensor, weights: tensor, chosen: tensor, count: tensor,
    experts: constexpr, k: constexpr, tokens: constexpr,
) -> None:  # fmt: skip
    token, expert = tl.program_id(0) * tokens + tl.arange(0, tokens)[:, None], tl.arange(0, experts)[None, :]
    bits = tl.load(logits + token * experts + expert, token < count).to(tl.uint16, bitcast=True)
    # `tl.topk` gives no indices, so each goes into the low half of a key that sorts as its logit does.
    keys = (bits ^ tl.where(bits >= 0x8000, 0xFFFF, 0x8000)).to(tl.uint32) << 16 | (experts - 1 - expert)
    best = tl.topk(keys, k, dim=1)
    bits = ((best >> 16) ^ tl.where(best >= 0x80000000, 0x8000, 0xFFFF)).to(tl.uint16)
    values = bits.to(logits.dtype.element_ty, bitcast=True).to(tl.float32)
    e = tl.exp(values - tl.max(values, 1, keep_dims=True))
    offsets = token * k + tl.arange(0, k)[None, :]
    tl.store(weights + offsets, e / tl.sum(e, 1, keep_dims=True), token < count)
    tl.store(chosen + offsets, experts - 1 - (best & 0xFFFF), token < count)


@triton.jit
def int8_matmul(
    a: tensor, w: tensor, a_scales: tensor, w_scales: tensor, c: tensor, m: tensor, n: tensor, k: tensor,
    tile_m: constexpr, tile_n: constexpr, tile_k: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)[:, None]
    columns, depths = tl.program_id(1) * tile_n + tl.arange(0, tile_n)[None, :], tl.arange(0, tile_k)
    # Rows past the end wrap round, so that the loop masks K alone.
    a_at, w_at = a + rows % m * k + depths[None, :], w + columns % n * k + depths[:, None]
    sums = tl.zeros((tile_m, tile_n), tl.int32)
    for start in range(0, k, tile_k):
        a_tile = tl.load(a_at + start, depths[None, :] < k - start, other=0)
        w_tile = tl.load(w_at + start, depths[:, None] < k - start, other=0)
        sums = tl.dot(a_tile, w_tile, sums, out_dtype=tl.int32)
    scales = tl.load(a_scales + rows % m) * tl.load(w_scales + columns % n)
    tl.store(c + rows * n + columns, sums.to(tl.float32) * scales, (rows < m) & (columns < n))


@triton.jit
def int4_matmul(
    a: tensor, w: tensor, scales: tensor, c: tensor, m: tensor, n: tensor, k: tensor,
    group: constexpr, tile_m: constexpr, tile_n: constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)[None, :]
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)[:, None]
    a_at = a + rows % m * k + tl.arange(0, group)[:, None]
    w_at = w + columns % n * (k // 2) + tl.arange(0, group // 2)[None, :]
    sums = tl.zeros((tile_n, tile_m), tl.float32)
    for step in range(k // group):
        packed = tl.load(w_at + step * (group // 2)).to(tl.int8, bitcast=True)
        weights = tl.interleave(packed << 4 >> 4, packed >> 4).to(a.dtype.element_ty)
        weights *= tl.load(scales + step * n + columns % n)
        sums = tl.dot(weights, tl.load(a_at + step * group), sums)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def causal_attention(
    q: tensor, k: tensor, v: tensor, out: tensor, length: tensor, scale: tensor,
    dim: constexpr, queries: constexpr, keys: constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1).to(tl.int64) * length * dim + tl.arange(0, dim)[None, :]
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * queries
    query = first + tl.arange(0, queries)[:, None]
    q_tile = tl.load(q + head + query * dim, query < length, other=0)
    largest, total = tl.full((queries, 1), -float("inf"), tl.float32), tl.zeros((queries, 1), tl.float32)
    sums, scale = tl.zeros((queries, dim), tl.float32), scale * 1.4426950408889634
    for is_diagonal in tl.static_range(2):
        for start in range(first * is_diagonal, first + queries * is_diagonal, keys):
            key = start + tl.arange(0, keys)
            at, mask = head + key[:, None] * dim, (key[:, None] < length) | (not is_diagonal)
            scores = tl.dot(q_tile, tl.load(k + at, mask, other=0).T)
            if is_diagonal:
                scores = tl.where(key[None, :] <= query, scores, -float("inf"))
            new_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True) * scale)
            p, shrink = tl.exp2(scores * scale - new_largest), tl.exp2(largest - new_largest)
            largest, total = new_largest, total * shrink + tl.sum(p, 1, keep_dims=True)
            sums = tl.dot(p.to(q_tile.dtype), tl.load(v + at, mask, other=0), sums * shrink)
    tl.store(out + head + query * dim, sums * (1 / total), query < length)


@triton.jit
def gated_delta_rule(
    q: tensor, k: tensor, v: tensor, gates: tensor, betas: tensor, out: tensor, length: tensor,
    key_dim: constexpr, value_dim: constexpr, values: constexpr, chunk: constexpr,
) -> None:  # fmt: skip
    i, j = tl.arange(0, chunk)[:, None], tl.arange(0, chunk)[None, :]
    dtype: constexpr = q.dtype.element_ty
    state = tl.zeros((key_dim, values), tl.float32)
    for start in range(0, length, chunk):
        token, mask = tl.program_id(1).to(tl.int64) * length + start + i, start + i < length
        key_at = token * key_dim + tl.arange(0, key_dim)[None, :]
        value_at = token * value_dim + tl.program_id(0) * values + tl.arange(0, values)[None, :]
        q_tile, k_tile = tl.load(q + key_at, mask, other=0), tl.load(k + key_at, mask, other=0)
        gate, beta = tl.load(gates + token, mask, other=0), tl.load(betas + token, mask, other=0)
        g, g_last = tl.cumsum(gate.reshape(chunk))[:, None], tl.sum(gate)
        decay = tl.where(j <= i, tl.exp(g - g.T), 0)
        a = tl.where(j < i, tl.dot(k_tile, k_tile.T) * decay * beta, 0)
        inverse = tl.where(i == j, 1, tl.where((i ^ j) == 1, -a, 0))
        for level in tl.static_range(1, (chunk - 1).bit_length()):
            corner, known = tl.where((i ^ j) >> level == 1, -a, 0).to(dtype), inverse.to(dtype)
            inverse = tl.dot(tl.dot(known, corner).to(dtype), known, inverse)
        old = state.to(dtype)
        errors = (tl.load(v + value_at, mask, other=0) - tl.dot(k_tile, old) * tl.exp(g)) * beta
        updates = tl.dot(inverse.to(dtype), errors.to(dtype))
        scores = (tl.dot(q_tile, k_tile.T) * decay).to(dtype)
        tl.store(out + value_at, tl.dot(scores, updates.to(dtype), tl.dot(q_tile, old) * tl.exp(g)), mask)
        state = tl.dot(k_tile.T, (updates * tl.exp(g_last - g)).to(dtype), state * tl.exp(g_last))
