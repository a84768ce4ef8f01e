"""State that a body changes, and that its next pass or later code reads, is refused however it is reached."""

import contextlib
import dataclasses
import functools
import sys

import numpy as np
import pytest
from host_state import Cursor, four_times, never, steps_of, sum_of

import wavesmith as ws

REFUSED = []


def refused(name):
    return lambda pattern: REFUSED.append(pytest.param(pattern, name, id=pattern.__name__))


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


@refused(r"sizes\.scale")
def cached_property_of_a_temporary(b, x, total):
    class Sizes:
        @functools.cached_property
        def scale(self):
            return self.side * 2

    sizes = Sizes()
    with never(b):
        sizes.side = 1
        total += sizes.scale
    sizes.side = 5
    total += sizes.scale


@refused(r"setup\.count")
def cached_property_that_assigns_on_the_device(b, x, total):
    class Setup:
        @functools.cached_property
        def count(self):
            total.value += 10
            return 0

    setup = Setup()
    with b.for_range(0, 4):
        total += setup.count


@refused("initialize")
def cached_function_that_stores(b, x, total):
    @functools.cache
    def initialize():
        b.store(x, 10)

    with never(b):
        initialize()
    initialize()
    total += b.load(x)


def passes(b):
    with b.for_range(0, 4) as i:
        yield i


@refused("list")
def length_of_gathered_passes(b, x, total):
    total += len(list(passes(b)))


@refused("list")
def length_of_a_comprehension_over_passes(b, x, total):
    terms = [b.load(x + i) for i in passes(b)]
    total += len(terms)


@refused("list")
def passes_counted_by_sum(b, x, total):
    total += sum(1 for _ in passes(b))


@refused("list")
def unpacked_passes(b, x, total):
    total += len([*passes(b)])


@refused("list")
def length_of_a_gathered_pipeline(b, x, total):
    total += len(list(steps_of(b)))


@refused("terms")
def list_appended_over_passes(b, x, total):
    terms = []
    for i in passes(b):
        terms.append(i)
    total += len(terms)


@refused("list")
def list_extended_by_passes(b, x, total):
    terms = []
    terms.extend(passes(b))
    total += len(terms)


@pytest.mark.parametrize(("pattern", "name"), REFUSED)
def test_the_error_names_the_state(pattern, name):
    with pytest.raises(ws.Error, match=rf"^\w*host_state\.py:\d+: `{name}`"):
        sum_of(pattern)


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


def test_a_python_that_cannot_be_checked_is_refused(b, monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 15, 0, "final", 0))
    with pytest.raises(ws.Error, match=r"cannot check a block's body on CPython 3\.15"), b.for_range(0, 4):
        pass
