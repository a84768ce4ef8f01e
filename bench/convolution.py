"""conv2d and its two gradients beside cuDNN, over the layers of ResNet-50 and of a diffusion U-Net and VAE.

bench/performance.py runs the `measure_` functions. As a program, it sweeps our configurations instead.
"""

import argparse
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from harness import BY_THE_METHOD, Machine, require_accuracy
from results import Section, Table, shape_text
from wavesmith import ops


class Layer(NamedTuple):
    """Its images and filters are square, and its padding is half the filter."""

    batch: int
    side: int
    channels: int
    filters: int
    size: int
    stride: int = 1
    groups: int = 1

    def text(self) -> str:
        words = [shape_text([self.batch, self.channels, self.side, self.side])]
        words.append(f"{self.filters} of {shape_text([self.size] * 2)}")
        words += [f"{name} {getattr(self, name)}" for name in ("stride", "groups") if getattr(self, name) > 1]
        return ", ".join(words)


def resnet50(batch: int) -> Iterator[Layer]:
    """Each distinct layer once. A stage's stride is in its first 3x3 filter."""
    yield Layer(batch, 224, 3, 64, 7, 2)
    side, channels = 56, 64
    for width, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        yield Layer(batch, side, channels, width, 1)
        if stride > 1:
            yield Layer(batch, side, width, width, 3, stride)
            yield Layer(batch, side, channels, 4 * width, 1, stride)
        side, channels = side // stride, 4 * width
        yield Layer(batch, side, channels, width, 1)
        yield Layer(batch, side, width, width, 3)
        yield Layer(batch, side, width, channels, 1)


# As side, channels, filters, size and stride, for Stable Diffusion's 512x512 images.
U_NET = [
    *[(64, 4, 320, 3), (64, 320, 320, 3), (64, 320, 320, 3, 2), (32, 320, 640, 3), (32, 640, 640, 3)],
    *[
        (16, 640, 1280, 3),
        (16, 1280, 1280, 3),
        (16, 1280, 1280, 3, 2),
        (8, 1280, 1280, 3),
        (8, 2560, 1280, 3),
    ],
    *[(16, 2560, 1280, 1), (32, 1920, 640, 3), (64, 960, 320, 3), (64, 640, 320, 1), (64, 320, 4, 3)],
]
VAE = [
    *[(512, 3, 128, 3), (512, 128, 128, 3), (512, 128, 128, 3, 2), (256, 256, 256, 3), (256, 512, 256, 3)],
    *[(256, 512, 256, 1), (128, 512, 512, 3), (64, 512, 512, 3), (512, 256, 128, 3), (512, 128, 3, 3)],
]
NETWORKS = {
    "ResNet-50": list(resnet50(128)),
    "U-Net": [Layer(8, *sizes) for sizes in U_NET],
    "VAE": [Layer(2, *sizes) for sizes in VAE],
    "Depthwise and grouped": [
        Layer(128, 56, 144, 144, 3, 1, 144),
        Layer(128, 28, 192, 192, 3, 2, 192),
        Layer(128, 14, 384, 384, 7, 1, 384),
        Layer(128, 14, 512, 512, 3, 1, 32),
    ],
}
SMOKE_NETWORKS = {"Tiny": [Layer(1, 6, 16, 8, 3, 2)]}
OPERATORS = {"y": "conv2d", "dx": "conv2d_backward_data", "dw": "conv2d_backward_weight"}
CHECKED_FILTERS = 8


