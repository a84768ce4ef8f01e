"""The twin of `torch.nn.functional.conv2d`. It gives PyTorch's arguments to `ops.conv2d`."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._C import _is_any_autocast_enabled

from wavesmith import ops
from wavesmith._autocast import autocast, autocast_type
from wavesmith._core import Error
from wavesmith._torch_twins import device_for


def _numbers(name: str, value: Any) -> tuple[int, int]:
    """Along the height and the width. NumPy's integers become Python's."""
    values = value if isinstance(value, (list, tuple)) else (value,)
    if len(values) not in (1, 2):
        raise Error(f"`{name}` is one number or two, not {len(values)}.")
    return operator.index(values[0]), operator.index(values[-1])


def _named_padding(name: str, weight: Tensor, stride: tuple[int, int], dilation: tuple[int, int]) -> Any:
    if name == "valid":
        return 0
    if name != "same":
        raise Error(f'`padding` is "same", "valid" or numbers, not "{name}".')
    if stride != (1, 1):
        raise Error(f'`padding="same"` needs a stride of 1, not {stride}.')
    totals = [max(int(weight.shape[2 + axis]) - 1, 0) * dilation[axis] for axis in range(2)]
    return [(total // 2, total - total // 2) for total in totals]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: str | int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    device: str | None = None,
) -> Any:
    """As `torch.nn.functional.conv2d`, in bfloat16, float16 or float32. It has gradients."""
    if _is_any_autocast_enabled() and (dtype := autocast_type(input)):
        input, weight = autocast(input, dtype), autocast(weight, dtype)
        bias = None if bias is None else autocast(bias, dtype)
    if weight.ndim != 4:
        raise Error(
            f"weight is {tuple(weight.shape)}, and must be (out_channels, in_channels / groups, kH, kW)."
        )
    if bias is not None and bias.dtype != input.dtype:
        raise Error(f"bias holds {bias.dtype}, and must hold the input's {input.dtype}.")
    stride, dilation = _numbers("stride", stride), _numbers("dilation", dilation)
    return ops.conv2d(
        input,
        weight,
        None if bias is None else bias.contiguous(),
        stride=stride,
        padding=_named_padding(padding, weight, stride, dilation)
        if isinstance(padding, str)
        else _numbers("padding", padding),
        dilation=dilation,
        groups=groups,
        device=device_for(input, device),
    )
