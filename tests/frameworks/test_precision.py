"""Neither precision nor range is dropped on the way to a kernel, unless the caller asks for it."""

import warnings
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import wavesmith as ws
from wavesmith._frameworks import framework_of

FP8_TYPES = {
    "float8_e4m3fn": ws.e4m3,
    "float8_e5m2": ws.e5m2,
    "float8_e4m3fnuz": ws.e4m3fnuz,
    "float8_e5m2fnuz": ws.e5m2fnuz,
}
NARROW_TYPES = {"bfloat16": ws.bf16, **FP8_TYPES}


@pytest.fixture
def device():
    return ws.Device.open("sim:sm_90a")


def assert_same(actual, expected, dtype):
    assert actual.dtype == dtype
    assert actual.tolist() == expected


@pytest.mark.parametrize(("dtype", "large"), [(torch.float32, 2**23), (torch.float64, 2**52)])
def test_wide_operands_keep_every_bit(dtype, large, place):
    a = torch.tensor([[1001, -1000], [large + 1, -large]], dtype=dtype)
    assert_same(ws.gemm(a, torch.ones(2, 1, dtype=dtype)), [[1], [1]], dtype)


@pytest.mark.parametrize("name", ["sim:gfx942", "emu:gfx950", "sim:sm_90a"])
def test_f64_keeps_its_range(name):
    a, b = np.array([[2.0**900, 1001, -1000]]), np.array([[2.0**-900], [1], [1]])
    assert_same(ws.gemm(a, b, device=name), [[2]], np.float64)


def test_the_widest_array_sets_the_precision(place):
    one, fine = torch.ones(1, 1), torch.full((1, 1), 1 + 2**-40, dtype=torch.float64)
    for result in [ws.gemm(one, fine), ws.gemm(fine, one)]:
        assert_same(result, [[1 + 2**-40]], torch.float64)
    for x in [one, one.half()]:
        for bias in [fine, fine[0]]:
            assert_same(ws.gemm(x, x, bias), [[2 + 2**-40]], torch.float64)
    a = torch.tensor([[2.0**100, 2.0**60]])
    assert ws.gemm(a, torch.full((2, 1), 2.0**100), out=fine).item() == 2.0**200 + 2.0**160


@pytest.mark.parametrize("dtype", ["bf16", "bfloat16", ws.bf16, torch.bfloat16, ml_dtypes.bfloat16], ids=str)
@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_dtype_rounds_the_operands_and_neither_the_bias_nor_the_sums(dtype, wide, place):
    a = torch.tensor([[1 + 2**-8, 1 + 3 * 2**-8]], dtype=wide)  # Both are ties.
    result = ws.gemm(a, torch.eye(2, dtype=wide), torch.full((2,), 2**-20), dtype=dtype)
    assert_same(result, [[1 + 2**-20, 1 + 2**-6 + 2**-20]], wide)


def test_dtype_may_widen_and_may_reconcile_two_types(place):
    a, b = torch.full((1, 1), 2047.0).half(), torch.full((1, 1), 255.0).bfloat16()
    assert_same(ws.gemm(a, a, dtype=np.float32), [[2047**2]], torch.float32)
    assert_same(ws.gemm(a, b, dtype=np.dtype("f2")), [[2047 * 255]], torch.float32)


@pytest.mark.parametrize(("dtype", "value"), [("bf16", 1e39), ("f16", -65520), ("f32", 1e39), ("e4m3", 465)])
def test_rounding_refuses_to_overflow(dtype, value, place):
    one = torch.ones(1, 1, dtype=torch.float64)
    with pytest.raises(ws.Error, match=f"b holds .*, which overflows {dtype}"):
        ws.gemm(one, one * value, dtype=dtype)


def test_rounding_keeps_infinity(place):
    assert ws.gemm(torch.ones(1, 1), torch.full((1, 1), torch.inf), dtype="bf16") == torch.inf


def test_a_framework_finds_the_values_that_decide_an_overflow():
    values = [1.0, -3e38, np.nan, -np.inf]
    for array in [torch.tensor(values, dtype=torch.float64), np.array(values)]:
        framework = framework_of(type(array))
        assert framework.extremes(array) == [3e38, np.inf]
        assert framework.extremes(framework.converted(array[:1], "float16")) == [1]


@pytest.mark.parametrize(
    "dtype", ["tf32", "i32", np.int8, torch.complex64, ml_dtypes.float8_e4m3, 16, ""], ids=str
)
def test_a_dtype_that_no_kernel_has_is_refused(dtype):
    with pytest.raises(ws.Error, match="dtype"):
        ws.gemm(np.ones((1, 1)), np.ones((1, 1)), dtype=dtype)


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int32, np.int64, np.uint64, ">i4"])
def test_integers_are_multiplied_exactly_in_f64(dtype):
    a = np.array([[257, 32767]], dtype)
    assert_same(ws.gemm(a, a.T, a[0, :1]), [[257**2 + 32767**2 + 257]], np.float64)
    assert_same(ws.gemm(a, np.full(2, 0.5, np.float32)), [16512], np.float64)


