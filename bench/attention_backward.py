"""Races attention's backward pass against cuDNN's, through PyTorch.

With no option it prints the tables of docs/performance.md. With --sweep or --configuration it instead times
each configuration on each shape, and prints cuDNN's time over ours. Every result is checked first.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import wavesmith
from harness import BY_THE_METHOD, Machine, require_accuracy
from results import Section, Table
from wavesmith import ops

TOKENS, HIDDEN_SIZE = 16384, 2048
# Between our row of a gradient and PyTorch's, relative to the larger of that row's norm and the mean one.
# Under a causal mask, the rounding of O alone moves the first rows of dQ by several percent.
LARGEST_DIFFERENCE_IN_A_ROW = 0.25


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    causal: bool

    def __str__(self) -> str:
        mask = "causal" if self.causal else "full"
        return f"{self.batch} x {self.length}, {self.heads}/{self.kv_heads} heads of {self.head_dim}, {mask}"

    @property
    def flops(self) -> float:
        return 10 * self.batch * self.heads * self.length**2 * self.head_dim / (2 if self.causal else 1)


class Entry(NamedTuple):
    configuration: str = ""
    deterministic: bool = False

    def __str__(self) -> str:
        words = ["deterministic" if self.deterministic else "", self.configuration]
        return " ".join(filter(None, words)) or "default"


SHAPES = [
    Shape(TOKENS // length, HIDDEN_SIZE // head_dim, HIDDEN_SIZE // head_dim, length, head_dim, causal)
    for head_dim in (64, 128)
    for causal in (False, True)
    for length in (2048, 4096, 8192, 16384)
] + [Shape(1, 64, 8, length, 128, causal) for causal in (False, True) for length in (2048, 8192)]
SMOKE_SHAPES = [Shape(1, 2, 1, 24, 64, True)]
USUAL = [Entry(), Entry(deterministic=True)]
SWEEP = [
    *(Entry(f"turns={turns} atomics={atomics}") for atomics in (0, 1) for turns in ("products", "gradients")),
    *(Entry(f"turns={turns}", deterministic=True) for turns in ("products", "gradients", "softmax")),
]


def attention_in_pytorch(q: Tensor, k: Tensor, v: Tensor, causal: bool, backend: SDPBackend) -> Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


class Operands:
    """One set of inputs, with the results of both forward passes. Tokens are the outer axis."""

    def __init__(self, machine: Machine, shape: Shape) -> None:
        self.causal = shape.causal
        self.device = machine.device
        self.d_o, self.q, self.k, self.v = (
            machine.normal(shape.batch, shape.length, heads, shape.head_dim).transpose(1, 2)
            for heads in (shape.heads, shape.heads, shape.kv_heads, shape.kv_heads)
        )
        inputs = self.q, self.k, self.v
        self.o, self.log_sum_exp = ops.attention(*inputs, shape.causal, self.device, return_lse=True)
        self.dq, self.dk, self.dv = (torch.empty_like(x) for x in inputs)
        q, k, v = (x.detach().requires_grad_() for x in inputs)
        backend = machine.pick(SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
        self._their_output = attention_in_pytorch(q, k, v, shape.causal, backend)

    def ours(self, entry: Entry) -> Sequence[Tensor]:
        ops.attention_backward(
            *(self.d_o, self.q, self.k, self.v, self.o, self.log_sum_exp),
            dq=self.dq,
            dk=self.dk,
            dv=self.dv,
            causal=self.causal,
            deterministic=entry.deterministic,
            configuration=entry.configuration,
            device=self.device,
        )
        return self.dq, self.dk, self.dv

    def theirs(self) -> Sequence[Tensor]:
        # Autograd's engine would move the work to the forward pass's stream, and so out of a graph's capture.
        with torch.no_grad():
            return tuple(self._their_output.grad_fn(self.d_o)[:3])

    def exact(self) -> Sequence[Tensor]:
        """The gradients in f64, for the last sequence's last KV head and its group."""
        k, v = (x[-1:, -1:].double().requires_grad_() for x in (self.k, self.v))
        q, d_o = (x[-1:, -(x.shape[1] // self.k.shape[1]) :].double() for x in (self.q, self.d_o))
        q.requires_grad_()
        for head in range(q.shape[1]):
            output = attention_in_pytorch(q[:, head, None], k, v, self.causal, SDPBackend.MATH)
            torch.autograd.backward(output, d_o[:, head, None])
        return [x.grad for x in (q, k, v) if x.grad is not None]


def error_of(gradient: Tensor, exact: Tensor) -> float:
    return float(torch.dist(gradient[-1:, -exact.shape[1] :].double(), exact) / exact.square().sum().sqrt())


def row_norms(x: Tensor) -> Tensor:
    return x.float().square().sum(-1).sqrt()


def check(what: str, operands: Operands, entry: Entry, exact: Sequence[Tensor]) -> float:
    """Gives the largest ratio of our error to PyTorch's."""
    for output in (operands.dq, operands.dk, operands.dv):
        output.fill_(torch.nan)
    gradients = [gradient.clone() for gradient in operands.ours(entry)]
    ratios = []
    for name, ours, theirs, truth in zip("qkv", gradients, operands.theirs(), exact, strict=True):
        error, their_error = error_of(ours, truth), error_of(theirs, truth)
        require_accuracy(f"d{name} of {what}", error, their_error)
        ratios.append(error / their_error)
        sizes = row_norms(theirs)
        difference = float((row_norms(ours - theirs) / sizes.clamp(min=sizes.mean())).max())
        if not difference <= LARGEST_DIFFERENCE_IN_A_ROW:
            raise RuntimeError(f"for {what}, a row of d{name} differs from PyTorch's by {difference:.2e}")
    if entry.deterministic and not all(map(torch.equal, gradients, operands.ours(entry))):
        raise RuntimeError(f"for {what}, two runs differ")
    return max(ratios)


class Race(NamedTuple):
    their_seconds: float
    seconds: dict[Entry, float]
    error_ratios: dict[Entry, float]

    def ratio(self, entry: Entry) -> float:
        return self.their_seconds / self.seconds[entry]


def race(machine: Machine, shape: Shape, entries: Sequence[Entry], goes_on: bool = False) -> Race:
    """With `goes_on`, an entry that is refused or wrong is reported, and left out."""
    sets = [Operands(machine, shape)]
    sets += [Operands(machine, shape) for _ in range(machine.sets_for(4 * sets[0].q.nbytes) - 1)]
    exact = sets[0].exact()
    error_ratios = {}
    for entry in entries:
        try:
            error_ratios[entry] = check(f"{shape} [{entry}]", sets[0], entry, exact)
        except (RuntimeError, wavesmith.Error) as error:
            if not goes_on:
                raise
            print(f"FAILED {shape} [{entry}]: {error}", file=sys.stderr)

    def ours(entry: Entry, index: int) -> None:
        sets[index].ours(entry)

    theirs, *seconds = machine.device_seconds(
        [lambda index: sets[index].theirs(), *(functools.partial(ours, entry) for entry in error_ratios)],
        len(sets),
    )
    return Race(theirs, dict(zip(error_ratios, seconds, strict=True)), error_ratios)


def summary(races: Sequence[Race], entry: Entry) -> str:
    if any(entry not in one.seconds for one in races):
        return "FAILED"
    ratios = [one.ratio(entry) for one in races]
    return f"{statistics.geometric_mean(ratios):.2f} (worst {min(ratios):.2f})"


def measure(machine: Machine) -> Section:
    torch.backends.cudnn.benchmark = True
    machine.versions.append(f"cuDNN {torch.backends.cudnn.version()}")
    table = Table(
        ["Shape", "cuDNN", "Wavesmith", "Ratio", "Deterministic", "Its ratio", "Error over cuDNN's"]
    )
    races = []
    for shape in machine.pick(SHAPES, SMOKE_SHAPES):
        races.append(result := race(machine, shape, USUAL))
        cells = [f"{shape.flops / result.their_seconds / 1e12:.0f}"]
        for entry in USUAL:
            cells += [f"{shape.flops / result.seconds[entry] / 1e12:.0f}", f"{result.ratio(entry):.2f}"]
        table.add(shape, *cells, f"{max(result.error_ratios.values()):.2f}")
    table.add("Geometric mean", "", "", summary(races, USUAL[0]), "", summary(races, USUAL[1]), "")
    method = f"""The speeds are in TFLOP/s for bf16, untuned, and {BY_THE_METHOD}. They count five products,
        and half of the scores under a causal mask. Both ratios are to cuDNN's ordinary kernel, through
        PyTorch, and each side's time includes its small kernels. Errors are against f64, in one GQA group."""
    return Section(method, [table])


def sweep(machine: Machine, shapes: Sequence[Shape], entries: Sequence[Entry]) -> bool:
    """Gives whether all were right."""
    torch.backends.cudnn.benchmark = True
    table = Table(["Shape", "cuDNN, TFLOP/s", *map(str, entries)])
    races = []
    for shape in shapes:
        races.append(result := race(machine, shape, entries, goes_on=True))
        ratios = [f"{result.ratio(entry):.3f}" if entry in result.seconds else "FAILED" for entry in entries]
        table.add(shape, f"{shape.flops / result.their_seconds / 1e12:.0f}", *ratios)
    table.add("Geometric mean", "", *(summary(races, entry) for entry in entries))
    return "FAILED" not in table.rows[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sweep", action="store_true", help="time the configurations that are worth comparing"
    )
    parser.add_argument(
        "--configuration", action="append", default=[], help='time this one, as in "stages=2"'
    )
    parser.add_argument("--match", default="", help='sweep only the shapes with this text, as in "of 64"')
    parser.add_argument(
        "--smoke", action="store_true", help="try the code out at a tiny size on the simulator"
    )
    arguments = parser.parse_args()
    machine = Machine(arguments.smoke)
    print(machine.setup(), file=sys.stderr)
    entries = [*(SWEEP if arguments.sweep else []), *map(Entry, arguments.configuration)]
    if not entries:
        measure(machine)
        return 0
    shapes = [shape for shape in machine.pick(SHAPES, SMOKE_SHAPES) if arguments.match in str(shape)]
    if not shapes:
        parser.error(f'no shape has "{arguments.match}" in it')
    return int(not sweep(machine, shapes, entries))


if __name__ == "__main__":
    sys.exit(main())
