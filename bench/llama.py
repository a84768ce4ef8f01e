"""A model shaped like Llama 3 8B, with random weights, on our operators and on PyTorch's.

It checks both against a float32 run, times prefill and decode, and prints Markdown tables.
It needs a GPU with 40 GB.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import wavesmith.torch
from timing import median_seconds, sets_for

WIDTH, HEADS, KEY_HEADS, HEAD_SIZE, HIDDEN, VOCABULARY = 4096, 32, 8, 128, 14336, 128256
ROUNDS = 9
MOST_ERROR_OVER_PYTORCH = 1.25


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


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def weight(rows: int, columns: int) -> Tensor:
    return normal(rows, columns).mul_(columns**-0.5)


class Layer:
    def __init__(self) -> None:
        self.gains = [1 + normal(WIDTH) / 10 for _ in range(2)]
        self.qkv = weight((HEADS + 2 * KEY_HEADS) * HEAD_SIZE, WIDTH)
        self.output = weight(WIDTH, WIDTH)
        self.gate_and_up = weight(2 * HIDDEN, WIDTH)
        self.down = weight(WIDTH, HIDDEN)

    def run(self, ops: Operators, x: Tensor, cache: Tensor, start: int, cos: Tensor, sin: Tensor) -> Tensor:
        end = start + x.shape[1]
        heads = ops.linear(ops.rms_norm(x, [WIDTH], self.gains[0], 1e-5), self.qkv).unflatten(
            -1, (-1, HEAD_SIZE)
        )
        turning = heads[:, :, :-KEY_HEADS]
        turned = torch.addcmul(turning * cos, turning.roll(HEAD_SIZE // 2, -1), sin).transpose(1, 2)
        keys, values = cache[:, :, :, :end]
        keys[:, :, start:] = turned[:, HEADS:]
        values[:, :, start:] = heads[:, :, -KEY_HEADS:].transpose(1, 2)
        mixed = ops.attention(turned[:, :HEADS], keys, values, is_causal=start == 0, enable_gqa=True)
        x = x + ops.linear(mixed.transpose(1, 2).flatten(2), self.output)
        gate, up = ops.linear(ops.rms_norm(x, [WIDTH], self.gains[1], 1e-5), self.gate_and_up).chunk(2, -1)
        return x + ops.linear(functional.silu(gate) * up, self.down)


class Model:
    def __init__(self, layers: int) -> None:
        self.embedding, self.head = normal(VOCABULARY, WIDTH), weight(VOCABULARY, WIDTH)
        self.gain = 1 + normal(WIDTH) / 10
        self.layers = [Layer() for _ in range(layers)]

    def new_cache(self, ops: Operators, batch: int, length: int) -> Tensor:
        return normal(len(self.layers), 2, batch, KEY_HEADS, length, HEAD_SIZE, dtype=ops.dtype)

    def logits(self, ops: Operators, tokens: Tensor, cache: Tensor, start: int) -> Tensor:
        """Of the last token. It takes a whole prompt at 0, or one token later."""
        frequencies = 500_000 ** (torch.arange(0, HEAD_SIZE, 2, device="cuda") / -HEAD_SIZE)
        angles = torch.arange(start, start + tokens.shape[1], device="cuda")[:, None, None] * frequencies
        cos = torch.cat([angles.cos(), angles.cos()], -1).to(ops.dtype)
        sin = torch.cat([-angles.sin(), angles.sin()], -1).to(ops.dtype)
        x = self.embedding[tokens].to(ops.dtype)
        for layer, own in zip(self.layers, cache, strict=True):
            x = layer.run(ops, x, own, start, cos, sin)
        return ops.linear(ops.rms_norm(x[:, -1], [WIDTH], self.gain, 1e-5), self.head)


def random_tokens(batch: int, length: int) -> Tensor:
    return torch.randint(VOCABULARY, (batch, length), device="cuda")


def check(model: Model, batch: int = 4, prompt: int = 1000, steps: int = 8) -> bool:
    tokens = random_tokens(batch, prompt + steps)

    def all_logits(ops: Operators) -> tuple[Tensor, Tensor]:
        cache = model.new_cache(ops, batch, prompt + steps)
        first = model.logits(ops, tokens[:, :prompt], cache, 0)
        later = [model.logits(ops, tokens[:, i : i + 1], cache, i) for i in range(prompt, prompt + steps)]
        return first.float(), torch.cat(later).float()

    print(
        "| Logits of | Our error | PyTorch's error | Our largest | PyTorch's largest |\n|---|---|---|---|---|"
    )
    agrees = True
    for name, exact, *both in zip(
        ["prefill", "decode"], *map(all_logits, [FLOAT32, OURS, PYTORCH]), strict=True
    ):
        ours, theirs = (float((logits - exact).norm() / exact.norm()) for logits in both)
        largest = " | ".join(f"{(logits - exact).abs().max():.3f}" for logits in both)
        print(f"| {name} | {ours:.2%} | {theirs:.2%} | {largest} |", flush=True)
        agrees &= ours <= MOST_ERROR_OVER_PYTORCH * theirs
    return agrees


def in_graph(step: Callable[[], object]) -> Callable[[], object]:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return partial(graph.replay)


def milliseconds(steps: list[Callable[[], object]]) -> list[float]:
    """The median over rounds, in which they take turns, of the time until the GPU is done."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(ROUNDS):
        for step, taken in zip(steps, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            step()
            torch.cuda.synchronize()
            taken.append((time.perf_counter() - start) * 1e3)
    return [statistics.median(taken) for taken in samples]


def time_model(model: Model) -> None:
    print("\n| Step | Batch | Keys | Eager: ours, ms | PyTorch's | In a graph: ours, ms | PyTorch's |")
    print("|---|---|---|---|---|---|---|")
    prefills = [("prefill", 1, keys) for keys in (512, 2048, 8192)]
    for name, batch, keys in [*prefills, ("decode", 1, 2048), ("decode", 1, 32768), ("decode", 32, 2048)]:
        start = 0 if name == "prefill" else keys - 1
        tokens, cache = random_tokens(batch, keys - start), model.new_cache(OURS, batch, keys)
        eager: list[Callable[[], object]] = [
            partial(model.logits, o, tokens, cache, start) for o in (OURS, PYTORCH)
        ]
        times = milliseconds(eager + [in_graph(step) for step in eager])
        print(f"| {name} | {batch} | {keys} | {' | '.join(f'{taken:.2f}' for taken in times)} |", flush=True)


def time_lone_query(batch: int, keys: int, heads_first: bool) -> None:
    shape = (batch, KEY_HEADS, keys, HEAD_SIZE) if heads_first else (batch, keys, KEY_HEADS, HEAD_SIZE)
    with torch.device("cuda"):
        sets = sets_for(4 * batch * KEY_HEADS * keys * HEAD_SIZE)
    q, caches = (
        normal(batch, HEADS, 1, HEAD_SIZE),
        normal(sets, 2, *shape).movedim(3, 3 if heads_first else 4),
    )

    def attend(ops: Operators, index: int) -> Tensor:
        return ops.attention(q, caches[index, 0], caches[index, 1], enable_gqa=True)

    with torch.device("cuda"):
        ours, theirs = median_seconds([partial(attend, OURS), partial(attend, PYTORCH)], sets)
    order = "heads, keys" if heads_first else "keys, heads"
    print(f"| {batch} | {keys} | {order} | {ours * 1e6:.1f} | {theirs * 1e6:.1f} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--check", action="store_true", help="time nothing")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = Model(arguments.layers)
    agrees = check(model)
    if not arguments.check:
        time_model(model)
        print("\n| Batch | Keys | The cache's order | Ours, µs | PyTorch's |\n|---|---|---|---|---|")
        for batch, keys in [(1, 512), (1, 2048), (1, 32768), (8, 2048), (32, 2048)]:
            time_lone_query(batch, keys, True)
        time_lone_query(2, 8192, False)
    return 0 if agrees else 1


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main())
