"""A block records what it says, or the kernel cannot be finished."""

import concurrent.futures
import contextlib
import subprocess
import sys

import numpy as np
import pytest

import wavesmith as ws

XS = np.arange(1, 65, dtype=np.int32)


def collatz_steps(b, x):
    number, steps = b.var(x), b.var(0)
    with b.while_loop(lambda: number != 1):
        with b.when(number % 2 == 0):
            number //= 2
        with b.otherwise():
            number.value = 3 * number + 1
        steps += 1
    return steps


@pytest.mark.parametrize("device", ["sim:sm_90a", "emu:gfx942"])
def test_loops_and_branches(evaluate, device):
    def on_the_host(n):
        return 0 if n == 1 else 1 + on_the_host(3 * n + 1 if n % 2 else n // 2)

    assert evaluate(collatz_steps, XS, device=device) == [on_the_host(int(x)) for x in XS]


def test_names_may_be_used_again_for_new_things(evaluate):
    def total(b, x):
        result = b.var(0)
        term = x
        result += term
        for k in range(2):
            with b.for_range(0, x) as i:
                term = i * (k + 1)
                for j in range(2):
                    term = term + j
                result += term
        with b.for_range(0, 3) as i:
            for k in range(2):
                if k == 0:
                    term = i
                if k == 1:
                    result += term
        return result

    assert evaluate(total, XS) == [x + 2 * x + 3 * x * (x - 1) // 2 + 3 for x in XS]


def test_blocks_work_inside_a_users_own_context_managers(evaluate):
    @contextlib.contextmanager
    def grid(b, side):
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(b.for_range(0, side)) for _ in range(2)]

    def total(b, x):
        result = b.var(0)
        with grid(b, x) as (i, j):
            result += i * j
        return result

    assert evaluate(total, XS) == [(x * (x - 1) // 2) ** 2 for x in XS]


def pipeline_steps(b):
    tensor = b.tensor_param("a", ws.TensorFormat(ws.f32, alignment=16, extent_multiple=4))
    loader = ws.TileLoader(b, tensor, (16, 16))
    return ws.Pipeline(b, [loader], 2).run((0, 4), [loader.row(0)])


def rebinds_a_var(b, x):
    i = b.var(0)
    with b.while_loop(lambda: i < x):
        i = x


def rebinds_a_var_in_a_list(b, x):
    sums = [b.var(0)]
    with b.for_range(0, x):
        sums[0] = sums[0] + 1


def moves_a_pointer(b, x):
    pointer = b.param("p", ws.pointer_to(ws.i32))
    with b.for_range(0, x):
        b.store(pointer, x)
        pointer += 1


def counts_in_python(b, x):
    offset = 0
    for _ in pipeline_steps(b):
        offset += 16


def chooses_in_python(b, x):
    with b.when(x < 3):
        sign = -1
    with b.otherwise():
        sign = 1
    return x * sign


def returns_early(b, x):
    with b.when(x < 3):
        return
    b.barrier()


def returns_a_value(b, x):
    with b.when(x < 3):
        return x
    return -x


def breaks_a_python_loop(b, x):
    for k in range(3):
        with b.when(x == k):
            break


def skips_a_step(b, x):
    for _ in pipeline_steps(b):
        with b.when(x < 3):
            continue
        b.barrier()


def breaks_a_pipeline(b, x):
    for _ in pipeline_steps(b):
        break


def keeps_a_broken_pipeline(b, x):
    with b.when(x < 3):
        steps = pipeline_steps.kept = b.for_range(0, 2)
        steps.__enter__()


def swallows_an_exception(b, x):
    with contextlib.suppress(KeyError), b.when(x < 3):
        raise KeyError


def never_enters(b, x):
    b.when(x < 3)


def branches_on_a_block(b, x):
    if b.when(x < 3):
        pass


def iterates_a_loop(b, x):
    for _ in b.for_range(0, x):
        pass


def enters_a_pipeline(b, x):
    with pipeline_steps(b):
        pass


def leaves_a_block_open_in_a_callback(b, x):
    def condition():
        condition.kept = b.when(x < 3)
        condition.kept.__enter__()
        return x < 0

    with b.while_loop(condition):
        pass


def ends_a_block_in_a_callback(b, x):
    outer = b.when(x < 3)
    outer.__enter__()
    ws.inline_assembly(b, "s_nop 0", meaning=lambda: outer.__exit__(None, None, None) or [])


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (rebinds_a_var, r"Write `i\.value = \.\.\.`"),
        (rebinds_a_var_in_a_list, r"Write `sums\[0\]\.value = \.\.\.`"),
        (moves_a_pointer, r"(?s)`pointer` is bound again.*b\.var"),
        (counts_in_python, "`offset` is bound again"),
        (chooses_in_python, "`sign` is bound again"),
        (returns_early, "missing for every thread"),
        (returns_a_value, "missing for every thread"),
        (breaks_a_python_loop, "missing for every thread"),
        (skips_a_step, "missing for every thread"),
        (breaks_a_pipeline, "left before its end"),
        (keeps_a_broken_pipeline, "ends before the one at test_blocks.py"),
        (swallows_an_exception, "left before its end"),
        (never_enters, "never entered"),
        (branches_on_a_block, r"is written as `with \.\.\.when"),
        (iterates_a_loop, r"is written as `with \.\.\.for_range"),
        (enters_a_pipeline, r"is written as `for \.\.\. in"),
        (leaves_a_block_open_in_a_callback, "still open"),
        (ends_a_block_in_a_callback, "does not end in the function that entered it"),
    ],
)
def test_a_block_that_python_would_get_wrong_is_refused(b, mistake, advice):
    with pytest.raises(ws.Error, match=advice) as caught:  # noqa: PT012
        mistake(b, b.thread_id())
        b.finish()
    assert str(caught.value).startswith("test_blocks.py:")
    with pytest.raises(ws.Error):
        b.finish()


def test_a_value_ends_with_its_block(b):
    with b.for_range(0, 4) as i:
        pass
    with pytest.raises(ws.Error, match=r"outside the loop or branch at test_blocks\.py"):
        i + 1


def test_a_condition_that_is_computed_once_is_refused(b):
    with pytest.raises(ws.Error, match="lambda"):
        b.while_loop(b.thread_id() < 3)


def test_otherwise_takes_no_branch_from_another_function(b):
    def helper():
        with b.when(b.thread_id() < 3):
            pass

    with b.when(b.thread_id() < 5):
        pass
    helper()
    with pytest.raises(ws.Error, match="must follow"):
        b.otherwise()


def test_an_exception_in_a_callback_passes_through_a_paused_helper(b):
    def address(row, column):
        raise KeyError("mine")

    loader = ws.TileLoader(b, ws.MatrixView.gathered(b.param("p", ws.pointer_to(ws.f32)), address), (8, 8))
    with pytest.raises(KeyError, match="mine"):
        list(ws.Pipeline(b, [loader], 2).run((0, 4), [loader.row(0)]))


def test_blocks_nest_no_deeper_than_the_limit(b):
    with pytest.raises(ws.Error, match="64 deep"), contextlib.ExitStack() as stack:  # noqa: PT012
        while True:
            stack.enter_context(b.for_range(0, 2))


def test_threads_build_the_same_kernel_at_once():
    def build(_):
        b = ws.Builder("kernel", ws.Target.named("sm_90a"))
        for _ in range(20):
            collatz_steps(b, b.thread_id())
        return str(b.finish())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(build, range(12)))) == 1


def test_a_program_without_a_file_is_checked_and_may_end_inside_a_block():
    program = """
import wavesmith as ws
b = ws.Builder("kernel", ws.Target.named("gfx942"))
kept = b.for_range(0, 2)
kept.__enter__()
total = b.var(0)
with b.for_range(0, 2) as i:
    total = total + i
"""
    run = subprocess.run([sys.executable, "-"], input=program, text=True, capture_output=True, timeout=60)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-2].startswith("wavesmith._core.Error: <stdin>:7: `total` is bound again")
