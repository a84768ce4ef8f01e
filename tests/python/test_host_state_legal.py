"""A body's temporaries, notes and caches stay legal, and give the right sum."""

import collections
import configparser
import contextlib
import decimal
import fractions
import functools
import hashlib
import io
import itertools
import logging
import pathlib
import pprint
import re
import struct
import sys
import threading
import time
import types
from unittest import mock

import numpy as np
import pytest
from host_state import Cursor, FourTimes, four_times, never, pipeline_of, sum_of

import wavesmith as ws

LOG = logging.getLogger("kernels")
LEGAL = []


def legal(pattern):
    LEGAL.append(pattern)


@legal
def var_in_any_container(b, x, total):
    cursor, sums = Cursor(b, b.var(x)), {"all": [total]}
    with b.for_range(0, 4):
        sums["all"][0] += cursor.take()


@legal
def containers_of_the_bodys_own(b, x, total):
    for half in range(2):
        with b.for_range(0, 1):
            terms, offsets = [], itertools.count(2 * half)
            cursor = Cursor(b, x + next(offsets))
            terms += [cursor.take(), cursor.take()]
            total += sum(terms)


@legal
def scratch_attribute(b, x, total):
    holder = types.SimpleNamespace(term=None, total=total)
    with b.for_range(0, 4) as i:
        holder.total += 0
        holder.term = b.load(x + i)
        holder.total += holder.term


@legal
def scratch_attribute_set_by_a_method(b, x, total):
    cursor = Cursor(b, x)
    for first in (0, 2):
        with b.for_range(first, first + 2) as i:
            cursor.fetch(i)
            total += cursor.fetched


@legal
def scratch_attribute_of_an_argument(b, x, total):
    def fetch(cursor, notes, i):
        notes.append(i)
        cursor.fetched = b.load(cursor.p + i)
        return cursor.fetched

    cursor, notes = Cursor(b, x), []
    with b.for_range(0, 4) as i:
        total += fetch(cursor, notes, i)


@legal
def scratch_items(b, x, total):
    fresh, used, named = [None] * 2, [x] * 2, {}
    with b.for_range(0, 2) as i:
        for k in range(2):
            used[k] = x + 2 * i + k
        for k in range(2):
            fresh[k] = b.load(used[k])
        named["sum"] = sum(fresh)
        total += named["sum"]


@legal
def scratch_grid(b, x, total):
    registers = [[0, 0], [0, 0]]
    with b.for_range(0, 1):
        for m, n in itertools.product(range(2), repeat=2):
            registers[m][n] = b.load(x + 2 * m + n)
        for row in range(2):
            total += registers[row][0] + registers[row][1]


@legal
def scratch_items_beside_an_unrelated_test_for_none(b, x, total, bias=None):
    registers = [None] * 2
    with b.for_range(0, 1):
        for half in range(2):
            for k in range(2):
                registers[k] = b.load(x + 2 * half + k)
            total += sum(registers) if bias is None else bias


@legal
def scratch_items_that_a_helper_fills(b, x, total):
    def fill(items, first):
        for k in range(len(items)):
            items[k] = b.load(x + first + k)

    registers = [0, 0]
    with b.for_range(0, 2) as i:
        fill(registers, 2 * i)
        total += sum(registers)


@legal
def scratch_items_behind_a_class(b, x, total):
    class Fragment:
        def __init__(self):
            self.registers = [0]

        def __setitem__(self, k, value):
            self.registers[k] = value

        def __getitem__(self, k):
            return self.registers[k]

    fragment = Fragment()
    with b.for_range(0, 4) as i:
        fragment[0] = b.load(x + i)
        total += fragment[0]


@legal
def scratch_arrays(b, x, total):
    scales, offsets, registers = np.zeros(2, int), np.ones(2, int), np.empty((1, 1), object)
    with b.for_range(0, 4) as i:
        scales[:] = 1
        offsets[0] = 0
        registers[0, 0] = b.load(x + i + offsets[0])
        total += registers[0, 0] * scales.max()


@legal
def scratch_list_that_is_replaced(b, x, total):
    terms = []
    with b.for_range(0, 4) as i:
        terms[:] = [b.load(x + i)]
        total += sum(terms)


@legal
def temporary_under_a_build_time_if(b, x, total, is_on=True):
    term = 0
    with b.for_range(0, 4) as i:
        if is_on:
            term = b.load(x + i)
        if is_on:
            total += term


