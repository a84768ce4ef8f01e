"""`ops.pack_weights`, `ops.quantize_weights`, and the operators that take their results, with NumPy."""

import copy
import os

import numpy as np
import pytest
from checkpoints import checkpoint, dequantized
from ml_dtypes import bfloat16

import wavesmith as ws
from wavesmith import ops

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
SIMULATORS = ["sim:sm_90a", "sim:gfx942", "sim:gfx950"]
GPUS = [gpu.name for gpu in ws.Device.list() if gpu.target and gpu.name.startswith(("cuda", "hip"))]
DEVICE = SIMULATORS[0]


def assert_holds(packed, weights, dtype=np.float16):
    x = np.random.default_rng(1).integers(-2, 3, (3, packed.k)).astype(dtype)
    # Every product, and every sum of them, is exact in f32.
    np.testing.assert_array_equal(
        ops.quantized_linear(x, packed, out_dtype="f32"), x.astype(float) @ weights.T
    )


CHECKPOINTS = {
    "awq": ("awq", (24, 256), {"group": 128}),
    "awq in 8 bits": ("awq", (12, 192), {"bits": 8, "group": 96}),
    "gptq with act-order and a short group": ("gptq", (16, 160), {"group": 64, "reorders": True}),
    "gptq by channel in 8 bits": ("gptq", (12, 100), {"bits": 8, "group": 0}),
    "symmetric gptq": ("gptq", (8, 64), {"zeros": False}),
    "gptq v2": ("gptq_v2", (13, 96), {"dtype": np.float32}),
    "compressed-tensors": ("compressed-tensors", (5, 77), {"group": 0, "zeros": False, "dtype": bfloat16}),
    "compressed-tensors with act-order": ("compressed-tensors", (9, 128), {"bits": 8, "reorders": True}),
    "mxfp4": ("mxfp4", (7, 160), {}),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("device", [*SIMULATORS, "emu:gfx950"] if IS_LONG else SIMULATORS[:2])
def test_packed_weights_are_the_checkpoints(name, device):
    format, shape, options = CHECKPOINTS[name]
    tensors, weights = checkpoint(format, shape, **options)
    packed = ops.pack_weights(format, tensors, device=ws.Device.open(device, check=True))
    assert packed.shape == shape
    assert packed.attributes["act_order"] == options.get("reorders", False)
    assert packed.attributes["zero_points"] == options.get("zeros", format != "mxfp4")
    assert_holds(packed, weights, bfloat16 if format == "mxfp4" else np.float16)
    assert not packed.device.report().findings


@pytest.mark.skipif(not GPUS, reason="needs a GPU")
@pytest.mark.parametrize("seed", range(40 if IS_LONG else 10))
def test_random_checkpoints_on_a_gpu(seed):
    random, format = (
        np.random.default_rng(seed),
        ["awq", "gptq", "gptq_v2", "compressed-tensors", "mxfp4"][seed % 5],
    )
    n, k = int(random.integers(1, 200)) * 8, int(random.integers(4, 100)) * 32
    group = 32 if format == "mxfp4" else int(random.choice([0, 32, 64, 96, 128, 256]))
    options = {"bits": int(random.choice([4, 8])), "group": group, "zeros": bool(random.integers(2))}
    tensors, weights = checkpoint(
        format, (2, n, k), **options, reorders=format != "awq" and seed % 2, seed=seed
    )
    packed = ops.pack_weights(format, tensors, device=GPUS[0], group_size=group)
    assert_holds(packed[1], weights[1], bfloat16)
    weight = weights.astype(bfloat16)
    assert ops.pack_weights.verify(format, tensors, device=GPUS[0], group_size=group).wrong == 0
    rounding = {"group_size": group, "zero_points": options["zeros"]} if format != "mxfp4" else {}
    to = "mxfp4" if format == "mxfp4" else f"int{options['bits']}"
    assert ops.quantize_weights.verify(weight, to, device=GPUS[0], **rounding).wrong == 0


@pytest.mark.parametrize("format", ["awq", "gptq", "compressed-tensors", "mxfp4"])
def test_each_expert_is_packed_as_it_would_be_alone(format):
    tensors, _ = checkpoint(format, (3, 8, 64), reorders=format == "gptq")
    packed = ops.pack_weights(format, tensors, DEVICE)
    last = {name: one if name == "weight_shape" else one[2] for name, one in tensors.items()}
    assert (packed.experts, packed.shape, packed[1:].shape, packed[2].experts) == (
        3,
        (3, 8, 64),
        (2, 8, 64),
        None,
    )
    np.testing.assert_array_equal(packed[2].words, ops.pack_weights(format, last, DEVICE).words)


@pytest.mark.parametrize("device", SIMULATORS)
def test_gptq_v1s_zero_points_carry(device):
    tensors = {
        "qweight": np.full((16, 8), 0x33333333, np.int32),
        "qzeros": np.full((1, 1), 0xEEEEEEEF, np.uint32).view(np.int32),
        "scales": np.ones((1, 8), np.float16),
    }
    y = ops.quantized_linear(np.ones((1, 128), np.float16), ops.pack_weights("gptq", tensors, device))
    assert y.tolist() == [[384] * 8]


@pytest.mark.parametrize("device", SIMULATORS)
def test_act_order_is_followed(device):
    tensors = {
        "qweight": np.full((8, 8), 0x11111111, np.int32),
        "qzeros": np.zeros((2, 1), np.int32),
        "scales": np.array([[1] * 8, [4] * 8], np.float16),
        "g_idx": np.arange(64, dtype=np.int32) % 2,
    }
    x = (np.arange(64) < 32).astype(np.float16)
    assert ops.quantized_linear(x, ops.pack_weights("gptq_v2", tensors, device)).tolist() == [80] * 8


@pytest.mark.parametrize("device", SIMULATORS)
def test_mxfp4s_low_nibble_is_the_even_input(device):
    tensors = {"blocks": np.full((1, 1, 1, 16), 0x72, np.uint8), "scales": np.full((1, 1, 1), 127, np.uint8)}
    x = (np.arange(32) % 2 == 0).astype(bfloat16)
    assert ops.quantized_linear(x, ops.pack_weights("mxfp4", tensors, device)).tolist() == [16]


def test_names_may_keep_their_prefix_and_a_bias_is_left_alone():
    tensors, weights = checkpoint("mxfp4", (7, 160))
    named = {f"experts.down_proj_{name}": one for name, one in {**tensors, "bias": np.ones(7)}.items()}
    assert_holds(ops.pack_weights("mxfp4", named, DEVICE), weights, bfloat16)


@pytest.mark.parametrize("format", ["awq", "gptq", "gptq_v2", "compressed-tensors", "mxfp4"])
def test_a_missing_misshapen_or_mistyped_tensor_is_named(format):
    tensors, _ = checkpoint(format, (16, 128), reorders=format != "awq")
    for name, tensor in tensors.items():
        faults = [
            tensor[:-1],
            tensor[..., :-1],
            tensor[None, None, None],
            tensor[..., :0],
            tensor.astype(float),
        ]
        for fault in faults + [None] * (name not in ("g_idx", "weight_g_idx", "weight_zero_point")):
            with pytest.raises(ws.Error, match=f'"{name}"'):
                ops.pack_weights(format, {**tensors, name: fault}, DEVICE)


@pytest.mark.parametrize("format", ["gptq", "compressed-tensors"])
def test_a_short_last_group_is_not_taken_for_an_even_split(format):
    tensors, weights = checkpoint(format, (8, 192), group=128)
    tensors.pop("g_idx", None)
    with pytest.raises(ws.Error, match="fits groups of 96 or 128"):
        ops.pack_weights(format, tensors, DEVICE)
    assert_holds(ops.pack_weights(format, tensors, DEVICE, group_size=np.int64(128)), weights)


def test_the_quantisers_group_size_survives_saving_and_cannot_be_contradicted():
    weight = np.random.default_rng(0).normal(size=(8, 192)).astype(np.float16)
    tensors = ops.quantize_weights(weight, group_size=np.int64(96), device=DEVICE)
    saved = {name: np.asarray(one) for name, one in tensors.items()}
    packed = ops.pack_weights("compressed-tensors", saved, DEVICE)
    found = ops.quantized_linear(np.eye(192, dtype=np.float16)[::24], packed, out_dtype="f32")
    np.testing.assert_array_equal(found, dequantized(tensors, 4, 96).T[::24])
    with pytest.raises(ws.Error, match='`group_size` is 128, and "group_size" holds 96'):
        ops.pack_weights("compressed-tensors", saved, DEVICE, group_size=128)


@pytest.mark.parametrize(("format", "word"), [("gptq", 0x7777), ("gptq_v2", 0x8888)])
def test_the_padding_of_zero_points_does_not_make_them_asymmetric(format, word):
    tensors, weights = checkpoint(format, (12, 64), zeros=False)
    tensors["qzeros"][:, -1] = word
    assert_holds(ops.pack_weights(format, tensors, DEVICE, zero_points=False), weights)
    tensors["qzeros"][0, -1] = word + 0x1000
    assert ops.pack_weights(format, tensors, DEVICE).attributes["zero_points"]


def test_an_epilogues_input_has_the_leading_axes_of_x():
    tensors, weights = checkpoint("gptq", (8, 64))
    packed, x = ops.pack_weights("gptq", tensors, DEVICE), np.ones((2, 3, 64), np.float16)
    residual = np.arange(48, dtype=np.float32).reshape(2, 3, 8)
    expected = x @ weights.T + residual
    ops.quantized_linear(x, packed, epilogue="residual", inputs=[residual], out=residual)
    np.testing.assert_array_equal(residual, expected)
    with pytest.raises(ws.Error, match=r'"input0" must be \(2, 3\)'):
        ops.quantized_linear(x, packed, epilogue="residual", inputs=[residual.reshape(3, 2, 8)])


def test_other_faults_of_a_checkpoint_are_named():
    tensors, _ = checkpoint("gptq", (8, 192), group=96, reorders=True)
    uneven = np.where(np.arange(192) == np.argmax(tensors["g_idx"]), 2, tensors["g_idx"])
    for format, changes, options, message in [
        ("exl2", {}, {}, '"exl2" is not a format'),
        ("gptq", {"gidx": uneven}, {}, '"gidx" is not a tensor of gptq'),
        ("gptq", {"other.scales": uneven}, {}, "one layer at a time"),
        ("gptq", {"g_idx": uneven}, {}, '"g_idx" must put 96 inputs in each'),
        ("gptq", {"g_idx": None}, {}, "fits groups of 96 or 128"),
        ("gptq", {"qweight": tensors["qweight"][:18]}, {}, "neither 4 nor 8 bits"),
        ("gptq", {}, {"bits": 3}, "`bits` must be 4 or 8"),
        ("gptq", {}, {"group_size": 32}, "has 6 groups"),
        ("gptq", {"g_idx": None}, {"group_size": 100}, "multiple of 32"),
        ("gptq", {}, {"act_order": False}, '"g_idx" reorders'),
        ("gptq", {}, {"zero_points": False}, '"qzeros" is not that of symmetric'),
    ]:
        with pytest.raises(ws.Error, match=message):
            ops.pack_weights(format, {**tensors, **changes}, DEVICE, **options)


def test_uneven_groups_spoil_the_tag_where_no_host_has_checked_them():
    tensors, _ = checkpoint("gptq_v2", (8, 64), reorders=True)
    tensors["g_idx"][:40] = 1
    options = {"out_features": 8, "in_features": 64, "group_size": 32, "scale_dtype": "f16"}
    options |= {"format": "gptq_v2", "zero_points": True, "act_order": True}
    with pytest.raises(ws.Error, match='"g_idx" must put 32 inputs in group'):
        ops.pack_weights(**tensors, **options, device=DEVICE)
    assert not ops.pack_weights(**tensors, **options, device="emu:gfx942")[:4].any()


def test_weights_of_another_layout_or_size_are_refused():
    packed = ops.pack_weights("awq", checkpoint("awq", (2, 8, 64))[0], DEVICE)
    x, stale = np.ones((3, 64), np.float16), copy.deepcopy(packed[0])
    stale.words[0] -= 1
    with pytest.raises(ws.Error, match="packed for sm_90a, and gfx942"):
        ops.quantized_linear(x, packed[0], device="sim:gfx942")
    with pytest.raises(ws.Error, match="not packed for this call"):
        ops.quantized_linear(x, stale)
    with pytest.raises(ws.Error, match='"x" must be 64, and it is 32'):
        ops.quantized_linear(x[:, :32], packed[0])
    with pytest.raises(ws.Error, match="holds 2 experts"):
        ops.quantized_linear(x, packed)
    with pytest.raises(TypeError, match="pack_weights` returns, not a ndarray"):
        ops.quantized_linear(x, packed.words[0])
    with pytest.raises(TypeError, match='"group_size" comes from the packed weights'):
        ops.quantized_linear(x, packed[0], group_size=64)
    assert ops.quantized_linear.verify(packed=packed[0], x=x, bias=np.ones(8, np.float16)).wrong == 0


def test_an_epilogue_may_be_a_function_with_inputs():
    tensors, weights = checkpoint("awq", (8, 64))
    x, added = np.ones((3, 64), np.float16), np.arange(24, dtype=np.float32).reshape(3, 8)
    options = {
        "epilogue": lambda values: 2 * values.x + values.inputs[0],
        "inputs": [added],
        "out_dtype": "f32",
    }
    y = ops.quantized_linear(x, ops.pack_weights("awq", tensors, DEVICE), **options)
    np.testing.assert_array_equal(y, 2 * x @ weights.T + added)


def test_a_mixture_takes_packed_experts():
    (first, gate_up), (second, down) = (checkpoint("awq", shape) for shape in [(3, 64, 64), (3, 64, 32)])
    packed = [ops.pack_weights("awq", tensors, DEVICE) for tensors in (first, second)]
    x = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float16)
    routes = np.array([[0, 2], [1, -1], [2, 1], [0, 1]], np.int32), np.full((4, 2), 0.5, np.float32)
    plain = ops.moe(x, gate_up.astype(np.float16), down.astype(np.float16), *routes, device=DEVICE)
    np.testing.assert_allclose(ops.moe(x, *packed, *routes), plain, rtol=2e-3, atol=2e-3)
    with pytest.raises(TypeError, match="both be packed"):
        ops.moe(x, packed[0], down, *routes)
    with pytest.raises(ws.Error, match=r"they are \[3, 64, 32\] and \[3, 64, 64\]"):
        ops.moe(x, *packed[::-1], *routes)
    symmetric = ops.pack_weights("awq", checkpoint("awq", (3, 64, 32), zeros=False)[0], DEVICE)
    with pytest.raises(ws.Error, match="one format"):
        ops.moe(x, packed[0], symmetric, *routes)


