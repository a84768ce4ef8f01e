"""A model shaped like Llama 3 8B, with random weights, on our operators and on PyTorch's.

It checks both against a float32 run, and times prefill and decode. It needs a GPU with 40 GB.
"""

import argparse
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import wavesmith
import wavesmith.torch
from harness import Machine, Step, require_accuracy
from results import Section, Table

ROUNDS = {"prefill": 5, "decode": 15}
MOST_ERROR_OVER_PYTORCH = 1.25


@dataclass(frozen=True)
class Sizes:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    vocabulary: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


LLAMA_3_8B = Sizes(layers=32, heads=32, kv_heads=8, head_dim=128, hidden=14336, vocabulary=128256)
TINY = Sizes(layers=1, heads=2, kv_heads=1, head_dim=32, hidden=64, vocabulary=256)


@dataclass(frozen=True)
class Operators:
    linear: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    rms_norm: Callable[..., Tensor]
    dtype: torch.dtype = torch.bfloat16


OURS = Operators(wavesmith.torch.linear, wavesmith.torch.attention, wavesmith.torch.rms_norm)
PYTORCH = Operators(functional.linear, functional.scaled_dot_product_attention, functional.rms_norm)
# The weights are widened one at a time, which saves holding them twice.
FLOAT32 = Operators(
    lambda x, weight: functional.linear(x, weight.float()),
    functional.scaled_dot_product_attention,
    lambda x, shape, gain, eps: functional.rms_norm(x, shape, gain.float(), eps),
    torch.float32,
)


def weight(machine: Machine, rows: int, columns: int) -> Tensor:
    return machine.normal(rows, columns).mul_(columns**-0.5)


