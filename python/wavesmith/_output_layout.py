"""The strides of an operator's fake outputs, by the rule of operator/output_layout.hpp."""

from typing import Any

from torch import Tensor

from wavesmith._call_without_data import CallWithoutData
from wavesmith._core import Declaration
from wavesmith._front_doors import Shape

# An image's axes from the innermost to the outermost, by its rank.
_ORDERS = {3: (0, 2, 1), 4: (1, 3, 2, 0)}


def _is_image(tensor: Declaration) -> bool:
    return len(tensor.axes) == 4 and tensor.axes[2].endswith("height") and tensor.axes[3].endswith("width")


def has_channels_last(image: Tensor) -> bool:
    order, strides = _ORDERS.get(image.ndim, ()), image.stride()
    if not order or strides[order[0]] == 0:
        return False
    least = 0
    for place, axis in enumerate(order):
        if image.shape[axis] == 0 or strides[axis] < least or (place == 3 and least == strides[order[0]]):
            return False
        least = strides[axis] * image.shape[axis]
    return True


def is_channels_last(call: CallWithoutData, output: str) -> bool:
    return _is_image(call.declarations[output]) and any(
        has_channels_last(tensor)
        for name, tensor in call.tensors.items()
        if call.declarations[name].kind == "input" and _is_image(call.declarations[name])
    )


def empty_output(like: Tensor, shape: Shape, dtype: Any, channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(shape, dtype=dtype)
    strides, step = [0] * len(shape), 1
    for axis in _ORDERS[len(shape)]:
        strides[axis] = step
        step = step * shape[axis]
    return like.new_empty_strided(shape, strides, dtype=dtype)
