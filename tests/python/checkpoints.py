"""Checkpoints of each format with known weights, made in NumPy."""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDERS = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}


def words_of(codes, bits, axis, order=None):
    codes, per_word = np.moveaxis(codes, axis, -1).astype(np.uint32), 32 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % per_word)])
    fields = codes.reshape(*codes.shape[:-1], -1, per_word)[..., order or slice(None)]
    words = (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return np.ascontiguousarray(np.moveaxis(words, -1, axis)).view(np.int32)


def codes_of(words, bits, axis, count):
    fields = np.moveaxis(words, axis, -1).view(np.uint32)[..., None] >> np.arange(0, 32, bits) & 2**bits - 1
    return np.moveaxis(fields.reshape(*fields.shape[:-2], -1)[..., :count], -1, axis)


def checkpoint(format, shape, bits=4, group=32, zeros=True, reorders=False, dtype=np.float16, seed=0):
    """The tensors, and their weights. The scales are powers of two, so that bf16 holds each weight."""
    random, (*outer, k) = np.random.default_rng(seed), shape
    if format == "mxfp4":
        tensors = {
            "blocks": random.integers(0, 256, (*outer, k // 32, 16), np.uint8),
            "scales": random.integers(120, 128, (*outer, k // 32), np.uint8),
        }
        return tensors, dequantized(tensors)
    group_of = np.broadcast_to(np.arange(k, dtype=np.int32) // (group or k), (*outer[:-1], k))
    group_of = random.permuted(group_of, axis=-1) if reorders else group_of.copy()
    codes = random.integers(0, 2**bits, shape)
    scales = (2.0 ** random.integers(-bits - 4, -bits, (*outer, group_of.max() + 1))).astype(dtype)
    points = random.integers(0, 2**bits, scales.shape) if zeros else np.full(scales.shape, 2 ** (bits - 1))
    spread = [np.take_along_axis(one.astype(float), group_of[..., None, :], -1) for one in (points, scales)]
    weights = (codes - spread[0]) * spread[1]
    if format == "compressed-tensors":
        tensors = {"weight_packed": words_of(codes, bits, -1), "weight_scale": scales}
        tensors |= {"weight_zero_point": words_of(points, bits, -2)} if zeros else {}
        tensors |= {"weight_g_idx": group_of} if reorders else {}
        return {**tensors, "weight_shape": np.array(shape[-2:])}, weights
    codes, points, scales = (np.ascontiguousarray(one.swapaxes(-1, -2)) for one in (codes, points, scales))
    if format == "awq":
        qweight, qzeros = (words_of(one, bits, -1, AWQ_ORDERS[bits]) for one in (codes, points))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, weights
    qzeros = words_of(points, bits, -1)
    if format == "gptq":
        qzeros = qzeros - words_of(np.ones(32 // bits), bits, 0)
    return {
        "qweight": words_of(codes, bits, -2),
        "qzeros": qzeros,
        "scales": scales,
        "g_idx": group_of,
    }, weights


def dequantized(tensors, bits=4, group=32):
    """Of what `ops.quantize_weights` returns."""
    if "blocks" in tensors:
        blocks, exponents = tensors["blocks"], tensors["scales"].astype(float)[..., None, None]
        values = E2M1[np.stack([blocks & 15, blocks >> 4], -1)] * 2 ** (exponents - 127)
        return values.reshape(*blocks.shape[:-2], -1)
    n, k = tensors["weight_shape"][-2:]
    group_of, points = np.arange(k) // (group or k), 2 ** (bits - 1)
    if "weight_zero_point" in tensors:
        points = codes_of(tensors["weight_zero_point"], bits, -2, n)[..., group_of]
    codes = codes_of(tensors["weight_packed"], bits, -1, k)
    return (codes - points) * tensors["weight_scale"].astype(float)[..., group_of]
