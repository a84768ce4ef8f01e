"""`quantized_linear`'s three methods, on exact products, so that no slip hides in a tolerance."""

import os

import numpy as np
import pytest
from checkpoints import E2M1, words_of
from ml_dtypes import bfloat16

import wavesmith as ws
from wavesmith import ops

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
GPUS = [gpu.name for gpu in ws.Device.list() if gpu.target and gpu.name.startswith(("cuda", "hip"))]


def open_device(name):
    return ws.Device.open(name) if name in GPUS else ws.Device.open(name, check=True)


def random_layer(random, device, n, k):
    """Packed weights of a random format, and their values. The scales are powers of two."""
    if k % 32 == 0 and random.random() < 0.3:
        codes, exponents = random.integers(0, 16, (n, k)), random.integers(126, 129, (n, k // 32))
        tensors = {
            "blocks": (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8),
            "scales": exponents.astype(np.uint8),
        }
        weights = E2M1[codes] * np.repeat(2.0 ** (exponents - 127), 32, axis=1)
        return ops.pack_weights("mxfp4", tensors, device=device), weights
    bits, size = int(random.choice([4, 4, 8])), int(random.choice([32, 64, 96, 128, 128, 256]))
    groups = np.arange(k) // size
    codes = random.integers(0, 2**bits, (n, k))
    scales = 2.0 ** random.integers(-2, 1, (n, groups[-1] + 1))
    zeros = np.full(scales.shape, 2 ** (bits - 1))
    tensors = {
        "weight_packed": words_of(codes, bits, 1),
        "weight_scale": scales.astype([bfloat16, np.float16, np.float32][random.integers(3)]),
        "weight_shape": (n, k),
    }
    if random.random() < 0.5:
        zeros = random.integers(0, 2**bits, scales.shape)
        tensors["weight_zero_point"] = words_of(zeros, bits, 0)
    if random.random() < 0.2:
        groups = tensors["weight_g_idx"] = random.permutation(groups).astype(np.int32)
    packed = ops.pack_weights("compressed-tensors", tensors, device=device, bits=bits, group_size=size)
    return packed, (codes - zeros[:, groups]) * scales[:, groups]


def random_configuration(random, target, tokens):
    def pick(**choices):
        return " ".join(f"{name}={random.choice(values)}" for name, values in choices.items())

    if random.random() < 0.25:
        return "dequantize=1"
    splits = [one for one in (1, 1, 2, 3, 4) if one <= target.max_cluster]
    if target.has(ws.Feature.wgmma) and random.random() < 0.5:
        return pick(
            tile_m=[8, 24, 64, 128 if tokens > 99 else 16],
            consumers=[1, 2, 3],
            tiles=[1, 2],
            splits=splits,
            stages=[2, 3],
        )
    shape = pick(tokens=[1, 4, 8, 16, 32], tiles=[1, 2], waves_n=[1, 2, 3], waves_k=[1, 2, 4])
    return f"{shape} {pick(splits=splits, depth=[1, 2, 3])}"


@pytest.mark.parametrize("seed", range(150 if IS_LONG else 5))
@pytest.mark.parametrize("name", ["sim:sm_90a", "emu:gfx942", "emu:gfx950", *GPUS])
def test_random_problems_and_configurations_are_exact(name, seed):
    random, device = np.random.default_rng([seed, *name.encode()]), open_device(name)
    most_m, most_n, most_k = (700, 3000, 6000) if name in GPUS else (20, 100, 1100)
    m, n = (
        int(most_m ** random.random()),
        int(random.integers(1, most_n // 16)) * 16 - int(random.choice([0, 0, 2, 5])),
    )
    k = int(random.integers(13, most_k // 32)) * 32 - int(random.choice([0, 0, 0, 8, 3]))
    packed, weights = random_layer(random, device, n, k)
    dtype = [bfloat16, np.float16][random.integers(2)]
    x = random.integers(-2, 3, (m, k + 8)).astype(dtype)[:, random.choice([0, 0, 1]) :][:, :k]
    bias, residual = (
        random.integers(-9, 9, n).astype(dtype),
        random.integers(-9, 9, (m, n)).astype(np.float32),
    )
    expected = x.astype(float) @ weights.T + bias.astype(float)
    options = {"out_dtype": "f32", "constant_weights": bool(random.integers(2))}
    if n % 2 == 0 and random.random() < 0.4:
        options |= {
            "epilogue_function": lambda v: v.x - v.up * 2.0 + ws.cast(v.row + v.column, ws.f32),
            "gated": True,
        }
        expected = (
            expected[:, : n // 2] - 2 * expected[:, n // 2 :] + np.add.outer(np.arange(m), np.arange(n // 2))
        )
    elif random.random() < 0.5:
        options |= {
            "epilogue": "residual",
            "input0": residual if random.random() < 0.7 else np.asfortranarray(residual),
        }
        expected += residual

    results = [ops.quantized_linear(x, packed, bias, **options)]
    while len(results) < 2:
        configuration = random_configuration(random, device.target, m)
        try:
            results.append(ops.quantized_linear(x, packed, bias, configuration=configuration, **options))
        except ws.Error as error:
            if "no configuration" not in str(error) and "gated halves" not in str(error):
                raise
    for result in results:
        np.testing.assert_array_equal(result, expected, f"{m}x{n}x{k} {packed} {configuration}")
    if name not in GPUS:
        assert not device.report().findings


@pytest.mark.parametrize("configuration", ["tokens=4", "tile_m=8", "dequantize=1"])
def test_a_nan_stays_in_its_token_and_a_nan_scale_in_its_column(configuration):
    scales = np.full((20, 5), 127, np.uint8)
    scales[7, 4] = 255
    packed = ops.pack_weights(
        "mxfp4", {"blocks": np.full((20, 80), 0x22, np.uint8), "scales": scales}, device="sim:sm_90a"
    )
    x = np.ones((3, 160), bfloat16)
    x[1, 159] = np.nan
    expected = np.full((3, 20), 160.0)
    expected[1] = expected[:, 7] = np.nan
    np.testing.assert_array_equal(
        ops.quantized_linear(x, packed, configuration=configuration).astype(float), expected
    )


@pytest.mark.parametrize("configuration", ["tokens=4", "tile_m=8", "dequantize=1"])
def test_the_residual_may_be_the_output(configuration):
    random = np.random.default_rng(0)
    packed, weights = random_layer(random, "sim:sm_90a", 40, 256)
    x, y = random.integers(-2, 3, (6, 256)).astype(np.float16), np.ones((6, 40), np.float32)
    ops.quantized_linear(x, packed, epilogue="residual", input0=y, out=y, configuration=configuration)
    np.testing.assert_array_equal(y, x.astype(float) @ weights.T + 1)


@pytest.mark.parametrize("configuration", ["tokens=4", "tile_m=40"])
def test_f16_keeps_weights_whose_scale_it_cannot_hold(configuration):
    tensors = {
        "weight_packed": words_of(np.full((16, 128), 192), 8, 1),
        "weight_scale": np.full((16, 1), 2.0**-28, np.float32),
        "weight_shape": (16, 128),
    }
    packed = ops.pack_weights("compressed-tensors", tensors, device="sim:sm_90a")
    y = ops.quantized_linear(
        np.ones((2, 128), np.float16), packed, out_dtype="f32", configuration=configuration
    )
    assert (y == 2.0**-15).all()


@pytest.mark.parametrize("device", ["sim:sm_90a", "sim:gfx942", "emu:gfx950"])
def test_an_infinity_in_x_stays_an_infinity(device):
    tensors = {
        "weight_packed": words_of(np.full((16, 128), 9), 4, 1),
        "weight_scale": np.ones((16, 1), bfloat16),
        "weight_shape": (16, 128),
    }
    x = np.ones((1, 128), bfloat16)
    x[0, 5] = np.inf
    y = ops.quantized_linear(x, ops.pack_weights("compressed-tensors", tensors, device=device))
    assert (y.astype(float) == np.inf).all()


def test_an_option_that_cannot_be_met_is_named():
    packed, _ = random_layer(np.random.default_rng(0), "sim:gfx950", 16, 128)
    x = np.ones((1, 128), np.float16)
    for configuration, message in [
        ("tile_m=8", "needs wgmma"),
        ("splits=2", "splits=2"),
        ("depth=0", '"depth"'),
    ]:
        with pytest.raises(ws.Error, match=message):
            ops.quantized_linear(x, packed, configuration=configuration)
