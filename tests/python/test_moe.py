"""`ops.moe`: worked examples, every method on uneven routing, and bad input."""

import numpy as np
import pytest

import wavesmith as ws
from wavesmith import ops

METHODS = [
    ("sim:sm_90a", "method=unsorted"),
    ("sim:gfx950", "method=streamed"),
    ("sim:gfx942", "method=pipelined"),
    ("sim:sm_90a", "method=specialized"),
]


def checked(name):
    return ws.Device.open(name, check=name.startswith(("sim", "emu")))


def layer(experts, hidden, intermediate):
    random = np.random.default_rng(1)
    gate_up = random.normal(0, hidden**-0.5, (experts, 2 * intermediate, hidden))
    down = random.normal(0, intermediate**-0.5, (experts, hidden, intermediate))
    return gate_up.astype(np.float16), down.astype(np.float16)


def batch(tokens, hidden, experts, top_k):
    """Expert 0 has most of the slots and the last has none. Ids repeat within a token, and some are -1."""
    random = np.random.default_rng(2)
    ids = random.integers(-1, experts - 1, (tokens, top_k), np.int32)
    ids[random.random(ids.shape) < 0.5] = 0
    return random.normal(size=(tokens, hidden)).astype(np.float16), ids, random.random(ids.shape, np.float32)


def in_numpy(x, gate_up, down, ids, weights):
    gate, up = np.split(np.einsum("tknd,td->tkn", gate_up[ids], x, dtype=np.float64), 2, -1)
    outputs = np.einsum("tkdn,tkn->tkd", down[ids], gate / (1 + np.exp(-gate)) * up)
    return np.einsum("tkd,tk->td", outputs, weights * (ids >= 0))


def one_channel(gate, up):
    """An expert whose first output is its activation of `gate` and `up` times the first input."""
    gate_up, down = np.zeros((1, 16, 8), np.float16), np.zeros((1, 8, 8), np.float16)
    gate_up[0, 0, 0], gate_up[0, 8, 0], down[0, 0, 0] = gate, up, 1
    return gate_up, down


@pytest.mark.parametrize(("device", "method"), METHODS)
def test_padding_slots_are_not_computed(device, method):
    # For inputs of 3, the gate is 24, where SiLU is the identity, and the output is 6.
    gate_up, down = (np.concatenate([part * np.nan, part]) for part in one_channel(8, 1))
    down[1, :, 0] = 1 / 12
    ids = np.array([[1, -1], [1, -1], [-1, -1]], np.int32)
    weights = np.array([[0.5, 0.5], [0.5, np.nan], [np.inf, 0.5]], np.float32)
    x = np.full((3, 8), 3, np.float16)
    y = ops.moe(x, gate_up, down, ids, weights, device=device, configuration=method)
    assert y.tolist() == [[3] * 8, [3] * 8, [0] * 8]


@pytest.mark.parametrize(("device", "method"), METHODS[::3])
@pytest.mark.parametrize(("activation", "expected"), [("silu", -99.995), ("gpt_oss", -90)])
def test_the_activation_is_clamped(device, method, activation, expected):
    arguments = np.ones((1, 8), np.float16), *one_channel(20, -30), np.zeros((1, 1), np.int32)
    keywords = {"activation": activation, "limit": 10, "device": device, "configuration": method}
    assert ops.moe(*arguments, np.ones((1, 1), np.float32), **keywords)[0, 0] == np.float16(expected)


@pytest.mark.parametrize(
    ("device", "configuration"),
    [
        ("sim:sm_90a", "method=unsorted tile_tokens=16"),
        ("sim:gfx950", "method=streamed tile_tokens=16"),
        ("sim:sm_90a", "method=pipelined tile_tokens=32"),
        ("emu:gfx942", "method=pipelined tile_tokens=32"),
        ("emu:gfx950", "method=pipelined tile_tokens=32"),
        ("sim:sm_90a", "method=specialized tile_tokens=48 stages=2"),
    ],
)
def test_uneven_routing_fills_several_tiles_of_one_expert(device, configuration):
    x, ids, weights = batch(20 if "unsorted" in configuration else 56, 136, 4, 2)
    arguments = x, *layer(4, 136, 24), ids, weights
    device = checked(device)
    y = ops.moe(*arguments, device=device, configuration=configuration)
    np.testing.assert_allclose(y, in_numpy(*arguments), atol=5e-3, rtol=2e-3)
    assert device.report().findings == []