class Layer:
    def __init__(self, machine: Machine, sizes: Sizes) -> None:
        self.sizes = sizes
        self.gains = [1 + machine.normal(sizes.width) / 10 for _ in range(2)]
        self.qkv = weight(machine, (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim, sizes.width)
        self.output = weight(machine, sizes.width, sizes.width)
        self.gate_and_up = weight(machine, 2 * sizes.hidden, sizes.width)
        self.down = weight(machine, sizes.width, sizes.hidden)

    def run(self, ops: Operators, x: Tensor, cache: Tensor, start: int, cos: Tensor, sin: Tensor) -> Tensor:
        sizes, end = self.sizes, start + x.shape[1]
        projected = ops.linear(ops.rms_norm(x, [sizes.width], self.gains[0], 1e-5), self.qkv)
        heads = projected.unflatten(-1, (-1, sizes.head_dim))
        turning = heads[:, :, : -sizes.kv_heads]
        turned = torch.addcmul(turning * cos, turning.roll(sizes.head_dim // 2, -1), sin).transpose(1, 2)
        keys, values = cache[:, :, :, :end]
        keys[:, :, start:] = turned[:, sizes.heads :]
        values[:, :, start:] = heads[:, :, -sizes.kv_heads :].transpose(1, 2)
        mixed = ops.attention(turned[:, : sizes.heads], keys, values, is_causal=start == 0, enable_gqa=True)
        x = x + ops.linear(mixed.transpose(1, 2).flatten(2), self.output)
        gate, up = ops.linear(ops.rms_norm(x, [sizes.width], self.gains[1], 1e-5), self.gate_and_up).chunk(
            2, -1
        )
        return x + ops.linear(functional.silu(gate) * up, self.down)


class Model:
    def __init__(self, machine: Machine, sizes: Sizes) -> None:
        self.machine = machine
        self.sizes = sizes
        self.embedding = machine.normal(sizes.vocabulary, sizes.width)
        self.head = weight(machine, sizes.vocabulary, sizes.width)
        self.gain = 1 + machine.normal(sizes.width) / 10
        self.layers = [Layer(machine, sizes) for _ in range(sizes.layers)]

    def random_tokens(self, batch: int, length: int) -> Tensor:
        return torch.randint(self.sizes.vocabulary, (batch, length), device=self.machine.place)

    def new_cache(self, ops: Operators, batch: int, length: int) -> Tensor:
        sizes = self.sizes
        return self.machine.normal(
            sizes.layers, 2, batch, sizes.kv_heads, length, sizes.head_dim, dtype=ops.dtype
        )

    def logits(self, ops: Operators, tokens: Tensor, cache: Tensor, start: int) -> Tensor:
        """Of the last token. It takes a whole prompt at 0, or one token later."""
        head_dim, place = self.sizes.head_dim, self.machine.place
        frequencies = 500_000 ** (torch.arange(0, head_dim, 2, device=place) / -head_dim)
        angles = torch.arange(start, start + tokens.shape[1], device=place)[:, None, None] * frequencies
        cos = torch.cat([angles.cos(), angles.cos()], -1).to(ops.dtype)
        sin = torch.cat([-angles.sin(), angles.sin()], -1).to(ops.dtype)
        x = self.embedding[tokens].to(ops.dtype)
        for layer, own in zip(self.layers, cache, strict=True):
            x = layer.run(ops, x, own, start, cos, sin)
        return ops.linear(ops.rms_norm(x[:, -1], [self.sizes.width], self.gain, 1e-5), self.head)


def compile_ahead(model: Model, longest_prompt: int) -> None:
    prompt = model.random_tokens(2, 4)
    work = partial(model.logits, OURS, prompt, model.new_cache(OURS, 2, 4), 0)
    wavesmith.compile_ahead(work, longest_prompt)


def check(model: Model) -> Table:
    batch, prompt, steps = model.machine.pick((4, 1000, 8), (2, 4, 1))
    tokens = model.random_tokens(batch, prompt + steps)

    def all_logits(ops: Operators) -> tuple[Tensor, Tensor]:
        cache = model.new_cache(ops, batch, prompt + steps)
        first = model.logits(ops, tokens[:, :prompt], cache, 0)
        later = [model.logits(ops, tokens[:, i : i + 1], cache, i) for i in range(prompt, prompt + steps)]
        return first.float(), torch.cat(later).float()

    table = Table(["Logits of", "Our error", "PyTorch's error", "Our largest", "PyTorch's largest"])
    for name, exact, *both in zip(
        ["prefill", "decode"], *map(all_logits, [FLOAT32, OURS, PYTORCH]), strict=True
    ):
        ours, theirs = (float((logits - exact).norm() / exact.norm()) for logits in both)
        table.add(
            name, f"{ours:.2%}", f"{theirs:.2%}", *(f"{(logits - exact).abs().max():.3f}" for logits in both)
        )
        require_accuracy(f"the logits of {name}", ours, theirs, MOST_ERROR_OVER_PYTORCH)
    return table


def time_steps(model: Model) -> Table:
    machine = model.machine
    decodes = [("decode", 1, 2048), ("decode", 1, 32768), ("decode", 32, 2048)]
    prefills = [("prefill", 1, length) for length in (512, 2048, 8192)]
    times = ["Eager: ours, ms", "Eager: PyTorch's", "In a graph: ours, ms", "In a graph: PyTorch's"]
    table = Table(["Step", "Batch", "KV length", *times])
    for name, batch, length in machine.pick(decodes + prefills, [("decode", 1, 5), ("prefill", 1, 4)]):
        start = 0 if name == "prefill" else length - 1
        tokens, cache = model.random_tokens(batch, length - start), model.new_cache(OURS, batch, length)
        eager: list[Step] = [partial(model.logits, ops, tokens, cache, start) for ops in (OURS, PYTORCH)]
        graphs = [machine.record(step) for step in eager]
        seconds = machine.host_seconds(eager + graphs, ROUNDS[name], until_done=True)
        table.add(name, batch, length, *(f"{taken * 1e3:.2f}" for taken in seconds))
    return table


def measure(machine: Machine) -> Section:
    with torch.inference_mode():
        model = Model(machine, machine.pick(LLAMA_3_8B, TINY))
        compile_ahead(model, machine.pick(8192, 8))
        tables = [check(model), time_steps(model)]
    method = f"""The errors are against a float32 run of the same weights, relative to the norm of the logits,
        for four prompts of 1,000 tokens and eight decode steps after them. A time lasts until the GPU is
        done, and is the median of {ROUNDS["decode"]} decode steps or {ROUNDS["prefill"]} prefills, in which
        the sides take turns."""
    return Section(method, tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B.layers)
    parser.add_argument("--check", action="store_true", help="time nothing")
    arguments = parser.parse_args()
    with torch.inference_mode():
        model = Model(Machine(), dataclasses.replace(LLAMA_3_8B, layers=arguments.layers))
        check(model)
        if not arguments.check:
            time_steps(model)


if __name__ == "__main__":
    main()
