"""`wavesmith.gemm` and `wavesmith.attention`. Small whole numbers make every product exact."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import wavesmith as ws
import wavesmith.torch

SIM = "sim:sm_90a"


def whole(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def tensor(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape).to(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def softmax_attention(q, k, v, causal):
    q, k, v = (torch.as_tensor(x).double() for x in (q, k, v))
    if q.ndim > 2:
        k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if causal:
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(k.shape[-2] - q.shape[-2] + 1)
        scores = scores.masked_fill(hidden, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v


class Bare:
    """Has DLPack from before version 1.0, and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("device", [None, "sim:gfx942", "emu:gfx950", SIM])
def test_numpy_arrays_give_their_own_type(dtype, device):
    a, b, bias = whole(5, 24, dtype=dtype), whole(24, 9, dtype=dtype), whole(9, dtype=dtype)
    assert_same(ws.gemm(a, b, bias, device=device), a @ b + bias)


VIEWS = {
    "transposed": lambda x: np.ascontiguousarray(x.T).T,
    "every other": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "backwards": lambda x: np.flip(np.flip(x).copy()),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "odd address": lambda x: np.frombuffer(b"-" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_is_an_input(view, dtype):
    a, b, bias = (view(whole(*shape, dtype=dtype)) for shape in [(5, 16), (16, 8), (8,)])
    assert_same(ws.gemm(a, b, bias), a @ b + bias)
    q, k, v = (view(whole(2, 2, length, 8, dtype=dtype)) for length in (3, 6, 6))
    expected = softmax_attention(q.copy(), k.copy(), v.copy(), True)
    np.testing.assert_allclose(ws.attention(q, k, v, causal=True, dtype="f16"), expected, atol=0.03)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((8,), (8,)),
        ((8,), (3, 8, 5)),
        ((3, 4, 8), (8,)),
        ((3, 4, 8), (8, 5)),
        ((4, 8), (3, 8, 5)),
        ((2, 3, 4, 8), (2, 3, 8, 5)),
        ((2, 1, 4, 8), (3, 8, 5)),
        ((2, 3, 1, 8), (2, 1, 8, 5)),
        ((0, 8), (8, 5)),
        ((4, 0), (0, 5)),
        ((4, 8), (8, 0)),
        ((0, 4, 8), (1, 8, 5)),
    ],
)
def test_shapes_are_those_of_matmul(a, b, place):
    a, b = tensor(*a), tensor(*b)
    assert torch.equal(ws.gemm(a, b), a @ b)


def test_random_batches_strides_and_biases():
    random = np.random.default_rng(0)

    def scrambled(shape, may_broadcast):
        shape = [1 if may_broadcast[axis] and random.random() < 0.3 else n for axis, n in enumerate(shape)]
        order = random.permutation(len(shape)) if random.random() < 0.5 else np.arange(len(shape))
        stored = random.integers(-3, 4, np.take(shape, order)).astype(np.float16)
        return stored.transpose(np.argsort(order))

    for _ in range(20):
        batch = list(random.integers(1, 3, random.integers(0, 4)))
        m, n, k = random.choice([1, 3, 8], 3)
        a, b = (scrambled(batch + last, [True] * len(batch) + [False] * 2) for last in ([m, k], [k, n]))
        shape = (a @ b).shape
        bias, out = scrambled(shape, [True] * len(shape)), scrambled(shape, [False] * len(shape))
        assert_same(ws.gemm(a, b, bias, out, SIM), a @ b + bias)


def test_out_is_returned_and_nothing_beside_it_is_written(place):
    a, b = tensor(5, 16), tensor(16, 8)
    whole_matrix = torch.full((7, 12), 99.0)
    expected = whole_matrix.clone()
    expected[1:6, 2:10] = a @ b
    out = whole_matrix[1:6, 2:10]
    assert ws.gemm(a, b, out=out) is out
    assert torch.equal(whole_matrix, expected)


def test_out_of_f64_may_be_strided():
    a, b, out = whole(3, 8), whole(8, 4), np.zeros((3, 8))
    ws.gemm(a, b, out=out[::-1, ::2])
    assert_same(out[::-1, ::2], (a @ b).astype(np.float64))
    assert not out[:, 1::2].any()


def test_out_may_not_overlap_an_input(place):
    memory = tensor(17, 16)
    before = memory.clone()
    a, b = memory[:8, :8], tensor(8, 8)
    for out in [a, a.T, memory[7:15, :8], memory[:8, 7:15]]:
        with pytest.raises(ws.Error, match='"c" overlaps "a"'):
            ws.gemm(a, b, out=out)
    with pytest.raises(ws.Error, match='"c" overlaps "bias"'):
        ws.gemm(b, b, memory[3, :8], out=a)
    assert torch.equal(memory, before)
    assert torch.equal(ws.gemm(a, b, out=memory[:8, 8:]), a @ b)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("name", ["sim:gfx950", "emu:gfx950"])