def test_a_library_without_f64_is_not_given_a_rounded_product():
    class Array:
        """As JAX's by default."""

        device = "cpu"
        values = np.array([[4097]], np.int32)
        __dlpack__, __dlpack_device__ = values.__dlpack__, values.__dlpack_device__

        def __array_namespace__(self):
            return SimpleNamespace(empty=np.empty, float64=np.float32)

    with pytest.raises(ws.Error, match="the result must hold f64"):
        ws.gemm(Array(), Array())


def test_booleans_count_as_zeros_and_ones():
    assert_same(ws.gemm(np.ones(300, bool), np.arange(300) > 0), 299, np.float64)


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_integers_are_refused_where_f64_would_be_inexact(make):
    for a, b, bias in [
        ([2**53 + 1], [1], 0),
        ([2**27 + 1], [2**27 + 1], 0),
        ([2**53, 1], [1, 1], 0),
        ([2**53, 1, -(2**53)], [1, 1, 1], 0),
        ([2**53], [1], 1),
        ([-(2**63)], [2**62], 0),
    ]:
        with pytest.raises(ws.Error, match="inexact"):
            ws.gemm(make(a), make(b), make(bias))
    assert ws.gemm(make([2**53 - 1, 1]), make([1, 1])) == 2**53
    assert ws.gemm(make([2**50, 1]), make([1, 2**50])) == 2**51
    assert ws.gemm(make([2**40]), make([2**40]), dtype="f64") == 2.0**80


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(("dtype", "bits"), [("f32", 24), ("f64", 53)])
def test_dtype_rounds_integers_that_it_cannot_hold(make, dtype, bits):
    assert ws.gemm(make([2**bits + 3, 1]), make([1, 0]), dtype=dtype).item() == 2**bits + 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_attention_rounds_wide_arrays_only_if_asked(dtype, place):
    q, v = torch.zeros(3, 8, dtype=dtype), torch.full((3, 8), 257, dtype=dtype)
    for keywords in [{}, {"dtype": dtype}]:
        with pytest.raises(ws.Error, match="dtype"):
            ws.attention(q, q, v, **keywords)
    assert_same(ws.attention(q, q, v, dtype="bf16"), [[256] * 8] * 3, dtype)
    assert_same(ws.attention(q, q, v, dtype="f16"), [[257] * 8] * 3, dtype)
    assert_same(
        ws.attention(q, q, v + 22, dtype="e4m3", device="sim:sm_90a" if place == "cpu" else None),
        [[288] * 8] * 3,
        dtype,
    )
    with pytest.raises(ws.Error, match=r"v holds .*, which overflows f16"):
        ws.attention(q, q, v * 1000, dtype="f16")


@pytest.mark.parametrize(("name", "element"), NARROW_TYPES.items())
@pytest.mark.parametrize("where", ["sim:sm_90a", "sim:gfx942"])
def test_the_types_of_ml_dtypes(name, element, where):
    values = np.random.default_rng(0).integers(-3, 4, (16, 8))
    x = values.astype(name)
    product = ws.gemm(x.T, x[::-1], x[0], device=where)
    assert_same(product, (values.T @ values[::-1] + values[0]).tolist(), ml_dtypes.bfloat16)
    assert ws.gemm(x[:8], x[8:], out=product, device=where).tolist() == (values[:8] @ values[8:]).tolist()
    is_foreign = "float8" in name and name.endswith("fnuz") != (where == "sim:gfx942")
    mixed = ws.attention(x, x[:1], x[1:2], device=where, dtype="bf16" if is_foreign else None)
    assert_same(mixed, [values[1].tolist()] * 16, ml_dtypes.bfloat16)
    buffer = ws.Device.open(where).upload(x.T)
    assert (buffer.element, buffer.values().tolist()) == (element, values.T.ravel().tolist())


@pytest.mark.parametrize(("name", "element"), NARROW_TYPES.items())
def test_pytorchs_narrow_tensors_are_uploaded(name, element, device):
    x = torch.tensor([[1.5, -2], [0.25, 96]]).to(getattr(torch, name)).T
    buffer = device.upload(x)
    assert (buffer.element, buffer.values().tolist()) == (element, [1.5, 0.25, -2, 96])
    assert device.upload(x, ws.f32).download().tolist() == [1.5, 0.25, -2, 96]


@pytest.mark.parametrize(
    "dtype", [np.complex64, np.longdouble, ml_dtypes.float8_e4m3, ml_dtypes.int4, "m8[s]", object], ids=str
)
def test_a_type_that_no_kernel_has_is_refused(dtype, device):
    x = np.ones((8, 8), dtype)
    for call in [lambda: ws.gemm(x, x), lambda: ws.gemm(x, x, dtype="f32"), lambda: device.upload(x, ws.f32)]:
        with pytest.raises(ws.Error, match="holds a type that no kernel takes"):
            call()


