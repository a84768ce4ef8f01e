"""Attention beside PyTorch's cuDNN and FlashAttention-2, and paged attention beside a device copy."""

import csv
import statistics
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import wavesmith.torch
from harness import BY_THE_METHOD, Machine, copies, require_accuracy
from results import Section, Table
from wavesmith import ops

RIVALS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
ERROR_COLUMNS = ["Largest error", "Over PyTorch's", "RMS error over PyTorch's"]
HEAD_DIM, PAGE_SIZE = 128, 16


def pytorch(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(backend if q.is_cuda else SDPBackend.MATH):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def checked_errors(what: str, exact: Tensor, ours: Tensor, rivals: list[Tensor]) -> list[str]:
    """The cells of ERROR_COLUMNS. Each of our errors is held against that of the better rival."""

    def errors(found: Tensor) -> tuple[float, float]:
        difference = found.double() - exact
        return float(difference.abs().max()), float(difference.square().mean().sqrt())

    largest, typical = errors(ours)
    their_largest, their_typical = (min(column) for column in zip(*map(errors, rivals), strict=True))
    require_accuracy(what, largest, their_largest)
    require_accuracy(what, typical, their_typical)
    return [f"{largest:.1e}", f"{largest / their_largest:.2f}", f"{typical / their_typical:.2f}"]


def require_finite(what: str, output: Tensor) -> None:
    if not output.isfinite().all():
        raise RuntimeError(f"for {what}, some of our output is not finite, or was not written")


class Prefill:
    def __init__(self, machine: Machine, shape: list[int], causal: bool, dtype: torch.dtype) -> None:
        self.name = ", ".join(map(str, shape)) + (", causal" if causal else "")
        self.causal = causal
        self.output = torch.full(shape, torch.nan, dtype=dtype, device=machine.place)
        self.flops = (2 if causal else 4) * self.output.numel() * shape[2]
        count = machine.sets_for(3 * self.output.nbytes)
        self.sets = [machine.normal(3, *shape, dtype=dtype).unbind() for _ in range(count)]

    def ours(self, i: int) -> None:
        q, k, v = self.sets[i]
        ops.attention(q, k, v, causal=self.causal, out=self.output)

    def theirs(self, backend: SDPBackend, i: int) -> Tensor:
        q, k, v = self.sets[i]
        return pytorch(backend, q, k, v, self.causal)

    def errors(self) -> list[str]:
        """After `ours(0)`."""

        def first_and_last_heads(x: Tensor) -> Tensor:
            return x.flatten(0, 1)[None, [0, -1]]

        require_finite(self.name, self.output)
        q, k, v = (first_and_last_heads(x).double() for x in self.sets[0])
        exact = pytorch(SDPBackend.MATH, q, k, v, self.causal)
        rivals = [first_and_last_heads(self.theirs(backend, 0)) for backend in RIVALS]
        return checked_errors(self.name, exact, first_and_last_heads(self.output), rivals)


def measure_prefill(machine: Machine, dtype: torch.dtype, type_name: str) -> Section:
    groups: dict[str, list[Prefill]] = {}
    with Path(__file__).with_name("attention_shapes.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in machine.pick(rows, rows[1:2]):
        shape = [int(row[column]) for column in ("batch", "heads", "length", "head_size")]
        case = Prefill(machine, machine.pick(shape, [1, 2, 24, 64]), row["causal"] == "1", dtype)
        groups.setdefault(row["group"], []).append(case)
    machine.compile_together(partial(case.ours, 0) for cases in groups.values() for case in cases)

    speeds = ["Ours", "cuDNN", "FlashAttention-2", "Over cuDNN", "Over FA-2"]
    table = Table(["Batch, heads, sequence length, head dimension", *speeds, *ERROR_COLUMNS])
    for cases in groups.values():
        ratios = []
        for case in cases:
            errors = case.errors()
            rivals = [partial(case.theirs, backend) for backend in RIVALS]
            seconds = machine.device_seconds([case.ours, *rivals], len(case.sets))
            ratios.append([theirs / seconds[0] for theirs in seconds[1:]])
            rates = (f"{case.flops / taken / 1e12:.0f}" for taken in seconds)
            table.add(case.name, *rates, *(f"{ratio:.2f}" for ratio in ratios[-1]), *errors)
        means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
        table.add(f"Geometric mean of these {len(cases)}", "", "", "", *means, "", "", "")
    if not machine.is_smoke:
        machine.versions.append(f"cuDNN {torch.backends.cudnn.version()}")
    method = f"""The speeds are TFLOP/s in {type_name}, {BY_THE_METHOD}, and a causal shape counts half the
        operations. The rivals are PyTorch's `scaled_dot_product_attention` with each backend forced, on the
        same inputs. Errors are against f64 on the first and the last head, and their ratios are to the better
        rival."""
    return Section(method, [table])


def measure_bf16(machine: Machine) -> Section:
    return measure_prefill(machine, torch.bfloat16, "bf16")


def measure_f16(machine: Machine) -> Section:
    return measure_prefill(machine, torch.float16, "f16")


class OneQuery:
    def __init__(self, machine: Machine, batch: int, kv_length: int, is_heads_first: bool) -> None:
        heads, kv_heads = machine.pick((32, 8), (4, 2))
        self.cells = [batch, kv_length, "heads, tokens" if is_heads_first else "tokens, heads"]
        self.q = machine.normal(batch, heads, 1, HEAD_DIM)
        count = machine.sets_for(4 * batch * kv_heads * kv_length * HEAD_DIM)
        if is_heads_first:
            caches = machine.normal(count, 2, batch, kv_heads, kv_length, HEAD_DIM)
        else:
            caches = machine.normal(count, 2, batch, kv_length, kv_heads, HEAD_DIM).transpose(3, 4)
        self.sets = [cache.unbind() for cache in caches]

    def ours(self, i: int) -> Tensor:
        k, v = self.sets[i]
        return wavesmith.torch.attention(self.q, k, v, enable_gqa=True)

    def theirs(self, i: int) -> Tensor:
        k, v = self.sets[i]
        return scaled_dot_product_attention(self.q, k, v, enable_gqa=True)

    def check(self) -> None:
        q, k, v = (x[-1:].double() for x in (self.q, *self.sets[0]))
        exact = scaled_dot_product_attention(q, k, v, enable_gqa=True)
        checked_errors(str(self.cells), exact, self.ours(0)[-1:], [self.theirs(0)[-1:]])


def measure_one_query(machine: Machine) -> Section:
    shapes = [
        (1, 512, True),
        (1, 2048, True),
        (1, 32768, True),
        (8, 2048, True),
        (32, 2048, True),
        (2, 8192, False),
    ]
    cases = [OneQuery(machine, *shape) for shape in machine.pick(shapes, [(2, 24, False)])]
    machine.compile_together(partial(case.ours, 0) for case in cases)
    table = Table(["Batch", "KV length", "The KV cache's order", "Ours, µs", "PyTorch's, µs"])
    for case in cases:
        case.check()
        seconds = machine.device_seconds([case.ours, case.theirs], len(case.sets))
        table.add(*case.cells, *(f"{taken * 1e6:.1f}" for taken in seconds))
    method = f"""This is `wavesmith.torch.attention` beside `scaled_dot_product_attention`, in bf16 with 32
        heads on 8 KV heads of dimension 128, {BY_THE_METHOD}."""
    return Section(method, [table])


class PagedDecode:
    def __init__(self, machine: Machine, batch: int, kv_length: int, cache_type: str) -> None:
        heads, kv_heads = machine.pick((32, 8), (4, 2))
        self.cells = [batch, kv_length, cache_type]
        pages = batch * kv_length // PAGE_SIZE
        element = torch.float8_e4m3fn if cache_type == "e4m3" else torch.bfloat16
        shape = (2, pages, PAGE_SIZE, kv_heads, HEAD_DIM)
        self.copy = torch.empty(shape, dtype=element, device=machine.place)
        self.caches = [machine.normal(*shape).to(element) for _ in range(machine.sets_for(self.copy.nbytes))]
        self.table = torch.randperm(pages, dtype=torch.int32, device=machine.place).view(batch, -1)
        self.lengths = torch.full((batch,), kv_length, dtype=torch.int32, device=machine.place)
        self.q = machine.normal(batch, heads, HEAD_DIM)
        self.output = torch.full_like(self.q, torch.nan)
        # Host arrays would otherwise go to a chip that may have the other family of fp8.
        self.device = machine.pick(None, machine.device_name)

    def ours(self, i: int) -> None:
        k_pages, v_pages = self.caches[i].transpose(2, 3)
        ops.paged_attention(
            self.q, k_pages, v_pages, self.table, self.lengths, out=self.output, device=self.device
        )

    def errors(self) -> list[str]:
        """After `ours(0)`, of the last sequence. For PyTorch, a GQA group's heads stand in for queries."""
        require_finite(str(self.cells), self.output)
        k, v = (
            x.bfloat16()[self.table[-1].long()].flatten(0, 1)[None].transpose(1, 2) for x in self.caches[0]
        )
        q = self.q[-1].view(1, k.shape[1], -1, HEAD_DIM)
        exact = pytorch(SDPBackend.MATH, q.double(), k.double(), v.double())
        rival = pytorch(SDPBackend.FLASH_ATTENTION, q, k, v)
        return checked_errors(str(self.cells), exact, self.output[-1].view_as(q), [rival])


def measure_paged(machine: Machine) -> Section:
    shapes = machine.pick([(32, 4096), (1, 131072)], [(2, 32)])
    cases = [PagedDecode(machine, *shape, cache_type) for cache_type in ("bf16", "e4m3") for shape in shapes]
    machine.compile_together(partial(case.ours, 0) for case in cases)
    table = Table(
        ["Batch", "KV length", "KV cache", "µs", "GB/s", "A copy's GB/s", "Of a copy", *ERROR_COLUMNS]
    )
    for case in cases:
        errors = case.errors()
        ours, *copying = machine.device_seconds(
            [case.ours, *copies(case.caches, case.copy)], len(case.caches)
        )
        speed, copy_speed = case.copy.nbytes / ours, 2 * case.copy.nbytes / min(copying)
        speeds = [f"{speed / 1e9:.0f}", f"{copy_speed / 1e9:.0f}", f"{speed / copy_speed:.0%}"]
        table.add(*case.cells, f"{ours * 1e6:.1f}", *speeds, *errors)
    method = f"""This is one decode step with 32 heads on 8 KV heads of dimension 128, in shuffled pages of 16
        tokens, {BY_THE_METHOD}. The time includes the merge of the splits. A copy's speed counts the bytes
        read and written for the same KV cache, by the faster of the driver's copy and an elementwise kernel.
        The error is the last sequence's, beside FlashAttention-2's."""
    return Section(method, [table])
