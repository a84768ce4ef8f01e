"""State that a body changes, and that its next pass or later code reads, is refused however it is reached.

Each pattern gets a pointer to 1, 2, 3, 4 and a Var to add to.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import io
import itertools
import logging
import mmap
import queue
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest

import wavesmith as ws

OFFSET = 0
SETTINGS = types.ModuleType("settings")
LOG = logging.getLogger("kernels")
REFUSED, LEGAL = [], []


def refused(name):
    return lambda pattern: REFUSED.append(pytest.param(pattern, name, id=pattern.__name__))


def legal(pattern):
    LEGAL.append(pattern)


def sum_of(pattern):
    device = ws.Device.open("sim:gfx950")
    b = ws.Builder("kernel", device.target, threads=64)
    total = b.var(0)
    pattern(b, b.param("x", ws.pointer_to(ws.i32)), total)
    b.store(b.param("out", ws.pointer_to(ws.i32)), total)
    out = device.allocate(ws.i32, 1)
    device.load(b.finish()).launch(1, device.upload(np.arange(1, 5, dtype=np.int32)), out)
    return out.download()[0]


def never(b):
    return b.when(b.thread_id() < 0)


def pipeline_of(b, stages=2):
    tensor = b.tensor_param("a", ws.TensorFormat(ws.f32, alignment=16, extent_multiple=4))
    loader = ws.TileLoader(b, tensor, (16, 16))
    return ws.Pipeline(b, [loader], stages), (0, 4), [loader.row(0)]


def steps_of(b):
    pipeline, steps, strips = pipeline_of(b)
    return pipeline.run(steps, strips)


class Cursor:
    shared = 0

    def __init__(self, b, p):
        self.b, self.p = b, p

    def take(self):
        value = self.b.load(self.p)
        self.p += 1
        return value

    @property
    def next(self):
        return self.take()

    def fetch(self, i):
        self.fetched = self.b.load(self.p + i)


class Slotted:
    __slots__ = ("p",)


@contextlib.contextmanager
def four_times(b):
    with b.for_range(0, 4) as i:
        yield i


class FourTimes:
    def __init__(self, b, after_pass=None):
        self.block, self.index, self.after_pass = b.for_range(0, 4), None, after_pass

    def __enter__(self):
        self.index = self.block.__enter__()
        return self

    def __exit__(self, *exception):
        if self.after_pass:
            self.after_pass()
        return self.block.__exit__(*exception)


# Each of these makes a function that gives x, then x + 1 and so on, when Python calls it again and again.
def list_item(x):
    pointers = [x - 1]

    def advance():
        pointers[0] += 1
        return pointers[0]

    return advance


def nested_containers(x):
    state = {"a": ([{"p": x - 1}],)}

    def advance():
        for inner in state.values():
            inner[0][0]["p"] += 1
        return state["a"][0][0]["p"]

    return advance


def dict_counter(x):
    counts = {}

    def advance(key="k"):
        counts[key] = counts.get(key, -1) + 1
        return counts[key]

    return lambda: x + advance()


def closure_cell(x):
    def advance():
        nonlocal x
        x += 1
        return x - 1

    return advance


def global_name(x):
    def advance():
        global OFFSET
        OFFSET += 1
        return x + OFFSET

    return advance


def computed_global(x):
    def advance():
        globals()["offset".upper()] += 1
        return x + OFFSET

    return advance


def module_attribute(x):
    SETTINGS.offset = 0

    def advance():
        SETTINGS.offset += 1
        return x + SETTINGS.offset

    return advance


def class_attribute(x):
    cursor = Cursor(None, x)

    def advance():
        type(cursor).shared += 1
        return x + cursor.shared

    return advance


def slot(x):
    holder = Slotted()
    holder.p = x

    def advance(holder):
        holder.p += 1
        return holder.p

    return functools.partial(advance, holder)


def computed_attribute(x):
    holder = Cursor(None, x)
    holder.p0 = x
    return lambda n=0: setattr(holder, f"p{n}", getattr(holder, f"p{n}") + 1) or x


def default_argument(x):
    def advance(seen=[]):  # noqa: B006
        seen.append(None)
        return x + len(seen)

    return advance


def function_attribute(x):
    def advance():
        advance.calls += 1
        return x + advance.calls

    advance.calls = 0
    return advance


def numpy_view(x):
    offsets = np.zeros(1 << 16, np.int32)
    view = offsets[40_000:]

    def advance():
        view[0] += 1
        return x + offsets[40_000]

    return advance


def byte_array(x):
    data = bytearray(b"\3\2\1\0")
    return lambda: x + data.pop()


def growing_set(x):
    seen = set()
    return lambda: seen.add(len(seen)) or x + len(seen)


def rotating_deque(x):
    ring = collections.deque(range(4))
    return lambda: ring.rotate() or x + ring[0]


def counter_class(x):
    counts = collections.Counter()
    return lambda: counts.update("k") or x + counts["k"]


def user_list(x):
    offsets = collections.UserList(range(4))
    return lambda: x + offsets.pop()


def waiting_queue(x):
    offsets = queue.Queue()
    offsets.put(0)
    return lambda: x + offsets.get()


def thread_local(x):
    local = threading.local()
    local.p = x
    return lambda: setattr(local, "p", local.p + 1) or local.p


def context_variable(x):
    offset = contextvars.ContextVar("offset", default=0)
    return lambda: offset.set(offset.get() + 1) and x + offset.get()


def text_stream(x):
    digits = io.StringIO("0123")
    return lambda: x + int(digits.read(1))


def written_stream(x):
    text = io.StringIO()
    return lambda: x + text.write("a") * text.tell()


def mapped_memory(x):
    memory = mmap.mmap(-1, 64)
    return lambda: x + memory.write(b"a") * memory.tell()


def helpers_argument(x):
    def bump(unused, offsets):
        offsets[0] += 1
        return offsets[0]

    def forward(offsets):
        return bump(x, offsets)

    counts = [0]
    return lambda: x + forward(counts)


def weak_proxy(x):
    holder = Cursor(None, x)
    holder.offsets, proxy = [3, 2, 1, 0], weakref.proxy(holder)
    weak_proxy.kept = holder
    return lambda: x + proxy.offsets.pop()


def cached_list(x):
    offsets = functools.cache(lambda: [3, 2, 1, 0])
    offsets()
    return lambda: x + offsets().pop()


def evaluated_text(x):
    return lambda offsets=[3, 2, 1, 0]: x + eval("offsets.pop()")


def advancing(make_iterator):
    def make(x):
        offsets = make_iterator()
        next(offsets)
        return lambda: x + next(offsets)

    return make


def drawing(draw):
    return lambda x: lambda: x + int(draw() * 4)


def delegating_generator():
    yield from range(9)


def second_round_of_a_cycle():
    offsets = itertools.cycle([0, 1])
    for _ in range(3):
        next(offsets)
    return offsets


ADVANCERS = {
    **{
        make.__name__: make
        for make in [
            *(list_item, nested_containers, dict_counter, closure_cell, global_name, computed_global),
            *(module_attribute, class_attribute, slot, computed_attribute, default_argument),
            *(function_attribute, numpy_view, byte_array, growing_set, rotating_deque, counter_class),
            *(user_list, waiting_queue, thread_local, context_variable, text_stream, weak_proxy),
            *(written_stream, mapped_memory, helpers_argument, cached_list, evaluated_text),
        ]
    },
    "list_iterator": advancing(lambda: iter([0, 1, 2])),
    "count": advancing(itertools.count),
    "cycle": advancing(second_round_of_a_cycle),
    "map": advancing(lambda: map(abs, range(9))),
    "generator": advancing(lambda: (i for i in range(9))),
    "delegating_generator": advancing(delegating_generator),
    "random": drawing(random.random),
    "own_random": drawing(random.Random(1).random),
    "numpy_random": drawing(np.random.rand),
    "numpy_generator": drawing(np.random.default_rng(1).random),
}


def in_for_range(b, step):
    with b.for_range(0, 4):
        step()


def in_while_body(b, step):
    with b.while_loop(lambda: b.thread_id() < 0):
        step()


def in_while_condition(b, step):
    with b.while_loop(lambda: step() < 0):
        pass


def in_when(b, step):
    with never(b):
        step()
    step()


def in_a_helpers_when(b, step):
    def helper():
        with never(b):
            step()

    helper()
    step()


def in_pipeline(b, step):
    for _ in steps_of(b):
        step()


def in_wrapped_pipeline(b, step):
    def steps():
        yield from steps_of(b)

    for _ in steps():
        step()


def in_generator_manager(b, step):
    with four_times(b):
        step()


def in_class_manager(b, step):
    with FourTimes(b):
        step()


def in_managers_exit(b, step):
    with FourTimes(b, step):
        pass


def in_exit_stack(b, step):
    with contextlib.ExitStack() as stack:
        stack.enter_context(b.for_range(0, 4))
        step()


def in_ping_pong(b, step):
    pipeline, steps, strips = pipeline_of(b, 3)
    pipeline.run_ping_pong(steps, strips, lambda _: None, lambda _: step())


BODIES = [
    *(in_for_range, in_while_body, in_while_condition, in_when, in_a_helpers_when, in_pipeline),
    *(in_wrapped_pipeline, in_generator_manager, in_class_manager, in_managers_exit, in_exit_stack),
    in_ping_pong,
]


@pytest.mark.parametrize("make", ADVANCERS.values(), ids=ADVANCERS)
def test_state_behind_a_call_is_refused_in_every_kind_of_body(make):
    for body in BODIES:
        b = ws.Builder("kernel", ws.Target.named("gfx950"), threads=512)
        advance = make(b.param("x", ws.pointer_to(ws.i32)))
        # Where a Value of the body's is used after it, that is the error.
        with pytest.raises(
            ws.Error, match=r"(?s)^test_host_state\.py:\d+: .*(this block.*b\.var|which made it)"
        ):
            body(b, lambda b=b, advance=advance: b.load(advance()))


@refused(r"pointers\[0\]")
def item(b, x, total):
    pointers = [x]
    with b.for_range(0, 4):
        total += b.load(pointers[0])
        pointers[0] += 1


@refused(r"pointers\[1\]")
def item_by_variable(b, x, total):
    pointers = [x, x]
    with b.for_range(0, 4):
        for k in range(1, 2):
            total += b.load(pointers[k])
            pointers[k] = x + 1


@refused(r"buffers\[.\]")
def double_buffer(b, x, total):
    buffers = [b.constant(ws.i32, 0)] * 2
    with b.for_range(0, 2) as i:
        for ahead, behind in ((0, 1), (1, 0)):
            buffers[ahead] = b.load(x + 2 * i + ahead)
            total += buffers[behind]


@refused(r"cursor\.p")
def attribute(b, x, total):
    cursor = Cursor(b, x)
    with b.for_range(0, 4):
        total += b.load(cursor.p)
        cursor.p += 1


@refused(r"self\.p")
def attribute_behind_a_property(b, x, total):
    cursor = Cursor(b, x)
    with b.for_range(0, 4):
        total += cursor.next


@refused("pointers")
def tuple_rebuilt(b, x, total):
    pointers = (x,)
    with b.for_range(0, 4):
        total += b.load(pointers[0])
        pointers = (pointers[0] + 1,)


@refused("state")
def dataclass_replaced(b, x, total):
    state = dataclasses.make_dataclass("State", ["p"], frozen=True)(x)
    with b.for_range(0, 4):
        total += b.load(state.p)
        state = dataclasses.replace(state, p=state.p + 1)


@refused("pointers")
def list_popped(b, x, total):
    pointers = [x + k for k in range(4)]
    with b.for_range(0, 4):
        total += b.load(pointers.pop())


@refused("terms")
def list_appended(b, x, total):
    terms = []
    with b.for_range(0, 4):
        terms.append(1)
    total += sum(terms)


@refused("previous")
def none_then_a_value(b, x, total):
    previous = None
    with b.for_range(0, 4) as i:
        if previous is not None:
            total += previous
        previous = b.load(x + i)


@refused(r"previous\[0\]")
def none_then_a_value_in_a_list(b, x, total):
    previous = [None]
    with b.for_range(0, 4) as i:
        for k in range(1):
            if previous[k] is not None:
                total += previous[k]
            previous[k] = b.load(x + i)


@refused("flag")
def none_then_a_number(b, x, total):
    flag = None
    with never(b):
        flag = 1.0
    total += 0 if flag is None else 10


@refused("loaded")
def none_then_a_value_that_is_only_tested(b, x, total):
    loaded = None
    with never(b):
        loaded = b.load(x)
    total += 0 if loaded is None else 10


@refused("mode")
def string(b, x, total):
    mode = "plain"
    with never(b):
        mode = "doubled"
    total += len(mode)


@refused("pointer")
def first_bound(b, x, total):
    with never(b):
        pointer = x
    total += b.load(pointer)


@refused("pointer")
def deleted(b, x, total):
    pointer = x
    with never(b):
        del pointer
    with contextlib.suppress(NameError):
        total += b.load(pointer)  # noqa: F821


@refused("pointer")
def read_in_an_except_clause(b, x, total):
    pointer = x
    with never(b):
        pointer = total
    try:
        pointer = [][0]
    except IndexError:
        total += pointer


@refused("offset")
def read_by_an_earlier_closure(b, x, total):
    offset = 0

    def load():
        return b.load(x + offset)

    with never(b):
        offset = 1
    total += load()


@refused("offset")
def read_by_a_comprehension(b, x, total):
    offset = 0
    with b.for_range(0, 4):
        total += sum(b.load(x + offset) for _ in range(1))
        offset = 1


@refused(r"state\['n'\]")
def read_by_the_condition(b, x, total):
    state = {"n": b.constant(ws.i32, 0)}
    with b.while_loop(lambda: state["n"] < 4):
        state["n"] = total.value


@refused("first")
def read_by_a_views_address_function(b, x, total):
    first = 0
    loader = ws.TileLoader(
        b, ws.MatrixView.gathered(x, lambda row, column: (first + row * 8 + column, row >= 0)), (8, 8)
    )
    for _ in ws.Pipeline(b, [loader], 2).run((0, 4), [loader.row(0)]):
        first = 64


@refused("first")
def read_later_by_a_views_address_function(b, x, total):
    first = 0
    view = ws.MatrixView.gathered(x, lambda row, column: (first + row * 8 + column, row >= 0))
    with never(b):
        first = 64
    ws.TileLoader(b, view, (8, 8))


@refused("offsets")
def dict_reordered(b, x, total):
    offsets = dict.fromkeys(range(4))
    with b.for_range(0, 4):
        offset = next(iter(offsets))
        offsets[offset] = offsets.pop(offset)
        total += b.load(x + offset)


@refused(r"cursor\.p")
def advanced_by_a_function_of_the_bodys_own(b, x, total):
    cursor = Cursor(b, x)
    with b.for_range(0, 4):

        def take(source):
            return source.take()

        total += take(cursor)


@refused(r"state\['scale'\]")
def read_by_a_call_that_was_waiting(b, x, total):
    def choose(state):
        with never(b):
            state["scale"] = 2

    def scale_of(state, _):
        return state["scale"]

    state = {"scale": 1}
    total += scale_of(state, choose(state))


@refused(r"cursor\.p")
def reset_by_a_function_that_is_not_called(b, x, total):
    cursor = Cursor(b, x)

    def reset():
        cursor.p = x

    with b.for_range(0, 4):
        callable(reset)
        total += b.load(cursor.p)
        cursor.p += 1


@refused("k")
def shadowed_by_a_comprehension(b, x, total):
    k = 0
    with never(b):
        k = 1
    total += len([k for k in range(2)]) * k


@refused("ran")
def set_in_a_pipeline_and_read_after_it(b, x, total):
    ran = False
    for _ in steps_of(b):
        ran = True
    total += int(ran)


@refused("enumerate")
def enumerated_pipeline(b, x, total):
    for k, _ in enumerate(steps_of(b)):
        total += b.load(x + k)


@refused("zip")
def zipped_pipeline(b, x, total):
    for _, k in zip(steps_of(b), range(4), strict=False):
        total += b.load(x + k)


@refused("x")
def name_in_an_own_context_manager(b, x, total):
    with four_times(b):
        total += b.load(x)
        x += 1


@refused("x")
def name_in_an_exit_stack(b, x, total):
    with contextlib.ExitStack() as stack:
        stack.enter_context(b.for_range(0, 4))
        total += b.load(x)
        x += 1


@refused(r"self\.scale")
def set_by_a_constructor(b, x, total):
    class Scaled:
        def __init__(self):
            self.scale = 1
            with never(b):
                self.scale = 2

    total += Scaled().scale


@refused("return")
def returning_from_an_own_context_manager(b, x, total):
    with four_times(b):
        return
    total += 1


@refused("return")
def returning_from_an_exit_stack(b, x, total):
    with contextlib.ExitStack() as stack:
        stack.enter_context(never(b))
        return
    total += 1


@refused("enumerate")
def enumerated_generator_that_has_a_loop(b, x, total):
    def passes():
        with b.for_range(0, 4) as i:
            yield i

    for k, _ in enumerate(passes()):
        total += b.load(x + k)


@refused(r"ahead\[0\]")
def prefetched_item_among_scratch_items(b, x, total):
    ahead = [b.load(x), None]
    with b.for_range(0, 2) as i:
        for k in range(1, 2):
            ahead[k] = b.load(x + 2 * i + k)
        for k in range(2):
            total += ahead[k]
        ahead[0] = b.load(x + 2 * i + 2)


@refused(r"sums\[\.\.\.\]\[0\]")
def sums_in_a_grid(b, x, total):
    sums = [[0], [0]]
    with b.for_range(0, 2) as i:
        for m in range(2):
            sums[m][0] = sums[m][0] + b.load(x + 2 * i + m)
        total.value = sums[0][0] + sums[1][0]


@refused(r"offsets\[0\]")
def read_by_the_argument_of_its_setter(b, x, total):
    def put(offset):
        for k in range(1):
            offsets[k] = offset

    offsets = [-1]
    with b.for_range(0, 4):
        put(offsets[0] + 1)
        total += b.load(x + offsets[0])


@refused("offsets")
def array_rolled(b, x, total):
    offsets = np.arange(4)
    with b.for_range(0, 4):
        total += b.load(x + offsets[0])
        offsets[:] = np.roll(offsets, -1)


@refused(".*")
def array_changed_through_a_record(b, x, total):
    record = np.zeros(1, [("offset", int)])[0]
    with b.for_range(0, 4):
        total += b.load(x + record["offset"])
        record["offset"] += 1


@refused(r"terms\[1\]")
def read_by_the_for_around_it(b, x, total):
    terms = [5, 5]
    for term in terms:
        with never(b):
            terms[1] = 0
        total += term


@refused(r"state\['term'\]")
def read_by_the_generator_around_it(b, x, total):
    def terms():
        for _ in range(2):
            yield state["term"]

    state = {"term": 5}
    for term in terms():
        total += term
        with never(b):
            state["term"] = 0


@refused(r"state\['term'\]")
def read_by_the_with_around_it(b, x, total):
    @contextlib.contextmanager
    def adding_at_the_end():
        yield
        total.value += state["term"]

    state = {"term": 10}
    with adding_at_the_end(), never(b):
        state["term"] = 0


@refused(r"self\.state\['term'\]")
def read_by_the_next_stage(b, x, total):
    class Clear:
        def __init__(self, state):
            self.state = state

        def record(self):
            with never(b):
                self.state["term"] = 0

    class Add(Clear):
        def record(self):
            total.value += self.state["term"]

    state = {"term": 10}
    stages = [Clear(state), Add(state)]
    for stage in stages:
        stage.record()


@refused(r"state\['term'\]")
def read_by_the_next_call_of_map(b, x, total):
    def add(_):
        total.value += state["term"]
        with never(b):
            state["term"] = 0

    state = {"term": 5}
    list(map(add, range(2)))


@refused(r"squares\[3\]")
def cache_whose_entries_are_counted(b, x, total):
    def square(n):
        if n not in squares:
            squares[n] = n * n
        return squares[n]

    squares = {}
    with never(b):
        square(3)
    total += 10 + len(squares)


@refused(r"self\.first")
def first_argument_kept(b, x, total):
    class Keeper:
        first = None

        def keep(self, number):
            if self.first is None:
                self.first = number
            return self.first

    keeper = Keeper()
    with never(b):
        keeper.keep(3)
    total += keeper.keep(10)


@refused(r"scales\[1\]")
def none_then_a_number_in_a_list(b, x, total):
    scales = [None, None]
    with never(b):
        scales[1] = 2
    for k in range(1):
        scales[k] = 1
    total += 10 * (scales[1] or 1)


@refused("count")
def var_that_a_cache_keeps(b, x, total):
    count = functools.cache(lambda: b.var(0))
    with b.for_range(0, 4):
        count().value += 1
        total += count()


@pytest.mark.parametrize(("pattern", "name"), REFUSED)
def test_the_error_names_the_state(pattern, name):
    with pytest.raises(ws.Error, match=rf"^test_host_state\.py:\d+: `{name}`"):
        sum_of(pattern)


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


def test_a_modules_own_code_is_checked(b):
    program = (
        "def load(): return b.load(x + offset)\noffset = 0\nwith b.for_range(0, 4):\n load()\n offset = 1"
    )
    with pytest.raises(ws.Error, match=r"^<string>:3: `offset` is bound again"):
        exec(program, {"b": b, "x": b.param("x", ws.pointer_to(ws.i32))})


def test_a_name_that_a_modules_comprehension_assigns_is_checked(b):
    program = "k = 0\nwith b.for_range(0, 4):\n [b.load(x + (k := k + 1)) for _ in range(1)]"
    with pytest.raises(ws.Error, match=r"^<string>:2: `k` is bound again"):
        exec(program, {"b": b, "x": b.param("x", ws.pointer_to(ws.i32))})


def test_at_a_prompt_a_change_counts_as_read(b):
    def enter(statement):
        exec(statement, {"b": b, "flag": None, "k": 7, "notes": []})

    enter("with b.for_range(0, 4):\n for k in range(2):\n  twice = 2 * k\n  notes.append(twice)")
    with pytest.raises(ws.Error, match=r"`flag` is bound again.*typed next"):
        enter("with b.when(b.thread_id() < 0):\n flag = 1.0")


def test_large_objects_are_not_searched(b):
    model = types.SimpleNamespace(weights=np.zeros((1 << 14, 1 << 14), np.float32), rows=[[]] * 1_000_000)
    total = b.var(0.0)
    start = time.process_time()
    for k in range(50):
        with b.for_range(0, model.weights.shape[0]):
            total += model.weights[k, 0] * model.weights[k][1] + len(model.weights) + len(model.rows)
    assert time.process_time() - start < 2


def test_a_python_that_cannot_be_checked_is_refused(b, monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 15, 0, "final", 0))
    with pytest.raises(ws.Error, match=r"cannot check a block's body on CPython 3\.15"), b.for_range(0, 4):
        pass