class Case:
    """One layer's `result`, which is "y", "dx" or "dw"."""

    def __init__(self, machine: Machine, layer: Layer, result: str) -> None:
        self.layer, self.result = layer, result
        self.operator = getattr(ops, OPERATORS[result])
        padding, size = layer.size // 2, layer.size
        out_side = (layer.side + 2 * padding - size) // layer.stride + 1
        self.shapes = {
            "x": (layer.batch, layer.channels, layer.side, layer.side),
            "w": (layer.filters, layer.channels // layer.groups, size, size),
            "dy": (layer.batch, layer.filters, out_side, out_side),
        }
        self.flops = 2 * torch.Size(self.shapes["w"]).numel() * layer.batch * out_side**2
        self.keywords: dict[str, Any] = {"stride": layer.stride, "padding": padding, "groups": layer.groups}
        self.keywords["device"] = machine.pick(None, machine.device_name)
        if result == "dx":
            self.keywords["output_padding"] = (layer.side + 2 * padding - size) % layer.stride
        if result == "dw":
            self.keywords["filter_size"] = size

        def normal(name: str) -> Tensor:
            return machine.normal(*self.shapes[name]).contiguous(memory_format=torch.channels_last)

        self.inputs, like = {"y": (("x", "w"), "dy"), "dx": (("dy", "w"), "x"), "dw": (("x", "dy"), "w")}[
            result
        ]
        # PyTorch's gradients take the third tensor for its shape and layout.
        self.unread = {like: normal(like)}
        input_bytes = sum(2 * torch.Size(self.shapes[name]).numel() for name in self.inputs)
        self.sets = [
            {name: normal(name) for name in self.inputs} for _ in range(machine.sets_for(input_bytes))
        ]

    def ours(self, i: int) -> Any:
        return self.operator(**self.sets[i], **self.keywords)

    def theirs(self, i: int) -> Any:
        return self._in_pytorch(**self.sets[i], **self.unread)

    def check(self) -> None:
        """Against f64: the last image, or for dw the last filters."""
        tensors = self.sets[0] | self.unread
        kept = slice(-1, None)
        if self.result != "dw":
            tensors |= {name: tensors[name][kept] for name in ("x", "dy")}
        else:
            kept = slice(-CHECKED_FILTERS if self.layer.groups == 1 else 0, None)
            tensors |= {"w": tensors["w"][kept], "dy": tensors["dy"][:, kept]}
        with torch.backends.cudnn.flags(enabled=False):  # Its search in f64 would take seconds.
            exact = self._in_pytorch(**{name: tensor.double() for name, tensor in tensors.items()})
        errors = [
            float((found[kept].double() - exact).abs().max()) for found in (self.ours(0), self.theirs(0))
        ]
        require_accuracy(f"{self.result} of {self.layer.text()}", *errors)

    def _in_pytorch(self, x: Tensor, w: Tensor, dy: Tensor) -> Any:
        stride, padding, groups = [self.layer.stride] * 2, [self.layer.size // 2] * 2, self.layer.groups
        if self.result == "y":
            return functional.conv2d(x, w, None, stride, padding, 1, groups)
        wanted = [self.result == "dx", self.result == "dw", False]
        gradients = torch.ops.aten.convolution_backward(
            dy, x, w, None, stride, padding, [1, 1], False, [0, 0], groups, wanted
        )
        return gradients[wanted.index(True)]


def cases_of(machine: Machine, result: str) -> Iterator[tuple[str, Case]]:
    """Each is checked, which also lets cuDNN choose its kernel."""
    torch.backends.cudnn.benchmark = True
    if not machine.is_smoke:
        machine.versions.append(f"cuDNN {torch.backends.cudnn.version()}")
    for network, layers in machine.pick(NETWORKS, SMOKE_NETWORKS).items():
        cases = [Case(machine, layer, result) for layer in layers]
        machine.compile_together(partial(case.ours, 0) for case in cases)
        for case in cases:
            case.check()
            yield network, case


def measure(machine: Machine, result: str) -> Section:
    table = Table(["Network", "Layer", "µs", "TFLOP/s", "cuDNN's TFLOP/s", "Over cuDNN"])
    ratios: dict[str, list[float]] = {}
    for network, case in cases_of(machine, result):
        ours, theirs = machine.device_seconds([case.ours, case.theirs], len(case.sets), is_search=True)
        speeds = [f"{case.flops / seconds / 1e12:.0f}" for seconds in (ours, theirs)]
        table.add(network, case.layer.text(), f"{ours * 1e6:.1f}", *speeds, f"{theirs / ours:.2f}")
        ratios.setdefault(network, []).append(theirs / ours)
    ratios["The three networks"] = [ratio for network in [*ratios.values()][:3] for ratio in network]
    summary = Table(["Over cuDNN", "Layers", "Geometric mean", "Worst"])
    for network, own in ratios.items():
        summary.add(network, len(own), f"{statistics.geometric_mean(own):.2f}", f"{min(own):.2f}")
    method = f"""`{OPERATORS[result]}` in bf16, channels-last and untuned, beside cuDNN through PyTorch with
        `cudnn.benchmark`. Each is {BY_THE_METHOD} as a search is, and a part of each result is first compared
        with f64. A layer is its input and its filters, and the padding is half the filter."""
    return Section(method, [summary, table])


measure_forward = partial(measure, result="y")
measure_data = partial(measure, result="dx")
measure_weight = partial(measure, result="dw")


def sweep(machine: Machine, result: str, candidates: int) -> None:
    """Prints the tuner's time for each configuration, in the cost model's order, and then cuDNN's."""
    table = Table(["Result", "Network", "Layer", "Configuration", "µs"])
    for network, case in cases_of(machine, result):
        tuned = case.operator.tune(**case.sets[0], **case.keywords, candidates=candidates, store=False)
        (theirs,) = machine.device_seconds([case.theirs], len(case.sets), is_search=True)
        for name, seconds in [*((one.name, one.seconds) for one in tuned.timings), ("cuDNN", theirs)]:
            table.add(result, network, case.layer.text(), name, f"{seconds * 1e6:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--candidates", type=int, default=24, help="how many configurations to time")
    parser.add_argument("--smoke", action="store_true", help="try the code out on the simulator")
    options = parser.parse_args()
    machine = Machine(options.smoke)
    for result in options.results:
        sweep(machine, result, options.candidates)


if __name__ == "__main__":
    main()
