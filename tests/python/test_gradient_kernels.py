"""The gradient operators against their references, over sizes, strides, options and extreme values."""

import os

import numpy as np
import pytest
from checkpoints import checkpoint
from ml_dtypes import bfloat16

import wavesmith as ws
from wavesmith import ops

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
GPUS = [gpu.name for gpu in ws.Device.list() if gpu.target and gpu.name.startswith(("cuda", "hip"))]
DEVICES = ["sim:sm_90a", "sim:gfx950", "emu:gfx942", *GPUS]
DEVICES += ["sim:sm_89", "emu:gfx950", "emu:gfx90a"] * IS_LONG
TYPES = [bfloat16, np.float16, np.float32]
NORMS = ["rms_norm", "layer_norm"]


def open_device(name):
    return ws.Device.open(name) if name in GPUS else ws.Device.open(name, check=True)


def assert_right(operator, device, *args, **keywords):
    result = operator.verify(*args, device=device, **keywords)
    assert result.compared > 0
    assert result.wrong == 0, result.first_wrong
    assert not device.is_simulated or not device.report().findings


def matrix(random, rows, columns, dtype, mean=0.0):
    """A view, whose rows may lie apart and be unaligned."""
    gap = random.choice([0, 0, 8, 3])
    return (random.standard_normal((rows, columns + gap)) + mean).astype(dtype)[:, gap:]


@pytest.mark.parametrize("seed", range(60 if IS_LONG else 3))
@pytest.mark.parametrize("name", DEVICES)
def test_random_norms(name, seed):
    device, random = open_device(name), np.random.default_rng([seed, DEVICES.index(name)])
    kind, dtype = [*NORMS, "softmax"][seed % 3], TYPES[random.integers(3)]
    columns = int(random.choice([1, 8, 24, 8 * random.integers(1, 90), random.integers(1, 700)]))
    if IS_LONG and random.random() < 0.3:
        columns = int(random.choice([4096, 5120, 8192, 9001, 12288, 16384, 20002, 40000]))
    rows = int(random.integers(1, 12 if columns > 700 else 60))
    dy, x = (
        matrix(random, rows, columns, dtype),
        matrix(random, rows, columns, dtype, random.choice([0, 0, 3])),
    )
    optional = {"dsum": matrix(random, rows, columns, dtype)}
    if kind != "softmax":
        optional |= {"residual": matrix(random, rows, columns, dtype), "epsilon": 0.25}
        optional |= {"weight": random.standard_normal(columns).astype(TYPES[random.integers(3)])}
    keywords = {key: value for key, value in optional.items() if random.random() < 0.6}
    if kind != "softmax":
        keywords |= {"return_dweight": random.random() < 0.8, "return_dbias": random.random() < 0.6}
    # Few blocks go round their rings, and few threads leave a row to two kernels.
    choices = {"blocks": int(random.integers(1, 3))}
    if columns <= 700 and random.random() < 0.5:
        choices |= {"threads_per_row": int(random.choice([1, 16, 64, 512])), "vectors": 1}
        choices |= {"stages": int(random.integers(1, 4))}
        if choices["threads_per_row"] * 40 < columns:
            choices["threads_per_row"] = 32
    assert_right(getattr(ops, f"{kind}_backward"), device, dy, x, **keywords, configuration=choices)


@pytest.mark.parametrize(
    "configuration", ["", "threads_per_row=2 vectors=1"], ids=["one pass", "two kernels"]
)
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("name", ["sim:sm_90a", *DEVICES[1:] * IS_LONG, *GPUS * (not IS_LONG)])
def test_rows_of_any_magnitude(name, kind, configuration):
    device, operator = open_device(name), getattr(ops, f"{kind}_backward")
    dy, noise = np.random.default_rng(0).standard_normal((2, 7, 24))
    deviations, means = [1, 1e37, 1e20, 1e-25, 2, 1e28, 1e-3], [0, 0, 0, 0, 1e6, 1e33, 0]
    x = (noise * np.c_[deviations] + np.c_[means]).astype(np.float32)
    dy = dy.astype(np.float32)
    keywords = {"return_dweight": True, "configuration": configuration}
    for epsilon in (0, 1e-5):
        assert_right(operator, device, dy, x, epsilon=epsilon, **keywords)
    constant = np.float32([0, 0.1, 7, 1e10 / 3, 1e30, 3e38, -1e-30])[:, None].repeat(24, 1)
    assert_right(operator, device, dy, constant, **keywords)
    # A row's bits do not depend on the rows beside it, though those take further attempts.
    alone, together = (operator(dy[:rows], x[:rows], device=device, **keywords)[0][0] for rows in (1, 7))
    assert np.array_equal(alone, together)


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 6e4), (bfloat16, 3e38)])
def test_a_sum_that_overflows_keeps_its_gradient(dtype, large):
    dy, x, residual = np.random.default_rng(0).uniform(-1, 1, (3, 2, 16))
    dy, x, residual = ((one * large).astype(dtype) for one in (dy / 1e3, x, residual))
    x[0, 0] = residual[0, 0] = large
    assert_right(ops.layer_norm_backward, open_device("sim:sm_90a"), dy, x, residual=residual)


