"""The examples of examples/python/tiles beside their Triton twins: the problems, and how each is launched."""

import ast
import importlib.util
import inspect
import itertools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import tile_twins
from results import shape_text
from wavesmith import ceil_div

EXAMPLES = Path(__file__).resolve().parents[1] / "examples/python/tiles"
TRITON_TARGETS = {
    "sm_90a": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx950": GPUTarget("hip", "gfx950", 64),
}

Configuration = dict[str, int]


@cache
def example(name: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return getattr(module, name)


def lines_of(function: Callable[..., object]) -> int:
    """Of the body, without comments and blank lines. Both sides are formatted by the same rules."""
    source = textwrap.dedent(inspect.getsource(function))
    definition: Any = ast.parse(source).body[0]
    body = source.splitlines()[definition.body[0].lineno - 1 :]
    return sum(bool(line.strip()) and not line.strip().startswith("#") for line in body)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    keywords: dict[str, Any]

    def run(self, **options: object) -> Any:
        return self.kernel[self.grid](*self.arguments, **self.keywords, **options)

    def compile_in_triton(self, target: str) -> Any:
        """With no GPU, and specialised as a launch would be, so that one finds it in Triton's cache."""
        kernel, backend = self.kernel, make_backend(TRITON_TARGETS[target])
        keywords = self.keywords | {"debug": False, "instrumentation_mode": ""}
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, keywords, *bind(*self.arguments, **keywords))
        return triton.compile(ASTSource(kernel, *source), TRITON_TARGETS[target], options.__dict__)


def table_of(names: str, *rows: Sequence[int]) -> list[Configuration]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def product_of(**choices: Iterable[int]) -> list[Configuration]:
    return table_of(" ".join(choices), *itertools.product(*choices.values()))


