"""Triton's kernels give NumPy's answers on the emulator, with no finding; and their mutants are reported."""

import itertools
import math

import numpy as np
import pytest
import triton_kernels as kernels
from code_objects import CHIPS, FINDINGS, IS_LONG_RUN


@pytest.fixture(params=CHIPS)
def chip(request):
    return request.param


def small_float_values(exponent_bits, mantissa_bits, bias):
    """By code, as if none were special."""
    codes = np.arange(2 << (exponent_bits + mantissa_bits))
    exponent = codes >> mantissa_bits & (1 << exponent_bits) - 1
    significand = (exponent > 0) + codes % (1 << mantissa_bits) / (1 << mantissa_bits)
    return np.where(codes >= len(codes) // 2, -1, 1) * significand * 2.0 ** (np.maximum(exponent, 1) - bias)


SMALL_FLOATS = {
    "fp8e4nv": small_float_values(4, 3, 7),
    "fp8e5": small_float_values(5, 2, 15),
    "fp8e4b8": small_float_values(4, 3, 8),
    "fp8e5b16": small_float_values(5, 2, 16),
    "e2m1": small_float_values(2, 1, 1),
}
NATIVE_FP8 = {
    "gfx942": {"e4m3": "fp8e4b8", "e5m2": "fp8e5b16"},
    "gfx950": {"e4m3": "fp8e4nv", "e5m2": "fp8e5"},
    "gfx90a": {"e4m3": "fp8e4nv", "e5m2": "fp8e5"},
}


def encoded(values, element):
    """The format must hold the values exactly."""
    if element == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    if element in SMALL_FLOATS:
        return np.argmax(values[..., None] == SMALL_FLOATS[element], -1).astype(np.uint8)
    return values.astype({"fp16": np.float16, "fp32": np.float32, "fp64": np.float64, "i8": np.int8}[element])


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float64)


def matmul(chip, element, layout, mfma, tile=64, step=64, whole=False, **options):
    element = NATIVE_FP8[chip].get(element, element)
    m, n, k = (2 * tile, 2 * tile, 5 * step) if whole else (tile + 9, tile + 16, 3 * step + 16)
    a, b = integers(1, m, k), integers(2, k, n)
    sums = {"i8": ("i32", np.int32), "fp64": ("fp64", np.float64)}.get(element, ("fp32", np.float32))
    stored = encoded(b.T if layout == "nt" else b, element)
    arguments = [
        (element, encoded(a, element)),
        (element, stored),
        (sums[0], np.zeros((m, n), sums[1])),
        m,
        n,
        k,
    ]
    constants = {"b_is_k_major": layout == "nt", "whole": whole, "tile": tile, "step": step}
    launch = kernels.compiled(
        kernels.matmul, chip, "2,2", arguments, constants, matrix_instr_nonkdim=mfma, **options
    )
    return launch, a @ b


def softmax(chip):
    x = np.random.default_rng(3).normal(0, 4, (3, 1000)).astype(np.float32)
    arguments = [("fp32", x), ("fp32", np.zeros_like(x)), 1000]
    powers = np.exp(x.astype(np.float64))
    launch = kernels.compiled(kernels.softmax, chip, "3", arguments, {"width": 1024})
    return launch, powers / powers.sum(1, keepdims=True)


def attention(chip, mfma=0):
    q, k, v = np.random.default_rng(4).normal(size=(3, 2, 128, 64)).astype(np.float16)
    arguments = [("fp16", q), ("fp16", k), ("fp16", v), ("fp32", np.zeros(q.shape, np.float32)), 128, 0.125]
    weights = np.tril(np.exp(q.astype(np.float64) @ k.transpose(0, 2, 1) / 8))
    constants = {"size": 64, "tile": 64}
    launch = kernels.compiled(kernels.attention, chip, "2,2", arguments, constants, matrix_instr_nonkdim=mfma)
    return launch, weights / weights.sum(2, keepdims=True) @ v


def last_block_sums(chip):
    x = integers(5, 4, 256).astype(np.float32)
    arguments = [("fp32", x), ("fp32", 0 * x), ("i32", np.zeros(1, np.int32)), ("fp32", 0 * x[0])]
    return kernels.compiled(kernels.last_block_sums, chip, "4", arguments, {}), 2 * x.sum(0)


