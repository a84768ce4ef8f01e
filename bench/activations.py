"""The quantisers, `gated_activation` and `embedding` beside a device copy, and `route` beside PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from harness import BY_THE_METHOD, Machine, copies
from results import Section, Table, shape_text
from wavesmith import ops

Arguments = dict[str, Any]


class Case(NamedTuple):
    operator: Any
    description: str
    shape: tuple[int, int]  # Of the result.
    keywords: Arguments

    def arguments(self, machine: Machine) -> Arguments:
        rows, width = machine.pick(self.shape, (2, 128))
        own = {**self.keywords, "device": machine.pick(None, machine.device_name)}
        if self.operator is ops.embedding:
            ids = torch.randperm(rows, device=machine.place)
            return own | {"table": machine.normal(rows, width), "ids": ids}
        is_gated = self.operator is ops.gated_activation or "gated" in own
        own["x"] = machine.normal(rows, 2 * width if is_gated else width)
        if own.pop("has_norm", False):
            residual = machine.normal(rows, width)
            own |= {"norm_weight": machine.normal(width), "residual": residual, "sum": residual}
        return own


def cases() -> list[Case]:
    hidden, wide, norm, gated = (8192, 7168), (4096, 14336), {"has_norm": True}, {"gated": True}
    blocks = {"scaling": "row_block"}
    return [
        Case(ops.quantize, "e4m3 by token", hidden, {}),
        Case(ops.quantize_mx, "MXFP4", hidden, {}),
        Case(ops.gated_activation, "SwiGLU", wide, {}),
        Case(ops.embedding, "lookup", hidden, {}),
        Case(ops.quantize, "i8 by token", hidden, {"out_dtype": "i8"}),
        Case(ops.quantize, "e4m3 by 128", hidden, blocks),
        Case(ops.quantize, "e4m3 by tensor", hidden, {"scaling": "tensor"}),
        Case(ops.quantize, "e4m3 by 128x128", hidden, {"scaling": "block"}),
        Case(ops.quantize_mx, "MXFP8", hidden, {"scaling": "mx_fp8"}),
        Case(ops.quantize, "residual, RMSNorm, e4m3 by token", hidden, norm),
        Case(ops.quantize, "residual, RMSNorm, e4m3 by 128", hidden, norm | blocks),
        Case(ops.quantize, "SwiGLU, e4m3 by token", wide, gated),
        Case(ops.quantize, "SwiGLU, e4m3 by 128", wide, gated | blocks),
        Case(ops.quantize, "residual, RMSNorm, e4m3 by token", (16, 7168), norm),
        Case(ops.quantize, "SwiGLU, e4m3 by 128", (16, 14336), gated | blocks),
    ]


def bytes_in(tensors: Any) -> int:
    return sum(one.nbytes for one in tensors if isinstance(one, torch.Tensor))


def calls_of(operator: Any, sets: list[Arguments]) -> Callable[[int], object]:
    return lambda i: operator(**sets[i])


def measure(machine: Machine) -> Section:
    table = Table(["Operator", "Work", "Result", "µs", "GB/s", "Of a copy"])
    for case in machine.pick(cases(), cases()[:4]):
        first = case.arguments(machine)
        results = case.operator(**first)
        outputs = {"y": results[0], "scales": results[1]} if isinstance(results, tuple) else {"y": results}
        moved_bytes = bytes_in([*first.values(), *outputs.values()])
        few_rows = {name: first[name][:64] for name in ("x", "residual", "sum", "ids") if name in first}
        if (verification := case.operator.verify(**first | few_rows)).wrong:
            raise RuntimeError(f"for {case.description}, {verification.first_wrong}")
        sets = [case.arguments(machine) | outputs for _ in range(machine.sets_for(moved_bytes // 2))]
        sources = machine.normal(len(sets), moved_bytes // 32 * 8)
        contenders = [calls_of(case.operator, sets), *copies(sources.unbind(), torch.empty_like(sources[0]))]
        ours, *copying = machine.device_seconds(contenders, len(sets))
        speeds = f"{ours * 1e6:.1f}", f"{moved_bytes / ours / 1e9:.0f}", f"{min(copying) / ours:.0%}"
        table.add(case.operator.name, case.description, shape_text(case.shape), *speeds)
    method = f"""Each is {BY_THE_METHOD} beside a device copy that reads and writes as many bytes. The inputs
        are bf16, and count once, although scales by tensor and by 128x128 read them twice."""
    return Section(method, [table])


def route_in_pytorch(logits: torch.Tensor, top_k: int, bias: torch.Tensor | None) -> torch.Tensor:
    """Gives the weights. With a bias it is DeepSeek-V3's router."""
    if bias is None:
        weights = logits.softmax(-1, torch.float32).topk(top_k).values
        return weights / weights.sum(-1, keepdim=True)
    scores = logits.sigmoid()
    grouped = (scores + bias).unflatten(-1, (8, -1))
    dropped = grouped.topk(2).values.sum(-1).topk(4, largest=False).indices
    kept = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf)
    weights = scores.gather(1, kept.flatten(1).topk(top_k).indices)
    return weights / weights.sum(-1, keepdim=True) * 2.5


def time_routing(machine: Machine, tokens: int, experts: int, top_k: int, is_grouped: bool) -> list[float]:
    logits = machine.normal(tokens, experts, dtype=torch.float32 if is_grouped else torch.bfloat16)
    bias = machine.normal(experts, dtype=torch.float32) / 8 if is_grouped else None
    keywords: Arguments = (
        {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5} if is_grouped else {}
    )
    keywords |= {"bias": bias, "device": machine.pick(None, machine.device_name)}
    if (verification := ops.route.verify(logits, top_k, **keywords)).wrong:
        raise RuntimeError(f"for {tokens} tokens and {experts} experts, {verification.first_wrong}")
    ours, theirs = (
        partial(ops.route, logits, top_k, **keywords),
        partial(route_in_pytorch, logits, top_k, bias),
    )
    return machine.device_seconds([lambda _: ours(), lambda _: theirs()], 1)


def measure_routing(machine: Machine) -> Section:
    table = Table(["Router", "Tokens", "µs", "PyTorch, µs"])
    routers = [
        ("Qwen3-30B-A3B", 128, 8, False),
        ("DeepSeek-V3", 256, 8, True),
        ("gpt-oss-120b", 128, 4, False),
    ]
    for name, experts, top_k, is_grouped in routers:
        for tokens in machine.pick([1, 4096], [2]):
            seconds = time_routing(machine, tokens, experts, top_k, is_grouped)
            table.add(name, tokens, *(f"{one * 1e6:.2f}" for one in seconds))
    method = f"""Each is {BY_THE_METHOD}, but with the logits in L2, where the router's GEMM leaves them.
        They are f32 for DeepSeek-V3, and otherwise bf16. PyTorch runs its own eager kernels, in a graph."""
    return Section(method, [table])
