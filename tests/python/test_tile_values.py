"""Tile values: what the random programs of test_tile_programs.py leave out."""

import math
import re

import numpy as np
import pytest
from tile_kernels import DEVICES, open_device, record, run

import wavesmith as ws

on_every_device = pytest.mark.parametrize("device", DEVICES)
equal = np.testing.assert_array_equal


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


def conversions(device):
    return [line.conversion for line in device.report().profile if line.conversion]


def vector(b):
    return b.tensor_param("vector", ws.TensorFormat(ws.f32, 1))


def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@on_every_device
@pytest.mark.parametrize("columns", [781, 1024])
def test_softmax(device, columns):
    def softmax(b, x, y):
        row = ws.load(x, (ws.block_id(), 0), (1, columns), fill=-math.inf)
        e = ws.exp(row - row.max(axis=1))
        ws.store(y, (ws.block_id(), 0), e / e.sum(axis=1))

    x = numbers(2, columns - 8) - 200
    y = run(device, softmax, x, np.zeros_like(x), blocks=2)[1]
    powers = np.exp(x - x.max(1, keepdims=True))
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=1e-5)


@on_every_device
def test_scans_neither_commute_nor_subtract_nor_stop_at_a_wave(device):
    def scans(b, a, h, big, ones):
        factors = ws.load(a, 0, (1, 3))
        for reverse in (False, True):
            ws.store(
                h, (int(reverse), 0), ws.scan((factors, ws.full((1, 1), 1.0)), 1, affine, reverse=reverse)[1]
            )
        ws.store(big, 0, ws.load(big, 0, (1, 4)).cumsum(1, reverse=True))
        ws.store(ones, (0, 0), ws.load(ones, (0, 0), (2, 200)).cumsum(1))

    given = [np.float32(x) for x in ([2, 3, 4], np.zeros((2, 3)), [2**26, 1, 1, 1], np.ones((2, 200)))]
    _, h, big, ones = run(device, scans, *given, threads=256)
    equal(h, [[1, 4, 17], [9, 4, 1]])
    equal(big[1:], [3, 2, 1])
    equal(ones, [np.arange(1, 201)] * 2)


@on_every_device
def test_two_layouts_are_not_added_slot_by_slot(device):
    def add(b, x, y):
        waves = (4, 1) if b.target.is_amd else (1, 1)
        like = ws.load(x, (0, 0), (64, 64)).registers(ws.Mma(b, ws.bf16, (64, 64, 32), waves=waves).layout)
        for_products, usual = ws.Tile(ws.load_tile(b, x, (0, 0), like)), ws.load(x, (0, 0), (64, 64))
        ws.store(y, (0, 0), for_products + usual.convert(usual.layout))

    x = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    equal(run(device, add, x, np.zeros_like(x), threads=256 if "gfx" in device else 128)[1], 2 * x)


@on_every_device
def test_welford_and_the_ends_of_the_range(device):
    def merge(one, other):
        count, step = one[0] + other[0], other[1] - one[1]
        share = other[0] / count
        return count, one[1] + step * share, one[2] + other[2] + step * step * one[0] * share

    def statistics(b, x, moments, odd, found):
        rows = ws.load(x, (0, 0), x_values.shape)
        count, mean, squares = ws.reduce((ws.full((1, 1), 1.0), rows, ws.zeros((1, 1))), 1, merge)
        ws.store(moments, (0, 0), ws.join([mean, squares / count], 1))
        rows = ws.load(odd, (0, 0), (3, 5))
        top, indices = ws.top_k(rows, 3, 1)
        ws.store(found, (0, 0), ws.join([rows.max(1), rows.argmax(1).to(ws.f32), top, indices.to(ws.f32)], 1))
        ws.store(odd, (0, 0), ws.sort(rows, 1))

    x_values = numbers(3, 300) + 1000
    nan, inf = np.nan, np.inf
    odd = np.float32([[1, nan, 7, -inf, 7], [-inf] * 5, [nan] * 5])
    _, moments, in_order, found = run(device, statistics, x_values, numbers(3, 2), odd, numbers(3, 8))
    np.testing.assert_allclose(moments, np.stack([x_values.mean(1), x_values.var(1)], 1), rtol=1e-4)
    equal(in_order, np.sort(odd))
    equal(
        found,
        [[7, 2, nan, 7, 7, 1, 2, 4], [-inf, 0, -inf, -inf, -inf, 0, 1, 2], [nan, 0, nan, nan, nan, 0, 1, 2]],
    )