class Case:
    """One problem. Both sides try the same configurations, and the first is the usual one."""

    name: str
    configurations: list[Configuration]
    real_sizes: tuple[int, ...]
    smoke_sizes: tuple[int, ...]
    # How far the sides' results may differ beyond their own rounding, as a share of the largest.
    tolerance = 1e-5

    def __init__(
        self, place: str, is_smoke: bool = False, has_content: bool = True, chip: str = "sm_90a"
    ) -> None:
        self.place = place
        self.has_content = has_content
        self.chip = chip
        self.sizes = self.smoke_sizes if is_smoke else self.real_sizes
        self.shape = shape_text(self.sizes)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def filled(
        self, fill: Callable[[Tensor], object], *shape: int, dtype: torch.dtype = torch.float16
    ) -> Tensor:
        tensor = self.empty(*shape, dtype=dtype)
        if self.has_content:
            fill(tensor)
        return tensor

    def normal(self, *shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
        return self.filled(Tensor.normal_, *shape, dtype=dtype)

    def uniform(self, low: float, high: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.filled(lambda tensor: tensor.uniform_(low, high), *shape, dtype=dtype)

    def inputs(self) -> list[Tensor]:
        raise NotImplementedError

    def outputs(self) -> list[Tensor]:
        raise NotImplementedError

    def grid(self, c: Configuration) -> tuple[int, ...]:
        return (self.sizes[0],)

    def our_arguments(self) -> dict[str, Any]:
        return {}

    def their_arguments(self) -> dict[str, Any]:
        return self.our_arguments()

    def ours(self, configuration: Configuration, tensors: Sequence[Tensor]) -> Launch:
        keywords = self.our_arguments() | configuration
        return Launch(example(self.name), self.grid(configuration), tuple(tensors), keywords)

    def theirs(self, configuration: Configuration, tensors: Sequence[Tensor]) -> Launch:
        keywords = self.their_arguments() | configuration
        keywords["num_warps"] = keywords.pop("threads") // TRITON_TARGETS[self.chip].warp_size
        if "stages" in keywords:
            keywords["num_stages"] = keywords.pop("stages")
        return Launch(getattr(tile_twins, self.name), self.grid(configuration), tuple(tensors), keywords)


class Softmax(Case):
    name = "softmax"
    configurations = product_of(threads=[256, 128, 512, 1024])
    real_sizes, smoke_sizes = (8192, 4096), (2, 100)

    def inputs(self) -> list[Tensor]:
        return [self.normal(*self.sizes, dtype=torch.float32)]

    def outputs(self) -> list[Tensor]:
        return [self.empty(*self.sizes, dtype=torch.float32)]

    def our_arguments(self) -> dict[str, Any]:
        return {"columns": self.sizes[1]}

    def their_arguments(self) -> dict[str, Any]:
        return self.our_arguments() | {"block": triton.next_power_of_2(self.sizes[1])}


class RmsNormFp8(Softmax):
    name = "rms_norm_fp8"

    @property
    def fp8(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.chip == "gfx942" else torch.float8_e4m3fn

    def inputs(self) -> list[Tensor]:
        return [
            self.normal(*shape, dtype=torch.bfloat16) for shape in (self.sizes, self.sizes, self.sizes[1:])
        ]

    def outputs(self) -> list[Tensor]:
        rows = [self.empty(*self.sizes, dtype=dtype) for dtype in (torch.bfloat16, self.fp8)]
        return [*rows, self.empty(self.sizes[0], dtype=torch.float32)]

    def our_arguments(self) -> dict[str, Any]:
        return {"epsilon": 1e-5, "columns": self.sizes[1], "largest": torch.finfo(self.fp8).max}


class Dropout(Case):
    name = "dropout"
    configurations = table_of(
        "block threads", (2048, 256), (1024, 128), (2048, 128), (4096, 256), (4096, 512)
    )
    real_sizes, smoke_sizes = (1 << 26,), (3000,)

    def inputs(self) -> list[Tensor]:
        return [self.normal(*self.sizes)]

    def outputs(self) -> list[Tensor]:
        return [self.empty(*self.sizes)]

    def grid(self, c: Configuration) -> tuple[int, ...]:
        return (ceil_div(self.sizes[0], c["block"]),)

    def our_arguments(self) -> dict[str, Any]:
        return {"p": 0.1, "seed": 2**40 + 7}

    def their_arguments(self) -> dict[str, Any]:
        return self.our_arguments() | {"n": self.sizes[0]}


class CumulativeSum(Softmax):
    name = "cumulative_sum"
    configurations = table_of(
        "block threads", (1024, 256), (1024, 128), (2048, 256), (4096, 256), (4096, 512)
    )
    real_sizes, smoke_sizes = (2048, 16384), (2, 1100)

    def our_arguments(self) -> dict[str, Any]:
        return {}

    def their_arguments(self) -> dict[str, Any]:
        return {"columns": self.sizes[1]}


class TopKRouting(Case):
    name = "top_k_routing"
    configurations = table_of(
        "tokens threads", (16, 256), (8, 128), (16, 128), (32, 128), (64, 128), (64, 256)
    )
    real_sizes, smoke_sizes = (65536, 128, 8), (5, 16, 4)

    def inputs(self) -> list[Tensor]:
        return [self.normal(*self.sizes[:2])]

    def outputs(self) -> list[Tensor]:
        return [self.empty(*self.sizes[::2], dtype=dtype) for dtype in (torch.float32, torch.int32)]

    def grid(self, c: Configuration) -> tuple[int, ...]:
        return (ceil_div(self.sizes[0], c["tokens"]),)

    def our_arguments(self) -> dict[str, Any]:
        return {"experts": self.sizes[1], "k": self.sizes[2]}

    def their_arguments(self) -> dict[str, Any]:
        return self.our_arguments() | {"count": self.sizes[0]}


class Int8Matmul(Case):
    name = "int8_matmul"
    configurations = table_of(
        "tile_m tile_n tile_k threads stages",
        (128, 128, 64, 256, 3),
        (128, 128, 128, 256, 3),
        (128, 128, 128, 128, 3),
        (128, 256, 128, 256, 3),
        (128, 256, 128, 256, 4),
        (256, 128, 128, 256, 4),
    )
    real_sizes, smoke_sizes = (4096, 4096, 4096), (20, 48, 80)

    def inputs(self) -> list[Tensor]:
        m, n, k = self.sizes
        operands = [
            self.filled(Tensor.random_, rows, k, dtype=torch.uint8).view(torch.int8) for rows in (m, n)
        ]
        return operands + [self.uniform(0.001, 0.01, rows) for rows in (m, n)]

    def outputs(self) -> list[Tensor]:
        return [self.empty(*self.sizes[:2])]

    def grid(self, c: Configuration) -> tuple[int, ...]:
        return ceil_div(self.sizes[0], c["tile_m"]), ceil_div(self.sizes[1], c["tile_n"])

    def their_arguments(self) -> dict[str, Any]:
        return self.our_arguments() | dict(zip("mnk", self.sizes, strict=True))


class Int4Matmul(Int8Matmul):
    name = "int4_matmul"
    configurations = table_of(
        "tile_m tile_n threads stages",
        (32, 64, 128, 3),
        (32, 64, 128, 5),
        (32, 64, 128, 8),
        (32, 128, 128, 4),
        (32, 128, 256, 4),
        (16, 64, 128, 5),
    )
    real_sizes, smoke_sizes = (32, 28672, 8192), (5, 48, 256)
    tolerance = 1e-4
    GROUP = 128

    def inputs(self) -> list[Tensor]:
        m, n, k = self.sizes
        packed = self.filled(Tensor.random_, n, k // 2, dtype=torch.uint8)
        return [self.normal(m, k), packed, self.uniform(0.01, 0.1, k // self.GROUP, n, dtype=torch.float16)]

    def our_arguments(self) -> dict[str, Any]:
        return {"group": self.GROUP}


class CausalAttention(Case):
    name = "causal_attention"
    configurations = table_of(
        "queries keys threads stages",
        (128, 64, 256, 2),
        (128, 64, 256, 3),
        (128, 128, 256, 2),
        (128, 128, 256, 3),
        (64, 64, 128, 2),
        (64, 64, 128, 3),
    )
    real_sizes, smoke_sizes = (32, 4096, 128), (1, 140, 32)
    tolerance = 1e-3

    def inputs(self) -> list[Tensor]:
        return [self.normal(*self.sizes) for _ in range(3)]

    def outputs(self) -> list[Tensor]:
        return [self.empty(*self.sizes)]

    def grid(self, c: Configuration) -> tuple[int, ...]:
        return ceil_div(self.sizes[1], c["queries"]), self.sizes[0]

    def our_arguments(self) -> dict[str, Any]:
        return {"scale": self.sizes[2] ** -0.5, "dim": self.sizes[2]}

    def their_arguments(self) -> dict[str, Any]:
        return self.our_arguments() | {"length": self.sizes[1]}


class GatedDeltaRule(CausalAttention):
    name = "gated_delta_rule"
    # With 32 values to a block, the kernel that Triton 3.6 makes faults on an H200.
    configurations = table_of(
        "values threads stages",
        (64, 128, 2),
        (64, 128, 3),
        (128, 128, 2),
        (64, 256, 2),
        (128, 256, 2),
    )
    real_sizes, smoke_sizes = (128, 4096, 128), (1, 70, 64)
    tolerance = 1e-2

    def inputs(self) -> list[Tensor]:
        unit = partial(self.filled, lambda tensor: tensor.normal_().div_(tensor.norm(dim=-1, keepdim=True)))
        scalars = [self.uniform(low, high, *self.sizes[:2]) for low, high in [(-0.1, 0), (0, 1)]]
        return [unit(*self.sizes), unit(*self.sizes), self.normal(*self.sizes), *scalars]

    def grid(self, c: Configuration) -> tuple[int, ...]:
        return self.sizes[2] // c["values"], self.sizes[0]

    def our_arguments(self) -> dict[str, Any]:
        return {"key_dim": self.sizes[2], "chunk": 64}

    def their_arguments(self) -> dict[str, Any]:
        return self.our_arguments() | {"length": self.sizes[1], "value_dim": self.sizes[2]}


WITHOUT_MATMUL: list[type[Case]] = [Softmax, RmsNormFp8, Dropout, CumulativeSum, TopKRouting]
CASES: list[type[Case]] = [*WITHOUT_MATMUL, Int8Matmul, Int4Matmul, CausalAttention, GatedDeltaRule]