def test_only_a_common_element_is_an_overlap(name, dtype):
    memory, b = whole(2, 3, 8, 16, dtype=dtype), whole(3, 8, 8, dtype=dtype)
    a, out = memory[..., ::2], memory[..., 1::2]
    assert_same(ws.gemm(a, b, out=out, device=name), a @ b)
    with pytest.raises(ws.Error, match='"c" overlaps "a"'):
        ws.gemm(a, b, out=a[::-1], device=name)  # No batch overlaps its own operand.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": whole(7, 4)}, 'axis "k" of "b" must be 8, and it is 7'),
        ({"a": whole(2, 3, 8), "b": whole(3, 8, 4)}, 'axis "batch" of "b" must be 2, and it is 3'),
        ({"a": whole(1, 2, 3, 8), "b": whole(3, 8, 4)}, "must be alike, or 1"),
        ({"a": np.array(1, np.float16)}, '"a" must have 1 to 3 axes'),
        ({"b": whole(8, 4, dtype=np.float32)}, '"b" must hold f16, not f32'),
        ({"a": whole(3, 8, dtype=np.int32)}, '"a" must hold .* not i32'),
        ({"a": whole(3, 8, dtype=np.complex64)}, "a holds a type that no kernel takes"),
        ({"bias": whole(3)}, '"bias" must have 4 elements'),
        ({"bias": whole(2, 4)}, r"bias is \(2, 4\) and the product is \(3, 4\)"),
        ({"bias": whole(4, dtype=np.int16)}, '"bias" must hold .* not i16'),
        ({"out": whole(4, 3)}, 'axis "m" of "c" must be 3, and it is 4'),
        ({"out": VIEWS["read-only"](whole(3, 4))}, '"c" is read-only'),
        ({"out": torch.zeros(4).expand(3, 4)}, 'the elements of "c" overlap'),
        ({"device": "tpu"}, '"tpu" is not a device'),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ws.Error, match=message):
        ws.gemm(**{"a": whole(3, 8), "b": whole(8, 4)} | changes)


def test_a_list_is_not_an_array():
    with pytest.raises(TypeError, match=r"b must be an array with `__dlpack__`.* not list"):
        ws.gemm(whole(1, 1), [[1.0]])


def test_the_result_is_of_the_first_arrays_kind():
    a, b = whole(3, 8), whole(8, 4)
    assert torch.equal(ws.gemm(torch.from_numpy(a), b), torch.from_numpy(a @ b))
    assert_same(ws.gemm(a, torch.from_numpy(b)), a @ b)
    assert_same(ws.gemm(Bare(a), Bare(b)), a @ b)


def test_fp8_gives_bf16(place):
    a, b = tensor(5, 32), tensor(8, 32).T
    assert torch.equal(ws.gemm(a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)), a @ b)


def test_a_gradient_is_never_dropped(place):
    a, b = tensor(3, 8), torch.nn.Parameter(tensor(8, 4))
    with pytest.raises(ws.Error, match="b requires a gradient"):
        ws.gemm(a, b, out=tensor(3, 4))
    with pytest.raises(ws.Error, match="x requires a gradient"):
        ws.ops.quantize(b)
    assert ws.gemm(a, b).requires_grad
    with torch.no_grad():
        assert torch.equal(ws.gemm(a, b), a @ b)


