"""The custom operator behind `wavesmith.torch.attention`."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from wavesmith import _core, _torch_library, ops
from wavesmith._core import Error, _quick_attention
from wavesmith._front_doors import Axis, Shape
from wavesmith._torch_twins import (
    SIMULATOR,
    check_call,
    device_for,
    require_dtype,
    shaped,
    strategies_of,
    with_contiguous_rows,
)


def _attention_shape(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> Shape:
    def shapes() -> str:
        return f"query is {tuple(q)}, key is {tuple(k)} and value is {tuple(v)}.\n  "

    if min(len(q), len(k), len(v)) < 2:
        raise Error(shapes() + "They must be (..., L, E), (..., S, E) and (..., S, Ev).")
    if q[-1] != k[-1]:
        raise Error(shapes() + "The query and the key must have the same head_dim.")
    if enable_gqa and k[-3:-2] != v[-3:-2]:
        heads = [math.prod(shape[-3:-2]) for shape in (q, k, v)]
        if 0 in heads[1:] or heads[0] % heads[1] or heads[0] % heads[2]:
            raise Error(shapes() + "The heads of the keys, and of the values, must divide the query's.")
    others = [(*shape[:-3], 1) if enable_gqa else shape[:-2] for shape in (k, v)]
    try:
        return (*torch.broadcast_shapes(q[:-2], *others), q[-2], v[-1])
    except RuntimeError:
        has_fewer_heads = not enable_gqa and min(len(q), len(k), len(v)) > 2 and min(k[-3], v[-3]) < q[-3]
        hint = " For fewer key or value heads, pass `enable_gqa=True`." if has_fewer_heads else ""
        raise Error(shapes() + "Their batch axes must be alike, or 1." + hint) from None


class _AttentionCall(NamedTuple):
    """The custom operator's arguments. The dispatcher leaves out the last ones if they have these values."""

    query: Tensor
    key: Tensor
    value: Tensor
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    aligns_last_key: bool = False
    heads_inside: bool = False  # See `_has_heads_inside`.
    mask: Tensor | None = None
    sinks: Tensor | None = None
    soft_cap: float | None = None
    window_before: int | None = None
    window_after: int | None = None
    device: str | None = None

    def result_shape(self) -> Shape:
        return _attention_shape(self.query.shape, self.key.shape, self.value.shape, self.enable_gqa)


def _has_heads_inside(query: Tensor) -> bool:
    """Whether the heads of one token lie together. It is an argument, as DTensor may change the strides."""
    return bool(query.ndim == 4 and query.stride(1) < query.stride(2))


def _head_padding(size: Any) -> Any:
    """The kernels need a multiple of 8."""
    return -size % 8


def _check_mask_type(mask: Tensor | None, query: Tensor) -> None:
    # Our operator could not tell uint8 from bool.
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise Error(f"`attn_mask` must hold bool, float32 or the query's {query.dtype}, not {mask.dtype}.")


def _attention_result(*arguments: Any) -> Tensor:
    call = _AttentionCall(*arguments)
    query, key, value, mask = call.query, call.key, call.value, call.mask
    try:
        require_dtype("q", query, _core.bf16, _core.f16)
    except Error as error:
        hint = "Convert the tensors to one such `dtype`; `torch.autocast` does that for float32."
        raise Error(f"{error}\n  {hint}") from None
    shape = call.result_shape()
    padded = {
        name: shaped(one, (one.shape[-2], one.shape[-1] + _head_padding(one.shape[-1])))
        for name, one in {"q": query, "k": key, "v": value}.items()
    }
    check_call(ops.attention, **padded)
    _check_mask_type(mask, query)
    if mask is not None:
        scores = (*shape[:-1], key.shape[-2])
        pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
        if mask.ndim > len(scores) or not all(size == whole or size == 1 for size, whole in pairs):
            raise Error(f"`attn_mask` is {tuple(mask.shape)}, and must broadcast to the scores, {scores}.")
    if call.heads_inside and len(shape) == 4:
        # As PyTorch's, so that the usual `transpose(1, 2).reshape(...)` copies nothing.
        return query.new_empty_strided(
            shape, (shape[2] * shape[1] * shape[3], shape[3], shape[1] * shape[3], 1)
        )
    return query.new_empty(shape)