@on_every_device
def test_gathers_scatters_and_masks(device):
    def move(b, table, rows, picked, spread, counts, places):
        indices = ws.load(rows, 0, (6, 1))
        tile = ws.load(table, (1, indices, 0), (6, 16), fill=-1)
        ws.store(picked, (0, 0), tile, mask=ws.iota((1, 16), 1) != 3)
        ws.store(spread, (indices, 0), tile, mask=indices != 0)
        ws.store(
            places, 0, ws.atomic(ws.AtomicOp.add, counts.data, indices & 1, 1) + ws.zeros((6, 1), ws.i32)
        )

    table, rows = numbers(2, 9, 16), np.int32([8, 0, -1, 3, 9, 5])
    arrays = np.zeros((6, 16), np.float32), np.zeros((9, 16), np.float32), np.int32([0, 10]), rows * 0
    _, _, picked, spread, counts, places = run(device, move, table, rows, *arrays)
    expected = np.where(((rows >= 0) & (rows < 9))[:, None], table[1][rows % 9], -1)
    equal(picked, expected * (np.arange(16) != 3))
    equal(spread, table[1] * np.isin(np.arange(9), [8, 3, 5])[:, None])
    equal(counts, [2, 14])
    equal(np.sort(places), [0, 1, 10, 11, 12, 13])


@on_every_device
def test_any_two_axes_and_an_index_outside(device):
    def heads(b, x, y):
        for batch in (1, 2):
            ws.store(y, (batch - 1, 0, 0), ws.load(x, (batch, 1, 2, 0), (4, 8), axes=(1, 3), fill=5))

    x = numbers(2, 7, 3, 8)
    y = run(device, heads, x, np.zeros((2, 4, 8), np.float32))[1]
    equal(y[0, :3], x[1, 4:, 2])
    equal(y.ravel()[24:], 5)


