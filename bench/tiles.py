"""The tile examples beside their Triton twins: speed, a launch's host time, the first call, and code size.

Each example has a process of its own, so that a fault or a hang costs only its row. The processes compile at
the same time, and then take turns on the GPU. Every configuration's figures go to the log.
"""

import contextlib
import math
import multiprocessing
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

from harness import BY_THE_METHOD, Machine
from results import Section, Table

if TYPE_CHECKING:
    from tile_cases import Case, Configuration, Launch

COMPILE_SECONDS = 25
TURN_SECONDS = 8
CALLS = 200  # Too few to fill the GPU's queue, which would make a call wait.
ROUNDS = 21
FIRST_CALLS = ["softmax", "rms_norm_fp8", "top_k_routing", "int8_matmul", "causal_attention"]
SIDES = ["ours", "theirs"]

Steps = Iterator[Any]


def log(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def mend_tritons_interpreter() -> None:
    """That of Triton 3.6 cannot count a loop under NumPy 2.4, and loses the carry when it rounds to fp8."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}

    def patch_with_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def convert(bits: Any, source: Any, target: Any, _: object) -> Any:
        converted = torch.tensor(bits).view(dtypes[source.name]).to(dtypes[target.name])
        return converted.view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy()

    vars(interpreter).update(_patch_lang_tensor=patch_with_index, _convert_float=convert)


def cases_for(machine: Machine, is_interpreted: bool) -> list[type["Case"]]:
    """Triton decides at its import whether it compiles or interprets. TILE_EXAMPLES may name a few."""
    os.environ["TRITON_INTERPRET"] = str(int(is_interpreted))
    import triton

    import tile_cases

    if is_interpreted:
        mend_tritons_interpreter()
    machine.versions.append(f"Triton {triton.__version__}")
    wanted = os.environ.get("TILE_EXAMPLES", "").split()
    return [case for case in tile_cases.CASES if not wanted or case.name in wanted]


def text_of(configuration: "Configuration") -> str:
    return " ".join(f"{name}={value}" for name, value in configuration.items())


class Worker:
    """A process that runs a generator from one `yield` to the next each time that it is told to go on."""

    def __init__(self, name: str, steps: Callable[[], Steps]) -> None:
        self.name = name
        self._pipe, theirs = multiprocessing.Pipe()
        if not (process := os.fork()):
            self._serve(theirs, steps)
        self._process = process
        theirs.close()

    @staticmethod
    def _serve(pipe: Connection, steps: Callable[[], Steps]) -> None:
        try:
            torch.set_num_threads(1)  # A fork has none of OpenMP's threads.
            for result in steps():
                pipe.send(result)
                pipe.recv()
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _answer(self, seconds: float) -> Any:
        with contextlib.suppress(EOFError, OSError):
            if self._pipe.poll(max(seconds, 0)):
                return self._pipe.recv()
            log(f"{self.name}: TIMED OUT")
        self._pipe.close()
        return None

    def wait_until_ready(self, deadline: float) -> None:
        self._answer(deadline - time.monotonic())

    def go_on(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(True)

    def take_turn(self, seconds: float) -> Any:
        """Its last step, which gives None if it fails."""
        self.go_on()
        result = self._answer(seconds)
        os.kill(self._process, signal.SIGKILL)
        os.waitpid(self._process, 0)
        return result


def compile_twin(kind: type["Case"], configuration: "Configuration") -> None:
    """Into Triton's cache on disk, with the launcher that it builds with a C compiler."""
    from triton.backends.nvidia.driver import CudaLauncher

    case = kind("cpu", has_content=False)
    compiled = case.theirs(configuration, case.inputs() + case.outputs()).compile_in_triton("sm_90a")
    CudaLauncher(compiled.src, compiled.metadata)


class Race:
    def __init__(self, machine: Machine, kind: type["Case"]) -> None:
        self.machine = machine
        self.has_disagreed = False
        self.case = kind(machine.place, machine.is_smoke)
        self.configurations = machine.pick(kind.configurations, kind.configurations[:1])
        first, self.outputs = self.case.inputs(), self.case.outputs()
        count = machine.sets_for(sum(tensor.nbytes for tensor in first))
        self.sets = [first, *([tensor.clone() for tensor in first] for _ in range(count - 1))]

    def launch(self, side: str, configuration: "Configuration", index: int = 0) -> "Launch":
        launch: Launch = getattr(self.case, side)(configuration, self.sets[index] + self.outputs)
        return launch

    def run(self, side: str, configuration: "Configuration", index: int = 0) -> Any:
        options = {"device": self.machine.device} if side == "ours" and self.machine.is_smoke else {}
        return self.launch(side, configuration, index).run(**options)

    def compile_ours(self, configuration: "Configuration") -> str:
        kernel, _, arguments, keywords = self.launch("ours", configuration)
        try:
            built = kernel.build(self.machine.device, *arguments, **keywords)
            used = None if self.machine.is_smoke else self.machine.device.compile(built).resources
            if used:
                self.run("ours", configuration)  # The first launch compiles it for itself.
        except RuntimeError as error:
            return f"cannot be built: {error}"
        return (
            f"{used.registers} registers, {used.spilled_bytes} spilled, {used.shared_bytes} shared"
            if used
            else ""
        )

    def result(self, side: str, configuration: "Configuration") -> tuple[list[torch.Tensor], Any]:
        for output in self.outputs:
            output.view(torch.uint8).fill_(0xFF)
        compiled = self.run(side, configuration)
        return [output.to(torch.float32, copy=True) for output in self.outputs], compiled

    def entrants(self, our_notes: Sequence[str]) -> list[tuple[str, "Configuration", str]]:
        """Those that run, and agree with Triton's first."""
        entrants, expected = [], None
        for side in reversed(SIDES):
            for configuration, note in zip(self.configurations, our_notes, strict=True):
                label = f"{self.case.name}, {side}, {text_of(configuration)}:"
                if side == "ours" and note.startswith("cannot"):
                    log(label, note)
                    continue
                try:
                    results, compiled = self.result(side, configuration)
                except Exception as error:
                    log(label, "cannot run:", error)
                    continue
                if side == "theirs":
                    expected = expected or results
                    if not self.machine.is_smoke:
                        spilled, shared = 4 * compiled.n_spills, compiled.metadata.shared
                        note = f"{compiled.n_regs} registers, {spilled} spilled, {shared} shared"
                assert expected is not None, "no configuration of Triton's runs"
                for output, a, b in zip(self.outputs, results, expected, strict=True):
                    gap = float((a - b).abs().max() / b.abs().max())
                    rounding = torch.finfo(output.dtype).eps if output.is_floating_point() else 0
                    if not gap <= self.case.tolerance + rounding:
                        log(label, f"DISAGREES by {gap:.2g} of the largest {output.dtype}")
                        self.has_disagreed = True
                entrants.append((side, configuration, note))
        return entrants

    def finish(self, our_notes: Sequence[str]) -> list[tuple[float, str]]:
        """The time and the configuration of each side's best."""
        entrants = self.entrants(our_notes)
        contenders = [partial(self.run, side, configuration) for side, configuration, _ in entrants]
        seconds = self.machine.device_seconds(contenders, len(self.sets), is_search=True)
        for (side, configuration, note), taken in zip(entrants, seconds, strict=True):
            log(f"{self.case.name}, {side}, {text_of(configuration)}: {taken * 1e6:.1f} us, {note}")
        if self.has_disagreed:
            raise RuntimeError(f"the results of {self.case.name} disagree")
        best = [
            min((at for at, entrant in enumerate(entrants) if entrant[0] == side), key=seconds.__getitem__)
            for side in SIDES
        ]
        finals = self.machine.device_seconds([contenders[at] for at in best], len(self.sets))
        return [(taken, text_of(entrants[at][1])) for at, taken in zip(best, finals, strict=True)]


def race(machine: Machine, kind: type["Case"]) -> Steps:
    one = Race(machine, kind)
    with ThreadPoolExecutor(2) as pool:
        notes = list(pool.map(one.compile_ours, one.configurations))
    machine.synchronize()
    yield True
    # By now Triton's kernels are on disk. Its start takes seconds, which all processes spend at once.
    for configuration in machine.pick(one.configurations, []):
        with contextlib.suppress(Exception):  # The race tells why.
            one.run("theirs", configuration)
    machine.synchronize()
    yield True
    yield one.finish(notes)


def launch_times(machine: Machine, kinds: Sequence[type["Case"]]) -> Steps:
    """Small problems, so that the GPU keeps up."""
    launches = {}
    for kind in kinds:
        case = kind(machine.place, is_smoke=True)
        tensors = case.inputs() + case.outputs()
        launches[kind.name] = [getattr(case, side)(kind.configurations[0], tensors) for side in SIDES]
        if machine.is_smoke:
            launches[kind.name][0].keywords["device"] = machine.device
        for launch in launches[kind.name]:
            launch.run()
    yield True

    calls = machine.pick(CALLS, 1)

    def burst(launch: "Launch") -> None:
        kernel, grid, arguments, keywords = launch
        for _ in range(calls):
            kernel[grid](*arguments, **keywords)

    yield {
        name: [
            taken / calls
            for taken in machine.host_seconds([partial(burst, one) for one in both], ROUNDS, False)
        ]
        for name, both in launches.items()
    }


def first_calls(machine: Machine, kinds: Sequence[type["Case"]], side: str, cache: str) -> Steps:
    """In a process that has opened the GPU through PyTorch, and has compiled nothing."""
    os.environ |= {"WAVESMITH_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    cases = [kind(machine.place, machine.is_smoke) for kind in kinds]
    launches = [getattr(case, side)(case.configurations[0], case.inputs() + case.outputs()) for case in cases]
    options = {"device": machine.device_name} if side == "ours" and machine.is_smoke else {}
    machine.synchronize()
    yield True
    yield machine.host_seconds([partial(launch.run, **options) for launch in launches], 1, until_done=True)


def compile_twins(kinds: Sequence[type["Case"]], deadline: float) -> None:
    pool = ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork"))
    # The slowest to compile come last in the list, and should start first.
    jobs = {
        pool.submit(compile_twin, kind, one): kind.name for kind in kinds[::-1] for one in kind.configurations
    }
    done, late = wait(jobs, deadline - time.monotonic())
    for job in done:
        if job.exception():
            log(f"{jobs[job]}: Triton cannot compile ahead: {job.exception()!r}")
    pool.shutdown(wait=not late, cancel_futures=True)


def ratios_row(name: str, unit: float, digits: int, ours: float, theirs: float) -> list[str]:
    return [name, f"{ours / unit:.{digits}f}", f"{theirs / unit:.{digits}f}", f"{ours / theirs:.2f}"]


def measure(machine: Machine) -> Section:
    start = time.monotonic()
    kinds = cases_for(machine, is_interpreted=machine.is_smoke)
    small = [kind for kind in kinds if kind.name in FIRST_CALLS[:2]]
    cold = machine.pick([kind for kind in kinds if kind.name in FIRST_CALLS], small[:1])
    deadline, turn = start + machine.pick(COMPILE_SECONDS, 300), machine.pick(TURN_SECONDS, 300)
    speed = Table(
        ["Example", "Size", "Ours, µs", "Triton, µs", "Speed over Triton's", "Our best", "Triton's best"]
    )
    host = Table(["Launch", "Ours, µs", "Triton, µs", "Ours / Triton's"])
    first = Table(["First call", "Ours, ms", "Triton, ms", "Ours / Triton's"])
    ratios, failed = [], []
    with TemporaryDirectory() as cache:
        racers = [Worker(kind.name, partial(race, machine, kind)) for kind in kinds]
        launcher = Worker("launches", partial(launch_times, machine, small))
        starters = [
            Worker(f"first calls, {side}", partial(first_calls, machine, cold, side, cache)) for side in SIDES
        ]
        if not machine.is_smoke:
            compile_twins(kinds, deadline)
        for worker in [*racers, launcher, *starters]:
            worker.wait_until_ready(max(deadline, time.monotonic() + 1))
        for worker in racers:
            worker.go_on()
        deadline = max(deadline, time.monotonic() + turn)
        for worker in racers:
            worker.wait_until_ready(deadline)
        log(f"compiled after {time.monotonic() - start:.0f} s")

        for kind, worker in zip(kinds, racers, strict=True):
            if not (best := worker.take_turn(turn)):
                failed.append(worker.name)
                continue
            (ours, our_best), (theirs, their_best) = best
            ratios.append(theirs / ours)
            times = (f"{taken * 1e6:.1f}" for taken in (ours, theirs))
            speed.add(
                kind.name,
                kind("cpu", machine.is_smoke).shape,
                *times,
                f"{ratios[-1]:.2f}",
                our_best,
                their_best,
            )
        if ratios:
            speed.add("Geometric mean", "", "", "", f"{math.prod(ratios) ** (1 / len(ratios)):.2f}", "", "")
        for name, both in (launch_seconds := launcher.take_turn(turn) or {}).items():
            host.add(*ratios_row(name, 1e-6, 1, *both))
        ours, theirs = (worker.take_turn(2 * turn) for worker in starters)
        for kind, *both in zip(cold, ours or [], theirs or [], strict=False):
            first.add(*ratios_row(kind.name, 1e-3, 0, *both))
    failed += ["launches"] * (len(launch_seconds) < len(small)) + ["first calls"] * (
        len(first.rows) < len(cold)
    )
    for name in failed:
        speed.add(name, "FAILED", *[""] * 5)

    method = f"""The kernels of [examples/python/tiles](../examples/python/tiles), beside
        [twins in Triton](../bench/tile_twins.py) that use the same algorithms and plain pointers. Both sides
        try the same four to six configurations, whose results must all agree, and each side's best is
        {BY_THE_METHOD}. A launch's host time is the median of {ROUNDS} rounds of {CALLS} launches on small
        tensors. The first calls are made once, in this order, in a new process with empty caches, so the top
        row includes starting the compiler."""
    return Section(method, [speed, host, first])


def instructions_in(assembly: str) -> int:
    """Up to the end of the program, after which only padding follows."""
    code = assembly[: assembly.rindex("s_endpgm")]
    return 1 + len(re.findall(r"^\s+(?:s|v|ds|buffer|global|flat|scratch)_\w+", code, re.MULTILINE))


def ratio_cell(ours: int, theirs: int) -> str:
    return f"{ours} / {theirs} = {ours / theirs:.2f}"


def instruction_cell(kind: type["Case"], chip: str) -> str:
    case = kind("cpu", has_content=False, chip=chip)
    tensors = case.inputs() + case.outputs()
    kernel, _, arguments, keywords = case.ours(kind.configurations[0], tensors)
    ours = kernel.compile(chip, *arguments, **keywords).assembly
    theirs = case.theirs(kind.configurations[0], tensors).compile_in_triton(chip).asm["amdgcn"]
    return ratio_cell(instructions_in(ours), instructions_in(theirs))


def measure_code(machine: Machine) -> Section:
    """It needs no GPU."""
    kinds = cases_for(machine, is_interpreted=False)
    import tile_cases
    import tile_twins

    counted = machine.pick(tile_cases.WITHOUT_MATMUL, tile_cases.WITHOUT_MATMUL[:1])
    columns = {}
    for chip in machine.pick(["gfx942", "gfx950"], ["gfx950"]):
        # Triton keeps the first chip's fp8 conversions for the life of a process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            cells = process.map(partial(instruction_cell, chip=chip), counted)
            columns[f"Instructions on {chip}"] = dict(zip(counted, cells, strict=True))
    table = Table(["Example", "Lines", *columns])
    for kind in kinds:
        functions = [tile_cases.example(kind.name).__wrapped__, getattr(tile_twins, kind.name).fn]
        lines = ratio_cell(*map(tile_cases.lines_of, functions))
        table.add(kind.name, lines, *(column.get(kind, "-") for column in columns.values()))
    method = """Each cell is ours over Triton's. Lines are those of the kernel's body, without comments.
        Instructions are counted in the assembly, for the sizes above and with 256 threads on both sides. No
        AMD GPU runs them."""
    return Section(method, [table], machine.pick(f"the compilers alone; {machine.versions[-1]}", ""))