def _attention_kernel(*arguments: Any) -> Any:
    call = _AttentionCall(*arguments)
    query, key, value, mask = call.query, call.key, call.value, call.mask
    _check_mask_type(mask, query)
    scoring = {
        "causal": call.is_causal,
        "causal_alignment": "first_key" if call.is_causal and not call.aligns_last_key else None,
        "scale": call.scale,
        "soft_cap": call.soft_cap,
        "window_before": call.window_before,
        "window_after": call.window_after,
    }
    if call.heads_inside == _has_heads_inside(query):
        given = query, key, value, mask, call.sinks, *scoring.values()
        if (result := _quick_attention(given, call.enable_gqa, call.device or SIMULATOR)) is not None:
            return result
    result = _attention_result(*arguments)
    batch, heads = result.shape[:-3], math.prod(result.shape[-3:-2])

    def with_one_batch_axis(tensor: Tensor, rest: Shape) -> Tensor:
        return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)

    def operand(tensor: Tensor, heads: int) -> Tensor:
        if padding := _head_padding(tensor.shape[-1]):
            tensor = torch.nn.functional.pad(tensor, (0, padding))
        if 1 < (own_heads := math.prod(tensor.shape[-3:-2])) < heads:
            tensor = tensor.repeat_interleave(heads // own_heads, -3)
        return with_contiguous_rows(with_one_batch_axis(tensor, (heads, *tensor.shape[-2:])))

    # The kernel needs as many heads of keys as of values.
    key_heads = math.lcm(math.prod(key.shape[-3:-2]), math.prod(value.shape[-3:-2]))
    tensors = operand(query, heads), operand(key, key_heads), operand(value, key_heads)
    out = with_one_batch_axis(result, (heads, *result.shape[-2:]))
    is_padded = _head_padding(value.shape[-1]) != 0
    keywords = {
        "out": None if is_padded else out,
        "mask": None if mask is None else with_one_batch_axis(mask, (1, 1, 1, *mask.shape)[-3:]),
        "sinks": None if call.sinks is None else call.sinks.contiguous(),
        "scale": query.shape[-1] ** -0.5 if call.scale is None else call.scale,
        "device": device_for(query, call.device),
    }
    written: Any = ops.attention.core.call(tensors, scoring | keywords, False)
    if is_padded:
        out.copy_(written[..., : value.shape[-1]])
    return result


def _attention_flops(*arguments: Any) -> Any:
    """As PyTorch counts its own, which is without regard to the mask."""
    call = _AttentionCall(*arguments)
    scores = math.prod(call.result_shape()[:-1]) * call.key.shape[-2]
    return 2 * scores * (call.key.shape[-1] + call.value.shape[-1])


def _attention_strategies(*arguments: Any) -> Iterator[Any]:
    def described(name: str, shape: Shape) -> tuple[str, Shape, list[Axis]]:
        return name, shape, ops.attention.front_door.axes(name, len(shape), {})

    call = _AttentionCall(*arguments)
    names = {"query": "q", "key": "k", "value": "v", "mask": "mask", "sinks": "sinks"}
    tensors = [
        described(names[field], one.shape) if field in names and one is not None else None
        for field, one in zip(call._fields, arguments, strict=False)
    ]
    return strategies_of("attention", described("o", call.result_shape()), tensors, call.query.mesh)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    aligns_last_key: bool,
    mask: Tensor | None,
    device: str | None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    window: tuple[int | None, int | None] = (None, None),
) -> Tensor:
    """PyTorch's attention, in which a mask may also go with `is_causal`, a window, a soft cap and sinks."""
    if mask is not None:
        _check_mask_type(mask, query)
    if not is_dynamo_compiling():
        alignment = "first_key" if is_causal and not aligns_last_key else None
        given = query, key, value, mask, sinks, is_causal, alignment, scale, soft_cap, window[0], window[1]
        if (result := _quick_attention(given, enable_gqa, device or SIMULATOR)) is not None:
            return result
    _torch_library.refuse_forward_mode("wavesmith.torch.attention", query, key, value, mask, sinks)
    attributes = is_causal, scale, enable_gqa, aligns_last_key, _has_heads_inside(query)
    return _torch_library.call(
        attention, query, key, value, *attributes, mask, sinks, soft_cap, *window, device
    )


_library = torch.library.Library("wavesmith", "FRAGMENT")

attention = _torch_library.define(
    _library,
    "attention(Tensor query, Tensor key, Tensor value, bool is_causal, float? scale, bool enable_gqa, "
    "bool aligns_last_key=False, bool heads_inside=False, Tensor? mask=None, Tensor? sinks=None, "
    "float? soft_cap=None, int? window_before=None, int? window_after=None, str? device=None) -> Tensor",
    _attention_kernel,
    _attention_result,
    _attention_flops,
)
_torch_library.define_sharding(attention, _attention_strategies)
_torch_library.refuse_gradients(_library, attention, "wavesmith.torch.attention")
