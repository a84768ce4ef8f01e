"""The gradients of the norms, softmax, RoPE, the gated activations and `quantized_linear`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from wavesmith import ops
from wavesmith._gradients import Backward, with_contiguous_rows
from wavesmith._operators import Operator


def _attributes_of(operator: Operator) -> list[str]:
    return [one.name for one in operator.declarations if one.kind not in ("input", "output")]


def _in_common(call: Backward, operator: Operator) -> dict[str, Any]:
    """The call's options that the gradient's operator has too."""
    names = [*_attributes_of(operator), "device"]
    return {name: value for name, value in call.options.items() if name in names}


def _refuse_fp8(keywords: Mapping[str, Any]) -> str | None:
    """The forward widens it unasked."""
    return f"an input of {keywords['x'].dtype}" if keywords["x"].dtype.itemsize == 1 else None


def norm_gradients(operator: Operator, call: Backward) -> dict[str, Any]:
    dy, dsum = call.gradient("y"), call.gradient("sum")
    x, weight = call.saved["x"], call.saved["weight"]
    if "bias" in call.wanted and call.dtypes["bias"] != (x if weight is None else weight).dtype:
        # The bias's gradient takes the weight's type, which must not round it.
        weight = x.new_ones(x.shape[-1], dtype=torch.float32) if weight is None else weight.float()
    vectors = [name for name in ("weight", "bias") if name in call.wanted]
    results = operator(
        torch.zeros_like(dsum) if dy is None else dy,
        x,
        weight=weight,
        residual=call.saved["residual"],
        dsum=dsum,
        **{f"return_d{name}": True for name in vectors},
        **_in_common(call, operator),
    )
    dx, *sums = results if vectors else [results]
    return {"x": dx, "residual": dx, **dict(zip(vectors, sums, strict=True))}


def _softmax(call: Backward) -> dict[str, Any]:
    dx = call.gradient("sum")
    if (dy := call.gradient("y")) is not None:
        dx = ops.softmax_backward(dy, call.saved["y"], dsum=dx, **_in_common(call, ops.softmax_backward))
    return {"x": dx, "residual": dx}


def _rope(call: Backward) -> dict[str, Any]:
    return {"x": ops.rope_backward(call.gradient("y"), call.saved["positions"], **call.options)}


def _gated_activation(call: Backward) -> dict[str, Any]:
    has_up = "up" in call.wanted
    results = ops.gated_activation_backward(
        call.gradient("y"), **call.saved, return_dup=has_up, **call.options
    )
    return {"x": results[0], "up": results[1]} if has_up else {"x": results}


def _quantized_linear(call: Backward) -> dict[str, Any]:
    dy, shape = call.gradients["y"], call.shapes["x"]
    results = {"input0": dy}
    # An `out_dtype` of f32 is rounded for the product, and the bias's gradient does not need that.
    has_dbias = {"x", "bias"} <= call.wanted and dy.dtype == call.dtypes["x"]
    if dy.shape[-1] == 0:
        results["x"], has_dbias = dy.new_zeros(shape), False
    elif "x" in call.wanted:
        made = ops.quantized_linear_backward(
            with_contiguous_rows(dy.to(call.dtypes["x"])),
            call.saved["packed"],
            in_features=shape[-1],
            return_dbias=has_dbias,
            **_in_common(call, ops.quantized_linear_backward),
        )
        results["x"], results["bias"] = made if has_dbias else (made, None)
    if "bias" in call.wanted and not has_dbias:
        results["bias"] = dy.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return results


def _refuse_epilogues(keywords: Mapping[str, Any]) -> str | None:
    epilogue = keywords.get("epilogue", "none")
    return _refuse_fp8(keywords) if epilogue in ("none", "residual") else f'the epilogue "{epilogue}"'


for _forward, _backward in [(ops.rms_norm, ops.rms_norm_backward), (ops.layer_norm, ops.layer_norm_backward)]:
    _forward.define_gradient(
        partial(norm_gradients, _backward),
        inputs=["x", "weight", "bias", "residual"],
        outputs=["y", "sum"],
        saves=["x", "weight", "residual"],
        options=["epsilon", "batch_invariant", "out_dtype"],
        refusal=_refuse_fp8,
    )
ops.softmax.define_gradient(
    _softmax,
    inputs=["x", "residual"],
    outputs=["y", "sum"],
    saves=["y"],
    options=["batch_invariant", "out_dtype"],
)
ops.rope.define_gradient(
    _rope,
    inputs=["x"],
    outputs=["y"],
    saves=["positions"],
    options=[*_attributes_of(ops.rope_backward), "out_dtype"],
)
ops.gated_activation.define_gradient(
    _gated_activation,
    inputs=["x", "up"],
    outputs=["y"],
    saves=["x", "up"],
    options=[*_attributes_of(ops.gated_activation_backward), "out_dtype"],
    refusal=_refuse_fp8,
)
ops.quantized_linear.define_gradient(
    _quantized_linear,
    inputs=["x", "bias", "input0"],
    outputs=["y"],
    saves=["packed"],
    options=[
        *("weight_format", "group_size", "scale_dtype", "zero_points", "act_order"),
        *("out_features", "constant_weights", "epilogue", "out_dtype"),
    ],
    refusal=_refuse_epilogues,
)
