"""The gradient of `ops.attention`, which `ops.attention_backward` computes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wavesmith import ops
from wavesmith._gradients import Backward, with_contiguous_rows

LARGEST_HEAD = 256

_OPERANDS = ("q", "k", "v")
_OTHER_TENSORS = ("mask", "sinks", "query_starts", "key_starts", "rule_data", "random_state")
_NARROW_TYPES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "f16": torch.float16,
    "float16": torch.float16,
}


def head_refusal(q: Tensor, v: Tensor) -> str | None:
    size = max(q.shape[-1], v.shape[-1])
    return f"heads of {int(size)}, since the limit is {LARGEST_HEAD}" if size > LARGEST_HEAD else None


def attention_gradients(
    wanted: frozenset[str], d_o: Tensor, *forward: Tensor, **keywords: Any
) -> dict[str, Any]:
    """`forward` is q, k, v, o and the log-sum-exp. The mask's gradient has the shape of the scores."""
    others = [name for name in ("sinks", "mask") if name in wanted]
    gradients = ops.attention_backward(
        with_contiguous_rows(d_o),
        *forward,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        **{f"return_d_{name}": True for name in others},
        **keywords,
    )
    return dict(zip([*_OPERANDS, *others], gradients, strict=True))


def _refusal(keywords: Mapping[str, Any]) -> str | None:
    if "dtype" in keywords and keywords["dtype"] not in _NARROW_TYPES:
        return f'"dtype" of {keywords["dtype"]}'
    if any(keywords[name].dtype.itemsize == 1 for name in _OPERANDS):
        return "operands of 8 bits"
    return head_refusal(keywords["q"], keywords["v"])


def _backward(call: Backward) -> dict[str, Any]:
    options = {**call.options, **{name: call.saved[name] for name in _OTHER_TENSORS}}
    dtype = _NARROW_TYPES.get(options.pop("dtype", ""), call.dtypes["q"])
    options.pop("out_dtype", None)
    q, k, v, o = (call.saved[name].to(dtype) for name in (*_OPERANDS, "o"))
    for name in ("q_scale", "k_scale"):
        if name in options:
            options["scale"] = options.get("scale", q.shape[-1] ** -0.5) * options.pop(name)
    v_scale = options.pop("v_scale", None)
    d_o, d_log_sum_exp = call.gradients["o"], call.gradients["log_sum_exp"]
    gradients = attention_gradients(
        call.wanted,
        torch.zeros_like(o) if d_o is None else d_o.to(dtype),
        q,
        k,
        v if v_scale is None else v * v_scale,
        o,
        call.saved["log_sum_exp"],
        d_log_sum_exp=None if d_log_sum_exp is None else d_log_sum_exp.contiguous(),
        **options,
    )
    if v_scale is not None:
        gradients["v"] = gradients["v"] * v_scale
    return {name: summed_to(gradients[name], call.shapes[name]) for name in call.wanted}


def summed_to(gradient: Tensor, shape: Any) -> Tensor:
    """Undoes a broadcast. Either side may have more leading axes of size 1."""
    missing = len(shape) - gradient.ndim
    return (gradient[(None,) * missing] if missing > 0 else gradient).sum_to_size(shape)


ops.attention.define_gradient(
    _backward,
    inputs=[*_OPERANDS, "mask", "sinks"],
    outputs=["o", "log_sum_exp"],
    saves=[*_OPERANDS, *_OTHER_TENSORS, "o", "log_sum_exp"],
    needs=["log_sum_exp"],
    options=[
        *("scale", "q_scale", "k_scale", "v_scale", "dtype", "out_dtype", "batch_invariant"),
        *("causal", "causal_alignment", "window", "window_before", "window_after"),
        *("soft_cap", "alibi", "rules", "dropout", "seed", "offset"),
    ],
    refusal=_refusal,
)
