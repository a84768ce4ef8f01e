"""Buffers, launches, the compiler and the checker."""

import inspect
import re
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import wavesmith as ws


@pytest.fixture
def device():
    return ws.Device.open("sim:gfx942")


def saxpy(target):
    b = ws.Builder("saxpy", target)
    x, y = (b.param(name, ws.pointer_to(ws.f32)) for name in "xy")
    a, n = b.param("a", ws.f32), b.param("n", ws.i64)
    i = b.global_thread_id()
    with b.when(i < n):
        b.store(y + i, a * b.load(x + i) + b.load(y + i))
    return b.finish()


def line_with(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", ">i4", ">f8"])
def test_an_array_comes_back_in_row_major_order(device, dtype):
    array = np.arange(24).astype(dtype).reshape(4, 6).T[::-1]
    back = device.upload(array).download()
    assert back.dtype == array.dtype.newbyteorder("=")
    assert back.tolist() == array.ravel().tolist()


def test_an_upload_rounds_floats_and_keeps_integers(device):
    assert device.upload([1.0, 257.0, 259.0], ws.bf16).values().tolist() == [1, 256, 260]
    assert device.upload([2**63 - 1], ws.u64).download().tolist() == [2**63 - 1]
    assert device.upload([], ws.f32).download().size == 0


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda device: device.upload([300], ws.u8), "do not fit u8"),
        (lambda device: device.upload([-1], ws.u64), "do not fit u64"),
        (lambda device: device.upload([1j]), "complex128"),
        (lambda device: device.upload(["a"], ws.f32), "cannot hold"),
        (lambda device: device.upload([1.0], ws.bf16).download(), r"values\(\)"),
        (lambda device: device.allocate(ws.f32, 2).write([1.0]), "1 elements, and the buffer 2"),
        (lambda device: device.load(saxpy(device.target)).launch((1, 1, 1, 1)), "up to three"),
        (lambda device: device.load(saxpy(device.target)).launch(1, None, None, 1.0, 0.5), '"n"'),
        (lambda device: device.load(saxpy(device.target)).launch(1, None, None, "1", 0), "str"),
        (lambda device: device.load(saxpy(ws.Target.named("sm_90a"))), "sm_90a"),
    ],
)
def test_bad_input_is_refused(device, mistake, advice):
    with pytest.raises(ws.Error, match=advice):
        mistake(device)


def test_a_graph_replays_its_launches(device):
    program, stream = device.load(saxpy(device.target)), device.create_stream()
    x, y = device.upload([1, 2, 3], ws.f32), device.upload([0, 0, 0], ws.f32)
    graph = stream.capture(lambda: program.launch(1, x, y, np.float32(2), 3, stream=stream))
    assert stream.time(lambda: [stream.launch(graph) for _ in range(2)]) > 0
    assert y.download().tolist() == [4, 8, 12]


def test_a_graph_keeps_what_only_it_uses(device):
    stream, y = device.create_stream(), device.upload([1], ws.f32)
    made = [device.load(saxpy(device.target)), device.upload([3], ws.f32)]
    graph = stream.capture(lambda: made[0].launch(1, made[1], y, 2, 1, stream=stream))
    made.clear()
    stream.launch(graph)
    assert y.download().tolist() == [7]


def test_what_a_program_needs_outlives_its_names():
    def made():
        device = ws.Device.open("sim:sm_90a")
        return device.load(saxpy(device.target)), device.upload([1, 2], ws.f32).slice(1, 1)

    program, x = made()
    program.launch(1, x, x, 2, 1)
    assert x.download().tolist() == [6]
    assert [parameter.name for parameter in program.kernel.parameters] == ["x", "y", "a", "n"]


def test_compiling_gives_a_code_object_and_its_resources():
    compiled = ws.compile(saxpy(ws.Target.named("gfx950")), keep_llvm_ir=True)
    assert compiled.binary.startswith(b"\x7fELF")
    assert "global_store_dword" in compiled.assembly
    assert "@saxpy" in compiled.llvm_ir
    assert compiled.resources.spilled_bytes == 0 < compiled.resources.registers


def test_a_race_is_reported_with_its_python_lines():
    def racy(device):
        b = ws.Builder("racy", device.target, threads=128)
        staging = b.shared("staging", ws.i32, 128)
        b.store(staging + b.thread_id(), 1)
        b.printf("%d", b.load(staging + (127 - b.thread_id())))
        device.load(b.finish()).launch(1)

    findings = ws.check(ws.Target.named("gfx942"), racy).findings
    race = next(finding for finding in findings if finding.kind == ws.Finding.Kind.race)
    assert race.buffer == "staging"
    assert {(event.where.file, event.where.line) for event in race.events} == {
        (__file__, line_with(racy, "b.store")),
        (__file__, line_with(racy, "b.load")),
    }
    assert f"test_runtime.py:{line_with(racy, 'b.store')}: " in str(race)


def test_a_broken_expectation_is_a_fault_at_its_line(device):
    def expecting():
        b = ws.Builder("expecting", device.target, threads=4)
        b.expect(b.thread_id() < 3, "thread {} is one too many", b.thread_id())
        return b.finish()

    line = line_with(expecting, "b.expect")
    with pytest.raises(ws.Error, match=rf"test_runtime\.py:{line}: .*thread 3 is one too many") as caught:
        device.load(expecting()).launch(1)
    assert caught.value.kind == ws.Error.Kind.fault


def test_printf_goes_to_pythons_stdout(device, capsys):
    b = ws.Builder("hello", device.target, threads=2)
    b.printf("thread %d has %g\n", b.thread_id(), 0.5)
    device.load(b.finish()).launch(1)
    device.synchronize()
    assert capsys.readouterr().out == "thread 0 has 0.5\nthread 1 has 0.5\n"


@pytest.mark.parametrize("job", ["compile", "simulate"])
def test_other_threads_run_during_long_work(device, job):
    kernel = saxpy(device.target)
    program, x = device.load(kernel), device.upload(np.zeros(1 << 14, np.float32))
    work = {"compile": lambda: ws.compile(kernel), "simulate": lambda: program.launch(64, x, x, 2, x.size)}[
        job
    ]
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    thread.start()
    # With this interval, the other thread runs only while this one has released the GIL.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        go.set()
        has_run = any(work() is NotImplemented or ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert has_run


def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
