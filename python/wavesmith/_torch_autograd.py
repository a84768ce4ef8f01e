"""Connects an operator's `Gradient` to PyTorch's autograd, and refuses by name all that it does not cover."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from wavesmith import _torch_library
from wavesmith._core import Error, Target
from wavesmith._front_doors import Keywords
from wavesmith._gradients import Backward, Gradient
from wavesmith._operators import Operator
from wavesmith._packed import chip_of

# The modules that call `define_gradient` for the built-in operators.
_BUILT_IN_GRADIENTS = [
    "_gradients_attention",
    "_gradients_conv2d",
    "_gradients_gemm",
    "_gradients_layers",
]


def define_built_in_gradients() -> None:
    for module in _BUILT_IN_GRADIENTS:
        importlib.import_module(f"wavesmith.{module}")


def _what_lacks(operator: Operator, gradient: Gradient, keywords: Keywords, wanted: frozenset[str]) -> str:
    """The end of the sentence "NAME has no gradient", or nothing if this call has one."""
    declarations = operator.front_door.declarations
    known = {*gradient.inputs, *gradient.options, *(() if callable(gradient.saves) else gradient.saves)}
    for name, value in keywords.items():
        if name in wanted and name not in gradient.inputs:
            return f'for "{name}"'
        if name in known or name in ("device", "configuration") or name.startswith("return_"):
            continue
        if isinstance(value, Tensor) or name not in declarations or value != declarations[name].default:
            return f'with "{name}"'
    for name in gradient.needs:
        if not keywords.get(f"return_{name}"):
            return "in a graph that was traced without gradients"
    refused = gradient.refusal(keywords) if gradient.refusal else None
    return f"with {refused}" if refused else ""


def _watch_code(operator: Operator, options: Keywords, like: Tensor) -> Callable[[], None]:
    """Gives a check that the Python functions among the options still record what they do now."""
    code = [one.name for one in operator.declarations if one.kind == "code" and one.name in options]
    if not code or like.is_meta or is_fake(like):
        return lambda: None
    target = Target.named(chip_of(like, options.get("device")))
    recordings = {name: operator.core.recorded_code(target, name, options[name]) for name in code}

    def require_unchanged() -> None:
        for name, recording in recordings.items():
            if operator.core.recorded_code(target, name, options[name]) != recording:
                raise Error(
                    f'a global or a closure of "{name}" has changed since the forward call of '
                    f"wavesmith.ops.{operator.name}, so its gradient would be wrong.\n"
                    "  Bind such values when the function is made, as `functools.partial` does."
                )

    return require_unchanged


def register(
    library: Any,
    custom_operator: Any,
    operator: Operator,
    arguments: Sequence[str],
    keywords_of: Callable[[Sequence[Any]], Keywords],
) -> None:
    """The custom operator takes these arguments, and returns a tensor for each of the operator's outputs."""
    title = f"wavesmith.ops.{operator.name}"
    outputs = [one.name for one in operator.declarations if one.kind == "output"]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        keywords = keywords_of(inputs)
        tensors = {name: one for name, one in keywords.items() if isinstance(one, Tensor)}
        ctx.set_materialize_grads(False)
        ctx.wanted = frozenset(name for name, one in tensors.items() if one.requires_grad)
        ctx.shapes = {name: one.shape for name, one in tensors.items()}
        ctx.dtypes = {name: one.dtype for name, one in tensors.items()}
        ctx.gradient = gradient = operator.gradient
        ctx.lacking = "" if gradient is None else _what_lacks(operator, gradient, keywords, ctx.wanted)
        if gradient is None or ctx.lacking:
            return
        names = (*gradient.options, "device")
        ctx.options = {name: keywords[name] for name in names if name in keywords and name not in tensors}
        ctx.require_unchanged_code = _watch_code(operator, ctx.options, next(iter(tensors.values())))
        for name, one in zip(outputs, output if len(outputs) > 1 else [output], strict=True):
            if operator.front_door.declarations[name].is_required or keywords.get(f"return_{name}"):
                tensors[name] = one
        ctx.names = gradient.saves(ctx.wanted) if callable(gradient.saves) else gradient.saves
        ctx.save_for_backward(*map(tensors.get, ctx.names))

    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        gradient = ctx.gradient
        reached = {name: one for name, one in zip(outputs, given, strict=True) if one is not None}
        if not reached:
            return (None,) * len(arguments)
        others = [name for name in reached if gradient is not None and name not in gradient.outputs]
        if gradient is None or ctx.lacking or others:
            lacking = ctx.lacking or "".join(f'through its output "{name}"' for name in others[:1])
            like = next(iter(reached.values()))
            return tuple(
                _torch_library.missing_gradient(like, ctx.shapes[name], title, lacking)
                if name in ctx.wanted
                else None
                for name in arguments
            )
        ctx.require_unchanged_code()
        saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        of_outputs = {name: reached.get(name) for name in gradient.outputs}

        def compute() -> tuple[Tensor | None, ...]:
            call = Backward(ctx.wanted, of_outputs, saved, ctx.options, ctx.shapes, ctx.dtypes)
            of_inputs = gradient.backward(call)
            for name in ctx.wanted:
                if of_inputs.get(name) is None:
                    raise Error(f'the gradient of {title} has given nothing for "{name}".')
            return tuple(of_inputs[name] if name in ctx.wanted else None for name in arguments)

        if gradient.is_differentiable:
            return compute()
        return _torch_library.once_differentiable(title, [*saved.values(), *reached.values()], compute)

    torch.library.register_autograd(custom_operator, backward, setup_context=save, lib=library)