def test_the_sort_is_shared_among_blocks_and_threads_have_several_experts():
    x, ids, weights = batch(150, 8, 1100, 8)
    ids = np.where(ids > 0, ids // 367 * 549, ids)
    ids[30:120] = -1
    arguments = x, *layer(1100, 8, 8), ids, weights
    y = ops.moe(*arguments, device="sim:sm_90a", configuration="method=specialized tile_tokens=64")
    np.testing.assert_allclose(y, in_numpy(*arguments), atol=2e-2, rtol=2e-3)


def test_a_token_has_the_same_bits_wherever_the_sort_puts_it():
    x, ids, weights = batch(40, 64, 3, 2)
    keywords = {"device": "sim:sm_90a", "configuration": "method=specialized tile_tokens=32"}
    y = ops.moe(x, *layer(3, 64, 16), ids, weights, **keywords)
    backwards = ops.moe(x[::-1].copy(), *layer(3, 64, 16), ids[::-1].copy(), weights[::-1].copy(), **keywords)
    assert y.tobytes() == backwards[::-1].tobytes()


def test_leading_axes_and_a_residual_in_place():
    x, ids, weights = batch(6, 16, 3, 2)
    expected = in_numpy(x, *layer(3, 16, 8), ids, weights) + x
    x, ids, weights = (array.reshape(2, 3, -1) for array in (x, ids, weights))
    assert ops.moe(x, *layer(3, 16, 8), ids, weights, residual=x, out=x, device="sim:sm_90a") is x
    np.testing.assert_allclose(x.reshape(6, 16), expected, atol=5e-3)


@pytest.mark.parametrize(("device", "method"), [*METHODS[::3], ("emu:gfx950", "method=unsorted")])
def test_an_id_out_of_range_makes_its_token_nan_and_the_checker_names_it(device, method):
    x, ids, weights = batch(4, 8, 3, 2)
    ids = ids.astype(np.int64)
    ids[0, 0], ids[1, 1], ids[3, 0] = 3, -2, 2**32
    arguments = x, *layer(3, 8, 8), ids, weights
    y = ops.moe(*arguments, device=device, configuration=method)
    assert np.isnan(y).tolist() == [[is_bad] * 8 for is_bad in (True, True, False, True)]
    with pytest.raises(ws.Error, match=r'names expert .*"expert_ids" must be from -1 to 2'):
        ops.moe(*arguments, device=checked(device), configuration=method)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down": np.zeros((3, 16, 16), np.float16)}, 'axis "intermediate" of "down" must be 8'),
        ({"down": None}, '"gate_up" can be given only with "down"'),
        ({"gate_up": None, "down": None}, 'give either "gate_up" and "down"'),
        ({"gate_up": np.zeros((3, 17, 16), np.float16)}, "must be even"),
        ({"expert_weights": np.zeros((2, 3), np.float32)}, 'axis "top_k" of "expert_weights"'),
        ({"quantize_activations": True}, "needs fp8 weights"),
        ({"weight_format": "int4"}, "packed weights, and only those"),
        ({"configuration": "method=specialized", "device": "sim:gfx942"}, "needs wgmma"),
        ({"configuration": "method=specialized stages=99"}, "fit shared memory"),
    ],
)
def test_bad_arguments_are_named(change, message):
    x, ids, weights = batch(2, 16, 3, 2)
    gate_up, down = layer(3, 16, 8)
    good = {"gate_up": gate_up, "down": down, "expert_ids": ids, "expert_weights": weights}
    with pytest.raises(ws.Error, match=message):
        ops.moe(x, **good | {"device": "sim:sm_90a"} | change)


def test_a_bundle_has_a_variant_for_few_tokens_and_for_many():
    sizes = {"tokens": 1, "hidden": 16, "gate_up_rows": 16, "experts": 2, "top_k": 2, "dtype": "f16"}
    device = checked("sim:sm_90a")
    bundle = ws.Bundle(device, ops.moe.bundle("sm_90a", **sizes))
    gate_up, down = layer(2, 16, 8)
    for tokens, method in [(1, "unsorted"), (50, "specialized")]:
        x, ids, weights = batch(tokens, 16, 2, 2)
        arrays = x, ids, weights, np.zeros_like(x), gate_up, down
        tensors = [ws.Tensor.dense(device.upload(array.ravel()), array.shape) for array in arrays]
        assert bundle.variant_for(*tensors).startswith(method)
        bundle.run(*tensors)
        y = tensors[3].buffer.download().reshape(x.shape)
        np.testing.assert_allclose(y, in_numpy(x, gate_up, down, ids, weights), atol=5e-3)
