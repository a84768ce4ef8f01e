"""`quantize` and `quantize_mx`, against NumPy's and ml_dtypes' arithmetic, and through `gemm`."""

import os

import ml_dtypes
import numpy as np
import pytest

import wavesmith as ws
from wavesmith import ops

BF16 = ml_dtypes.bfloat16
CHIPS = ["sim:sm_90a", "sim:gfx942", "sim:gfx950"]
F32_SCALINGS = ["row", "tensor", "row_block", "block"]
MX_TYPES = {
    "mx_fp8": ml_dtypes.float8_e4m3fn,
    "mx_e2m3": ml_dtypes.float6_e2m3fn,
    "mx_e3m2": ml_dtypes.float6_e3m2fn,
    "mx_e2m1": ml_dtypes.float4_e2m1fn,
}


def normal(*shape, dtype=BF16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def fp8_of(device):
    return ws.Device.open(device).target.native_e4m3


def spread(scales, scaling, shape):
    """A scale for each element."""
    rows, columns = {"row": (1, shape[1]), "tensor": shape, "row_block": (1, 128), "block": (128, 128)}[
        scaling
    ]
    return scales.repeat(rows, 0).repeat(columns, 1)[: shape[0], : shape[1]]


def mx_elements(y, scaling):
    if scaling == "mx_fp8":
        return y.astype(np.float64)
    bits = np.unpackbits(y, axis=-1, bitorder="little").reshape(len(y), -1, 4 if scaling == "mx_e2m1" else 6)
    return np.packbits(bits, axis=-1, bitorder="little")[..., 0].view(MX_TYPES[scaling]).astype(np.float64)


def dequantized(y, scales, scaling):
    if scaling in MX_TYPES:
        return mx_elements(y, scaling) * 2.0 ** (scales.repeat(32, 1) - 127.0)
    return y.astype(np.float64) * spread(scales, scaling, y.shape)


def product(x, w, a_scaling, b_scaling, device, **keywords):
    """x · wᵀ through the quantisers and gemm, and the f64 product of what the quantisers gave."""
    quantize = ops.quantize_mx if a_scaling in MX_TYPES else ops.quantize
    a, a_scales = quantize(x, scaling=a_scaling, device=device, **keywords)
    b, b_scales = quantize(w, scaling=b_scaling, device=device, **keywords)
    scales = {"a_scales": a_scales, "a_scaling": a_scaling, "b_scales": b_scales.T, "b_scaling": b_scaling}
    c = ops.gemm(a, b.T, **scales, out_dtype="f32", device=device)
    return c, dequantized(a, a_scales, a_scaling) @ dequantized(b, b_scales, b_scaling).T


@pytest.mark.parametrize("scaling", F32_SCALINGS)
@pytest.mark.parametrize(("out_dtype", "top"), [("e4m3", 448), ("e5m2", 57344), ("i8", 127)])
def test_codes_have_the_bits_of_a_true_division(scaling, out_dtype, top):
    x = normal(3, 200).astype(np.float32)
    x[0, :3] = 5, 2.5, -0.0  # In i8, half of the largest is a tie.
    y, scales = ops.quantize(x.astype(BF16), scaling=scaling, out_dtype=out_dtype, device="sim:sm_90a")
    assert scales[0, 0] == np.float32(5) / np.float32(top)
    quotients = x / spread(scales, scaling, x.shape)
    assert y.tobytes() == (np.rint(quotients) if out_dtype == "i8" else quotients).astype(y.dtype).tobytes()


@pytest.mark.parametrize("device", ["sim:sm_90a", "emu:gfx950"])
@pytest.mark.parametrize("scaling", MX_TYPES)
def test_mx_rounds_every_tie_to_even_and_saturates(scaling, device):
    top = float(ml_dtypes.finfo(MX_TYPES[scaling]).max)
    binade = 2 ** np.floor(np.log2(top))
    values = (np.arange(32, 64)[None] / 32 * binade / 2.0 ** np.arange(20)[:, None]).ravel()
    values = np.resize(np.concatenate([values, -values]), (42, 31))
    values = np.concatenate([values, np.full((42, 1), binade)], axis=1)
    powers = np.arange(42)[:, None] * 5 - 100
    x = (values * 2.0**powers).astype(np.float32)
    y, scales = ops.quantize_mx(x, scaling=scaling, scale_rounding="down", device=device)
    np.testing.assert_array_equal(scales, powers + 127)
    expected = values.clip(-top, top).astype(MX_TYPES[scaling]).astype(np.float64)
    np.testing.assert_array_equal(mx_elements(y, scaling), expected)


@pytest.mark.parametrize("device", CHIPS)
@pytest.mark.parametrize(
    ("kind", "a_scaling", "b_scaling"),
    [
        ("i8", "row", "row"),
        ("i8", "row_block", "block"),
        ("fp8", "tensor", "row"),
        ("fp8", "row_block", "block"),
    ],
)
def test_gemm_takes_the_results_and_a_row_of_zeros_gives_zeros(device, kind, a_scaling, b_scaling):
    x, w = normal(5, 256), normal(24, 256)
    x[1] = w[2] = 0
    c, exact = product(
        x, w, a_scaling, b_scaling, device, out_dtype=fp8_of(device) if kind == "fp8" else kind
    )
    np.testing.assert_allclose(c, exact, atol=1e-4)
    assert not c[1].any()
    assert not c[:, 2].any()
    unquantized = x.astype(np.float64) @ w.astype(np.float64).T
    assert np.linalg.norm(c - unquantized) < (0.05 if kind == "fp8" else 0.015) * np.linalg.norm(unquantized)


@pytest.mark.parametrize("scaling", MX_TYPES)
def test_gemm_takes_the_mx_formats(scaling):
    x, w = normal(5, 256), normal(24, 256)
    x[1] = 0
    c, exact = product(x, w, scaling, scaling, "sim:gfx950")
    np.testing.assert_allclose(c, exact, atol=1e-4)
    assert not c[1].any()
    unquantized = x.astype(np.float64) @ w.astype(np.float64).T
    assert np.linalg.norm(c - unquantized) < (0.2 if scaling == "mx_e2m1" else 0.09) * np.linalg.norm(
        unquantized
    )


def test_a_scale_that_is_a_power_of_two_is_not_doubled():
    x = np.array([[448], [450], [896]], np.float32).repeat(32, 1)
    assert ops.quantize(x, power_of_two=True, device="sim:sm_90a")[1].ravel().tolist() == [1, 2, 2]
    assert ops.quantize_mx(x, scaling="mx_fp8", device="sim:gfx950")[1].ravel().tolist() == [127, 128, 128]


def test_every_path_takes_240_as_the_top_of_fnuz():
    x = np.full((1, 128), 7, BF16)
    fused = [{"norm_weight": x[0], "epsilon": 0}, {"gated": True, "up": x / x, "alpha": 100}]
    for keywords in [*({"scaling": scaling} for scaling in F32_SCALINGS), *fused]:
        y, scales = ops.quantize(x, out_dtype="e4m3fnuz", device="sim:gfx942", **keywords)
        assert set(y.ravel().tolist()) == {240}, keywords
        assert scales.item() == pytest.approx(7 / 240, rel=1e-6)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_of_the_product(bad):
    x, w = normal(2, 128), normal(16, 128)
    x[0, 37] = bad
    for scaling, keywords in [("row", {"out_dtype": "i8"}), ("row_block", {}), ("mx_e2m1", {})]:
        c, _ = product(x, w, scaling, scaling, "sim:gfx950", **keywords)
        assert np.isnan(c[0]).all()
        assert np.isfinite(c[1]).all()


@pytest.mark.parametrize("columns", [64, 2048])
def test_values_of_any_magnitude_are_normalised_and_scaled(columns):
    powers = 2.0 ** np.array([-135, -120, -60, 0, 70, 125])[:, None]
    x = (normal(6, columns, dtype=np.float64) * powers).astype(np.float32)
    for operator in ops.quantize, ops.quantize_mx:
        for keywords in {}, {"norm_weight": normal(columns), "epsilon": 0}:
            result = operator.verify(x, device="sim:sm_90a", **keywords)
            assert result.wrong == 0, result.first_wrong


@pytest.mark.parametrize(("columns", "scaling"), [(96, "row"), (96, "tensor"), (16385, "row")])
def test_the_sum_may_replace_the_residual(columns, scaling):
    device = ws.Device.open("sim:sm_90a", check=True)
    x, residual, weight = normal(1, columns), normal(1, columns, seed=1), normal(columns)
    total = x + residual
    y, scales = ops.quantize(
        x, scaling=scaling, norm_weight=weight, residual=residual, sum=residual, device=device
    )
    np.testing.assert_array_equal(residual, total)
    wide = total.astype(np.float64)
    exact = wide / np.sqrt(np.mean(wide**2) + 1e-5) * weight.astype(np.float64)
    np.testing.assert_allclose(dequantized(y, scales, scaling), exact, rtol=0.063, atol=scales.item() / 1000)
    assert not device.report().findings


@pytest.mark.parametrize(
    ("out_dtype", "codes"), [("e4m3", [448, -448, 2.5, 448]), ("i8", [127, -128, 2, 127])]
)
def test_a_fixed_scale_saturates(out_dtype, codes):
    x, scale = np.array([1000, -1000, 1.25, np.inf], np.float32), np.array([0.5], np.float32)
    y, scales = ops.quantize(x, scaling="tensor", fixed_scale=scale, out_dtype=out_dtype, device="sim:sm_90a")
    assert (y.tolist(), scales.tolist()) == (codes, [0.5])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
@pytest.mark.parametrize("scaling", F32_SCALINGS)
def test_an_empty_matrix_gets_finite_scales(shape, scaling):
    y, scales = ops.quantize(np.zeros(shape, BF16), scaling=scaling, device="sim:sm_90a")
    assert y.shape == shape
    assert (scales == 2.0**-126).all()


@pytest.mark.parametrize(
    ("operator", "keywords", "message"),
    [
        (ops.quantize, {"device": "sim:gfx942"}, "its own fp8, e4m3fnuz"),
        (ops.quantize, {"activation": "gelu"}, 'need "gated"'),
        (ops.quantize, {"residual": normal(2, 32)}, 'only with "norm_weight"'),
        (ops.quantize, {"fixed_scale": np.ones(1, np.float32)}, '"fixed_scale" needs the "scaling" tensor'),
        (ops.quantize, {"gated": True, "norm_weight": normal(32)}, "not both"),
        (ops.quantize_mx, {"gated": True}, "16 values, which is not whole MX blocks"),
        (ops.quantize_mx, {"out_dtype": "e4m3"}, '"y" must hold u8'),
    ],
)
def test_a_bad_call_is_refused_by_name(operator, keywords, message):
    with pytest.raises(ws.Error, match=message):
        operator(normal(2, 32), **{"device": "sim:sm_90a", **keywords})


@pytest.mark.parametrize("device", ["sim:sm_90a", "emu:gfx950"])
@pytest.mark.parametrize(("to", "dtype"), [(ws.bf16, BF16), (ws.f16, np.float16), (ws.f32, np.float32)])
def test_mxfp4_unpacks_with_its_scale(device, to, dtype):
    device = ws.Device.open(device, check=True)
    b = ws.Builder("unpack", device.target, threads=256)
    codes, out = b.param("codes", ws.pointer_to(ws.u8)), b.param("out", ws.pointer_to(to))
    b.store(out + b.thread_id() * 16, ws.unpack_mxfp4(b.load(codes, 8), b.thread_id(), to))
    packed = np.frombuffer(bytes.fromhex("1032547698badcfe"), np.uint8)
    result = device.allocate(to, 256 * 16)
    device.load(b.finish()).launch(1, device.upload(packed), result)
    exact = mx_elements(packed[None], "mx_e2m1") * np.append(2.0 ** np.arange(-127, 128), np.nan)[:, None]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result.values(), np.float64(exact.astype(dtype)).ravel())
    assert not device.report().findings


