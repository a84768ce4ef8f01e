"""Stand-ins for three functions of `torch.nn.functional`, as custom operators for PyTorch 2.10 or later.

They run on their tensors' GPU and its current stream, and CPU tensors run on the simulator.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    error.msg = f"wavesmith.torch needs PyTorch ({error.msg}). Run `pip install torch`."
    raise
from torch import Tensor
from torch.autograd import forward_ad

from wavesmith import _core
from wavesmith._core import Error

__all__ = ["attention", "linear", "rms_norm"]

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"wavesmith.torch needs PyTorch 2.10 or later, and this is {torch.__version__}.")

_SIMULATOR = "sim:sm_90a"  # The quickest on products with few rows.
_HALF_TYPES = (torch.bfloat16, torch.float16)
_NORM_TYPES = (*_HALF_TYPES, torch.float32)
_LINEAR_TYPES = (*_NORM_TYPES, torch.float64)
# From version 2.12, PyTorch's autocast runs `rms_norm` in float32 on a GPU.
_AUTOCASTS_RMS_NORM = {
    kind: torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", f"Autocast{kind.upper()}")
    for kind in ("cpu", "cuda")
}


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, in bfloat16, float16, float32 or float64. It has gradients."""
    _refuse_forward_mode("linear", input, weight, bias)
    if dtype := _autocast_type(input):
        input, weight = _autocast(input, dtype), _autocast(weight, dtype)
        bias = None if bias is None else _autocast(bias, dtype)
    return _call(_linear, input, weight, bias)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, in bfloat16 or float16.

    As there, `is_causal` aligns the first query with the first key. With a KV cache, pass
    `attn_mask=torch.nn.attention.bias.causal_lower_right(queries, keys)`. It has no other masks, no dropout
    and no gradients.
    """
    aligns_last_key = False
    if attn_mask is not None:
        aligns_last_key = _is_lower_right(attn_mask, query, key, is_causal)
        is_causal = True
    if dropout_p != 0:
        raise Error(f"attention has no dropout, and `dropout_p` is {dropout_p}.")
    _refuse_forward_mode("attention", query, key, value)
    if dtype := _autocast_type(query):
        query, key, value = _autocast(query, dtype), _autocast(key, dtype), _autocast(value, dtype)
    return _call(_attention, query, key, value, is_causal, scale, enable_gqa, aligns_last_key)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, in bfloat16, float16 or float32. It has no gradients."""
    _refuse_forward_mode("rms_norm", input, weight)
    if _AUTOCASTS_RMS_NORM["cuda" if input.is_cuda else "cpu"] and _autocast_type(input):
        input = _autocast(input, torch.float32)
        weight = None if weight is None else _autocast(weight, torch.float32)
    return _call(_rms_norm, input, normalized_shape, weight, eps)


def _is_lower_right(mask: Any, query: Tensor, key: Tensor, is_causal: bool) -> bool:
    """Which of PyTorch's two causal biases the mask is. Any other mask is an error."""
    biases = sys.modules.get("torch.nn.attention.bias")  # Importing it takes a second, for torch._dynamo.
    if biases is None or not isinstance(mask, biases.CausalBias):
        raise Error(
            "attention takes no `attn_mask` but PyTorch's causal biases.\n"
            "  If the mask is causal and the queries are the last of the keys, as with a KV cache, pass\n"
            "  `attn_mask=torch.nn.attention.bias.causal_lower_right(queries, keys)`.\n"
            "  For padding or any other mask, use the function of `torch.nn.functional`."
        )
    if is_causal:
        raise Error("attention takes `attn_mask` or `is_causal`, not both.")
    if (mask.seq_len_q, mask.seq_len_kv) != (*query.shape[-2:-1], *key.shape[-2:-1]):
        raise Error(
            f"`attn_mask` is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys, "
            f"but query is {tuple(query.shape)} and key is {tuple(key.shape)}."
        )
    return bool(mask.variant == biases.CausalVariant.LOWER_RIGHT)


