"""Operators keep Python's meaning or are refused, and every error names the Python line."""

import inspect
import itertools
import math
import operator

import numpy as np
import pytest

import wavesmith as ws

LANES = np.arange(64, dtype=np.int32)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64, np.uint8, np.uint64])
@pytest.mark.parametrize("apply", [operator.floordiv, operator.mod])
def test_division_of_integers_is_pythons(evaluate, dtype, apply):
    limits = np.iinfo(dtype)
    numbers = [n for n in (limits.min + 1, -9, -8, -7, -1, 0, 1, 3, 7, 8, 64, limits.max) if n >= limits.min]
    pairs = [(x, y) for x, y in itertools.product(numbers, numbers) if y != 0]
    xs, ys = (np.array(side, dtype) for side in zip(*pairs, strict=True))
    assert evaluate(lambda b, x, y: apply(x, y), xs, ys) == [apply(x, y) for x, y in pairs]
    divisors = [n for n in numbers if n != 0]
    for n in divisors:
        assert evaluate(lambda b, x, n=n: apply(x, n), np.array(numbers, dtype)) == [
            apply(x, n) for x in numbers
        ]
        assert evaluate(lambda b, y, n=n: apply(n, y), np.array(divisors, dtype)) == [
            apply(n, y) for y in divisors
        ]


def test_truncated_division_is_that_of_cpp(evaluate):
    assert evaluate(lambda b, x: ws.truncated_div(x, 2), [-7, 7]) == [-3, 3]
    assert evaluate(lambda b, x: ws.truncated_mod(x, 2), [-7, 7]) == [-1, 1]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift"]
)
def test_each_operator_works_from_both_sides_and_in_place(evaluate, name):
    apply, in_place = getattr(operator, name), getattr(operator, "i" + name.rstrip("_"))
    xs = [1, 2, 5, 9]

    def updated(b, x):
        variable = b.var(x)
        assert in_place(variable, 3) is variable
        return variable

    assert evaluate(lambda b, x: apply(x, 3), xs) == evaluate(updated, xs) == [apply(x, 3) for x in xs]
    assert evaluate(lambda b, x: apply(np.int64(23), x), xs) == [apply(23, x) for x in xs]


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons(evaluate, name):
    apply = getattr(operator, name)
    assert evaluate(lambda b, x: ws.select(apply(x, 2), 1, 0), [1, 2, 3]) == [apply(x, 2) for x in (1, 2, 3)]
    assert evaluate(lambda b, x: ws.select(~apply(2, x), 0, 1), [1, 2, 3]) == [apply(2, x) for x in (1, 2, 3)]


@pytest.mark.parametrize("name", ["sqrt", "exp", "log", "tanh", "erf", "sin", "cos", "floor", "ceil", "log2"])
def test_maths(evaluate, name):
    xs = np.array([0.25, 1.5, 3], np.float32)
    wanted = [getattr(math, name)(x) / 2 for x in xs]
    assert evaluate(lambda b, x: abs(-getattr(ws, name)(x) / 2.0), xs) == pytest.approx(
        np.abs(wanted), rel=1e-6
    )


@pytest.mark.parametrize("name", ["exp", "log", "log2", "sqrt"])
def test_fast_maths(evaluate, name):
    found = evaluate(lambda b, x: ws.fast_divide(getattr(ws, "fast_" + name)(x), 4), np.float32([0.25, 3]))
    assert found == pytest.approx([getattr(math, name)(x) / 4 for x in (0.25, 3)], rel=1e-6)


def test_powers(evaluate):
    xs = np.float32([-3, 0.5])
    assert evaluate(lambda b, x: x**2, xs) == [9, 0.25]
    assert evaluate(lambda b, x: x**3 + ws.pow(2, x), xs) == pytest.approx(xs**3 + 2**xs, rel=1e-6)