MATMULS = [("fp16", "nt", 16), ("bf16", "nn", 16), ("bf16", "nt", 32), ("fp16", "nn", 32), ("e4m3", "nn", 16)]
if IS_LONG_RUN:
    ELEMENTS = ["fp16", "bf16", "e4m3", "e5m2", "i8", "fp32"]
    MATMULS = [
        (element, layout, mfma) for element in ELEMENTS for layout in ("nt", "nn") for mfma in (16, 32)
    ]


@pytest.mark.parametrize(("element", "layout", "mfma"), MATMULS)
def test_matmul(chip, element, layout, mfma):
    launch, expected = matmul(chip, element, layout, mfma)
    assert any(text.startswith("v_mfma") and f"_{mfma}x{mfma}x" in text for _, text in launch.instructions())
    np.testing.assert_array_equal(launch.run()[2], expected)


def test_matmul_of_doubles():
    launch, expected = matmul("gfx950", "fp64", "nn", 16, step=16)
    np.testing.assert_array_equal(launch.run()[2], expected)


def test_matmul_with_copies_straight_to_lds(chip, monkeypatch):
    if chip == "gfx90a":
        pytest.skip("Triton has no such copies for CDNA2")
    monkeypatch.setenv("TRITON_HIP_USE_ASYNC_COPY", "1")
    # With masks, Triton branches round copies that its waits still count, which is a real race.
    element = "fp32" if chip == "gfx942" else "fp16"
    launch, expected = matmul(chip, element, "nn", 16, step=32, whole=True, num_stages=3)
    assert any(text.endswith(" lds") or "_lds_" in text for _, text in launch.instructions())
    np.testing.assert_array_equal(launch.run()[2], expected)


@pytest.mark.skipif(not IS_LONG_RUN, reason="slow to compile")
@pytest.mark.parametrize("mfma", [16, 32])
def test_matmul_of_eight_waves(chip, mfma):
    launch, expected = matmul(chip, "bf16", "nt", mfma, tile=256, num_warps=8)
    np.testing.assert_array_equal(launch.run()[2], expected)


SCALED = [("e4m3", "e2m1", 16)]
if IS_LONG_RUN:
    SCALED += [("e2m1", "e2m1", 32), ("e2m1", "e2m1", 16), ("e4m3", "e5m2", 32), ("e5m2", "e4m3", 16)]


@pytest.mark.parametrize(("a_format", "b_format", "mfma"), SCALED)
def test_block_scaled_product(a_format, b_format, mfma):
    arguments, factors = [], []
    for seed, name in enumerate([a_format, b_format]):
        values = integers(seed, 64, 256)
        scales = np.random.default_rng(seed).integers(125, 130, (64, 8), np.uint8)
        codes = encoded(values, NATIVE_FP8["gfx950"].get(name, name))
        arguments += [
            ("u8", codes[:, ::2] | codes[:, 1::2] << 4 if name == "e2m1" else codes),
            ("u8", scales),
        ]
        factors.append(values * np.repeat(2.0 ** (scales - 127.0), 32, 1))
    arguments += [("fp32", np.zeros((64, 64), np.float32)), 256]
    constants = {"a_format": a_format, "b_format": b_format}
    launch = kernels.compiled(
        kernels.scaled_matmul, "gfx950", "1", arguments, constants, matrix_instr_nonkdim=mfma
    )
    assert any("v_mfma_scale" in text for _, text in launch.instructions())
    np.testing.assert_array_equal(launch.run()[4], factors[0] @ factors[1].T)


def test_block_scaled_weights(chip):
    """gfx942 has no scaled MFMA, and this is a pair of formats that Triton can expand for it."""
    left, right = integers(0, 64, 256), integers(1, 64, 256)
    scales = np.random.default_rng(1).integers(125, 130, (64, 8), np.uint8)
    codes = encoded(right, "e2m1")
    arguments = [("bf16", encoded(left, "bf16")), ("u8", codes[:, ::2] | codes[:, 1::2] << 4), ("u8", scales)]
    arguments += [("fp32", np.zeros((64, 64), np.float32)), 256]
    launch = kernels.compiled(kernels.weights_matmul, chip, "1", arguments, {})
    np.testing.assert_array_equal(
        launch.run()[3], left @ (right * np.repeat(2.0 ** (scales - 127.0), 32, 1)).T
    )


