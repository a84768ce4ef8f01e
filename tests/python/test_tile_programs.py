"""Random programs of tile values, held to NumPy over shapes, layouts, types and thread counts.

The elements are small whole numbers, so every type and every order of summation gives the exact result.
"""

import os
import random

import numpy as np
import pytest
from tile_kernels import DEVICES, open_device, run

import wavesmith as ws

SIZES = [1, 1, 2, 3, 4, 5, 8, 12, 16, 24, 32, 33, 64, 100, 128, 200]
THREADS = [64, 64, 128, 128, 192, 256, 96, 48, 512]
ELEMENTS = [ws.i8, ws.i16, ws.i32, ws.i64, ws.f16, ws.bf16, ws.f32, ws.f32, ws.f64]
MOST_ELEMENTS = 2048
MODULUS = 7


def factors(number):
    for prime in range(2, number + 1):
        while number % prime == 0:
            yield prime
            number //= prime


def random_layout(rng, shape, threads):
    """Any order of digits, with some that replicate and some that overhang."""
    pending = list(factors(threads))
    if rng.random() < 0.2:
        rng.shuffle(pending)
    pending = [(True, place, count) for place, count in enumerate(pending)]
    rng.shuffle(pending)
    reached, digits = [1, 1], []
    while pending or reached[0] < shape[0] or reached[1] < shape[1]:
        short = [axis for axis in (0, 1) if reached[axis] < shape[axis]]
        takes_thread = pending and (not short or rng.random() < 0.75)
        is_thread, place, count = (
            pending.pop() if takes_thread else (False, rng.random(), rng.choice([2, 2, 2, 3]))
        )
        if is_thread and rng.random() < (0.1 if short else 0.8):
            digits.append((place, ws.LayoutDigit(True, count, ws.Axis.column, 0)))
            continue
        axis = rng.choice(short or [0, 1])
        digits.append((place, ws.LayoutDigit(is_thread, count, ws.Axis(axis), reached[axis])))
        reached[axis] *= count
    return ws.Layout.of_digits([digit for _, digit in sorted(digits, key=lambda pair: pair[0])])


def compose(earlier, later):
    """Of the maps h -> a h + c, which does not commute."""
    return earlier[0] * later[0] % MODULUS, (earlier[1] * later[0] + later[1]) % MODULUS


