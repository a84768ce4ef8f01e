"""Whatever other threads are doing, the process exits, forks and hears Ctrl-C. Each case is a process."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import wavesmith as ws

device = ws.Device.open("sim:gfx950", max_loop_passes=1 << 62)
ones = np.ones((32, 32), np.float16)

def counting(device, step=1):
    b = ws.Builder("counting", device.target, threads=1)
    x = b.param("x", ws.pointer_to(ws.i64))
    with b.for_range(0, b.param("passes", ws.i64)) as i:
        b.store(x, i + step)
    return b.finish()

def count(device, passes):
    x = device.allocate(ws.i64, 1)
    device.load(counting(device)).launch(1, x, passes)
    return x.download()[0]

def in_background(work):
    def repeat():
        while True:
            work()
    threading.Thread(target=repeat, daemon=True).start()
    time.sleep(0.3)

WORK = {
    "gemm": lambda: ws.gemm(ones, ones, device="sim:gfx950"),
    "simulate": lambda: count(device, 1 << 60),
    "compile": lambda: ws.compile(counting(device)),
    "record": lambda: counting(device),
}
"""


def output_of(program):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize("work", ["gemm", "simulate", "compile", "record"])
def test_it_exits_while_daemon_threads_work(work):
    for _ in range(3):
        assert (
            output_of(f"in_background(WORK['{work}']); in_background(WORK['{work}']); print('end')") == "end"
        )


def test_an_exit_handler_can_still_use_another_thread():
    program = """
        import atexit, queue
        jobs = queue.Queue()
        atexit.register(lambda: (jobs.put(3), jobs.join()))
        def serve():
            print(count(device, jobs.get()))
            jobs.task_done()
        threading.Thread(target=serve, daemon=True).start()
    """
    assert output_of(program) == "3"


@pytest.mark.parametrize("waits_for_another_thread", [False, True])
def test_ctrl_c_ends_an_endless_simulation(waits_for_another_thread):
    program = f"""
        if {waits_for_another_thread}:
            in_background(WORK["simulate"])
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            count(device, 1 << 60)
        except KeyboardInterrupt:
            print({waits_for_another_thread} or count(device, 5) == 5)
    """
    assert output_of(program) == "True"


def test_a_product_is_right_after_an_interrupted_one():
    program = """
        a = np.ones((64, 16384), np.float16)
        ws.gemm(a[:, :64], a.T[:64], device="sim:sm_90a")
        def interrupt(*_):
            raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        ws.gemm(a, a.T, device="sim:sm_90a")
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            while True:
                ws.gemm(a, a.T, device="sim:sm_90a")
        except KeyboardInterrupt:
            print((ws.gemm(a, a.T, device="sim:sm_90a") == 16384).all())
    """
    assert output_of(program) == "True"


def test_freeing_does_not_wait_for_another_threads_simulation():
    program = """
        spare = device.allocate(ws.f32, 10)
        in_background(WORK["simulate"])
        del spare
        print("freed")
    """
    assert output_of(program) == "freed"


@pytest.mark.parametrize("work", ["simulate", "compile"])
def test_a_forked_child_works_or_says_why_not(work):
    program = f"""
        import warnings
        warnings.simplefilter("ignore")
        counting(device)  # Python itself cannot fork while another thread is importing a module.
        in_background(WORK["{work}"])
        for step in range(4):
            if os.fork() == 0:
                signal.alarm(60)
                fresh = ws.Device.open("emu:gfx950")
                ws.compile(counting(fresh, step))
                try:
                    print(count(fresh, 3), count(device, 3), flush=True)
                except ws.Error as error:
                    print("was forked" in str(error), flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """
    assert output_of(program).splitlines() == ["True" if work == "simulate" else "3 3"] * 4


# Gives the seconds from a Ctrl-C, a moment into `work`, until it is raised.
INTERRUPT = """
        def delay_of_ctrl_c(work):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            start = time.monotonic()
            try:
                work()
            except KeyboardInterrupt:
                return time.monotonic() - start - 0.5
"""


def test_ctrl_c_ends_a_long_compilation_and_the_exit_is_clean():
    program = """
        b = ws.Builder("long", device.target, threads=64)
        x = b.param("x", ws.pointer_to(ws.f32)) + b.thread_id()
        for i in range(4000):
            with b.when(b.load(x) > i):
                b.store(x + 64 * i, 1.0)
        kernel = b.finish()
        print(delay_of_ctrl_c(lambda: ws.compile(kernel)) < 2, bool(ws.compile(counting(device)).binary))
    """
    assert output_of(INTERRUPT + program) == "True True"


def test_ctrl_c_ends_a_wait_for_ptxas_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "ptxas").write_text("#!/bin/sh\nexec sleep 60\n")
    (tmp_path / "ptxas").chmod(0o700)
    program = f"""
        os.environ["PATH"] = "{tmp_path}:" + os.environ["PATH"]
        os.environ["TMPDIR"] = "{tmp_path}"
        kernel = counting(ws.Device.open("sim:sm_90a"))
        print(delay_of_ctrl_c(lambda: ws.compile(kernel)) < 2)
        try:
            os.wait()
        except ChildProcessError:
            print(*os.listdir("{tmp_path}"))
    """
    assert output_of(INTERRUPT + program).split() == ["True", "ptxas"]


@pytest.mark.parametrize(
    "work",
    [
        "ws.tune_variants(device, spec, device.upload([0]), 1, method=ws.TimingMethod(pause_seconds=60))",
        "ws.save_bundle(spec, folder)",
    ],
)
def test_ctrl_c_ends_a_tuning_run_and_a_wait_for_another_writer(work, tmp_path):
    program = f"""
        import fcntl
        folder = "{tmp_path}"
        lock = open(folder + "/.wavesmith.lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        spec = ws.BundleSpec("counting", [ws.BundleVariant("only", [ws.BundleLaunch(counting(device), 1)])])
        print(delay_of_ctrl_c(lambda: {work}) < 2)
    """
    assert output_of(INTERRUPT + program) == "True"


def test_ctrl_c_ends_a_wait_for_another_threads_workspace():
    program = """
        variant = ws.BundleVariant("only", [ws.BundleLaunch(counting(device), 1)], workspace_bytes="16")
        bundle, x = ws.Bundle(device, ws.BundleSpec("counting", [variant])), device.upload([0])
        in_background(lambda: bundle.run(x, 1 << 60))
        print(delay_of_ctrl_c(lambda: bundle.run(x, 1)) < 2)
    """
    assert output_of(INTERRUPT + program) == "True"