def _call(operator: Callable[..., Tensor], *arguments: object) -> Tensor:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return operator(*arguments)
    # Its autograd layer, which is in Python, would take longer than a launch to find nothing to do.
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def _autocast_type(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.dtype in _NORM_TYPES else tensor


def _refuse_forward_mode(name: str, *tensors: Tensor | None) -> None:
    # PyTorch would drop a custom operator's tangents without a word.
    if forward_ad._current_level < 0:
        return
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise Error(f"wavesmith.torch.{name} has no forward-mode gradient.")


def _device_for(tensor: Tensor) -> str | None:
    return _SIMULATOR if tensor.is_cpu else None


def _check_one_type(name: str, first: Tensor, *others: Tensor | None) -> None:
    dtype = first.dtype
    for other in others:
        if other is not None and other.dtype != dtype:
            raise Error(
                f"the tensors of {name} must be of one type, and they hold {dtype} and {other.dtype}."
            )


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


# Each operator has a kernel, and a twin that gives torch.compile the result's shape and strides.


def _check_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if input.dtype not in _LINEAR_TYPES:
        raise Error(f"linear takes bfloat16, float16, float32 or float64, not {input.dtype}.")
    _check_one_type("linear", input, weight, bias)
    if input.ndim == 0 or weight.ndim not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise Error(
            f"input is {tuple(input.shape)} and weight is {tuple(weight.shape)}.\n"
            "  They must be (..., in_features) and (out_features, in_features)."
        )


def _linear_kernel(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    _check_linear(input, weight, bias)
    return _core._torch_linear(input, weight, bias, _device_for(input))


def _linear_result(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_linear(input, weight, bias)
    return input.new_empty((*input.shape[:-1], *weight.shape[:-1]))


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, bias = inputs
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
        of_input = _linear(matrix, weight.reshape(columns, depth).t(), None).view(ctx.input_shape)
    if input is not None:
        of_weight = _linear(matrix.t(), input.reshape(rows, depth).t(), None).view(ctx.weight_shape)
    if ctx.bias_shape is not None:
        of_bias = gradient.sum_to_size(ctx.bias_shape)
    return of_input, of_weight, of_bias


def _attention_result(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    aligns_last_key: bool = False,
) -> Tensor:
    if query.dtype not in _HALF_TYPES:
        raise Error(
            f"attention takes bfloat16 or float16, not {query.dtype}.\n"
            "  Convert the tensors to one such `dtype`; `torch.autocast` does that for float32."
        )
    _check_one_type("attention", query, key, value)
    q, k, v = query.shape, key.shape, value.shape

    def shapes() -> str:
        return f"query is {tuple(q)}, key is {tuple(k)} and value is {tuple(v)}.\n  "

    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise Error(shapes() + "They must be (..., L, E), (..., S, E) and (..., S, E).")
    if v[-1] != q[-1]:
        raise Error(shapes() + "The values' head size must be that of the keys.")
    if len(q) == len(k) == len(v) == 4 and k == v and q[0] == k[0] and (enable_gqa or q[1] == k[1]):
        if query.stride(1) < query.stride(2):
            # As PyTorch's, so that the usual `transpose(1, 2).reshape(...)` copies nothing.
            return query.new_empty_strided(q, (q[2] * q[1] * q[3], q[3], q[1] * q[3], 1))
        return query.new_empty(q)
    if enable_gqa and k[-3:-2] != v[-3:-2]:
        heads = [math.prod(shape[-3:-2]) for shape in (q, k, v)]
        if 0 in heads[1:] or heads[0] % heads[1] or heads[0] % heads[2]:
            raise Error(shapes() + "The heads of the keys, and of the values, must divide the query's.")
    others = [(*shape[:-3], 1) if enable_gqa else shape[:-2] for shape in (k, v)]
    try:
        return query.new_empty((*torch.broadcast_shapes(q[:-2], *others), *q[-2:]))
    except RuntimeError:
        has_fewer_heads = not enable_gqa and min(len(q), len(k), len(v)) > 2 and min(k[-3], v[-3]) < q[-3]
        hint = " For fewer key or value heads, pass `enable_gqa=True`." if has_fewer_heads else ""
        raise Error(shapes() + "Their batch axes must be alike, or 1." + hint) from None


def _attention_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    aligns_last_key: bool = False,
) -> Tensor:
    result = out = _attention_result(query, key, value, is_causal, scale, enable_gqa)
    shape = result.shape
    if len(shape) != 4 or query.shape != shape or key.shape != value.shape or key.shape[:-3] != shape[:1]:
        batch, heads = shape[:-3], math.prod(shape[-3:-2])

        def with_four_axes(tensor: Tensor, heads: int) -> Tensor:
            rest = (heads, *tensor.shape[-2:])
            if 1 < (own_heads := math.prod(tensor.shape[-3:-2])) < heads:
                tensor = tensor.repeat_interleave(heads // own_heads, -3)
            return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)

        # The kernel needs as many heads of keys as of values.
        key_heads = math.lcm(math.prod(key.shape[-3:-2]), math.prod(value.shape[-3:-2]))
        query, out = with_four_axes(query, heads), with_four_axes(result, heads)
        key, value = with_four_axes(key, key_heads), with_four_axes(value, key_heads)
    query, key, value = _with_contiguous_rows(query), _with_contiguous_rows(key), _with_contiguous_rows(value)
    _core._torch_attention(query, key, value, out, is_causal, aligns_last_key, scale, _device_for(query))
    return result


def _check_rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None) -> None:
    for tensor in (input, weight):
        if tensor is not None and tensor.dtype not in _NORM_TYPES:
            raise Error(f"rms_norm takes bfloat16, float16 or float32, not {tensor.dtype}.")
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise Error(f"input is {tuple(input.shape)}, which does not end in the `normalized_shape`, {shape}.")
    if weight is not None and weight.shape != shape:
        raise Error(f"weight is {tuple(weight.shape)}, and must have the `normalized_shape`, {shape}.")


def _rms_norm_kernel(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Any:
    _check_rms_norm(input, normalized_shape, weight)
    if eps is None:
        eps = torch.finfo(torch.float32).eps  # PyTorch's is that of the type in which it sums.
    rows = math.prod(input.shape[: -len(normalized_shape)])
    matrix = _with_contiguous_rows(input.reshape(rows, math.prod(normalized_shape)))
    weight = None if weight is None else weight.contiguous()
    result = input.new_empty(input.shape)
    _core._torch_rms_norm(matrix, weight, result, eps, _device_for(input))
    return result


def _rms_norm_result(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Tensor:
    _check_rms_norm(input, normalized_shape, weight)
    return input.new_empty(input.shape)


def _missing_gradient_kernel(gradient: Tensor, shape: Sequence[int], name: str) -> Tensor:
    raise Error(
        f"wavesmith.torch.{name} has no gradient.\n  To train, use the function of `torch.nn.functional`."
    )


def _refuse_gradients(name: str) -> None:
    """An operator raises the error, since torch.compile traces a backward pass that may never be run."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shapes = [given.shape if isinstance(given, Tensor) else None for given in inputs]

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            None if shape is None else _missing_gradient(gradient, shape, name) for shape in ctx.shapes
        )

    torch.library.register_autograd(f"wavesmith::{name}", backward, setup_context=save, lib=_library)


# `torch.library.custom_op` is shorter, but its checks cost more than a launch.
_library = torch.library.Library("wavesmith", "DEF")


def _define(name: str, arguments: str, kernel: Any, result: Any) -> Any:
    _library.define(f"{name}({arguments}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"wavesmith::{name}", result, lib=_library)
    return getattr(torch.ops.wavesmith, name).default


_linear = _define("linear", "Tensor input, Tensor weight, Tensor? bias", _linear_kernel, _linear_result)
_attention = _define(
    "attention",
    "Tensor query, Tensor key, Tensor value, bool is_causal, float? scale, bool enable_gqa, "
    "bool aligns_last_key=False",
    _attention_kernel,
    _attention_result,
)
_rms_norm = _define(
    "rms_norm",
    "Tensor input, SymInt[] normalized_shape, Tensor? weight, float? eps",
    _rms_norm_kernel,
    _rms_norm_result,
)
_missing_gradient = _define(
    "_missing_gradient",
    "Tensor gradient, SymInt[] shape, str name",
    _missing_gradient_kernel,
    lambda gradient, shape, name: gradient.new_empty(shape),
)
torch.library.register_autograd(
    "wavesmith::linear", _linear_gradients, setup_context=_save_linear, lib=_library
)
_refuse_gradients("attention")
_refuse_gradients("rms_norm")