@pytest.mark.parametrize(("bits", "group", "zero_points"), [(4, 128, False), (4, 0, True), (8, 64, True)])
def test_the_quantiser_rounds_to_the_nearest_and_its_result_can_be_packed(bits, group, zero_points):
    weight = np.random.default_rng(0).normal(0.5, 1, (11, 192)).astype(np.float32)
    tensors = ops.quantize_weights(
        weight, f"int{bits}", group_size=group, zero_points=zero_points, device=DEVICE
    )
    rounded = dequantized(tensors, bits, group)
    steps = tensors["weight_scale"][:, np.arange(192) // (group or 192)]
    assert (abs(rounded - weight) <= 0.5001 * steps).all()
    assert (steps <= 2.0001 * abs(weight).max(-1, keepdims=True) / (2**bits - 1)).all()
    packed, x = ops.pack_weights("compressed-tensors", tensors, DEVICE), np.eye(192, dtype=np.float16)[::24]
    np.testing.assert_allclose(ops.quantized_linear(x, packed), rounded.T[::24], rtol=2e-3)


def test_mxfp4_weights_are_quantised_again_without_loss():
    weights = checkpoint("mxfp4", (2, 5, 96))[1]
    tensors = ops.quantize_weights(weights.astype(bfloat16), "mxfp4", device=DEVICE)
    np.testing.assert_array_equal(dequantized(tensors), weights)


@pytest.mark.parametrize("weight_format", ["int4", "int8", "mxfp4"])
@pytest.mark.parametrize("device", [DEVICE, "emu:gfx942", *GPUS[:1]])
def test_the_quantiser_takes_extreme_weights(weight_format, device):
    weight = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    weight[0], weight[1], weight[2], weight[3] = (
        0,
        weight[1] * 1e-42,
        np.sign(weight[2]) * 3e38,
        -abs(weight[3]),
    )
    weight[4:7, 5] = np.nan, np.inf, -np.inf
    options = {"group_size": 32, "zero_points": weight_format == "int8", "device": device}
    assert ops.quantize_weights.verify(weight, weight_format, **options).wrong == 0
    tensors = ops.quantize_weights(weight[[0, 4, 5, 6]], weight_format, **options)
    packed = ops.pack_weights("mxfp4" if "blocks" in tensors else "compressed-tensors", tensors, device)
    np.testing.assert_array_equal(
        ops.quantized_linear(np.ones(64, bfloat16), packed).astype(float), [0, *[np.nan] * 3]
    )


def test_the_quantiser_names_a_bad_argument():
    weight = np.ones((8, 48), np.float16)
    for arguments, options, message in [
        ((weight, "nf4"), {}, '"weight_format" must be one of'),
        ((weight, "mxfp4"), {}, "multiple of 32, and it is 48"),
        ((weight, "mxfp4"), {"zero_points": True}, "no zero points"),
        ((weight,), {"group_size": 48}, '"group_size" must be a multiple of 32'),
        ((weight,), {"scale_dtype": "int8"}, "`scale_dtype` must be"),
        ((weight[0],), {}, '"weight" must have 2 or 3 axes'),
    ]:
        with pytest.raises(ws.Error, match=message):
            ops.quantize_weights(*arguments, device=DEVICE, **options)