def test_bit_tricks(evaluate):
    words = np.uint32([0x00F1A2B3])
    assert evaluate(lambda b, x: ws.clz(x), words) == [8]
    assert evaluate(lambda b, x: ws.mul_hi(x, 1 << 16), words) == [0xF1]
    assert evaluate(lambda b, x: ws.permute_bytes(x, 0x77, 0x4012), words) == [0x77B3A2F1]
    assert evaluate(lambda b, x: ws.unpack4(x, ws.Format4.int4, ws.f32)[1], words) == [-5]
    assert evaluate(lambda b, x: ws.pack4(ws.concat([x, -x]), ws.Format4.e2m1), np.float32([2.9])) == [0xD5]


def test_a_narrow_integer_widens_to_the_other_operand(evaluate):
    wide = np.int64([-(2**40), -3])
    assert evaluate(lambda b, x, y: x * y, np.int32([3, -7]), wide) == [-3 * 2**40, 21]
    assert evaluate(lambda b, x, y: x // y, np.uint8([3, 200]), wide) == [-1, -67]
    assert evaluate(lambda b, x: x % b.constant(ws.i64, 2**40), np.int32([-1])) == [2**40 - 1]


def test_numbers_keep_all_their_bits(evaluate):
    assert evaluate(lambda b, x: x + (2**64 - 2), np.array([1], np.uint64)) == [2**64 - 1]
    assert evaluate(lambda b, x: x + -(2**63), np.array([1], np.int64)) == [1 - 2**63]
    assert evaluate(lambda b, x: x + 0.1, np.array([0], np.float64)) == [0.1]


def test_a_number_alone_has_the_type_that_cpp_gives_it(b):
    numbers = [True, 1, 2**31, 2**63, 1.0, np.bool_(True), np.float32(1)]
    assert [b.var(n).type for n in numbers] == [ws.i1, ws.i32, ws.i64, ws.u64, ws.f32, ws.i1, ws.f32]


def test_vectors_are_sequences(evaluate):
    def digits(b, x):
        vector = ws.concat([x, x + 1, x + 2, x + 3])
        first, second = vector[1:3]
        return ((first * 10 + second) * 10 + vector[-1]) * 10 + len(vector)

    assert evaluate(digits, [0, 5]) == [1234, 6784]


def test_lanes_work_together(evaluate):
    assert evaluate(lambda b, x: ws.shuffle(x, 63 - x), LANES) == LANES[::-1].tolist()
    assert evaluate(lambda b, x: ws.wave_reduce(x, ws.max), LANES) == [63] * 64
    assert evaluate(lambda b, x: ws.shuffle_up(x, 1), LANES) == [0, *range(63)]
    assert evaluate(lambda b, x: ws.shuffle_down(x, 1, width=2), LANES) == (LANES | 1).tolist()
    assert evaluate(lambda b, x: ws.ballot(x < 3), LANES) == [7] * 64


def test_atomics_on_shared_memory(evaluate):
    def count(b, x):
        total = b.shared("total", ws.i32, 1)
        b.store_if(x == 0, total, 0)
        b.barrier()
        b.atomic(ws.AtomicOp.add, total, x, scope=ws.Scope.block)
        b.barrier()
        return b.atomic_load(total, order=ws.Order.acquire)

    assert evaluate(count, LANES) == [LANES.sum()] * 64


@pytest.mark.parametrize("device", ["sim:sm_90a", "emu:gfx942"])
@pytest.mark.parametrize("stored", [3, 4])
def test_the_checker_sees_every_element_of_a_vector_atomic(device, stored):
    device = ws.Device.open(device, check=True)
    b = ws.Builder("kernel", device.target, threads=128)
    sums = b.param("sums", ws.pointer_to(ws.bf16))
    b.atomic(ws.AtomicOp.add, sums, b.constant(ws.vector_of(ws.bf16, 4), 1))
    b.store_if(b.thread_id() == 0, sums + stored, 7)
    buffer = device.upload(np.zeros(8), ws.bf16)
    if stored == 3:
        with pytest.raises(ws.Error, match="race"):
            device.load(b.finish()).launch(1, buffer)
    else:
        device.load(b.finish()).launch(1, buffer)
        assert buffer.values().tolist()[:5] == [128, 128, 128, 128, 7]


@pytest.mark.parametrize("device", ["sim:gfx950", "emu:gfx950"])
def test_inline_assembly_and_its_meaning_agree(evaluate, device):
    def doubled(b, x):
        results, inputs = [ws.AssemblyResult(ws.i32)], [ws.AssemblyInput(x)]
        return ws.inline_assembly(b, "v_add_u32 $0, $1, $1", results, inputs, meaning=lambda: [x * 2])[0]

    assert evaluate(doubled, LANES, device=device) == (2 * LANES).tolist()


def other_kernels_value():
    return ws.Builder("other", ws.Target.named("gfx942")).thread_id()


MISTAKES = [
    (lambda b, x: 1 if x < 3 else 0, r"with b\.when\(c\)"),
    (lambda b, x: x < 3 and x > 1, r"write `&`, `\|` and `~`"),
    (lambda b, x: not b.var(True), r"write `&`, `\|` and `~`"),
    (lambda b, x: 1 < x < 3, r"\(a < x\) & \(x < b\)"),
    (lambda b, x: min(x, 3), r"ws\.min"),
    (lambda b, x: x in [1, 2], "Python cannot test it"),
    (lambda b, x: range(x), r"b\.for_range"),
    (lambda b, x: [1, 2][x], "must be a Python int"),
    (lambda b, x: ws.concat([x, x])[x], "must be a Python int"),
    (lambda b, x: math.sqrt(x), r"ws\.sqrt"),
    (lambda b, x: int(x), r"ws\.cast"),
    (lambda b, x: x / 2, "Write `//`"),
    (lambda b, x: ws.cast(x, ws.f32) // 2, r"floor\(a / b\)"),
    (lambda b, x: x // 0, "by the constant 0"),
    (lambda b, x: x % 2**32, "4294967296 does not fit i32"),
    (lambda b, x: x + 2**31, "2147483648 does not fit i32"),
    (lambda b, x: x + 2**64, "65 bits"),
    (lambda b, x: x * 0.5, r"0\.5 does not fit i32"),
    (lambda b, x: x == "1", "a Value, a Var or a number, not str"),
    (lambda b, x: x + ws.cast(x, ws.f32), "cast"),
    (lambda b, x: b.param("p", ws.pointer_to(ws.f32))[0], r"b\.load\(pointer \+ i\)"),
    (lambda b, x: ws.concat([x, 1]), r"b\.constant"),
    (lambda b, x: x + other_kernels_value(), 'belongs to kernel "other"'),
    (lambda b, x: (b.finish(), x + 1), "is finished"),
    (lambda b, x: ws.wave_reduce(x, lambda x, y: None), "not NoneType"),
    (lambda b, x: ws.hopper.cluster_barrier(b), "sm_90a"),
    (lambda b, x: b.shared("big", ws.f32, 2**20), "163840"),
    (lambda b, x: ws.ceil_div(1, 0), "size > 0"),
]


@pytest.mark.parametrize(("mistake", "advice"), MISTAKES)
def test_a_mistake_names_its_line_and_the_way_out(b, mistake, advice):
    with pytest.raises(ws.Error, match=advice) as caught:
        mistake(b, b.thread_id())
    assert str(caught.value).startswith(f"test_values.py:{inspect.getsourcelines(mistake)[1]}: ")
    assert caught.value.kind == ws.Error.Kind.invalid


def test_a_value_cannot_be_made_from_nothing(b):
    with pytest.raises(TypeError):
        ws.Value()
    with pytest.raises(TypeError), pytest.warns(RuntimeWarning, match="uninitialized"):
        b.var(ws.Value.__new__(ws.Value))


def test_values_outlive_their_builder():
    assert (other_kernels_value() + 1).type == ws.i32