@on_every_device
def test_a_load_stays_before_a_later_store(device):
    def swap(b, x, y):
        first, second = ws.load(x, 0, (1, 256)), ws.load(y, 0, (1, 256))
        b.barrier()
        ws.store(x, 0, second)
        with b.when(ws.block_id() == 0):
            ws.store(y, 0, first // (first - second) + first)

    x, y = run(device, swap, np.arange(1, 257, dtype=np.int32), np.zeros(256, np.int32))
    equal(x, 0)
    equal(y, np.arange(2, 258))


@pytest.mark.parametrize("device", ["sim:sm_90a", "emu:gfx942", "cuda"])
def test_a_store_may_replace_what_other_threads_loaded(device):
    def in_place(b, short, square):
        ws.store(short, 0, ws.load(short, 0, (1, 8)) + 1)
        ws.store(square, (0, 0), ws.load(square, (0, 0), (8, 8)).T)

    short, square = run(device, in_place, numbers(8), numbers(8, 8))
    equal(short, numbers(8) + 1)
    equal(square, numbers(8, 8).T)


def test_pythons_spellings():
    def spell(b, x, y):
        tile = ws.load(x, (0, 0), (4, 8))
        odd = ws.map(lambda values, factor: ws.fma(values, factor, 1.0), tile[:, 1::2], 2)
        is_last = ws.block_id() + 3 == ws.iota((4, 1), -2)
        ws.store(y, (0, 0), ws.where(is_last, tile[-1, 2:6] ** 2, np.float32(10) - odd))

    x = numbers(4, 8)
    y = run("sim:gfx942", spell, x, numbers(4, 4))[1]
    np.testing.assert_allclose(y, [*(9 - 2 * x[:3, 1::2]), x[-1, 2:6] ** 2], rtol=1e-6)


def test_padding_is_never_a_divisor():
    def divide(b, x):
        ws.store(x, 0, 100 // ws.load(x, 0, (1, 3)))

    equal(run("sim:sm_90a", divide, np.int32([1, -3, 7]))[0], [100, -34, 14])


@on_every_device
def test_four_bit_numbers(device):
    def unpack(b, packed, wide, again):
        tile = ws.unpack4(ws.load(packed, (0, 0), (8, 32)), ws.Format4.int4, ws.f16)
        ws.store(wide, (0, 0), tile)
        ws.store(again, (0, 0), ws.pack4(tile, ws.Format4.int4))

    packed = np.arange(256, dtype=np.uint8).reshape(8, 32)
    _, wide, again = run(device, unpack, packed, np.zeros((8, 64), np.float32), packed * 0)
    equal(wide, (np.stack([packed & 15, packed >> 4], 2).reshape(8, 64).astype(int) + 8) % 16 - 8)
    equal(again, packed)


def philox(counter, key):
    counter, key = [np.asarray(word, np.uint64) for word in counter], list(key)
    for _ in range(10):
        first, second = counter[0] * np.uint64(0xD2511F53), counter[2] * np.uint64(0xCD9E8D57)
        counter = [second >> 32 ^ counter[1] ^ key[0], second, first >> 32 ^ counter[3] ^ key[1], first]
        counter = [word & 0xFFFFFFFF for word in counter]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


@on_every_device
def test_philox_gives_the_known_answers_of_random123(device):
    lines = [  # The counter, the key and the result.
        "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ]
    known = np.uint32([[int(word, 16) for word in line.split()] for line in lines])

    def answers(b, words):
        row = words.data + b.thread_id() * 10
        given = [b.load(row + i) for i in range(6)]
        for i, word in enumerate(ws.philox(given[:4], given[4:])):
            b.store(row + 6 + i, word)

    equal(run(device, answers, known * (np.arange(10) < 6), threads=3)[0], known)
    equal(philox(known[2, :4], map(int, known[2, 4:6])), known[2, 6:])


@on_every_device
def test_random_tiles_are_windows_of_one_matrix(device):
    seed = 0x1234_5678_9ABC

    def draw(b, bits, odd, uniform, normal):
        ws.store(bits, (0, 0), ws.randint(seed, (0, 0), (8, 128)))
        ws.store(odd, (0, 0), ws.randint(seed, (1, 2), (3, 7)))
        ws.store(uniform, (0, 0), ws.rand(seed, (0, 0), (8, 128)))
        ws.store(normal, (0, 0), ws.randn(seed, (0, 0), (8, 128)))

    floats = np.zeros((8, 128), np.float32)
    bits, odd, uniform, normal = run(
        device, draw, floats.astype(np.uint32), np.zeros((3, 7), np.uint32), floats, floats
    )
    rows, groups = np.indices((8, 32))
    equal(bits, np.stack(philox([groups, 0, rows, 0], [seed % 2**32, seed >> 32]), 2).reshape(8, 128))
    equal(odd, bits[3:6, 14:21])
    equal(uniform, (bits >> 8) / 2**24)
    radius, angle = (
        np.sqrt(-2 * np.log(uniform[:, ::2] + 2.0**-24)),
        2 * np.pi * uniform[:, 1::2].astype(float),
    )
    np.testing.assert_allclose(normal[:, ::2] + 1j * normal[:, 1::2], radius * np.exp(1j * angle), atol=1e-5)


def test_a_variable_takes_its_layout_from_the_loop():
    def running_maximum(b, x, y):
        like = ws.Layout().repeat_threads(32, ws.Axis.row).repeat_threads(4, ws.Axis.column)
        largest, total = b.var(ws.full((32, 1), -math.inf)), b.var(ws.zeros((32, 4)))
        with b.for_range(0, x.extents[1] // 4) as step:
            scores = ws.load(x, (0, step), (32, 4)).convert(like)
            largest.value = ws.max(largest, scores.max(axis=1))
            total *= 2
            total += scores - largest
        ws.store(y, (0, 0), total)

    device, x = open_device("sim:sm_90a"), numbers(32, 12)
    y = run(device, running_maximum, x, numbers(32, 4))[1]
    equal(
        y, sum((x[:, 4 * i : 4 * i + 4] - x[:, : 4 * i + 4].max(1)[:, None]) * 2 ** (2 - i) for i in range(3))
    )
    assert conversions(device) == []


@pytest.mark.parametrize(
    ("digits", "method"),
    [
        ([(4, 1, 1), (32, 0, 1)], []),
        ([(8, 0, 1), (4, 1, 1), (4, 0, 8)], ["shuffles"]),
        ([(32, 0, 1), (4, 1, 1)], ["shared memory"]),
    ],
)
def test_the_profile_says_how_a_layout_changes(digits, method):
    def convert(b, x):
        def layout(threads):
            return ws.Layout.of_digits(
                [ws.LayoutDigit(True, count, ws.Axis(axis), weight) for count, axis, weight in threads]
            )

        ws.store(
            x, (0, 0), ws.iota((32, 4), 0).convert(layout([(4, 1, 1), (32, 0, 1)])).convert(layout(digits))
        )

    device = open_device("sim:sm_90a")
    equal(run(device, convert, numbers(32, 4))[0], np.indices((32, 4))[0])
    assert conversions(device) == method


def test_a_layout_with_xors_goes_both_ways():
    def swizzle(b, x, y):
        layout = ws.Layout([(0, 1), (0, 2), (0, 4), (1, 1), (2, 2), (4, 4)], [(8, 3)])
        registers = ws.load(x, (0, 0), (16, 8)).registers(layout)
        ws.store_tile(b, y, (0, 0), registers)
        ws.store(x, (0, 0), ws.Tile(registers).cumsum(0))

    x = numbers(16, 8)
    sums, y = run("sim:gfx950", swizzle, x, x * 0, threads=64)
    equal(y, x)
    equal(sums, x.cumsum(0))


def test_a_tile_larger_than_shared_memory_is_converted_in_rounds():
    def transpose(b, x, y):
        ws.store(y, (0, 0), ws.load(x, (0, 0), (128, 160)).T)

    x = np.arange(128 * 160, dtype=np.float32).reshape(128, 160)
    equal(run("sim:gfx942", transpose, x, np.zeros((160, 128), np.float32), threads=256)[1], x.T)


@pytest.mark.parametrize(("reductions", "barriers"), [(1, 2), (2, 2), (3, 3)])
def test_a_loop_has_only_the_barriers_that_it_needs(reductions, barriers):
    def normalise(b, x):
        with b.for_range(0, x.extents[0]) as row:
            tile = ws.load(x, (row, 0), (1, 512))
            for _ in range(reductions):
                tile = tile - tile.max()
            ws.store(x, (row, 0), tile)

    x, device = numbers(3, 512), open_device("sim:sm_90a")
    equal(run(device, normalise, x)[0], x - 9)
    assert (
        len(re.findall(r"\bbarrier\b", record(device, normalise, [x], 128)[0].to_string(False))) == barriers
    )


def test_a_branch_may_depend_on_a_reduction_but_not_on_the_thread():
    def halve(b, x):
        tile = b.var(ws.load(x, 0, (1, 256)))
        with b.while_loop(lambda: tile.max().scalar() > 1):
            tile //= 2
        ws.store(x, 0, tile)

    equal(run("sim:gfx942", halve, np.arange(256, dtype=np.int32))[0], np.arange(256) // 128)

    def diverge(b, x):
        with b.when(b.wave_id() == 0):
            ws.store(x, 0, ws.load(x, 0, (1, 256)).cumsum(1))

    with pytest.raises(
        ws.Error, match=rf"py:{diverge.__code__.co_firstlineno + 2}: .* depends on the thread"
    ):
        run("sim:gfx942", diverge, numbers(256))


def test_printing(capfd):
    def show(b):
        ws.print("5%", ws.iota((2, 3), 1) - ws.iota((2, 1), 0))
        ws.print("x", ws.iota((1, 17), 1).to(ws.bf16) / 2)

    run("sim:sm_90a", show)
    halves = " ".join(f"{i / 2:g}" for i in range(16))
    assert (
        capfd.readouterr().out == f"5%[0] = 0 1 2\n5%[1] = -1 0 1\nx[0, 0:16] = {halves}\nx[0, 16:17] = 8\n"
    )


def test_tiles_describe_themselves(b):
    tile = ws.zeros((4, 64), ws.bf16)
    text = f"{tile} {b.var(tile)} {tile.layout}".replace("\N{MULTIPLICATION SIGN}", "x")
    assert text == "<Tile 4x64 of bf16> <TileVar 4x64 of bf16> <Layout 4x64 in 64 threads of 4 slots>"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: ws.zeros((4, 8)) + ws.zeros((8, 4)), "4.8, 8.4 do not broadcast.*\n.*`transpose`"),
        (lambda b, x: ws.load(x, (0, 0), (256, 256)), "too large for the registers.*\n.*smaller tiles"),
        (lambda b, x: ws.zeros((0, 8)), "at least one row"),
        (lambda b, x: ws.zeros((4, 8)) * ws.iota((4, 8), 0), "`cast`"),
        (lambda b, x: ws.zeros((4, 8)) + x.data, "must be one number"),
        (lambda b, x: ws.zeros((4, 8)).sum(axis=2), "no axis 2"),
        (lambda b, x: ws.zeros((4, 8))[4], r"no 1.8 slice at \(4, 0\)"),
        (lambda b, x: ws.zeros((4, 8)).scalar(), "only a 1.1 tile"),
        (lambda b, x: ws.zeros((4, 8)).convert(ws.Layout()), "cannot hold a 4.8 tile"),
        (lambda b, x: ws.load(x, 0, (1, 8)), "one entry for each axis"),
        (lambda b, x: ws.load(x, (0, 0), (1, 8), mask=ws.zeros((1, 8))), "a mask is of i1"),
        (lambda b, x: ws.top_k(ws.zeros((4, 8)), 9, 1), "from 1 to 8, not 9"),
        (lambda b, x: ws.reduce(ws.zeros((4, 8)), 1, lambda p, q: p < q), r"must give the same, not \(i1\)"),
        (lambda b, x: b.var(ws.zeros((4, 1))).__iadd__(ws.zeros((4, 8))), "4.1 cannot take a 4.8 tile"),
        (lambda b, x: ws.max(ws.zeros((4, 8)), 1), "`axis=1`.*`ws.maximum"),
        (lambda b, x: ws.min(b.var(ws.zeros((4, 8))), -2), "`axis=-2`.*`ws.minimum"),
        (lambda b, x: ws.load(x, (2**60, 0), (16, 16)), "index 1152921504606846976 is too large"),
        (lambda b, x: ws.load(vector(b), 0, (1, 8), shift=(5, 0)), "no rows to shift by"),
        (lambda b, x: ws.load(vector(b), 0, (8, 1), shift=(0, 5)), "no columns to shift by"),
        (lambda b, x: ws.load(vector(b), 0, (1, 8), axes=(7, 9)), "has only one"),
        (lambda b, x: bool(ws.zeros((1, 1)) > 0), "`ws.where`"),
    ],
)
def test_a_mistake_names_its_line_and_a_way_out(b, mistake, message):
    x = b.tensor_param("x", ws.TensorFormat(ws.f32))
    with pytest.raises(
        ws.Error, match=f"(?s)^test_tile_values.py:{mistake.__code__.co_firstlineno}: .*{message}"
    ):
        mistake(b, x)


def test_a_tile_cannot_leave_the_body_that_made_it(b):
    def total_of_a_loop():
        total = ws.zeros((4, 8))
        with b.for_range(0, 3):
            total = total + 1
        return total.sum()

    with pytest.raises(ws.Error, match=r"b\.var"):
        total_of_a_loop()


def test_the_current_builder_is_the_latest_unfinished_one(b):
    inner = ws.Builder("inner", b.target, threads=128)
    assert ws.current_builder().threads == 128
    inner.finish()
    assert ws.current_builder().threads == 64


def reverse_rows(b, x):
    ws.store(x, (0, 0), ws.load(x, (31 - ws.iota((32, 1), 0), 0), (32, 32)))


def shift_down(b, x):
    ws.store(x, (0, 0), ws.load(x, (0, 0), (32, 32), shift=(-1, 0)))


def reverse_offsets(b, x):
    offsets = ws.iota((1, 1024), 1)
    ws.store(x.data, 1023 - offsets, ws.load(x.data, offsets))


def add_transpose_in_shared(b, x):
    tile, shared = ws.load(x, (0, 0), (32, 32)), ws.SharedTile(b, "s", ws.SharedFormat(ws.f32, (32, 32)))
    ws.store(shared, tile)
    b.barrier()
    ws.store(shared, ws.load(shared).T + tile)
    b.barrier()
    ws.store(x, (0, 0), ws.load(shared))


def add_shifted_atomically(b, x):
    ws.atomic(ws.AtomicOp.add, x, (0, 0), ws.load(x, (0, 0), (32, 32), shift=(-1, 0)))


@pytest.mark.parametrize("name", ["sim:sm_90a", "sim:gfx950", "cuda"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (reverse_rows, lambda x: x[::-1]),
        (shift_down, lambda x: np.vstack([0 * x[:1], x[:-1]])),
        (reverse_offsets, lambda x: x[::-1, ::-1]),
        (add_transpose_in_shared, lambda x: x.T + x),
        (add_shifted_atomically, lambda x: x + np.vstack([0 * x[:1], x[:-1]])),
    ],
)
def test_a_store_may_replace_what_was_read_at_other_addresses(name, body, expected):
    device, x = open_device(name), numbers(32, 32)
    equal(run(device, body, x)[0], expected(x))
    assert not device.is_simulated or device.report().is_clean


def test_an_update_of_the_same_addresses_needs_no_barrier(b):
    x = b.tensor_param("x", ws.TensorFormat(ws.f32))
    shift = (b.block_id(), 0)
    ws.store(x, (0, 0), ws.load(x, (0, 0), (32, 32), shift=shift) + b.load(x.data), shift=shift)
    assert "barrier" not in str(b.finish())


@pytest.mark.parametrize(
    "write",
    [
        lambda b, x: ws.store(x, (0, 0), ws.zeros((8, 8))),
        lambda b, x: ws.store(x.data, ws.iota((1, 8), 1), 0),
        lambda b, x: ws.store(ws.SharedTile(b, "s", ws.SharedFormat(ws.f32, (8, 8))), ws.zeros((8, 8))),
        lambda b, x: ws.atomic(ws.AtomicOp.add, x, (0, 0), ws.zeros((8, 8))),
    ],
)
def test_the_whole_block_must_reach_a_store(b, write):
    x = b.tensor_param("x", ws.TensorFormat(ws.f32))
    with b.when(b.thread_id() == 0):
        write(b, x)
    with pytest.raises(
        ws.Error, match=f"^test_tile_values.py:{write.__code__.co_firstlineno}: .*whole block"
    ):
        b.finish()


@pytest.mark.parametrize(
    ("use", "role"),
    [
        (lambda x, own: ws.iota((8, 8), 0) + own, "scalar operand"),
        (lambda x, own: ws.full((8, 8), own), "value"),
        (lambda x, own: ws.load(x, (own, 0), (8, 8)), "index"),
        (lambda x, own: ws.load(x, (0, 0), (8, 8), shift=(own, 0)), "shift"),
        (lambda x, own: ws.load(x, (0, 0), (8, 8), mask=own < 3), "mask"),
        (lambda x, own: ws.load(x, (0, 0), (8, 8), fill=ws.cast(own, ws.f32)), "fill"),
        (lambda x, own: ws.load(x.data + own, ws.iota((8, 8), 0)), "pointer"),
        (lambda x, own: ws.rand(own, (0, 0), (8, 8)), "seed"),
    ],
)
def test_a_scalar_beside_a_tile_is_the_same_in_every_thread(b, use, role):
    use(b.tensor_param("x", ws.TensorFormat(ws.f32)), b.thread_id())
    with pytest.raises(
        ws.Error, match=f"^test_tile_values.py:{use.__code__.co_firstlineno}: a tile's {role} "
    ):
        b.finish()


def test_maximum_and_minimum_are_elementwise():
    def clamp(b, x):
        ws.store(x, 0, ws.min(ws.minimum(ws.maximum(ws.load(x, 0, (1, 64)), -1), 1) * 3, 2))

    x = numbers(64)
    equal(run("sim:sm_90a", clamp, x)[0], np.minimum(x.clip(-1, 1) * 3, 2))


@pytest.mark.parametrize("shift", [(5, 0), (0, 5)])
def test_one_element_of_a_vector_shifts_either_way(shift):
    def pick(b, x, y):
        ws.store(y, 0, ws.load(x, 0, (1, 1), shift=shift))

    equal(run("sim:sm_90a", pick, np.arange(8, dtype=np.float32), np.zeros(1, np.float32))[1], [5])


def test_the_simulator_reports_an_index_that_would_wrap():
    def far(b, x, index):
        ws.store(x, (0, 0), ws.load(x, (b.load(index.data), 0), (16, 16)))

    equal(run("sim:gfx950", far, numbers(16, 16), np.array([2**40]))[0], 0)
    with pytest.raises(ws.Error, match=f"the index {2**60} is too large"):
        run(ws.Device.open("sim:gfx950"), far, numbers(16, 16), np.array([2**60]))


def test_tma_is_fenced_from_a_conversion_that_is_recorded_late():
    def product(b, x, z, y):
        early, sums = ws.load(z, (0, 0), (64, 64)), b.var(ws.zeros((64, 64)))
        tiles = [ws.tiles(x, (0, None), (64, 16)), ws.tiles(x, (None, 0), (16, 64))]
        for _, (left, right) in ws.pipelined(4, tiles):
            sums.value = ws.dot(left, right, sums)
        ws.store(y, (0, 0), sums + early.to(ws.f32))

    arrays = [numbers(64, 64, dtype=dtype) for dtype in (np.float16, np.int8, np.float32)]
    text = str(record(open_device("sim:sm_90a"), product, arrays, 128)[0])
    assert "fence_async_proxy" in text[text.index("store") : text.index("tma_load")]
