"""`ops.moe` on real models' layers: beside a device copy, Liger, `torch._grouped_mm`, and itself in bf16."""

import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from harness import BY_THE_METHOD, Machine, copies, require_accuracy
from results import Section, Table
from wavesmith import ops


class Model(NamedTuple):
    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @property
    def expert_elements(self) -> int:
        return 3 * self.hidden * self.intermediate


MODELS = [
    Model("Qwen3-30B-A3B", 2048, 768, 128, 8),
    Model("Qwen3-235B-A22B", 4096, 1536, 128, 8),
    Model("gpt-oss-120b", 2880, 2880, 128, 4),
    Model("Mixtral-8x7B", 4096, 14336, 8, 2),
    Model("DeepSeek-V3", 7168, 2048, 256, 8),
]
SMOKE_MODEL = Model("tiny", 128, 128, 2, 1)
LAYERS = "The layers have the models' sizes, random weights, SiLU, and a random router."


class Batch:
    """Tokens and their routing. Each set hits as many experts as the first, and others where it can."""

    def __init__(self, machine: Machine, model: Model, tokens: int) -> None:
        self.x = machine.normal(tokens, model.hidden)
        scores, ids = machine.normal(tokens, model.experts, dtype=torch.float32).topk(model.top_k)
        self.weights = scores.softmax(-1)
        hit, ranks = ids.unique(return_inverse=True)
        self.hit = len(hit)
        order = torch.randperm(model.experts, dtype=torch.int32, device=machine.place)
        sets = machine.sets_for(self.hit * model.expert_elements // 2)
        self.ids = [order[(ranks + i * self.hit) % model.experts] for i in range(sets)]
        self.y = torch.empty_like(self.x)
        self.device = machine.pick(None, machine.device_name)

    def run(self, layer: dict[str, Any], i: int) -> torch.Tensor:
        routing = {"expert_ids": self.ids[i], "expert_weights": self.weights}
        ops.moe(self.x, **layer, **routing, out=self.y, device=self.device)
        return self.y

    def error_of(self, y: torch.Tensor, layer: dict[str, Any]) -> float:
        """Relative to f32, over the first and the last token of the first set."""
        exact = torch.zeros_like(self.x[[0, -1]], dtype=torch.float32)
        for row, token in enumerate((0, -1)):
            for expert, weight in zip(self.ids[0][token].tolist(), self.weights[token], strict=True):
                gate, up = (layer["gate_up"][expert].float() @ self.x[token].float()).chunk(2)
                exact[row] += weight * (layer["down"][expert].float() @ (torch.nn.functional.silu(gate) * up))
        return float((y[[0, -1]] - exact).norm() / exact.norm())

    def require_error_below(self, limit: float, ours: dict[str, Any], plain: dict[str, Any]) -> None:
        if not (error := self.error_of(self.run(ours, 0), plain)) < limit:
            raise RuntimeError(f"for {len(self.x)} tokens, the relative error is {error:.2e}")


def plain_layer(machine: Machine, model: Model) -> dict[str, Any]:
    def matrices(rows: int, columns: int) -> torch.Tensor:
        return machine.normal(model.experts, rows, columns).mul_(columns**-0.5)

    return {
        "gate_up": matrices(2 * model.intermediate, model.hidden),
        "down": matrices(model.hidden, model.intermediate),
    }


def packed_layer(machine: Machine, model: Model, plain: dict[str, Any]) -> dict[str, Any]:
    """In int4, with groups of 128 where they divide the sizes."""
    device = machine.pick(None, machine.device_name)
    group_size = 128 if model.hidden % 128 == 0 == model.intermediate % 128 else 64
    return {
        name: ops.pack_weights(
            "compressed-tensors", ops.quantize_weights(w, group_size=group_size, device=device), device=device
        )
        for name, w in plain.items()
    }


def copy_bandwidth(machine: Machine) -> float:
    """The bytes that a large copy reads and writes in a second."""
    source = machine.normal(machine.pick(1 << 28, 1 << 8))
    return 2 * int(source.nbytes) / min(machine.device_seconds(copies([source], torch.empty_like(source)), 1))


def add_summary(table: Table, ratios: list[float], form: str) -> None:
    summary = f"{statistics.geometric_mean(ratios):{form}} (worst {min(ratios):{form}})"
    table.add("geometric mean", *[""] * (len(table.columns) - 2), summary)


def measure_decode(machine: Machine) -> Section:
    bandwidth = copy_bandwidth(machine)
    counts = machine.pick([1, 4, 16, 64, 256, 512], [16])
    plain_table = Table(["Model", "Tokens", "Experts hit", "bf16, µs", "GB/s", "Of a copy"])
    packed_table = Table(["Model", "Tokens", "bf16, µs", "int4, µs", "Speed over bf16"])
    shares, ratios = [], []
    for model in machine.pick(MODELS, [SMOKE_MODEL]):
        plain = plain_layer(machine, model)
        packed = packed_layer(machine, model, plain)
        batches = [Batch(machine, model, tokens) for tokens in counts]
        machine.compile_together(
            partial(batch.run, layer, 0) for batch in batches for layer in (plain, packed)
        )
        for tokens, batch in zip(counts, batches, strict=True):
            batch.require_error_below(0.01, plain, plain)
            batch.require_error_below(0.3, packed, plain)  # Rounding to 4 bits alone gives about 0.2.
            wide, narrow = machine.device_seconds(
                [partial(batch.run, plain), partial(batch.run, packed)], len(batch.ids)
            )
            ratios.append(wide / narrow)
            packed_table.add(
                model.name, tokens, f"{wide * 1e6:.1f}", f"{narrow * 1e6:.1f}", f"{ratios[-1]:.2f}"
            )
            if tokens >= 16:
                speed = 2 * batch.hit * model.expert_elements / wide
                shares.append(speed / bandwidth)
                plain_table.add(
                    model.name,
                    tokens,
                    batch.hit,
                    f"{wide * 1e6:.1f}",
                    f"{speed / 1e9:.0f}",
                    f"{shares[-1]:.0%}",
                )
        del plain, packed
    add_summary(plain_table, shares, ".0%")
    add_summary(packed_table, ratios, ".2f")
    method = f"""The whole operator is {BY_THE_METHOD}, untuned. {LAYERS} The bandwidth counts only the
        weights of the experts that are hit, and a copy moved {bandwidth / 1e9:.0f} GB/s. int4 has groups of
        128, or of 64 for gpt-oss."""
    return Section(method, [plain_table, packed_table])


def with_grouped_mm(batch: Batch, layer: dict[str, Any]) -> torch.Tensor:
    """A sort and two grouped GEMMs, without any wait for the host."""
    ids = batch.ids[0]
    sorted_ids, slots = ids.flatten().sort()
    experts = torch.arange(len(layer["down"]), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(batch.x[slots // ids.shape[1]], layer["gate_up"].mT, ends).chunk(2, -1)
    products = torch._grouped_mm(torch.nn.functional.silu(gate) * up, layer["down"].mT, ends)
    rows = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=ids.device))
    return (batch.weights.to(products.dtype)[:, None] @ products[rows.view_as(ids)])[:, 0]


def with_liger(batch: Batch, layer: dict[str, Any]) -> torch.Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    y: torch.Tensor = LigerFusedMoEFunction.apply(batch.x, *layer.values(), batch.ids[0], batch.weights)
    return y


def event_seconds(step: Callable[[], object], runs: int) -> float:
    """Of one run among several that are queued back to back, after one that hides the first launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()
    start.record()
    for _ in range(runs):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / runs


@contextmanager
def liger_tuning_afresh() -> Iterator[None]:
    """Liger tunes all its configurations for the next call, and compiles them on all cores."""
    import triton
    from liger_kernel.ops import fused_moe_kernels

    def compile_and_run(tuner: Any, *args: Any, **keywords: Any) -> Any:
        with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool):
            for config in tuner.configs:
                tuner.fn.run(*args, **keywords | config.all_kwargs() | {"warmup": True})
        return type(tuner).run(tuner, *args, **keywords)

    tuners = [one for one in vars(fused_moe_kernels).values() if isinstance(one, triton.runtime.Autotuner)]
    for tuner in tuners:
        tuner.cache.clear()
        tuner.run = partial(compile_and_run, tuner)
        tuner.do_bench = lambda call, quantiles: [event_seconds(call, 2)] * len(quantiles)
    try:
        yield
    finally:
        for tuner in tuners:
            del tuner.run


def measure_prefill(machine: Machine) -> Section:
    columns = ["Model", "Tokens", "Liger, µs", "PyTorch, µs", "Ours, µs", "TFLOP/s", "Speed over the better"]
    table, ratios = Table(columns), []
    for model in machine.pick(MODELS, [SMOKE_MODEL]):
        layer = plain_layer(machine, model)
        batches = [Batch(machine, model, tokens) for tokens in machine.pick([4096, 16384], [16])]
        machine.compile_together(partial(batch.run, layer, 0) for batch in batches)
        if not machine.is_smoke:
            with liger_tuning_afresh():
                with_liger(batches[0], layer)
        for batch in batches:
            rivals = machine.pick([with_liger, with_grouped_mm], [with_grouped_mm] * 2)
            steps = [*(partial(rival, batch, layer) for rival in rivals), partial(batch.run, layer, 0)]
            *theirs, ours = (batch.error_of(step(), layer) for step in steps)
            require_accuracy(f"{model.name} with {len(batch.x)} tokens", ours, min(theirs))
            if machine.is_smoke:
                seconds = machine.host_seconds(steps, 1, until_done=True)
            else:
                rounds = [[event_seconds(step, 3) for step in steps] for _ in range(5)]
                seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
            ratios.append(min(seconds[:2]) / seconds[2])
            rate = 2 * len(batch.x) * model.top_k * model.expert_elements / seconds[2]
            times = (f"{one * 1e6:.0f}" for one in seconds)
            table.add(model.name, len(batch.x), *times, f"{rate / 1e12:.0f}", f"{ratios[-1]:.2f}")
        del layer, batches, steps
    add_summary(table, ratios, ".2f")
    method = f"""{LAYERS} Liger waits for the host, so it cannot be captured. All three are therefore called
        eagerly and in turn, and each time is the median of five rounds of three calls between CUDA events.
        Liger 0.8.7 tunes itself for each model, and ours is untuned. PyTorch is `torch._grouped_mm` with a
        sort."""
    return Section(method, [table])