class Program:
    """Each step takes a tile and its array, and gives new ones. Inputs are windows of a few tensors."""

    def __init__(self, seed, b, sources, arrays):
        self.rng = random.Random(seed)
        self.b = b
        self.sources = list(zip(sources, arrays, strict=True))
        self.element = self.rng.choice(ELEMENTS)
        self.steps = []

    def any_shape(self):
        while True:
            shape = self.rng.choice(SIZES), self.rng.choice(SIZES)
            if shape[0] * shape[1] <= MOST_ELEMENTS:
                return shape

    def small(self, tile, array):
        """Back to the program's type, and to -3..3."""
        return ((tile.to(ws.i32) + 3) % MODULUS - 3).to(self.element), (array + 3) % MODULUS - 3

    def new(self, shape):
        rng = self.rng
        if rng.random() < 0.2:
            axis = rng.randrange(2)
            return self.small(ws.iota(shape, axis), np.indices(shape)[axis])
        tensor, array = rng.choice(self.sources)
        index = [rng.randrange(-(-extent // size)) for extent, size in zip(array.shape, shape, strict=True)]
        shift = rng.choice([(0, 0), (0, 0), (-1, -3), (2, 8)])
        rows, columns = (np.indices(shape)[axis] + index[axis] * shape[axis] + shift[axis] for axis in (0, 1))
        inside = (rows >= 0) & (rows < array.shape[0]) & (columns >= 0) & (columns < array.shape[1])
        fill = rng.randrange(3)
        zero = rng.choice([0, ws.block_id(), ws.cast(ws.block_id(), ws.i64)])
        tile = ws.load(tensor, tuple(at + zero for at in index), shape, shift=shift, fill=fill)
        pair = (
            tile.to(self.element),
            np.where(inside, array[rows * inside, columns * inside], fill).astype(np.int64),
        )
        return self.convert(*pair) if rng.random() < 0.3 else pair

    def convert(self, tile, array):
        layout = random_layout(self.rng, array.shape, self.b.threads)
        return tile.convert(layout) if layout.slots <= 48 else tile, array

    def combine(self, tile, array):
        other, values = self.new(tuple(self.rng.choice([1, size, size]) for size in array.shape))
        return self.rng.choice(
            [
                lambda: self.small(tile + other, array + values),
                lambda: self.small(other * tile, array * values),
                lambda: (ws.where(tile < other, -other, tile), np.where(array < values, -values, array)),
            ]
        )()

    def reduce(self, tile, array):
        axis = self.rng.choice([0, 1, 1, None])
        name = self.rng.choice(
            ["sum", "max", "min", "generic", *(["argmax", "argmin"] if axis is not None else [])]
        )
        if name == "generic":
            result = ws.reduce(tile.to(ws.i32), axis, lambda one, other: one + other + 1) + 1
            reduced = self.small(result, (array + 1).sum(axis, keepdims=True))
        else:
            reduced = self.small(getattr(tile, name)(axis), getattr(array, name)(axis, keepdims=True))
        return reduced if self.rng.random() < 0.3 else self.small(tile - reduced[0], array - reduced[1])

    def scan(self, tile, array):
        axis, reverse = self.rng.randrange(2), self.rng.random() < 0.5
        order = np.flip(array, axis) if reverse else array
        if self.rng.random() < 0.5:
            result, expected = tile.cumsum(axis, reverse=reverse), order.cumsum(axis)
        else:
            whole = tile.to(ws.i32)
            result = ws.scan((abs(whole) + 1, whole + 3), axis, compose, reverse=reverse)[1]
            state, lines = 0, []
            for line in np.moveaxis(order, axis, 0):
                lines.append(state := (state * (abs(line) + 1) + line + 3) % MODULUS)
            expected = np.stack(lines, axis)
        return self.small(result, np.flip(expected, axis) if reverse else expected)

    def sort(self, tile, array):
        axis, descending = self.rng.randrange(2), self.rng.random() < 0.5
        tile, array = self.small(tile, array)  # No -0.
        order = np.argsort(-array if descending else array, axis, kind="stable")
        if self.rng.random() < 0.5:
            return ws.sort(tile, axis, descending=descending), np.take_along_axis(array, order, axis)
        payload, values = self.new(array.shape)
        keys, payload = ws.sort((tile, payload), axis, descending=descending)
        return self.small(keys + payload, np.take_along_axis(array + values, order, axis))

    def top_k(self, tile, array):
        axis = self.rng.randrange(2)
        k = min(array.shape[axis], self.rng.choice([1, 2, 3, 20]))
        tile, array = self.small(tile, array)
        order = np.argsort(-array, axis, kind="stable").take(range(k), axis)
        values, indices = ws.top_k(tile, k, axis)
        return self.small(values.to(ws.i32) + indices, np.take_along_axis(array, order, axis) + order)

    def histogram(self, tile, array):
        axis, bins = self.rng.choice([0, 1, None]), self.rng.randint(1, 5)
        counts = [(array == number).sum(axis, keepdims=True) for number in range(bins)]
        return self.small(
            ws.histogram(tile.to(ws.i32), bins, axis), np.concatenate(counts, 0 if axis == 0 else 1)
        )

    def transpose(self, tile, array):
        return tile.T, array.T

    def reshape(self, tile, array):
        rows = self.rng.choice([size for size in range(1, 257) if array.size % size == 0])
        return tile.reshape((rows, array.size // rows)), array.reshape(rows, -1)

    def slice(self, tile, array):
        starts = [self.rng.choice([0, size // 2, self.rng.randrange(size)]) for size in array.shape]
        window = tuple(slice(start, start + self.rng.choice([1, 16, 1000, 1000])) for start in starts)
        return tile[window], array[window]

    def join(self, tile, array):
        axis = self.rng.randrange(2)
        if array.size > MOST_ELEMENTS // 2:
            return tile, array
        other, values = self.new(array.shape)
        if self.rng.random() < 0.5:
            return ws.join([other, tile], axis), np.concatenate([values, array], axis)
        joined = np.stack([array, values], axis + 1)
        return ws.interleave([tile, other], axis), joined.reshape(
            (-1, array.shape[1]) if axis == 0 else (len(array), -1)
        )

    def split(self, tile, array):
        axis = self.rng.randrange(2)
        parts = next(factors(array.shape[axis]), 1)
        part = self.rng.randrange(parts)
        return ws.split(tile, parts, axis)[part], array.take(range(part, array.shape[axis], parts), axis)

    def through_shared_memory(self, tile, array):
        form = ws.SharedFormat(self.element, array.shape, transposed=self.rng.random() < 0.5)
        if array.size * ws.byte_size(self.element) > 4096:
            return tile, array
        shared = ws.SharedTile(self.b, "shared", form)
        ws.store(shared, tile)
        self.b.barrier()
        return ws.load(shared), array

    def loop(self, tile, array):
        other, values = self.new(array.shape)
        axis = self.rng.randrange(2)
        carried = self.b.var(tile)
        with self.b.for_range(0, ws.block_id() + 3) as step:
            with self.b.when(step != 1):
                carried.value = -carried
            carried.value = ws.min(carried.max(axis) - other, carried + 1)
        for count in range(3):
            array = array if count == 1 else -array
            array = np.minimum(array.max(axis, keepdims=True) - values, array + 1)
        return self.small(carried.value, array)

    def record(self):
        steps = [self.convert, self.convert, self.combine, self.combine, self.reduce, self.reduce, self.scan]
        steps += [self.sort, self.top_k, self.histogram, self.transpose, self.reshape, self.slice, self.join]
        steps += [self.split, self.through_shared_memory, self.loop]
        tile, array = self.new(self.any_shape())
        for step in self.rng.choices(steps, k=3):
            self.steps.append(f"{step.__name__}{array.shape}")
            tile, array = step(tile, array)
        return tile, array


def check_program(device, seed):
    rng = np.random.default_rng(seed)
    inputs = [rng.integers(-3, 4, shape) for shape in [(40, 64), (37, 50), (48, 33)]]
    inputs = [
        inputs[0].astype(np.float16),
        inputs[1].astype(np.int32),
        np.asfortranarray(inputs[2], np.float32),
    ]
    expected = np.full((32, 64), 9, np.float32, order=rng.choice(["C", "F"]))
    before, threads, notes = expected.copy("K"), int(rng.choice(THREADS)), []
    flat = np.zeros(MOST_ELEMENTS, np.int32)

    def body(b, window, total, *sources):
        program = Program(seed, b, sources, inputs)
        tile, array = program.record()
        notes.append(f"seed {seed}: {program.steps} of {program.element} in {threads} threads")
        ws.store(window, (0, 0), tile)
        expected[: array.shape[0], : array.shape[1]] = array[:32, :64]
        cells = ws.iota(array.shape, 0) * array.shape[1] + ws.iota(array.shape, 1)
        ws.atomic(ws.AtomicOp.add, total, cells, tile.to(ws.i32))
        flat[: array.size] = array.ravel()

    window, total, *_ = run(device, body, before, flat.copy(), *inputs, threads=threads)
    np.testing.assert_array_equal(total, flat, notes[0])
    np.testing.assert_array_equal(window, expected, notes[0])


@pytest.mark.parametrize("name", DEVICES)
def test_random_programs_agree_with_numpy(name):
    count = {"sim": 25, "emu": 4}.get(name[:3], 100) * (20 if os.environ.get("WAVESMITH_TEST_LONG") else 1)
    device = open_device(name)
    for seed in range(count):
        check_program(device, DEVICES.index(name) * 100_000 + seed)