@legal
def notes_that_are_only_printed(b, x, total):
    notes, by_kind = [], collections.defaultdict(list)
    with b.for_range(0, 4) as i:
        notes.append("load")
        by_kind["loads"].append("x")
        total += b.load(x + i)
    print(f"{len(notes)} notes:", ", ".join(notes))
    LOG.info("%s", by_kind)


@legal
def notes_that_stages_share(b, x, total):
    class Stage:
        def __init__(self, first):
            self.first, self.notes = first, notes

        def record(self):
            with b.for_range(self.first, self.first + 2) as i:
                self.notes.append("load")
                total.value += b.load(x + i)

    notes = []
    stages = [Stage(0), Stage(2)]
    for stage in stages:
        stage.record()


@legal
def caches_by_setdefault_and_by_exception(b, x, total):
    squares, cubes = {}, {}

    def square(n):
        return squares.setdefault(n, n * n)

    def cube(n):
        try:
            return cubes[n]
        except KeyError:
            cubes[n] = n**3
            return cubes[n]

    with b.for_range(0, 4) as i:
        total += b.load(x + i) * square(1) * cube(1)
    total *= square(1) * cube(1)


@legal
def enumerated_generator_that_yields_after_its_loop(b, x, total):
    def halves():
        for first in (0, 2):
            half = b.var(0)
            with b.for_range(first, first + 2) as i:
                half += b.load(x + i)
            yield half

    for k, half in enumerate(halves()):
        total += half + k - k


@legal
def scratch_list_that_is_cleared(b, x, total):
    terms = []
    with b.for_range(0, 4) as i:
        terms.clear()
        terms.append(b.load(x + i))
        total += sum(terms)


@legal
def state_that_is_put_back(b, x, total):
    stack = [x]
    with b.for_range(0, 4) as i:
        stack.append(stack[-1] + i)
        total += b.load(stack[-1])
        stack.pop()
    total += b.load(stack[-1]) - 1


@legal
def state_that_is_set_again_afterwards(b, x, total):
    notes = {"last": 0}
    with never(b):
        notes["last"] = 1
    notes = {"last": 10}
    total += notes["last"]


@legal
def printing_logging_and_notes(b, x, total):
    notes, text = [], io.StringIO()

    def note(thing):
        notes.append(thing)

    with b.for_range(0, 4) as i:
        print("recording", i)
        print("recording", file=text)
        sys.stderr.write("recording\n")
        LOG.warning("recording %s", i)
        notes.append(i)
        note(i)
        total += b.load(x + i)
    LOG.warning("recorded")


@legal
def caches(b, x, total):
    squares = {}

    def square(n):
        if n not in squares:
            squares[n] = n * n
        return squares[n]

    @functools.cache
    def cube(n):
        return n**3

    class Sizes:
        @functools.cached_property
        def one(self):
            return 1

    sizes = Sizes()
    with b.for_range(0, 4) as i:
        total += b.load(x + i) * square(1) * cube(1) * sizes.one
    total *= square(1) * cube(1) * sizes.one


@legal
def own_context_managers(b, x, total):
    loop = FourTimes(b)
    with loop, four_times(b) as j, b.when(loop.index == j):
        total += b.load(x + j)


@legal
def indices_gathered_by_an_exit_stack(b, x, total):
    with contextlib.ExitStack() as stack:
        indices = []
        for side in (2, 2):
            indices.append(stack.enter_context(b.for_range(0, side)))
        total += b.load(x + 2 * indices[0] + indices[1])


@legal
def state_that_another_thread_changes(b, x, total):
    shared = types.SimpleNamespace(scale=1, ticks=0)
    began, ticked = threading.Event(), threading.Event()

    def tick():
        began.wait()
        shared.ticks += 1
        ticked.set()

    threading.Thread(target=tick).start()
    with b.for_range(0, 4) as i:
        began.set()
        ticked.wait()
        total += b.load(x + i) * shared.scale
    total *= shared.ticks


