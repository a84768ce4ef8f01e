"""The gradient of `ops.conv2d`, and those of its two gradients.

The three are the derivatives of one trilinear form in x, w and dy, so each one's gradients are the other two.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from wavesmith import ops
from wavesmith._gradients import Backward
from wavesmith._output_layout import has_channels_last

_GEOMETRY = [
    *("stride_h", "stride_w", "dilation_h", "dilation_w"),
    *("pad_top", "pad_bottom", "pad_left", "pad_right"),
    *("groups", "tf32"),
]


def _geometry(call: Backward) -> dict[str, Any]:
    return {name: value for name, value in call.options.items() if name in _GEOMETRY or name == "device"}


def _of_x(dy: Tensor, w: Tensor, x_shape: Sequence[Any], geometry: Mapping[str, Any]) -> Any:
    def beyond_last_window(axis: int, letter: str, *edges: str) -> int:
        padded = x_shape[axis] + sum(geometry.get(f"pad_{edge}", 0) for edge in edges)
        window = (w.shape[axis] - 1) * geometry.get(f"dilation_{letter}", 1) + 1
        return int((padded - window) % geometry.get(f"stride_{letter}", 1))

    beyond = beyond_last_window(2, "h", "top", "bottom"), beyond_last_window(3, "w", "left", "right")
    return ops.conv2d_backward_data(dy, w, output_padding=beyond, **geometry)


def _of_w(x: Tensor, dy: Tensor, w_shape: Sequence[Any], geometry: Mapping[str, Any], **others: Any) -> Any:
    return ops.conv2d_backward_weight(
        x, dy, filter_size=(int(w_shape[2]), int(w_shape[3])), **geometry, **others
    )


def _through_activation(activation: str, dy: Tensor, z: Tensor) -> Any:
    if activation == "relu":
        return torch.ops.aten.threshold_backward(dy, z, 0)
    if activation == "silu":
        gate = z.float().sigmoid()
        return (dy * gate * (1 + z * (1 - gate))).to(dy.dtype)
    return torch.ops.aten.gelu_backward(dy, z, approximate="tanh" if activation == "gelu_tanh" else "none")


def _conv2d_backward(call: Backward) -> dict[str, Any]:
    x, w, dy, geometry = call.saved["x"], call.saved["w"], call.gradients["y"], _geometry(call)
    if (activation := call.options.get("activation", "none")) != "none":
        dy = _through_activation(activation, dy, ops.conv2d(x, w, call.saved["bias"], **geometry))
    is_batched = x.ndim == 4
    x, dy = (x, dy) if is_batched else (x[None], dy[None])
    # The gradients then have PyTorch's memory format, and need not each copy dy.
    if has_channels_last(x) or has_channels_last(w):
        dy = dy.contiguous(memory_format=torch.channels_last)
    results = {}
    if "x" in call.wanted:
        dx = _of_x(dy, w, x.shape, geometry)
        results["x"] = dx if is_batched else dx[0]
    # Our kernel would round the gradient of an f32 bias to the filters' type.
    if {"w", "bias"} <= call.wanted and call.dtypes["bias"] == w.dtype:
        results["w"], results["bias"] = _of_w(x, dy, w.shape, geometry, return_dbias=True)
        return results
    if "w" in call.wanted:
        results["w"] = _of_w(x, dy, w.shape, geometry)
    if "bias" in call.wanted:
        results["bias"] = dy.sum((0, 2, 3), dtype=torch.float32)
    return results


def _data_backward(call: Backward) -> dict[str, Any]:
    dy, w, like_x, geometry = call.saved["dy"], call.saved["w"], call.gradients["dx"], _geometry(call)
    results = {}
    if "dy" in call.wanted:
        results["dy"] = ops.conv2d(like_x, w, **geometry)
    if "w" in call.wanted:
        results["w"] = _of_w(like_x, dy, w.shape, geometry)
    return results


def _weight_backward(call: Backward) -> dict[str, Any]:
    x, dy, geometry = call.saved["x"], call.saved["dy"], _geometry(call)
    like_w, like_bias = call.gradients["dw"], call.gradients["dbias"]
    if like_w is None:
        return {"x": torch.zeros_like(x), "dy": like_bias[:, None, None].expand(dy.shape)}
    like_w, results = like_w.to(x.dtype), {}
    if "x" in call.wanted:
        results["x"] = _of_x(dy, like_w, x.shape, geometry)
    if "dy" in call.wanted:
        results["dy"] = ops.conv2d(
            x, like_w, None if like_bias is None else like_bias.contiguous(), **geometry
        )
    return results


ops.conv2d.define_gradient(
    _conv2d_backward,
    inputs=["x", "w", "bias"],
    outputs=["y"],
    saves=["x", "w", "bias"],
    options=[*_GEOMETRY, "activation"],
    is_differentiable=True,
)
ops.conv2d_backward_data.define_gradient(
    _data_backward,
    inputs=["dy", "w"],
    outputs=["dx"],
    saves=["dy", "w"],
    options=[*_GEOMETRY, "output_padding_h", "output_padding_w"],
    is_differentiable=True,
)
ops.conv2d_backward_weight.define_gradient(
    _weight_backward,
    inputs=["x", "dy"],
    outputs=["dw", "dbias"],
    saves=["x", "dy"],
    options=[*_GEOMETRY, "filter_size_h", "filter_size_w", "out_dtype"],
    is_differentiable=True,
)