def test_arrays_that_dlpack_cannot_describe_are_read_but_not_written():
    record = np.zeros((2, 2), [("flag", "u1"), ("value", "f4")])
    for x in [np.zeros((2, 2), ">f4"), record["value"]]:
        x[...] = [[1, 2], [3, 4]]
        assert_same(ws.gemm(x, x), [[7, 10], [15, 22]], np.float32)
        with pytest.raises(ws.Error, match='"c" is read-only'):
            ws.gemm(np.eye(2), np.eye(2), out=x)


@pytest.mark.parametrize(
    ("values", "element", "message"),
    [
        ([1e6], ws.f16, "overflows f16"),
        ([70000], ws.f16, "overflows f16"),
        ([1e39], ws.bf16, "overflows bf16"),
        ([-1e39], ws.f32, "overflows f32"),
        ([500.0], ws.e4m3, "overflows e4m3"),
        ([np.inf], ws.e4m3, "overflows e4m3"),
        ([248.0], ws.e4m3fnuz, "overflows e4m3fnuz"),
        (torch.tensor([1e6]).bfloat16(), ws.f16, "overflows f16"),
        ([300.0, -1.0], ws.u8, "do not fit u8, such as 300"),
        ([1.0, -1.0], ws.u8, "do not fit u8, such as -1"),
        ([1.7], ws.i32, "do not fit i32"),
        ([np.nan], ws.i32, "do not fit i32"),
        ([2.0**63], ws.i64, "do not fit i64"),
        ([2**63], ws.i64, "do not fit i64"),
        ([2**24 + 1], ws.f32, "inexact in f32"),
        ([2**53 + 1], ws.f64, "inexact in f64"),
        ([2**53 + 1, 1.0], ws.i64, "inexact in f64"),
        ([2**63 + 1, -1], ws.f64, "inexact in f64"),
    ],
)
def test_an_upload_refuses_what_does_not_fit(values, element, message, device):
    with pytest.raises(ws.Error, match=message):
        device.upload(values, element)
    buffer = device.upload([2] * len(values), element)
    with pytest.raises(ws.Error, match=message):
        buffer.write(values)
    assert (buffer.values() == 2).all()


@pytest.mark.filterwarnings("error")
def test_an_upload_takes_what_fits(device):
    assert device.upload([255.0, -0.0], ws.u8).download().tolist() == [255, 0]
    assert device.upload([2**64 - 1, 1], ws.u64).download().tolist() == [2**64 - 1, 1]
    assert device.upload([65519.0, -np.inf], ws.f16).values().tolist() == [65504, -np.inf]
    assert device.upload([np.inf], ws.e5m2).values().tolist() == [np.inf]
    assert device.upload([True, False], ws.f32).values().tolist() == [1, 0]
    assert device.upload(np.float32(1.5), ws.f64).values().tolist() == [1.5]
    assert device.upload([range(2), np.arange(2)], ws.i8).values().tolist() == [0, 1, 0, 1]


def test_a_masked_array_is_refused(device):
    x = np.ones((8, 8), np.float16)
    masked = np.ma.masked_array(x.copy(), np.eye(8))
    for call in [
        lambda: ws.gemm(masked, x),
        lambda: ws.gemm(x, masked),
        lambda: ws.gemm(x, x, masked[0]),
        lambda: ws.gemm(x, x, out=masked),
        lambda: ws.attention(x, x, masked),
        lambda: device.upload(masked),
        lambda: device.upload([(x, masked)], ws.f32),
        lambda: device.upload([1.0, np.ma.masked]),
        lambda: device.upload(x).write(masked),
    ]:
        with pytest.raises(ws.Error, match="masked array"):
            call()


UNPLAIN_TENSORS = {
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "conjugated": lambda x: torch.complex(x, x).conj(),
    "masked": lambda x: torch.masked.masked_tensor(x, x > 0),
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "nested": lambda x: torch.nested.nested_tensor([x, x]),
    "jagged": lambda x: torch.nested.nested_tensor([x, x], layout=torch.jagged),
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.5, 3, torch.quint8),
    "meta": lambda x: x.to("meta"),
    "needs a gradient": lambda x: x.clone().requires_grad_(),
}


@pytest.mark.parametrize("make", UNPLAIN_TENSORS.values(), ids=UNPLAIN_TENSORS)
def test_a_tensor_that_is_more_than_its_memory_is_refused(make, device):
    plain = torch.eye(8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls most of these prototypes.
        x = make(plain)
    # A subclass gets to see a custom operator, and PyTorch refuses one that it does not know. Autograd
    # sees a call too, unless it has another framework's array.
    other = plain.numpy() if isinstance(x, torch.masked.MaskedTensor) or x.requires_grad else plain
    for call in [lambda: ws.gemm(x, other), lambda: ws.gemm(other, x), lambda: device.upload(x)]:
        with pytest.raises(ws.Error, match=r"^(a|b|the array) "):
            call()