@legal
def library_objects_that_are_only_read(b, x, total):
    pattern, path, half = re.compile(r"\d"), pathlib.Path("a/1"), fractions.Fraction(1, 2)
    match, digest, packer = pattern.match("1"), hashlib.md5(b"a"), struct.Struct("i")
    settings, one, ready = configparser.ConfigParser(), decimal.Decimal(1), threading.Event()
    settings["a"] = {"scale": "1"}
    with b.for_range(0, 4) as i:
        scale = int(pattern.findall(str(path))[0]) * int(match.group()) * int(2 * half) * int(one)
        scale *= settings.getint("a", "scale") * packer.unpack(packer.pack(1))[0]
        total += b.load(x + i) * scale * (len(digest.hexdigest()) // 32) + int(ready.is_set())


@legal
def lock_that_another_thread_lets_go(b, x, total):
    lock = threading.Lock()
    lock.acquire()
    let_go = threading.Timer(0.05, lock.release)
    let_go.start()
    with b.for_range(0, 4) as i, lock:
        total += b.load(x + i)
    with lock:
        total += 0


@legal
def stages_that_take_a_lock(b, x, total):
    class Stage:
        def __init__(self):
            self.lock = threading.Lock()

        def record(self, i):
            with self.lock:
                LOG.info("recording")
            self.lock.acquire()
            total.value += b.load(x + i)
            self.lock.release()

    stages = [Stage()]
    with b.for_range(0, 4) as i:
        for stage in stages:
            stage.record(i)


@legal
def spies_and_a_hash_of_what_is_recorded(b, x, total):
    printer = pprint.PrettyPrinter(stream=io.StringIO())
    load, note, digest = mock.Mock(wraps=b.load), mock.Mock(), hashlib.md5()
    with b.for_range(0, 4) as i:
        note.recorded(i)
        printer.pprint(i)
        digest.update(b"load")
        total += load(x + i)
    print(digest.hexdigest())


@legal
def buffer_that_is_only_read(b, x, total):
    scales = ws.Device.open("sim:gfx950").upload(np.ones(1, np.int32))
    with b.for_range(0, 4) as i:
        sys.stderr.write("recording\n")
        total += b.load(x + i) * int(scales.download()[0]) * scales.size


@legal
def cached_list_that_is_only_read(b, x, total):
    offsets = functools.cache(lambda n: list(range(n)))
    with b.for_range(0, 2) as i:
        both = offsets(2)
        total += b.load(x + 2 * i + both[0]) + b.load(x + 2 * i + offsets(2)[1])


@legal
def gathered_passes_that_nothing_reads(b, x, total):
    def passes(first):
        with b.for_range(first, first + 1) as i:
            yield i

    def add(i):
        total.value += b.load(x + i)

    [add(i) for i in passes(0)]
    _ = [add(i) for i in passes(1)]
    list(map(add, passes(2)))
    with contextlib.ExitStack() as stack:
        (i,) = [stack.enter_context(contextlib.contextmanager(passes)(first)) for first in list([3])]
        add(i)


@legal
def gathered_results_of_whole_loops(b, x, total):
    def half(first):
        part = b.var(0)
        with b.for_range(first, first + 2) as i:
            part += b.load(x + i)
        return part

    def halves():
        yield half(2)

    total += sum([half(first) for first in (0,)]) + sum(halves())


@pytest.mark.parametrize("pattern", LEGAL)
def test_what_no_other_pass_sees_is_legal(pattern):
    assert sum_of(pattern) == 10


def test_notes_may_be_read_once_the_kernel_is_finished(b):
    def text_of(builder):
        return str(builder.finish())

    notes = []
    with b.for_range(0, 4):
        notes.append("loop")
    assert "for_range" in text_of(b)
    assert notes == ["loop"]


def test_ping_pong_bodies_may_share_a_temporary():
    b = ws.Builder("kernel", ws.Target.named("gfx950"), threads=512)
    pipeline, steps, strips = pipeline_of(b, 3)
    total, shared = b.var(0.0), {}

    def read(tiles):
        shared["corner"] = b.load(tiles[0].at(0, 0))

    def compute(_):
        total.value += shared["corner"]

    pipeline.run_ping_pong(steps, strips, read, compute)
    assert "set_priority" in str(b.finish())


def test_large_objects_are_not_searched(b):
    model = types.SimpleNamespace(weights=np.zeros((1 << 14, 1 << 14), np.float32), rows=[[]] * 1_000_000)
    total = b.var(0.0)
    start = time.process_time()
    for k in range(50):
        with b.for_range(0, model.weights.shape[0]):
            total += model.weights[k, 0] * model.weights[k][1] + len(model.weights) + len(model.rows)
    assert time.process_time() - start < 2
