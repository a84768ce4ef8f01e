"""`quantized_linear` beside Humming, bf16 cuBLASLt and a device copy, on the layers of real models."""

import copy
import importlib.metadata
import json
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import wavesmith
from harness import Contender, Machine, copies, require_accuracy
from results import Section, Table, shape_text
from wavesmith import ops


class Layer(NamedTuple):
    name: str
    n: int
    k: int


LAYERS = [
    Layer("Llama 3 8B, gate and up", 28672, 4096),
    Layer("Llama 3 8B, QKV", 6144, 4096),
    Layer("Llama 3 70B, down", 8192, 28672),
    Layer("Qwen3 32B, output", 5120, 8192),
    Layer("Gemma 3 27B, gate and up", 43008, 5376),
    Layer("Qwen2.5 7B, down", 3584, 18944),
]
TOKENS = [1, 8, 16, 32, 64, 128, 256, 1024, 4096]
HUMMING_FORMATS = {
    "int4": {"dtype": "uint4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
LARGE_WEIGHTS = 50e6


class Race:
    """One layer in one format. Each library quantises the same weights in its own way."""

    def __init__(self, machine: Machine, layer: Layer, weight_format: str) -> None:
        self.machine = machine
        self.layer = layer
        weights = machine.normal(layer.n, layer.k) / layer.k**0.5
        device = machine.pick(None, machine.device_name)
        tensors = ops.quantize_weights(weights, weight_format=weight_format, device=device)
        checkpoint = "mxfp4" if weight_format == "mxfp4" else "compressed-tensors"
        packed = ops.pack_weights(checkpoint, tensors, device=device)
        self.bytes = packed.words.nbytes
        self.sets = machine.sets_for(self.bytes)
        self.packed = [copy.deepcopy(packed) for _ in range(self.sets)]
        self.dense = [weights.clone() for _ in range(machine.sets_for(weights.nbytes))]
        self.humming: list[Any] = []
        if not machine.is_smoke:
            self.humming = [humming_layer(weights, weight_format) for _ in range(self.sets)]

    def contenders(self, tokens: int) -> dict[str, Contender]:
        x = self.machine.normal(tokens, self.layer.k)
        y = torch.empty(tokens, self.layer.n, dtype=x.dtype, device=x.device)
        racing: dict[str, Contender] = {
            "ours": lambda i: ops.quantized_linear(x, self.packed[i], out=y),
            "bf16": lambda i: torch.mm(x, self.dense[i % len(self.dense)].T, out=y),
        }
        if self.humming:
            # Its own choice for this M. Left to itself, it would first compile the kernels for every M.
            choice = importlib.import_module("humming.tune").get_heuristics_config
            config = json.dumps(choice(self.humming[0].humming_config, shape_m=tokens) | {"use_pdl": True})
            racing["Humming"] = lambda i: self.humming[i](x, outputs=y, tuning_config=config)
        return racing

    def check(self, racing: dict[str, Contender]) -> None:
        """Quantising costs about a tenth of the result's size, for either library."""
        exact = racing["bf16"](0).clone().float()  # type: ignore[attr-defined]
        errors = {
            name: float((racing[name](0).float() - exact).norm() / exact.norm())  # type: ignore[attr-defined]
            for name in racing
        }
        require_accuracy(self.layer.name, errors["ours"], errors.get("Humming", 0.15), 1.25)

    def copy_seconds(self) -> float:
        """For a copy that moves as many bytes as the weights have, at the speed that a long copy reaches."""
        source = self.machine.normal(1, self.machine.pick(1 << 28, 64))
        seconds = min(self.machine.device_seconds(copies([source[0]], torch.empty_like(source[0])), 1))
        return float(seconds * self.bytes / (2 * source.nbytes))


def humming_layer(weights: torch.Tensor, weight_format: str) -> Any:
    n, k = weights.shape
    layers = importlib.import_module("humming.layer")
    layer = layers.HummingLayer(n, k, dict(HUMMING_FORMATS[weight_format]), torch_dtype=weights.dtype).cuda()
    layer.load_from_unquantized(weights)
    layer.transform()
    return layer


def with_kernel_between(contender: Contender, between: Callable[[], object]) -> Contender:
    return lambda i: (contender(i), between())


def mean_and_worst(values: list[float], form: str) -> str:
    return f"{statistics.geometric_mean(values):{form}}; {min(values):{form}}" if values else "none"


def measure_format(machine: Machine, weight_format: str, layers: list[Layer], counts: list[int]) -> Section:
    races = [Race(machine, layer, weight_format) for layer in machine.pick(layers, [Layer("tiny", 32, 128)])]
    counts = machine.pick(counts, [2])
    racing = {(race, tokens): race.contenders(tokens) for race in races for tokens in counts}
    machine.compile_together(partial(one, 0) for contenders in racing.values() for one in contenders.values())
    small = machine.normal(1024)
    between = partial(torch.neg, small, out=torch.empty_like(small))
    method = wavesmith.TimingMethod.on(machine.device).for_search()

    heads = ["Layer", "N and K", *(f"M = {tokens}" for tokens in counts)]
    times, ratios = Table(heads), Table(heads)
    gains: dict[str, list[float]] = {"alone": [], "between": [], "copy": [], "bf16": []}
    copy_rate = races[0].bytes / races[0].copy_seconds()
    for race in races:
        own, relative = [], []
        for tokens in counts:
            named = racing[race, tokens]
            race.check(named)
            pair = [named["ours"], named.get("Humming", named["bf16"])]
            interrupted = [with_kernel_between(one, between) for one in pair]
            dense = [named["bf16"]] if tokens >= 1024 else []
            seconds = machine.device_seconds([*pair, *interrupted, *dense], race.sets, method=method)
            gains["alone"].append(seconds[1] / seconds[0])
            gains["between"].append(seconds[3] / seconds[2])
            gains["bf16"] += [theirs / seconds[0] for theirs in seconds[4:]]
            if tokens <= 16 and race.bytes >= LARGE_WEIGHTS:
                gains["copy"].append(race.bytes / seconds[0] / copy_rate)
            own.append(f"{seconds[0] * 1e6:.1f}")
            relative.append(f"{gains['alone'][-1]:.2f}")
        times.add(race.layer.name, shape_text(race.layer[1:]), *own)
        ratios.add(race.layer.name, shape_text(race.layer[1:]), *relative)

    summary = Table(["Against", "Geometric mean; worst"])
    summary.add("Humming, back to back", mean_and_worst(gains["alone"], ".2f"))
    summary.add("Humming, with a small kernel after each launch", mean_and_worst(gains["between"], ".2f"))
    summary.add("A copy's bandwidth, at M ≤ 16 and 50 MB or more", mean_and_worst(gains["copy"], ".0%"))
    summary.add("bf16 cuBLAS, at M ≥ 1,024", mean_and_worst(gains["bf16"], ".2f"))
    text = f"""The activations are bf16, nothing is tuned, and no weights are declared constant. The second
        table has our times in µs, and the third has Humming's over ours, back to back. The method is
        [the benchmark's](cli.md#method), with graphs of 2 ms and three rounds. The copy moves
        {copy_rate / 1e12:.2f} TB/s, and the small kernel's own time counts on both sides."""
    if not machine.is_smoke:
        machine.versions.append(f"Humming {importlib.metadata.version('humming-kernels')}")
    return Section(text, [summary, times, ratios])


def measure_int4(machine: Machine) -> Section:
    return measure_format(machine, "int4", LAYERS, TOKENS)


def measure_mxfp4(machine: Machine) -> Section:
    return measure_format(machine, "mxfp4", LAYERS[:4], [1, 16, 64, 256, 4096])
