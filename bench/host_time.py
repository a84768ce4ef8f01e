"""The host time of one call from Python, ours beside PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

import wavesmith.torch
from harness import Machine, Step
from results import Section, Table, shape_text
from wavesmith import ops

CALLS = 200  # Too few to fill the GPU's queue, which would make a call wait.
ROUNDS = 21
MODES = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}


class Pair(NamedTuple):
    name: str
    ours: Step
    theirs: Step


def pairs(machine: Machine) -> Iterator[Pair]:
    size = machine.pick(128, 16)
    x, gain, q = (
        machine.normal(size, size),
        machine.normal(size),
        machine.normal(1, machine.pick(8, 1), size, 128),
    )
    twins: list[tuple[Callable[..., object], Callable[..., object], tuple[object, ...]]] = [
        (wavesmith.torch.linear, functional.linear, (x, x)),
        (wavesmith.torch.attention, functional.scaled_dot_product_attention, (q, q, q)),
        (wavesmith.torch.rms_norm, functional.rms_norm, (x, [size], gain)),
    ]
    for ours, theirs, arguments in twins:
        yield Pair(ours.__name__, partial(ours, *arguments), partial(theirs, *arguments))
    for m, n, k in machine.pick([(128, 128, 128), (16, 4096, 4096), (16, 256, 65536)], [(8, 16, 16)]):
        a, b, out = machine.normal(m, k), machine.normal(n, k).T, machine.normal(m, n)
        name = f"gemm and mm, {shape_text([m, n, k])}"
        yield Pair(name, partial(ops.gemm, a, b), partial(torch.mm, a, b))
        yield Pair(f"{name}, with out=", partial(ops.gemm, a, b, out=out), partial(torch.mm, a, b, out=out))


def repeat(call: Step, count: int) -> None:
    for _ in range(count):
        call()


def measure(machine: Machine) -> Section:
    calls = machine.pick(CALLS, 1)
    machine.compile_together(pair.ours for pair in pairs(machine))
    table = Table(["Call", "Mode", "Ours, µs", "PyTorch's, µs", "Ours / PyTorch's"])
    for mode, entered in MODES.items():
        with entered():
            for name, *both in pairs(machine):
                bursts = [partial(repeat, call, calls) for call in both]
                ours, theirs = (
                    taken / calls for taken in machine.host_seconds(bursts, ROUNDS, until_done=False)
                )
                table.add(name, mode, f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{ours / theirs:.2f}")
    method = f"""The first three are `wavesmith.torch`'s functions beside their twins in
        `torch.nn.functional`, on small bf16 tensors. Each side queues {CALLS} calls without waiting for the
        GPU, and the figure is the median of {ROUNDS} such rounds, in which the sides take turns."""
    return Section(method, [table])
