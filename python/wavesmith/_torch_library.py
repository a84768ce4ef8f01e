"""What all our custom operators in PyTorch share."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import flop_counter

from wavesmith._core import Error, _refuse_device

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(
        f"Wavesmith's custom operators need PyTorch 2.10 or later, and this is {torch.__version__}."
    )

# DTensor takes a second to import, so the rules wait here until the program has imported it.
_waiting_shardings: list[tuple[Any, Callable[..., Any]]] = []


def define(
    library: Any, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], flops: Any = None
) -> Any:
    """`torch.library.custom_op` is shorter, but its checks cost more than a launch."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, kernel, "CompositeExplicitAutograd")
    packet = getattr(getattr(torch.ops, library.ns), name)
    names = [argument.name.removeprefix("_") for argument in packet.default._schema.arguments]

    def on_one_device(*arguments: Any) -> Any:
        # One meta tensor sends a call here, and the result would be real memory that nothing has written.
        tensors = [
            (name, one) for name, one in zip(names, arguments, strict=False) if isinstance(one, Tensor)
        ]
        for argument, tensor in tensors:
            if tensor.device != tensors[0][1].device:
                _refuse_device(argument, str(tensors[0][1].device))
        return fake(*arguments)

    torch.library.register_fake(f"{library.ns}::{name}", on_one_device, lib=library)
    if flops is not None:
        flop_counter.register_flop_formula(packet, get_raw=True)(lambda *args, out_val: flops(*args))
    return packet.default


def define_sharding(operator: Any, rule: Callable[..., Any]) -> None:
    """The rule takes the operator's arguments, and gives what `_sharding.strategies` does."""
    _waiting_shardings.append((operator, rule))


def catch_up() -> None:
    """Tells the parts of PyTorch that have come to life since the operators were defined."""
    if _waiting_shardings and "torch.distributed.tensor" in sys.modules:
        from wavesmith import _sharding

        while _waiting_shardings:
            _sharding.register(*_waiting_shardings.pop())
    # A counter copies the formulas when it is made.
    for place in range(torch._C._len_torch_dispatch_stack()):
        counter = getattr(torch._C._get_dispatch_stack_at(place), "counter", None)
        if isinstance(counter, flop_counter.FlopCounterMode):
            counter.flop_registry = {**flop_counter.flop_registry, **counter.flop_registry}


# `torch.compile` then runs it as it traces. This is `torch.compiler.assume_constant_result`, without the
# second that its import takes.
catch_up._dynamo_marked_constant = True  # type: ignore[attr-defined]


def call(operator: Callable[..., Any], *arguments: object) -> Any:
    catch_up()
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return operator(*arguments)
    # Its autograd layer, which is in Python, would take longer than a launch to find nothing to do.
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def refuse_forward_mode(name: str, *tensors: Tensor | None) -> None:
    # PyTorch would drop a custom operator's tangents without a word.
    if forward_ad._current_level < 0:
        return
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise Error(f"{name} has no forward-mode gradient.")


def _missing_gradient_kernel(gradient: Tensor, shape: Sequence[int], message: str) -> Tensor:
    raise Error(message)


_library = torch.library.Library("wavesmith", "FRAGMENT")
_missing_gradient = define(
    _library,
    "_missing_gradient(Tensor gradient, SymInt[] shape, str message) -> Tensor",
    _missing_gradient_kernel,
    lambda gradient, shape, message: gradient.new_empty(shape),
)


def missing_gradient(gradient: Tensor, shape: Sequence[Any], name: str, lacking: str = "") -> Tensor:
    """Stands for a gradient of this shape, and raises an error when it is computed.

    An operator raises it, since torch.compile traces a backward pass that may never be run.
    """
    message = f"{name} has no gradient {lacking}".rstrip()
    local = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    return _missing_gradient(local, shape, f"{message}.\n  To train through it, use PyTorch's own functions.")


class _NoSecondGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, name: str, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        ctx.operator = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise Error(f"{ctx.operator} has no second gradient (double backward).")


def once_differentiable(
    name: str, sources: Sequence[Tensor | None], compute: Callable[[], Sequence[Tensor | None]]
) -> tuple[Tensor | None, ...]:
    """Computes gradients from the `sources`, which are the saved tensors and the outputs' gradients.

    PyTorch's decorator of this name overlooks the saved tensors, and so may drop a second gradient silently.
    """
    if not torch.is_grad_enabled():
        return tuple(compute())
    with torch.no_grad():
        gradients = compute()
    return tuple(None if one is None else _NoSecondGradient.apply(name, one, *sources) for one in gradients)