def test_softmax(chip):
    launch, expected = softmax(chip)
    np.testing.assert_allclose(launch.run()[1], expected, rtol=1e-5)


@pytest.mark.parametrize("mfma", [0, 16, 32] if IS_LONG_RUN else [0])
def test_attention(chip, mfma):
    launch, expected = attention(chip, mfma)
    np.testing.assert_allclose(launch.run()[3], expected, atol=2e-3)


def test_reductions_scans_and_library_functions(chip):
    x = np.random.default_rng(6).permuted(np.tile(np.arange(-256, 256, dtype=np.float32) / 8, (3, 1)), axis=1)
    outputs = [("fp32", 0 * x)] * 3 + [("i32", np.zeros(3, np.int32)), ("fp32", 0 * x[0])]
    launch = kernels.compiled(kernels.row_statistics, chip, "3", [("fp32", x), *outputs], {"width": 512})
    _, normed, running, ordered, best, totals, *_ = launch.run()
    expected = np.vectorize(math.erf)((x - x[0].mean()) / x[0].std()) + np.sin(x) + np.log(abs(x) + 1)
    np.testing.assert_allclose(normed, expected, atol=2e-6)
    for found, wanted in [
        (running, x.cumsum(1)),
        (ordered, np.sort(x)),
        (best, x.argmax(1)),
        (totals, x.sum(0)),
    ]:
        np.testing.assert_array_equal(found, wanted)


def test_sines_of_huge_doubles():
    # Fusing would spoil the library's arithmetic on pairs of doubles.
    x = np.geomspace(1e-3, 1e308, 256)
    launch = kernels.compiled(kernels.sine, "gfx942", "1", [("fp64", x)], {}, enable_fp_fusion=False)
    np.testing.assert_allclose(launch.run()[0], np.sin(x), rtol=1e-15)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
@pytest.mark.parametrize("wide", ["fp32", "fp16", "bf16"] if IS_LONG_RUN else ["fp32"])
def test_conversions_to_and_from_fp8(chip, name, wide):
    element = NATIVE_FP8[chip][name]
    table = SMALL_FLOATS[element][: {"fp8e4nv": 127, "fp8e5": 124}.get(element, 128)]
    # Every code, the ties between them, and overflows, which saturate.
    x = np.resize(np.concatenate([table, (table[1:] + table[:-1]) / 2, [table[-1] * 1.125]]), 1024)
    x[512:] *= -1
    distances = abs(abs(x)[:, None] - table) * (1 + 1e-9 * (np.arange(len(table)) % 2))
    expected = np.copysign(table[distances.argmin(1)], x)
    arguments = [(wide, encoded(x, wide)), (element, np.zeros(1024, np.uint8)), (wide, encoded(0 * x, wide))]
    _, codes, widened, *_ = kernels.compiled(kernels.convert, chip, "1", arguments, {}).run()
    np.testing.assert_array_equal(SMALL_FLOATS[element][codes], expected)
    np.testing.assert_array_equal(widened, encoded(SMALL_FLOATS[element][codes], wide))


def test_release_and_acquire(chip):
    launch, expected = last_block_sums(chip)
    np.testing.assert_array_equal(launch.run()[3], expected)
    for name in ["buffer_wbinvl1_vol"] if chip == "gfx90a" else ["buffer_wbl2", "buffer_inv"]:
        [offset] = [offset for offset, text in launch.instructions() if text.startswith(name)]
        outcome = launch.without(offset, offset + 4).attempt("--check")
        assert (outcome.status, outcome.kinds) == (1, {"race"})
        assert name in outcome.message


SUBJECTS = {"matmul": lambda chip: matmul(chip, "bf16", "nn", 16), "softmax": softmax, "attention": attention}


# The matmul has no `s_nop` that could be shorter.
MUTATIONS = [pair for pair in itertools.product(SUBJECTS, FINDINGS) if pair != ("matmul", "s_nop")]


@pytest.mark.parametrize(("subject", "mnemonic"), MUTATIONS)
def test_a_replaced_instruction_is_reported(chip, subject, mnemonic):
    launch, _ = SUBJECTS[subject](chip)
    assert launch.unreported_mutants(mnemonic) == []
