"""The custom operators behind `wavesmith.torch`. Attention's is in `_torch_attention`."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from wavesmith import _core, _torch_library, ops
from wavesmith._call_without_data import CallWithoutData
from wavesmith._core import Error, _quick_layer_norm, _quick_linear, _quick_rms_norm
from wavesmith._front_doors import Shape, axes_for
from wavesmith._gradients import Backward, with_contiguous_rows
from wavesmith._gradients_layers import norm_gradients
from wavesmith._operators import Operator

SIMULATOR = "sim:sm_90a"  # The quickest on products with few rows.
RMS_NORM_EPSILON = torch.finfo(torch.float32).eps  # PyTorch's is that of the type in which it accumulates.


def device_for(tensor: Tensor, device: str | None) -> str | None:
    return (device or SIMULATOR) if tensor.is_cpu else None


def require_dtype(name: str, tensor: Tensor | None, *choices: _core.Scalar) -> None:
    if tensor is not None:
        _core._require_dtype(name, _core._element_of(tensor.dtype), choices)


def shaped(tensor: Tensor | None, shape: Shape) -> Any:
    return None if tensor is None else SimpleNamespace(dtype=tensor.dtype, shape=shape)


def check_call(operator: Operator, **tensors: Any) -> None:
    """DTensor needs this too, since the shards of wrong shapes may be right ones."""
    CallWithoutData(operator, {name: one for name, one in tensors.items() if one is not None}).check()


def strategies_of(
    name: str, output: tuple[Any, ...], arguments: Sequence[tuple[Any, ...] | None], mesh: Any
) -> Iterator[Any]:
    """Each tensor is a name in the operator's signature, a shape, and the axis of each dimension."""
    from wavesmith._sharding import Described, strategies

    operator = getattr(ops, name)
    required = {one.name: (_core.bf16, [1]) for one in operator.declarations if one.is_required}
    described = [None if one is None else Described(*one) for one in arguments]
    return strategies(operator.core.shardings(required, {}), [Described(*output)], described, mesh.size())


# Each operator has a kernel, a function that gives torch.compile the result's shape and strides, and rules
# for DTensor. They hold the rules that are PyTorch's own, and leave the others to our operator.


def _linear_shape(input: Shape, weight: Shape) -> Shape:
    if len(weight) not in (1, 2):
        raise Error(f"weight is {tuple(weight)}, and must be (out_features, in_features).")
    return (*input[:-1], *weight[:-1])


def _linear_result(input: Tensor, weight: Tensor, bias: Tensor | None, device: str | None = None) -> Tensor:
    shape = _linear_shape(input.shape, weight.shape)
    require_dtype("a", input, _core.bf16, _core.f16, _core.f32, _core.f64)
    for name, other in (("b", weight), ("bias", bias)):
        require_dtype(name, other, _core._element_of(input.dtype))
    check_call(ops.gemm, a=input, b=shaped(weight, weight.shape[::-1]), bias=bias)
    return input.new_empty(shape)


def _linear_kernel(input: Tensor, weight: Tensor, bias: Tensor | None, device: str | None = None) -> Any:
    if (result := _quick_linear(input, weight, bias, device or SIMULATOR)) is not None:
        return result
    result = _linear_result(input, weight, bias)
    return ops.gemm.core.call((input, weight.t(), bias, result, device_for(input, device)), {}, False)


def _linear_flops(input: Tensor, weight: Tensor, *others: Any) -> Any:
    return 2 * math.prod(input.shape) * math.prod(weight.shape[:-1])


def _linear_strategies(input: Any, weight: Any, bias: Any, *device: Any) -> Iterator[Any]:
    shape = _linear_shape(input.shape, weight.shape)
    rows, columns = axes_for(["m", "k"], input.ndim), [("n", 0)] * (weight.ndim - 1)
    of_result = rows[:-1] + columns
    added = bias and ("bias", bias.shape, of_result[len(of_result) - bias.ndim :])
    arguments = [
        ("a", input.shape, rows),
        ("b", weight.shape, [*columns, ("k", 0)]),
        added,
        *[None] * len(device),
    ]
    return strategies_of("gemm", ("c", shape, of_result), arguments, input.mesh)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, bias, ctx.device = inputs
    ctx.save_for_backward(input if weight.requires_grad else None, weight if input.requires_grad else None)
    ctx.input_shape, ctx.weight_shape = input.shape, weight.shape
    ctx.bias_shape = bias.shape if bias is not None and bias.requires_grad else None


def _linear_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors
    rows, depth = math.prod(ctx.input_shape[:-1]), ctx.input_shape[-1]
    columns = math.prod(ctx.weight_shape[:-1])
    matrix = gradient.reshape(rows, columns)
    of_input = of_weight = of_bias = None
    if weight is not None:
        of_input = linear(matrix, weight.reshape(columns, depth).t(), None, ctx.device).view(ctx.input_shape)
    if input is not None:
        of_weight = linear(matrix.t(), input.reshape(rows, depth).t(), None, ctx.device).view(
            ctx.weight_shape
        )
    if ctx.bias_shape is not None:
        of_bias = gradient.sum_to_size(ctx.bias_shape)
    return of_input, of_weight, of_bias, None