def test_autograd_notices_a_write_to_what_it_saved():
    out = tensor(3, 4)
    loss = (out * tensor(3, 4).requires_grad_()).sum()
    ws.gemm(tensor(3, 8), tensor(8, 4), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


TRANSFORMS = {
    "jit": torch.jit.trace,
    "fx": lambda function, example: make_fx(function)(example),
    "fx before dispatch": lambda function, example: make_fx(function, pre_dispatch=True)(example),
    "functionalize": lambda function, example: torch.func.functionalize(function),
    "vmap": lambda function, example: torch.vmap(function),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_sees_the_call_or_refuses_it(transform):
    example, a, b = tensor(2, 3, 8), tensor(2, 3, 8), tensor(8, 8)
    assert torch.equal(transform(lambda x: ws.gemm(x[..., 1:, :], b), example)(a), a[:, 1:] @ b)
    with pytest.raises(ws.Error, match="traced or transformed"):
        transform(lambda x: ws.gemm(x, whole(8, 8)), example)(a)
    assert torch.equal(transform(lambda x: wavesmith.torch.linear(x, b), example)(a), a @ b.T)


def test_a_tangent_is_never_dropped():
    a = tensor(8, 8)
    with forward_ad.dual_level():
        with pytest.raises(ws.Error, match="b has a forward-mode gradient"):
            ws.gemm(a, forward_ad.make_dual(a, a))
        assert torch.equal(ws.gemm(a, a), a @ a)


def test_a_tensor_without_memory_is_refused():
    a, freed = tensor(8, 8), tensor(9, 8)
    views = [freed[:8], freed[1:]]
    freed.untyped_storage().resize_(0)  # As sharded training does.
    for view in views:
        with pytest.raises(ws.Error, match=r"b .*no memory"):
            ws.gemm(a, view)
    with pytest.raises(ws.Error, match="memory is not its content"):
        ws.gemm(whole(8, 8), TwoTensor(a, a.clone()))


def test_a_lazily_negated_view_is_refused():
    a = torch.ones(2, 2, dtype=torch.complex64).conj().imag
    with pytest.raises(ws.Error, match="resolve_neg"):
        ws.gemm(a, a)


def test_a_device_of_ones_own_is_used():
    impatient = ws.Device.open(SIM, max_loop_passes=2)
    with pytest.raises(ws.Error, match="loop"):
        ws.gemm(whole(3, 8000), whole(8000, 8), device=impatient)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q", "k"),
    [
        ((2, 4, 5, 16), (2, 2, 9, 16)),
        ((2, 9, 8), (1, 5, 8)),
        ((5, 8), (5, 8)),
        ((2, 6, 1, 16), (2, 2, 70, 16)),
        ((2, 4, 1, 8), (2, 2, 800, 8)),
        ((1, 2, 3, 8), (1, 2, 0, 8)),
        ((1, 2, 1, 8), (1, 2, 0, 8)),
        ((0, 2, 1, 8), (0, 2, 4, 8)),
    ],
)
def test_attention(q, k, causal, place):
    q, k, v = (torch.randn(shape).half() for shape in (q, k, k))
    result = ws.attention(q, k, v, causal)
    torch.testing.assert_close(result, softmax_attention(q, k, v, causal).half(), atol=3e-3, rtol=0)


@pytest.mark.parametrize("length_axis", [1, 2])
def test_one_query_reads_only_the_filled_part_of_a_cache(length_axis, place):
    shape = (2, 2, 1000, 8) if length_axis == 2 else (2, 1000, 2, 8)
    k, v = (torch.randn(shape).half().movedim(length_axis, 2) for _ in range(2))
    k[:, :, 888:] = v[:, :, 888:] = torch.nan
    q, k, v = 3 * torch.randn(2, 4, 1, 8).half(), k[:, :, :888], v[:, :, :888]
    torch.testing.assert_close(
        ws.attention(q, k, v), softmax_attention(q, k, v, False).half(), atol=3e-3, rtol=0
    )


def test_attention_names_what_is_wrong():
    q = whole(1, 4, 3, 8)
    with pytest.raises(ws.Error, match="3 KV heads cannot be shared evenly among 4"):
        ws.attention(q, whole(1, 3, 3, 8), whole(1, 3, 3, 8))
    with pytest.raises(ws.Error, match='axis "kv_heads" of "v" must be 1, and it is 4'):
        ws.attention(q, q[0, 0], q)
    with pytest.raises(ws.Error, match='"v" must hold f16, not f32'):
        ws.attention(q, q, q.astype(np.float32))


def test_growing_sizes_share_plans():
    device = ws.Device.open(SIM)
    before = ws.plan_counts().plans_made
    b, cache = whole(16, 16), whole(1, 1, 64, 8)
    for m in range(2, 65):
        assert_same(ws.gemm(a := whole(m, 16), b, device=device), a @ b)
    assert ws.plan_counts().plans_made == before + 8  # For each multiple of 8 rows.
    for length in range(1, 65, 3):
        ws.attention(cache[:, :, :1], cache[:, :, :length], cache[:, :, :length], True, device)
    assert ws.plan_counts().plans_made == before + 9


def test_a_tuned_shape_gets_its_own_plan(monkeypatch, tmp_path):
    device = ws.Device.open(SIM)
    chip = f"{device.info.description} (sm_90a, {device.compute_units} units)"
    product = "gemm 11x16x16 batches=1 " + " ".join(f"{name}=f16,n,align16,run8" for name in "abc")
    (tmp_path / "tuning.json").write_text(json.dumps({"format": 1, "chips": {chip: {product: "blocks=1"}}}))
    monkeypatch.setenv("WAVESMITH_CACHE_DIR", str(tmp_path))
    made = []
    for m in (10, 11, 12, 11):
        before = ws.plan_counts().plans_made
        assert_same(ws.gemm(a := whole(m, 16), b := whole(16, 16), device=device), a @ b)
        made.append(ws.plan_counts().plans_made - before)
    assert made == [1, 1, 0, 0]


def test_threads_share_plans():
    b, device = whole(16, 16), ws.Device.open(SIM)
    inputs = [whole(m, 16) for m in range(2, 26)]
    with ThreadPoolExecutor(6) as pool:
        for a, result in zip(inputs, pool.map(lambda a: ws.gemm(a, b, device=device), inputs), strict=True):
            assert_same(result, a @ b)


def test_numpy_arrays_need_no_pytorch():
    program = """
import sys; sys.modules["torch"] = None
import numpy, wavesmith
print(wavesmith.gemm(numpy.ones((1, 8)), numpy.ones((8, 1))))
import wavesmith.torch
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[[8.]]\n"
    assert "wavesmith.torch needs PyTorch" in result.stderr
