"""State that a body changes through a call is refused, whatever holds it and whatever the block is."""

import collections
import configparser
import contextlib
import contextvars
import ctypes
import functools
import hashlib
import hmac
import io
import itertools
import mmap
import queue
import random
import re
import sqlite3
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest
from host_state import Cursor, FourTimes, four_times, never, pipeline_of, steps_of

import wavesmith as ws

OFFSET = 0
SETTINGS = types.ModuleType("settings")


class Slotted:
    __slots__ = ("p",)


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


def hash_object(x):
    digest = hashlib.md5()
    return lambda: digest.update(b"a") or x + digest.digest()[0]


def hash_behind_a_library_class(x):
    digest = hmac.new(b"key", digestmod="md5")

    def advance():
        digest.update(b"a")
        return x + digest.digest()[0]

    return advance


def c_pointer(x):
    offset = ctypes.pointer(ctypes.c_int(0))

    def advance():
        offset[0] += 1
        return x + offset[0]

    return advance


def c_pointer_into_an_array(x):
    offsets = np.zeros(4, np.int32).ctypes.data_as(ctypes.POINTER(ctypes.c_int))

    def advance():
        offsets[2] += 1
        return x + offsets[2]

    return advance


def c_array(x):
    row = (ctypes.c_int * 2 * 2)()[1]

    def advance():
        row[0] += 1
        return x + row[0]

    return advance


def lock(x):
    once = threading.Lock()
    return lambda: x + int(once.acquire(blocking=False))


def semaphore(x):
    twice = threading.Semaphore(2)
    return lambda: x + int(twice.acquire(blocking=False))


def event(x):
    started = threading.Event()

    def advance():
        offset = int(started.is_set())
        started.set()
        return x + offset

    return advance


def parsed_settings(x):
    settings = configparser.ConfigParser()
    settings["a"] = {"offset": "0"}

    def advance():
        settings.set("a", "offset", str(settings.getint("a", "offset") + 1))
        return x + settings.getint("a", "offset")

    return advance


def database(x):
    rows = sqlite3.connect(":memory:")
    rows.execute("create table t (n)")

    def advance():
        rows.execute("insert into t values (1)")
        return x + rows.execute("select count(*) from t").fetchone()[0]

    return advance


def mock_with_results(x):
    source = mock.Mock(**{"take.side_effect": range(9)})
    return lambda: x + source.take()


def mock_whose_calls_are_counted(x):
    spy = mock.MagicMock()
    return lambda: spy() and x + spy.call_count


def device_buffer(x):
    offsets = ws.Device.open("sim:gfx950").upload(np.zeros(2, np.int32))
    last = offsets.slice(1, 1)

    def advance():
        offset = int(offsets.download()[1])
        last.write([offset + 1])
        return x + offset

    return advance


def assigned_class(x):
    class First:
        offset = 0

    class Second:
        offset = 1

    stage = First()

    def advance():
        offset = stage.offset
        stage.__class__ = Second
        return x + offset

    return advance


def assigned_defaults(x):
    def offset(n=0):
        return n

    def advance():
        offset.__defaults__ = (offset() + 1,)
        return x + offset()

    return advance


def list_first_made_in_a_cache(x):
    offsets = functools.cache(lambda: [3, 2, 1, 0])
    return lambda: x + offsets().pop()


def named_dict_first_made_in_a_cache(x):
    state_of = functools.cache(lambda key: {"offset": 0})

    def advance():
        state = state_of("a")
        state["offset"] += 1
        return x + state["offset"]

    return advance


def list_first_made_by_a_cached_method(x):
    class Tiling:
        @functools.cache  # noqa: B019
        def offsets(self):
            return [3, 2, 1, 0]

    tiling = Tiling()
    return lambda: x + tiling.offsets().pop()


def iterator_first_made_in_a_cache(x):
    offsets = functools.cache(itertools.count)
    return lambda: x + next(offsets())


def object_first_made_in_a_cache(x):
    class Offsets:
        last = 0

        def take(self):
            self.last += 1
            return self.last

    offsets = functools.cache(lambda: Offsets())
    return lambda: x + offsets().take()


def matches(x):
    digits = re.finditer(r"\d", "0123")
    return lambda: x + int(next(digits)[0])


def advancing(make_iterator):
    def make(x):
        offsets = make_iterator()
        next(offsets)
        return lambda: x + next(offsets)

    return make


def shuffling(generator):
    def advance(x):
        offsets = list(range(4))
        generator.shuffle(offsets)
        return x + offsets[0]

    return lambda x: lambda: advance(x)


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
            *(hash_object, hash_behind_a_library_class, c_pointer, c_pointer_into_an_array, c_array, lock),
            *(semaphore, event, parsed_settings, database, mock_with_results, mock_whose_calls_are_counted),
            *(device_buffer, assigned_class, assigned_defaults, list_first_made_in_a_cache, matches),
            *(named_dict_first_made_in_a_cache, iterator_first_made_in_a_cache, object_first_made_in_a_cache),
            list_first_made_by_a_cached_method,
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
    "shuffle": shuffling(random.Random(1)),
    "numpy_shuffle": shuffling(np.random.default_rng(1)),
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
            ws.Error, match=r"(?s)^\w*host_state\w*\.py:\d+: .*(this block.*b\.var|which made it)"
        ):
            body(b, lambda b=b, advance=advance: b.load(advance()))