def _norm_arguments(name: str, others: Sequence[Any]) -> tuple[Sequence[Any], Any, Any]:
    """The weight and any bias, the epsilon and the device, which follow `normalized_shape`."""
    count = 2 if name == "layer_norm" else 1
    return others[:count], others[count], (*others, None)[count + 1]


def _norm_result(name: str, input: Tensor, normalized_shape: Sequence[int], *others: Any) -> Tensor:
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise Error(f"input is {tuple(input.shape)}, which does not end in the `normalized_shape`, {shape}.")
    require_dtype("x", input, _core.bf16, _core.f16, _core.f32)
    named = zip(("weight", "bias"), _norm_arguments(name, others)[0], strict=False)
    vectors = {key: one for key, one in named if one is not None}
    flat = {key: shaped(one, (one.numel(),)) for key, one in vectors.items()}
    check_call(getattr(ops, name), x=shaped(input, (math.prod(shape),)), **flat)
    for key, tensor in vectors.items():
        if tensor.shape != shape:
            raise Error(f"{key} is {tuple(tensor.shape)}, and must have the `normalized_shape`, {shape}.")
    return input.new_empty(input.shape)


def _save_norm(name: str, ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, ctx.shape, *others = inputs
    vectors, epsilon, device = _norm_arguments(name, others)
    tensors = {
        key: one
        for key, one in zip(("x", "weight", "bias"), (input, *vectors), strict=False)
        if one is not None
    }
    ctx.save_for_backward(input, vectors[0])
    ctx.wanted = frozenset(key for key, one in tensors.items() if one.requires_grad)
    ctx.dtypes = {key: one.dtype for key, one in tensors.items()}
    ctx.options = {
        "epsilon": RMS_NORM_EPSILON if epsilon is None else epsilon,
        "device": device_for(input, device),
    }


def _norm_gradients(name: str, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    input, weight = ctx.saved_tensors

    def compute() -> list[Tensor | None]:
        saved = {
            "x": with_contiguous_rows(input.flatten(-len(ctx.shape))),
            "weight": None if weight is None else weight.flatten().contiguous(),
            "residual": None,
        }
        gradients = {"y": gradient.flatten(-len(ctx.shape)), "sum": None}
        call = Backward(ctx.wanted, gradients, saved, ctx.options, {}, ctx.dtypes)
        found = norm_gradients(getattr(ops, f"{name}_backward"), call)
        shapes = {"x": input.shape, "weight": ctx.shape, "bias": ctx.shape}
        return [found[key].view(shape) if key in ctx.wanted else None for key, shape in shapes.items()]

    sources = [input, weight, gradient]
    of_input, *of_vectors = _torch_library.once_differentiable(f"wavesmith.torch.{name}", sources, compute)
    # The dispatcher leaves out a last argument that has its default.
    return (of_input, None, *of_vectors, None, None)[: len(ctx.needs_input_grad)]


def _define_norm(name: str, arguments: str, quick: Any) -> Any:
    def kernel(input: Tensor, normalized_shape: Sequence[int], *others: Any) -> Any:
        given, epsilon, device = _norm_arguments(name, others)
        weight, bias = (*given, None)[:2]
        epsilon = RMS_NORM_EPSILON if epsilon is None else epsilon
        if (result := quick(input, normalized_shape, weight, bias, epsilon, device or SIMULATOR)) is not None:
            return result
        result = _norm_result(name, input, normalized_shape, *others)
        matrix = (math.prod(input.shape[: -len(normalized_shape)]), math.prod(normalized_shape))
        vectors = [None if tensor is None else tensor.contiguous().view(-1) for tensor in (weight, bias)]
        keywords = {"out": result.view(matrix), "epsilon": epsilon, "device": device_for(input, device)}
        getattr(ops, name).core.call((with_contiguous_rows(input.reshape(matrix)), *vectors), keywords, False)
        return result

    def strategies(input: Any, normalized_shape: Sequence[int], *others: Any) -> Iterator[Any]:
        columns = [("columns", 0)] * len(normalized_shape)
        axes = axes_for(["rows"], input.ndim - len(columns)) + columns
        rest = [
            (f"vector{place}", one.shape, columns) if hasattr(one, "shape") else None
            for place, one in enumerate(others)
        ]
        return strategies_of(
            name, ("y", input.shape, axes), [("x", input.shape, axes), None, *rest], input.mesh
        )

    schema = f"{name}(Tensor input, SymInt[] normalized_shape, {arguments}, str? device=None) -> Tensor"
    operator = _torch_library.define(_library, schema, kernel, partial(_norm_result, name))
    _torch_library.define_sharding(operator, strategies)
    gradients = partial(_norm_gradients, name)
    torch.library.register_autograd(
        operator, gradients, setup_context=partial(_save_norm, name), lib=_library
    )
    return operator


_library = torch.library.Library("wavesmith", "FRAGMENT")

linear = _torch_library.define(
    _library,
    "linear(Tensor input, Tensor weight, Tensor? bias, str? device=None) -> Tensor",
    _linear_kernel,
    _linear_result,
    _linear_flops,
)
_torch_library.define_sharding(linear, _linear_strategies)
torch.library.register_autograd(linear, _linear_gradients, setup_context=_save_linear, lib=_library)

rms_norm = _define_norm("rms_norm", "Tensor? weight, float? eps", _quick_rms_norm)
layer_norm = _define_norm("layer_norm", "Tensor? weight, Tensor? bias, float eps", _quick_layer_norm)
