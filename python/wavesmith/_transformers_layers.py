"""Puts one linear layer or norm on our operators, by giving it a subclass of its own class.

Its parameters, its hooks and its class's name stay as they are, so all that `transformers` does with them
still works. A `forward` on the instance would instead tie each copy of the layer to the original.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import wavesmith.torch
from wavesmith import _torch_ops
from wavesmith._norm_probe import NORM_TYPES, PROBED_RANKS, Norm, recognize_norm
from wavesmith._operators import Operator


class Layer(nn.Module):  # type: ignore[misc]
    """The first base of each of our subclasses. The second is the layer's own class."""

    wavesmith_device: str | None = None
    wavesmith_operator: str

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__getstate__()


class _Linear(Layer):
    def forward(self, input: Tensor) -> Tensor:
        return wavesmith.torch.linear(input, self.weight, self.bias, device=self.wavesmith_device)


class _TransposedLinear(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return wavesmith.torch.linear(x, self.weight.t(), self.bias, device=self.wavesmith_device)


class _LayerNorm(Layer):
    def forward(self, input: Tensor) -> Tensor:
        return wavesmith.torch.layer_norm(
            input, self.normalized_shape, self.weight, self.bias, self.eps, device=self.wavesmith_device
        )


class _RmsNorm(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return wavesmith.torch.rms_norm(
            x, self.normalized_shape, self.weight, self.eps, device=self.wavesmith_device
        )


class _ProbedNorm(Layer):
    wavesmith_norm: Norm

    def forward(self, *args: Tensor, **keywords: Tensor) -> Tensor:
        (x,) = (*args, *keywords.values())
        norm, weight = self.wavesmith_norm, self.weight
        result_type = norm.result_types.get((x.dtype, weight.dtype))
        if result_type is None or x.ndim not in PROBED_RANKS:
            return super().forward(x)  # Nothing is known of what it computes here.
        if norm.adds_one:
            weight = 1 + weight.float()  # In a narrow type, the sum would lose most of the weight's bits.
        if result_type != x.dtype:
            x = x.float()
        epsilon, device = getattr(self, norm.epsilon), self.wavesmith_device
        if norm.operator == "rms_norm":
            result = wavesmith.torch.rms_norm(x, weight.shape, weight, epsilon, device=device)
        else:
            bias = self.bias if norm.has_bias else None
            result = wavesmith.torch.layer_norm(x, weight.shape, weight, bias, epsilon, device=device)
        return result if result.dtype == result_type else result.to(result_type)


# Only these very classes, since a subclass may compute something else.
_KNOWN = {
    nn.Linear: ("gemm", _Linear),
    Conv1D: ("gemm", _TransposedLinear),
    nn.LayerNorm: ("layer_norm", _LayerNorm),
    nn.RMSNorm: ("rms_norm", _RmsNorm),
}


@cache
def _subclass(ours: type, own: type) -> type:
    return type(own.__name__, (ours, own), {"__module__": __name__})


def _blank(ours: type, own: type) -> Any:
    return object.__new__(_subclass(ours, own))


def own_class(module: nn.Module) -> type:
    return type(module).__bases__[1] if isinstance(module, Layer) else type(module)


def convert(module: nn.Module, ours: type, operator: str) -> None:
    module.__class__ = _subclass(ours, own_class(module))
    module.wavesmith_operator = operator


def run_operator(operator: Operator, x: Tensor, *args: Any, **keywords: Any) -> Any:
    """As `ops`, but that a tensor which requires a gradient is an error only in `backward`."""
    if torch.is_grad_enabled():
        return _torch_ops.call(operator.name, *operator._spelled_out((x, *args), keywords))
    return operator(x, *args, **keywords)


def refusal_of(module: nn.Module, operator: str) -> str | None:
    if "forward" in vars(module):
        return "something else has replaced its `forward`"
    for parameter in module.parameters():
        if type(parameter) is not nn.Parameter and type(parameter).__name__ != "DTensor":
            return f"its weight is a {type(parameter).__name__}"
        if parameter.dtype not in NORM_TYPES and (operator, parameter.dtype) != ("gemm", torch.float64):
            return f"its weight holds {parameter.dtype}"
    return None


def adopt(module: nn.Module, linear: bool, norms: bool) -> tuple[str, str | None]:
    """Gives the operator that suits the module, or "", and the reason if the module is left to PyTorch."""
    if isinstance(module, Layer):
        return module.wavesmith_operator, None

    own, norm = type(module), None
    if own in _KNOWN:
        operator, ours = _KNOWN[own]
    elif (norm := recognize_norm(module)) is not None:
        operator, ours = norm.operator, _ProbedNorm
    elif isinstance(module, (nn.Linear, Conv1D)):
        return "", f"{own.__name__} is a subclass of a linear layer, and may compute something else"
    elif "norm" in own.__name__.lower():
        return "", f"{own.__name__} could not be shown to compute a plain RMSNorm or LayerNorm"
    elif next(module.parameters(recurse=False), None) is not None:
        return "", f"{own.__name__} is not attention, a linear layer or a norm"
    else:
        return "", None

    if not (linear if operator == "gemm" else norms):
        return operator, f"`{'linear' if operator == 'gemm' else 'norms'}` is False"
    if (refusal := refusal_of(module, operator)) is not None:
        return operator, refusal
    convert(module, ours, operator)
    if norm is not None:
        module.wavesmith_norm = norm
    return operator, None
