"""`ops.gemm` as a PyTorch user gets it: untuned, on shapes that the cost model has not seen."""

from collections.abc import Callable
from functools import partial

import torch

from cublaslt import CublasLt, Multiply
from gemm import SHAPE, ratio_text, require_agreement, summary
from harness import BY_THE_METHOD, Contender, Machine
from random_shapes import shapes
from results import Section, Table, shape_text
from wavesmith import TimingMethod, ops

# Never fit to this seed. Once its shapes have guided a change, take another.
SEED = 2027
COUNT = 30
SEARCH = TimingMethod(graph_seconds=0.001, pause_seconds=0.004, rounds=3)
FINAL = TimingMethod(rounds=5)


def ours(x: torch.Tensor, w: torch.Tensor, c: torch.Tensor) -> None:
    ops.gemm(x, w.T, out=c)


def in_pytorch(x: torch.Tensor, w: torch.Tensor, c: torch.Tensor) -> None:
    torch.mm(x, w.T, out=c)


def time_shape(
    machine: Machine, shape: tuple[int, int, int], candidates: list[Multiply], between: Callable[[], object]
) -> list[float]:
    """Ours, the baseline's and `torch.mm`'s seconds with `between`, and then the first two's without."""
    m, n, k = shape
    sets = machine.sets_for(2 * (m + n) * k)
    x, w, c = machine.normal(sets, m, k).unbind(), machine.normal(sets, n, k).unbind(), machine.normal(m, n)
    wanted = x[0] @ w[0].T

    def contender(multiply: Multiply, is_apart: bool) -> Contender:
        def run(i: int) -> None:
            multiply(x[i], w[i], c)
            if is_apart:
                between()

        return run

    def fastest(is_apart: bool) -> Contender:
        contenders = [contender(multiply, is_apart) for multiply in candidates]
        seconds = machine.device_seconds(contenders, sets, method=machine.pick(SEARCH, None))
        return contenders[seconds.index(min(seconds))]

    final = [
        contender(ours, True),
        fastest(True),
        contender(in_pytorch, True),
        contender(ours, False),
        fastest(False),
    ]
    require_agreement("Wavesmith", final[0], c, wanted)
    require_agreement("The baseline", final[1], c, wanted)
    return machine.device_seconds(final, sets, method=machine.pick(FINAL, None))


def measure(machine: Machine) -> Section:
    vendor = None if machine.is_smoke else CublasLt()
    if vendor:
        machine.versions.append(vendor.name)
    between = partial(machine.normal(128).add_, 1)
    alone = 0.0 if machine.is_smoke else machine.device_seconds([lambda _: between()], 1)[0]
    ways = ["With a kernel between", "Of torch.mm, likewise", "Back to back"]
    table = Table(["Kind", SHAPE, "Baseline, µs", "Ours, µs", *ways])
    ratios = []
    for kind, m, n, k in machine.pick(shapes(SEED, COUNT, is_round=True), [("small", 16, 32, 64)]):
        times = time_shape(
            machine, (m, n, k), vendor.candidates(m, n, k) if vendor else [in_pytorch], between
        )
        own, baseline, of_pytorch = (taken - alone for taken in times[:3])
        ratios.append([baseline / own, of_pytorch / own, times[4] / times[3]])
        table.add(
            kind,
            shape_text((m, n, k)),
            f"{baseline * 1e6:.1f}",
            f"{own * 1e6:.1f}",
            *map(ratio_text, ratios[-1]),
        )
    means = Table(["", *ways])
    means.add("Geometric mean", *map(summary, zip(*ratios, strict=True)))
    method = f"""The shapes come from `bench/random_shapes.py --round --seed {SEED} --count {COUNT}`, and are
        in bf16. Ours is `ops.gemm`, untuned. The baseline is the best of cuBLASLt's heuristics for each way
        of timing. All are {BY_THE_METHOD}, with {FINAL.rounds} rounds. The kernel between is PyTorch's `add_`
        on 128 elements. The times are those with it, less the {alone * 1e6:.1f} µs that it takes alone."""
    return Section(method, [means, table])