def random_call(random, most_rows, most_columns):
    """An operator and its arguments, of which the inputs have any alignment."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    scaling = pick(*F32_SCALINGS * 2, *MX_TYPES)
    step = 32 if scaling in MX_TYPES else pick(1, 2, 8, 128)
    rows = int(most_rows ** random.random())
    width = -(-int(most_columns ** random.random() ** 0.5) // step) * step
    dtype, gap = pick(BF16, BF16, np.float16, np.float32), pick(0, 0, 0, 1, 4, 8)

    def matrix(columns):
        return normal(rows, columns + gap, dtype=dtype, seed=random.integers(1 << 30))[:, gap:]

    gate = {"gated": True, "activation": pick("silu", "gelu", "gelu_tanh", "gpt_oss")}
    norm = {"norm_weight": normal(width, dtype=pick(dtype, np.float32))}
    keywords = pick(
        {"x": matrix(width)},
        {"x": matrix(width), **norm},
        {"x": matrix(width), **norm, "residual": matrix(width), "return_sum": True},
        {"x": matrix(width), **gate, "up": matrix(width)},
        {"x": matrix(2 * width), **gate, "interleaved": pick(False, True)},
    ) | {"scaling": scaling, "configuration": {"share": pick(0, 8, 16, 32, 32, 64)}}
    if scaling in MX_TYPES:
        return ops.quantize_mx, keywords | {"scale_rounding": pick("up", "down")}
    return ops.quantize, keywords | {
        "out_dtype": pick("e4m3", "e5m2", "i8"),
        "power_of_two": pick(False, True),
    }


@pytest.mark.parametrize("device", ["sim:sm_90a", "sim:gfx950"])
def test_random_calls_match_the_reference(device):
    device = ws.Device.open(device, check=True)
    random = np.random.default_rng(device.target.wave_size)
    for _ in range(150 if os.environ.get("WAVESMITH_TEST_LONG") else 6):
        operator, keywords = random_call(random, 12, 10000)
        result = operator.verify(**keywords, device=device)
        assert result.wrong == 0, (result.first_wrong, keywords)
    assert not device.report().findings
