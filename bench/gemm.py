"""Our GEMM beside cuBLASLt, through the command line, and beside Triton and PyTorch."""

import random
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import torch
import triton

import triton_matmul
from harness import BY_THE_METHOD, Contender, Machine
from results import Section, Table, shape_text
from wavesmith import ops

Json = dict[str, Any]
SHAPE = shape_text("MNK")
CANDIDATES = 16
# Groups, N and K, and the rows of all the groups together.
GROUPED = [(8, 14336, 4096, 512), (8, 14336, 4096, 16384), (64, 2048, 7168, 512), (64, 2048, 7168, 16384)]


def ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def summary(ratios: Sequence[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio is not None]
    if not known or len(known) < len(ratios):
        return "-"
    return f"{statistics.geometric_mean(known):.3f} (worst {min(known):.2f})"


def sizes_of(row: Json) -> list[int]:
    return [row["shape"][size] for size in "mnk"]


def first_cells(row: Json) -> list[str]:
    """The shape, the baseline's time and ours."""
    times = (
        "-" if row[side] is None else f"{row[side]['microseconds']:.1f}" for side in ("baseline", "ours")
    )
    return [shape_text(sizes_of(row)), *times]


def tune_and_bench(machine: Machine, shapes: str, *words: str) -> list[Json]:
    """`shapes` is the text of a shapes file. The winners are stored, so later plans use them."""
    options = ["--device", machine.device_name, "--tune", "--candidates", machine.pick(CANDIDATES, 1), *words]
    with NamedTemporaryFile("w", suffix=".csv") as file:
        print(machine.pick(shapes, "group,m,n,k\nlarge,16,32,128"), file=file, flush=True)
        report = machine.command("bench", "gemm", "--shapes", file.name, *options)
    machine.versions.append(report["baseline"] or "no cuBLASLt")
    return list(report["rows"])


def usual_shapes() -> str:
    return Path(__file__).with_name("shapes.csv").read_text()


def require_agreement(name: str, contender: Contender, c: torch.Tensor, wanted: torch.Tensor) -> None:
    """`contender` writes `c`. Both sides round once to bf16, so they differ by about a unit at most."""
    c.fill_(torch.nan)
    contender(0)
    if not (c - wanted).abs().max() <= wanted.abs().max() / 64:
        raise RuntimeError(f"{name} disagrees with PyTorch for a result of {tuple(c.shape)}")


def time_rivals(machine: Machine, m: int, n: int, k: int) -> dict[str, float]:
    """Seconds, by contender. Triton's is its best tile, timed afresh; it needs a GPU."""
    inputs = [(machine.normal(m, k), machine.normal(n, k)) for _ in range(machine.sets_for(2 * (m + n) * k))]
    c = machine.normal(m, n)
    wanted = (inputs[0][0].float() @ inputs[0][1].float().T).to(c.dtype)
    contenders: dict[str, Contender] = {
        "ours": lambda i: ops.gemm(inputs[i][0], inputs[i][1].T, out=c),
        "torch.mm": lambda i: torch.mm(inputs[i][0], inputs[i][1].T, out=c),
    }
    require_agreement("Wavesmith", contenders["ours"], c, wanted)

    if not machine.is_smoke:

        def in_triton(tile: triton_matmul.Tile, i: int) -> None:
            triton_matmul.multiply(tile, inputs[i][0], inputs[i][1], c, machine.device.compute_units)

        tiles = triton_matmul.tiles_for(n, k)
        triton_matmul.compile_together(tiles, inputs[0][0], inputs[0][1], c)
        candidates = [partial(in_triton, tile) for tile in tiles]
        search = machine.device_seconds(candidates, len(inputs), is_search=True)
        contenders["Triton"] = candidates[search.index(min(search))]
        require_agreement("Triton", contenders["Triton"], c, wanted)

    return dict(zip(contenders, machine.device_seconds(list(contenders.values()), len(inputs)), strict=True))


def dense_tables(rows: list[Json], rivals: list[dict[str, float]]) -> list[Table]:
    """A rival was timed beside our tuned kernel, and that kernel beside the baseline."""
    ratios = {
        "Wavesmith, tuned": [row["ratio"] for row in rows],
        "Wavesmith, cost model": [row["model_ratio"] for row in rows],
    }
    for rival in ("Triton", "torch.mm"):
        ratios[rival] = [
            row["ratio"] * times["ours"] / times[rival] if row["ratio"] and rival in times else None
            for row, times in zip(rows, rivals, strict=True)
        ]
    groups = {"all aligned": [i for i, row in enumerate(rows) if triton_matmul.suits_tma(*sizes_of(row)[1:])]}
    shapes = Table(["Group", SHAPE, "Baseline, µs", "Tuned, µs", *ratios])
    for i, row in enumerate(rows):
        groups.setdefault(row["group"], []).append(i)
        shapes.add(row["group"], *first_cells(row), *(ratio_text(values[i]) for values in ratios.values()))
    means = Table(["Geometric mean", "Rows", *ratios])
    for name, members in groups.items():
        means.add(name, len(members), *(summary([values[i] for i in members]) for values in ratios.values()))
    return [means, shapes]


def measure_dense(machine: Machine) -> Section:
    rows = tune_and_bench(machine, usual_shapes())
    machine.versions.append(f"Triton {triton.__version__}")
    method = f"""The inputs and the output are bf16, and B is stored with K contiguous. The baseline is the
        best of cuBLASLt's heuristics in the same run, {BY_THE_METHOD}. "Tuned" is the best of {CANDIDATES}
        candidates. Our times include the copies of unaligned operands and any second kernel. Triton is the
        best of 10 tiles of a persistent TMA matmul, or of 3 with pointers where rows are unaligned, and has
        no split-K. It and `torch.mm` are timed beside our tuned kernel, and scaled by that kernel's ratio to
        the baseline."""
    return Section(method, dense_tables(rows, [time_rivals(machine, *sizes_of(row)) for row in rows]))


def variants_table(variants: dict[str, list[Json]]) -> Table:
    table = Table(["", SHAPE, "Baseline, µs", "Tuned, µs", "TFLOP/s", "Tuned", "Cost model"])
    keys = ["ratio", "model_ratio"]
    for name, rows in variants.items():
        for row in rows:
            table.add(
                name,
                *first_cells(row),
                f"{row['ours']['teraflops']:.0f}",
                *(ratio_text(row[key]) for key in keys),
            )
        if len(rows) > 1:
            table.add(
                name, "geometric mean", "", "", "", *(summary([row[key] for row in rows]) for key in keys)
            )
    return table


def measure_fp8(machine: Machine) -> Section:
    modes = {"f32 accumulation": [], "fast accumulation": ["--fast-fp8-sums"]}
    words = ["--group", "large", "--dtype", "e4m3"]
    variants = {
        name: tune_and_bench(machine, usual_shapes(), *words, *flags) for name, flags in modes.items()
    }
    method = (
        f"The inputs are e4m3, and cuBLASLt accumulates in the same way as we do. Both are {BY_THE_METHOD}."
    )
    return Section(method, [variants_table(variants)])


class Mode(NamedTuple):
    operands: torch.dtype
    result: torch.dtype
    keywords: dict[str, Any]
    tolerance: float  # As a share of the largest element of the result.


MODES = {
    "f32": Mode(torch.float32, torch.float32, {}, 1e-5),
    "TF32": Mode(torch.float32, torch.float32, {"tf32": True}, 3e-3),
    "f64": Mode(torch.float64, torch.float64, {}, 1e-13),
    "int8": Mode(torch.int8, torch.int32, {"out_dtype": "i32"}, 0),
}


def time_mode(machine: Machine, name: str, layout: str, side: int) -> list[str]:
    """The cells of one row. It prints each candidate's time too."""
    mode = MODES[name]
    torch.backends.cuda.matmul.allow_tf32 = name == "TF32"

    def matrix() -> torch.Tensor:
        if mode.operands == torch.int8:
            return torch.randint(-128, 128, (side, side), dtype=torch.int8, device=machine.place)
        return machine.normal(side, side, dtype=mode.operands)

    count = machine.sets_for(2 * side * side * mode.operands.itemsize)
    inputs = [(matrix(), matrix().T if layout == "nt" else matrix()) for _ in range(count)]
    c = torch.empty((side, side), dtype=mode.result, device=machine.place)
    wanted = inputs[0][0].double() @ inputs[0][1].double()
    in_pytorch = torch._int_mm if mode.operands == torch.int8 else torch.mm

    def ours(i: int) -> None:
        ops.gemm(*inputs[i], out=c, **mode.keywords)

    def check_and_time() -> list[float]:
        c.zero_()
        ours(0)
        if not (c - wanted).abs().max() <= mode.tolerance * wanted.abs().max():
            raise RuntimeError(f"our {name} product in the layout {layout} is wrong")
        return machine.device_seconds([ours, lambda i: in_pytorch(*inputs[i], out=c)], count)

    by_model = check_and_time()
    tuning = ops.gemm.tune(*inputs[0], out=c, candidates=machine.pick(8, 1), **mode.keywords)
    for timing in tuning.timings:
        print(f"{name} {layout}: {timing.seconds * 1e6:.1f} µs for {timing.name}", flush=True)
    tuned = check_and_time()
    times = (f"{taken * 1e6:.1f}" for taken in reversed(tuned))
    ratios = (ratio_text(theirs / own) for own, theirs in (tuned, by_model))
    return [name, layout, *times, f"{2 * side**3 / tuned[0] / 1e12:.0f}", *ratios]


def measure_types(machine: Machine) -> Section:
    side = machine.pick(4096, 32)
    table = Table(["Type", "Layout", "PyTorch, µs", "Tuned, µs", "TOP/s", "Tuned", "Cost model"])
    for name in MODES:
        for layout in machine.pick(("nn", "nt"), ("nn",)):
            table.add(*time_mode(machine, name, layout, side))
    method = f"""M, N and K are {side}. B has N contiguous in the layout nn, and K in nt. The baseline is
        cuBLAS in the same mode, through `torch.mm` and `torch._int_mm`, and int8 gives i32. Both are
        {BY_THE_METHOD}. "Tuned" is the best of 8 candidates."""
    return Section(method, [table])


def measure_swiglu(machine: Machine) -> Section:
    rows = tune_and_bench(machine, "m,n,k\n4096,28672,4096\n", "--epilogue", "swiglu")
    method = (
        f"Our fused SwiGLU epilogue is {BY_THE_METHOD}, beside cuBLASLt followed by one elementwise kernel."
    )
    return Section(method, [variants_table({"SwiGLU": rows})])


def uneven_sizes(groups: int, rows: int) -> list[int]:
    """Each row goes to a group, whose popularities are drawn from an exponential distribution."""
    draw = random.Random(0)
    chosen = draw.choices(range(groups), [draw.expovariate(1) for _ in range(groups)], k=rows)
    return [chosen.count(group) for group in range(groups)]


def time_grouped(machine: Machine, sizes: list[int], n: int, k: int) -> list[list[float]]:
    """Our seconds and PyTorch's: first with the cost model's choice, and then after tuning."""
    groups, rows = len(sizes), sum(sizes)
    on_device = torch.tensor(sizes, dtype=torch.int32, device=machine.place)
    ends = on_device.cumsum(0, dtype=torch.int32)
    count = machine.sets_for(2 * (rows + groups * n) * k)
    inputs = [(machine.normal(rows, k), machine.normal(groups, n, k).transpose(1, 2)) for _ in range(count)]
    c = machine.normal(rows, n)

    def ours(i: int) -> None:
        ops.gemm(inputs[i][0], inputs[i][1], group_sizes=on_device, out=c)

    def theirs(i: int) -> torch.Tensor:
        return torch._grouped_mm(*inputs[i], offs=ends)

    def check_and_time() -> list[float]:
        require_agreement("Wavesmith", ours, c, theirs(0))
        return machine.device_seconds([ours, theirs], count)

    by_model = check_and_time()
    ops.gemm.tune(*inputs[0], group_sizes=on_device, out=c, candidates=machine.pick(24, 1))
    return [by_model, check_and_time()]


def measure_grouped(machine: Machine) -> Section:
    table = Table(
        ["Groups", "N", "K", "Rows", "In a group", "PyTorch, µs", "Tuned, µs", "Tuned", "Cost model"]
    )
    ratios = []
    for groups, n, k, rows in machine.pick(GROUPED, [(2, 16, 32, 12)]):
        sizes = uneven_sizes(groups, rows)
        by_model, tuned = time_grouped(machine, sizes, n, k)
        ratios.append([theirs / ours for ours, theirs in (tuned, by_model)])
        times = (f"{taken * 1e6:.1f}" for taken in reversed(tuned))
        table.add(groups, n, k, rows, f"{min(sizes)} to {max(sizes)}", *times, *map(ratio_text, ratios[-1]))
    table.add("geometric mean", *[""] * 6, *map(summary, zip(*ratios, strict=True)))
    method = f"The grouped GEMM is {BY_THE_METHOD}, beside `torch._grouped_mm`, with seeded, uneven groups."
    return Section(method, [table])
