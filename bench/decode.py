"""Where the time of a decode step goes: each kind of call by itself, and all of them in a layer."""

from dataclasses import replace
from functools import partial

import torch

from decode_step import MODELS, DecodeStep, Shape
from harness import BY_THE_METHOD, Machine, copies
from results import Section, Table

# Enough that even the smallest weights have left L2 before they are read again.
LAYERS = 8
CASES = [("Llama 3.2 1B", False), ("Llama 3 8B", False), ("Llama 3 8B", True), ("Qwen3-30B-A3B", False)]


def tiny(shape: Shape) -> Shape:
    return replace(
        shape, layers=1, hidden=128, heads=2, kv_heads=1, intermediate=128, experts=min(shape.experts, 8)
    )


def measure(machine: Machine) -> Section:
    sources = machine.normal(2, machine.pick(1 << 28, 64))
    copy_seconds = min(machine.device_seconds(copies(sources.unbind(), torch.empty_like(sources[0])), 2))
    bandwidth = 2 * sources[0].nbytes / copy_seconds
    table = Table(["Model", "Call", "MB read", "µs", "Of a copy's bandwidth"])
    for name, is_int4 in machine.pick(CASES, CASES[2:]):
        shape = replace(MODELS[name], layers=LAYERS, vocabulary=16)
        step = DecodeStep(
            machine.pick(shape, tiny(shape)),
            machine.place,
            machine.device_name,
            cached=machine.pick(1024, 20),
            is_int4=is_int4,
        )
        machine.compile_together([partial(step.layer, 0)])
        calls = {**step.calls, "the whole layer": step.layer}
        read = {**step.bytes, "the whole layer": step.layer_bytes()}
        times = machine.device_seconds(list(calls.values()), step.shape.layers)
        for kind, seconds in zip(calls, times, strict=True):
            count = read.get(kind, 0)
            table.add(
                name + ", int4" * is_int4,
                kind,
                f"{count / 1e6:.1f}",
                f"{seconds * 1e6:.1f}",
                f"{count / seconds / bandwidth:.0%}",
            )
        if not step.x.isfinite().all():
            raise RuntimeError(f"the residual of {name} is not finite")
    method = f"""Batch 1 with 1,024 cached tokens and random weights, {BY_THE_METHOD} in rotation over
        {LAYERS} layers. A call follows others of its own kind, and a whole layer follows other layers. A copy
        moves {bandwidth / 1e12:.2f} TB/s, counting what it reads and what it writes."""
    return Section(method, [table])