@pytest.mark.parametrize("kind", NORMS)
def test_a_negative_epsilon_gives_nan_only_where_it_outweighs_the_variance(kind):
    device, (dy, x) = (
        open_device("sim:sm_90a"),
        np.random.default_rng(0).standard_normal((2, 2, 16), np.float32),
    )
    x *= np.float32([[3], [0.1]])
    for operator, tensors in [(getattr(ops, kind), [x]), (getattr(ops, f"{kind}_backward"), [dy, x])]:
        assert_right(operator, device, *tensors, epsilon=-0.5)
        assert np.isnan(operator(*tensors, epsilon=-0.5, device=device)).any(1).tolist() == [False, True]


def test_a_nan_stays_in_its_row():
    dy, x = np.random.default_rng(0).standard_normal((2, 3, 16), np.float32)
    x[1, 5] = np.nan
    dx = ops.layer_norm_backward(dy, x, device="sim:sm_90a")
    assert np.isnan(dx).all(1).tolist() == np.isnan(dx).any(1).tolist() == [False, True, False]


def test_the_sums_of_no_rows_are_zeros():
    none, sums = np.ones((0, 16), np.float16), np.full((3, 16), np.nan, np.float16)
    ops.layer_norm_backward(none, none, dweight=sums[0], dbias=sums[1], device="sim:sm_90a")
    packed = ops.pack_weights("awq", checkpoint("awq", (16, 32))[0], device="sim:sm_90a")
    ops.quantized_linear_backward(none, packed, dbias=sums[2])
    assert not sums.any()


def test_a_gradient_may_replace_its_input():
    dy, x = np.random.default_rng(0).standard_normal((2, 40, 256), np.float32)
    keywords = {"device": open_device("sim:sm_90a"), "configuration": "blocks=1"}
    expected = ops.rms_norm_backward(dy, x, **keywords)
    assert np.array_equal(ops.rms_norm_backward(dy, x, out=dy, **keywords), expected)
    expected = ops.gated_activation_backward(dy[:, :128], x, device=keywords["device"])
    assert np.array_equal(
        ops.gated_activation_backward(dy[:, :128], x, out=x, device=keywords["device"]), expected
    )
    assert not keywords["device"].report().findings


@pytest.mark.parametrize(
    ("configuration", "message"),
    [
        ("threads_per_row=48", "must be a power of two, not 48"),
        ("stages=99", "`stages` must be from 1 to 8, not 99"),
        ("blocks=-1", "`blocks` must be from 1 to 65535, not -1"),
    ],
)
def test_a_bad_configuration_is_refused_by_name(configuration, message):
    x = np.ones((2, 16), np.float32)
    with pytest.raises(ws.Error, match=message):
        ops.rms_norm_backward(x, x, device="sim:sm_90a", configuration=configuration)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "gpt_oss"])
@pytest.mark.parametrize("name", ["sim:sm_90a", *DEVICES[1:] * IS_LONG, *GPUS * (not IS_LONG)])
def test_gates_of_any_magnitude(name, activation):
    magnitudes = [0, 1e-30, 0.5, 1.2785, 5, 7, 9, 13, 20, 60, 90, 200, 1e20, 1e37]
    gate = np.float32([magnitudes, np.negative(magnitudes)])
    up, dy = np.random.default_rng(0).standard_normal((2, *gate.shape), np.float32)
    keywords = {"up": up, "return_dup": True, "activation": activation}
    assert_right(ops.gated_activation_backward, open_device(name), dy, gate, **keywords)


FORMATS = [
    ("awq", {}),
    ("gptq", {"reorders": True}),
    ("gptq_v2", {"bits": 8, "group": 64}),
    ("compressed-tensors", {"zeros": False, "group": 0, "dtype": np.float32}),
    ("compressed-tensors", {"bits": 8, "group": 128, "reorders": True, "dtype": bfloat16}),
    ("mxfp4", {}),
]


@pytest.mark.parametrize("seed", range(24 if IS_LONG else len(FORMATS)))
@pytest.mark.parametrize("name", DEVICES if IS_LONG else ["in turn", *GPUS])
def test_each_packed_format_gives_the_exact_product(name, seed):
    device = open_device(DEVICES[seed % 3] if name == "in turn" else name)
    random, (format, options) = np.random.default_rng(seed), FORMATS[seed % len(FORMATS)]
    m, n, k = (int(random.integers(1, size * (3 if IS_LONG else 1))) for size in (50, 100, 300))
    if format != "compressed-tensors" or random.random() < 0.3:
        n, k = -(-n // 8) * 8, -(-k // 32) * 32
    tensors, weights = checkpoint(format, (n, k), **options, seed=seed)
    sizes = (
        {} if format == "mxfp4" else {"bits": options.get("bits", 4), "group_size": options.get("group", 32)}
    )
    packed = ops.pack_weights(format, tensors, device=device, **sizes)
    dy = matrix(random, m, n, TYPES[random.integers(2)])
    dy[:] = random.integers(-2, 3, dy.shape)
    out = matrix(random, m, k, dy.dtype)
    dx, dbias = ops.quantized_linear_backward(dy, packed, out=out, return_dbias=True)
    assert np.array_equal(dx, (dy.astype(float) @ weights).astype(np.float32).astype(dy.dtype))
    assert np.array_equal(dbias, dy.astype(float).sum(0))
    assert not device.is_simulated or not device.report().findings


def test_a_gradient_of_another_width_is_refused():
    packed = ops.pack_weights("awq", checkpoint("awq", (16, 32))[0], device="sim:sm_90a")
    with pytest.raises(ws.Error, match='the last axis of "dy" must be 16, and it is 15'):
        ops.quantized_linear_backward(np.ones((2, 15), np.float16), packed)
