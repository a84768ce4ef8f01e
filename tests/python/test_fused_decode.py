"""`ops.fused_linear` and `ops.fused_qkv`. tests/operators compares their samples with their references."""

import os
import random

import numpy as np
import pytest

import wavesmith as ws
from wavesmith import ops

rng = np.random.default_rng(0)


def normal(*shape, deviation=1.0):
    return (deviation * rng.standard_normal(shape)).astype(np.float16)


def rms_norm(x, weight):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight


@pytest.fixture(params=["sim:sm_90a", "sim:gfx942"])
def device(request):
    return ws.Device.open(request.param, check=True)


@pytest.mark.parametrize("tokens", [1, 37])
def test_an_mlp_adds_to_the_residual_in_place(device, tokens):
    x, weight = normal(tokens, 64), normal(64)
    gate_up, down = normal(80, 64, deviation=0.1), normal(64, 40, deviation=0.1)
    gate, up = np.split(rms_norm(x, weight) @ gate_up.T, 2, axis=1)
    expected = x + (gate / (1 + np.exp(-gate)) * up) @ down.T

    inner = ops.fused_linear(x, gate_up, norm_weight=weight, gated=True, constant_weights=True, device=device)
    ops.fused_linear(inner, down, residual=x, out=x, constant_weights=True, device=device)
    np.testing.assert_allclose(x, expected, atol=5e-3)


def test_the_norm_takes_f16_whose_product_with_its_weight_would_overflow(device):
    x, weight, matrix = normal(2, 64, deviation=1e4), normal(64, deviation=30), normal(16, 64, deviation=0.01)
    y = ops.fused_linear(x, matrix, norm_weight=weight, device=device)
    np.testing.assert_allclose(y, rms_norm(x, weight) @ matrix.T, atol=2e-2)


def test_packed_weights_take_the_place_of_the_matrix(device):
    x, weight = normal(2, 128), normal(128)
    packed = ops.pack_weights(
        "compressed-tensors",
        ops.quantize_weights(normal(32, 128, deviation=0.1), device=device),
        device=device,
    )
    expected = ops.quantized_linear(rms_norm(x, weight).astype(np.float16), packed)
    np.testing.assert_allclose(ops.fused_linear(x, packed, norm_weight=weight), expected, atol=5e-3)


@pytest.mark.parametrize("normalizes_heads", [False, True])
def test_qkv_does_what_the_separate_operators_do(device, normalizes_heads):
    x, weight, matrix = normal(3, 64), normal(64), normal(8 * 16, 64, deviation=0.1)
    head_weights = {"q_norm_weight": normal(16), "k_norm_weight": normal(16)} if normalizes_heads else {}
    # The second sequence is padding, and the third has just begun a page.
    tables = np.array([[2, 0], [-1, -1], [1, 3]], np.int32), np.array([3, 0, 5], np.int32)
    fused = normal(2, 4, 2, 4, 16)
    separate = fused.copy()

    q, k, v = np.split((rms_norm(x, weight) @ matrix.T).reshape(3, 8, 16), [4, 6], axis=1)
    if normalizes_heads:
        q, k = rms_norm(q, head_weights["q_norm_weight"]), rms_norm(k, head_weights["k_norm_weight"])
    q, k, v = (heads.astype(np.float16) for heads in (q, k, v))
    ops.append_kv(k, v, *separate, *tables, base=100.0, q=q, rotated_q=q, device=device)

    found = ops.fused_qkv(
        x, matrix, *fused, *tables, norm_weight=weight, base=100.0, **head_weights, device=device
    )
    np.testing.assert_allclose(found[0], q, atol=1e-2)
    np.testing.assert_allclose(fused, separate, atol=1e-2)


def test_bad_arguments_are_refused_with_their_cause():
    x, cache = normal(1, 64), normal(2, 1, 2, 4, 16)
    tables = np.zeros((1, 1), np.int32), np.ones(1, np.int32)
    with pytest.raises(ws.Error, match='either "weight", or "packed"'):
        ops.fused_linear(x, device="sim:sm_90a")
    with pytest.raises(ws.Error, match="even number of rows"):
        ops.fused_linear(x, normal(3, 64), gated=True, device="sim:sm_90a")
    with pytest.raises(ws.Error, match="multiple of 8"):
        ops.fused_linear(normal(1, 12), normal(4, 12), device="sim:sm_90a")
    with pytest.raises(ws.Error, match="whole heads of Q"):
        ops.fused_qkv(x, normal(88, 64), *cache, *tables, device="sim:sm_90a")
    with pytest.raises(ws.Error, match="k_pages"):
        ops.fused_qkv(x, normal(96, 64), page_table=tables[0], kv_lengths=tables[1], device="sim:sm_90a")


@pytest.mark.parametrize("seed", range(200 if os.environ.get("WAVESMITH_TEST_LONG") else 3))
def test_random_shapes_and_configurations_match_the_reference(seed):
    choose = random.Random(seed).choice
    device = ws.Device.open(choose(["sim:sm_90a", "sim:gfx950"]), check=True)
    tokens, n, k = choose([1, 2, 3, 9, 20]), 2 * choose(range(1, 40)), 8 * choose(range(1, 300))
    splits = choose([1, 2]) if device.target.name == "sm_90a" else 1
    result = ops.fused_linear.verify(
        normal(tokens, k),
        normal(n, k, deviation=k**-0.5),
        choose([None, normal(n)]),
        norm_weight=choose([None, normal(k), normal(k + 1)[1:]]),
        gated=choose([False, True]),
        constant_weights=choose([False, True]),
        configuration=f"waves_n={choose([1, 3])} waves_k={choose([1, 4])} splits={splits}",
        device=device,
    )
    assert result.wrong == 0, result.first_wrong
