"""The custom operators behind `wavesmith.torch.attention`, and their gradient."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from wavesmith import _core, _torch_library, ops
from wavesmith._core import Error, _quick_attention
from wavesmith._front_doors import Shape
from wavesmith._gradients import with_contiguous_rows
from wavesmith._gradients_attention import attention_gradients, head_refusal, summed_to
from wavesmith._torch_twins import (
    SIMULATOR,
    check_call,
    device_for,
    require_dtype,
    shaped,
)

_TITLE = "wavesmith.torch.attention"
# The tensors of a call, with their names in our operator's signature.
_TENSORS = {"query": "q", "key": "k", "value": "v"} | {one: one for one in ("mask", "sinks", "random_state")}


def _heads_of(shape: Shape) -> Any:
    return math.prod(shape[-3:-2])


def _attention_shape(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> Shape:
    def shapes() -> str:
        return f"query is {tuple(q)}, key is {tuple(k)} and value is {tuple(v)}.\n  "

    if min(len(q), len(k), len(v)) < 2:
        raise Error(shapes() + "They must be (..., L, E), (..., S, E) and (..., S, Ev).")
    if q[-1] != k[-1]:
        raise Error(shapes() + "The query and the key must have the same head_dim.")
    if enable_gqa and k[-3:-2] != v[-3:-2]:
        heads = [*map(_heads_of, (q, k, v))]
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
    # Only for `training_attention`.
    dropout: float = 0.0
    random_state: Tensor | None = None

    def scoring(self) -> dict[str, Any]:
        return {
            "causal": self.is_causal,
            "causal_alignment": "first_key" if self.is_causal and not self.aligns_last_key else None,
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "window_before": self.window_before,
            "window_after": self.window_after,
        }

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


class _Batch(NamedTuple):
    """Brings a call's tensors to the four axes of our operators, and their gradients back."""

    axes: Shape  # Those before the heads.
    heads: Any
    key_heads: Any  # The kernels need as many heads of keys as of values.

    @staticmethod
    def of(call: _AttentionCall, result: Tensor) -> "_Batch":
        # `math.lcm` takes no symbolic size.
        key, value = _heads_of(call.key.shape), _heads_of(call.value.shape)
        common = key if key == value else math.lcm(int(key), int(value))
        return _Batch(result.shape[:-3], _heads_of(result.shape), common)

    def merged(self, tensor: Tensor, rest: Shape) -> Tensor:
        shape = (math.prod(self.axes), *rest)
        return tensor if tensor.shape == shape else tensor.expand(*self.axes, *rest).reshape(shape)

    def operand(self, tensor: Tensor, heads: Any) -> Tensor:
        if padding := _head_padding(tensor.shape[-1]):
            tensor = torch.nn.functional.pad(tensor, (0, padding))
        if 1 < (own_heads := _heads_of(tensor.shape)) < heads:
            tensor = tensor.repeat_interleave(heads // own_heads, -3)
        return with_contiguous_rows(self.merged(tensor, (heads, *tensor.shape[-2:])))

    def operands(self, call: _AttentionCall) -> tuple[Tensor, ...]:
        keys_and_values = (self.operand(one, self.key_heads) for one in (call.key, call.value))
        return self.operand(call.query, self.heads), *keys_and_values

    def keywords(self, call: _AttentionCall) -> dict[str, Any]:
        """Those that the forward and the backward operator share."""
        mask, size = call.mask, call.query.shape[-1]
        return call.scoring() | {
            "mask": None if mask is None else self.merged(mask, (1, 1, 1, *mask.shape)[-3:]),
            "sinks": None if call.sinks is None else call.sinks.contiguous(),
            "scale": size**-0.5 if call.scale is None and _head_padding(size) else call.scale,
            "dropout": call.dropout or None,
            "random_state": call.random_state,
            "device": device_for(call.query, call.device),
        }

    def gradient_of(self, tensor: Tensor, merged: Tensor) -> Tensor:
        """From that of its operand, or for the mask from that of the scores."""
        if merged.shape == tensor.shape:
            return merged
        if 1 < (own_heads := _heads_of(tensor.shape)) < merged.shape[1]:
            merged = merged.unflatten(1, (own_heads, -1)).sum(2)
        return summed_to(merged.reshape(*self.axes, *merged.shape[1:]), tensor.shape)


def _run(call: _AttentionCall, result: Tensor, log_sum_exp: Tensor | None) -> None:
    batch, value_dim = _Batch.of(call, result), result.shape[-1]
    out = batch.merged(result, (batch.heads, *result.shape[-2:]))
    is_padded = _head_padding(value_dim) != 0
    outputs = {
        "out": None if is_padded else out,
        "log_sum_exp": None if log_sum_exp is None else log_sum_exp.view(out.shape[:-1]),
    }
    written: Any = ops.attention.core.call(batch.operands(call), batch.keywords(call) | outputs, False)
    if is_padded:
        out.copy_(written[..., :value_dim])


def _attention_kernel(*arguments: Any) -> Any:
    call = _AttentionCall(*arguments)
    _check_mask_type(call.mask, call.query)
    if call.heads_inside == _has_heads_inside(call.query):
        given = call.query, call.key, call.value, call.mask, call.sinks, *call.scoring().values()
        if (result := _quick_attention(given, call.enable_gqa, call.device or SIMULATOR)) is not None:
            return result
    result = _attention_result(*arguments)
    _run(call, result, None)
    return result


def _training_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    result = _attention_result(*arguments)
    return result, result.new_empty(result.shape[:-1], dtype=torch.float32)


def _training_kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _training_results(*arguments)
    _run(_AttentionCall(*arguments), *results)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    call = _AttentionCall(*inputs)
    result, log_sum_exp = output if isinstance(output, tuple) else (None, None)
    if log_sum_exp is not None:
        ctx.mark_non_differentiable(log_sum_exp)
    ctx.set_materialize_grads(False)
    ctx.attributes = {field: one for field, one in call._asdict().items() if field not in _TENSORS}
    ctx.save_for_backward(result, log_sum_exp, *(getattr(call, field) for field in _TENSORS))


def _gradients(ctx: Any, d_result: Tensor | None, *of_log_sum_exp: None) -> tuple[Tensor | None, ...]:
    result, log_sum_exp, *tensors = saved = ctx.saved_tensors
    call = _AttentionCall(**dict(zip(_TENSORS, tensors, strict=True)), **ctx.attributes)
    needs = [*zip(call._fields, ctx.needs_input_grad, strict=False)]
    wanted = {_TENSORS[field]: getattr(call, field) for field, is_needed in needs if is_needed}
    if d_result is None:
        return (None,) * len(needs)

    def compute() -> list[Tensor | None]:
        if refusal := head_refusal(call.query, call.value):
            found = {
                name: _torch_library.missing_gradient(d_result, one.shape, _TITLE, f"with {refusal}")
                for name, one in wanted.items()
            }
        else:
            # A graph that was traced without gradients has kept no log-sum-exp.
            forward = training_attention(*call) if result is None else (result, log_sum_exp)
            found = _wanted_gradients(call, wanted, d_result, *forward)
        return [found[_TENSORS[field]] if is_needed else None for field, is_needed in needs]

    return _torch_library.once_differentiable(_TITLE, [*saved, d_result], compute)


def _wanted_gradients(
    call: _AttentionCall, wanted: dict[str, Tensor], d_result: Tensor, result: Tensor, log_sum_exp: Tensor
) -> dict[str, Tensor]:
    batch = _Batch.of(call, result)
    d_o, o = (batch.operand(one, batch.heads) for one in (d_result, result))
    log_sum_exp = batch.merged(log_sum_exp, o.shape[1:3])
    merged = attention_gradients(
        frozenset(wanted), d_o, *batch.operands(call), o, log_sum_exp, **batch.keywords(call)
    )
    gradients = {}
    for name, tensor in wanted.items():
        is_padded = name in ("q", "k", "v") and _head_padding(tensor.shape[-1])
        gradient = merged[name][..., : tensor.shape[-1]] if is_padded else merged[name]
        gradients[name] = gradient if name == "sinks" else batch.gradient_of(tensor, gradient)
    return gradients


def _attention_flops(*arguments: Any) -> Any:
    """As PyTorch counts its own, which is without regard to the mask."""
    call = _AttentionCall(*arguments)
    scores = math.prod(call.result_shape()[:-1]) * call.key.shape[-2]
    return 2 * scores * (call.key.shape[-1] + call.value.shape[-1])


def _attention_strategies(has_log_sum_exp: bool, *arguments: Any) -> Iterator[Any]:
    from wavesmith._sharding import Described, strategies

    def described(name: str, shape: Shape) -> Described:
        return Described(name, shape, ops.attention.front_door.axes(name, len(shape), {}))

    call = _AttentionCall(*arguments)
    tensors = [
        described(_TENSORS[field], one.shape) if field in _TENSORS and one is not None else None
        for field, one in zip(call._fields, arguments, strict=False)
    ]
    o = described("o", call.result_shape())
    outputs = [o, Described("log_sum_exp", o.shape[:-1], o.axes[:-1])] if has_log_sum_exp else [o]
    required = {name: (_core.bf16, [1]) for name in "qkv"}
    shardings = ops.attention.core.shardings(required, {"dropout": call.dropout or None})
    return strategies(shardings, outputs, tensors, call.query.mesh.size())


def _random_state(query: Tensor) -> Tensor:
    """Drawn on the device, so PyTorch itself makes it follow seeds, checkpointing, graphs and tracing."""
    state = torch.randint(2**62, (2,), dtype=torch.int64, device=query.device)
    if (mesh := getattr(query, "device_mesh", None)) is None:
        return state
    return type(query).from_local(state, mesh, run_check=True)  # The first rank's, for all.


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
    dropout: float = 0.0,
) -> Tensor:
    """PyTorch's attention, in which a mask may also go with `is_causal`, a window, a soft cap and sinks."""
    if mask is not None:
        _check_mask_type(mask, query)
    if not 0 <= dropout <= 1:
        raise Error(f"`dropout_p` must be 0 to 1, not {dropout}.")
    if not dropout and not is_dynamo_compiling():
        alignment = "first_key" if is_causal and not aligns_last_key else None
        given = query, key, value, mask, sinks, is_causal, alignment, scale, soft_cap, window[0], window[1]
        if (result := _quick_attention(given, enable_gqa, device or SIMULATOR)) is not None:
            return result
    tensors = query, key, value, mask, sinks
    _torch_library.refuse_forward_mode(_TITLE, *tensors)
    attributes = is_causal, scale, enable_gqa, aligns_last_key, _has_heads_inside(query)
    arguments = query, key, value, *attributes, mask, sinks, soft_cap, *window, device
    if dropout:
        return _torch_library.call(training_attention, *arguments, float(dropout), _random_state(query))[0]
    if torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors):
        return _torch_library.call(training_attention, *arguments)[0]
    return _torch_library.call(attention, *arguments)


_library = torch.library.Library("wavesmith", "FRAGMENT")
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, bool is_causal, float? scale, bool enable_gqa, "
    "bool aligns_last_key=False, bool heads_inside=False, Tensor? mask=None, Tensor? sinks=None, "
    "float? soft_cap=None, int? window_before=None, int? window_after=None, str? device=None"
)

attention = _torch_library.define(
    _library, f"attention({_ARGUMENTS}) -> Tensor", _attention_kernel, _attention_result, _attention_flops
)
# It also gives the log-sum-exp, for the gradient.
training_attention = _torch_library.define(
    _library,
    f"training_attention({_ARGUMENTS}, float dropout=0.0, Tensor? random_state=None) -> (Tensor, Tensor)",
    _training_kernel,
    _training_results,
    _attention_flops,
)
for _operator in (attention, training_attention):
    _torch_library.define_sharding(_operator, partial(_attention_strategies, _operator is training_attention))
    torch.library.register_autograd(_operator, _gradients, setup_context=_save, lib=_library)
