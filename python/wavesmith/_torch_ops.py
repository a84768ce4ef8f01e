"""Each operator as two custom operators of PyTorch, for its tracers, dispatch modes and tensor subclasses.

`torch.ops.wavesmith_ops.NAME` makes its outputs, and `NAME_into` may be given some to write. Both return a
tensor for each output, which is an empty placeholder unless the call has made that output.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wavesmith import _torch_autograd, _torch_library
from wavesmith._call_without_data import CallWithoutData
from wavesmith._code import Held
from wavesmith._core import Error
from wavesmith._frameworks import type_name
from wavesmith._front_doors import Keywords, Shape
from wavesmith._operators import COMMON_KEYWORDS, OPERATORS, Operator
from wavesmith._output_layout import empty_output, is_channels_last

_SCHEMA_TYPES = {"flag": "bool", "integer": "int", "real": "float", "choice": "str", "code": "str"}


def _handle_of(value: Any, temporaries: list[Held]) -> str:
    if isinstance(value, (list, tuple)):
        return "".join([_handle_of(one, temporaries) + "," for one in value])
    if isinstance(value, Held):
        return value.handle
    if torch.compiler.is_compiling():
        raise Error(
            "a traced graph cannot hold a Python function or a Device.\n"
            "  Make a `wavesmith.Epilogue` or `wavesmith.ScoreRule` of it outside the traced code, "
            "or name the device."
        )
    temporaries.append(Held(value))
    return temporaries[-1].handle


def _named_by(handle: str) -> Any:
    return [*map(Held.named, handle.split(",")[:-1])] if "," in handle or not handle else Held.named(handle)


class CustomOperators:
    """`call` is traced by `torch.compile`, so it reads nothing but plain Python objects."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.name = operator.name
        self.positional = tuple(operator.positional)
        kinds = {one.name: one.kind for one in operator.declarations}
        self.inputs = tuple(name for name, kind in kinds.items() if kind == "input")
        self.outputs = tuple(name for name, kind in kinds.items() if kind == "output")
        self.code = tuple(name for name, kind in kinds.items() if kind == "code")
        self.required = tuple(one.name for one in operator.declarations if one.is_required)
        self.options = tuple(name for name in COMMON_KEYWORDS if name != "out" and name not in kinds)
        types = dict.fromkeys(self.inputs, "Tensor")
        for one in operator.declarations:
            if one.kind in _SCHEMA_TYPES:
                types[one.name] = (
                    "SymInt" if one.at_run_time and one.kind == "integer" else _SCHEMA_TYPES[one.kind]
                )
        types |= {f"return_{name}": "bool" for name in self.outputs if name not in self.required}
        types |= dict.fromkeys(self.options, "str")
        self.arguments = tuple(types)

        # The prefix keeps the names clear of the schema's reserved words.
        listed = [f"{kind}? _{name}" for name, kind in types.items()]
        written = [f"Tensor(a{place}!)? _{name}" for place, name in enumerate(self.outputs)]
        returns = ", ".join(["Tensor"] * len(self.outputs))
        self.library = torch.library.Library("wavesmith_ops", "FRAGMENT")
        define = partial(
            _torch_library.define, self.library, kernel=self._run, fake=self._fake, flops=self._flops
        )
        self.making = define(f"{self.name}({', '.join(listed)}) -> ({returns})")
        self.writing = define(f"{self.name}_into({', '.join(listed + written)}) -> ({returns})")
        _torch_autograd.register(self.library, self.making, operator, self.arguments, self._keywords)
        _torch_library.define_sharding(self.making, self._strategies)

    def call(self, args: Sequence[Any], keywords: Keywords) -> Any:
        if len(args) > len(self.positional):
            raise TypeError(
                f'"{self.name}" takes up to {len(self.positional)} arguments by position, not {len(args)}.'
            )
        given: Keywords = {}
        temporaries: list[Held] = []
        for key, value in [*zip(self.positional[: len(args)], args, strict=True), *keywords.items()]:
            name = self.outputs[0] if key == "out" and key not in self.arguments + self.outputs else key
            if name not in self.arguments + self.outputs:
                raise TypeError(f'"{self.name}" has no argument "{name}".')
            if value is not None:
                if name in given:
                    raise TypeError(f'"{self.name}" is given "{key}" twice.')
                given[name] = self._for_schema(name, value, temporaries)
        tensors = [given.get(name) for name in self.inputs + self.outputs]
        _torch_library.refuse_forward_mode(f"wavesmith.ops.{self.name}", *tensors)
        asked = {**given, **self._asking_for_gradient(tensors)}
        arguments = [asked.get(name) for name in self.arguments]
        if any(name in given for name in self.outputs):
            self._check_writable(tensors)
            made = _torch_library.call(self.writing, *arguments, *[given.get(name) for name in self.outputs])
        else:
            made = _torch_library.call(self.making, *arguments)
        results = [
            given.get(name, tensor)
            for name, tensor in zip(self.outputs, made if len(self.outputs) > 1 else [made], strict=True)
            if self._is_result(name, given)
        ]
        return results[0] if len(results) == 1 else tuple(results)

    def _asking_for_gradient(self, tensors: Sequence[Tensor | None]) -> Keywords:
        """Keywords for the optional outputs that only the gradient needs."""
        gradient = self.operator.gradient
        if gradient is None or not gradient.needs or not torch.is_grad_enabled():
            return {}
        if not any(tensor is not None and tensor.requires_grad for tensor in tensors):
            return {}
        return {f"return_{name}": True for name in gradient.needs}

    def _for_schema(self, name: str, value: Any, temporaries: list[Held]) -> Any:
        if name in self.code:
            return _handle_of(value, temporaries)
        if name in self.inputs + self.outputs and not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor of PyTorch's, not {type(value).__name__}.")
        if name not in self.options or isinstance(value, str):
            return value
        if name == "device":
            return str(value) if isinstance(value, torch.device) else _handle_of(value, temporaries)
        if name == "configuration":
            return " ".join(
                [f"{key}={int(one) if isinstance(one, bool) else one}" for key, one in value.items()]
            )
        return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else type_name(value)

    def _check_writable(self, tensors: Sequence[Tensor | None]) -> None:
        for name, tensor in zip(self.inputs + self.outputs, tensors, strict=True):
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                raise Error(
                    f"{name} requires a gradient, which would be lost.\n  Leave `out` out, or detach it."
                )
            if type(tensor).__name__ == "DTensor":
                raise Error("with DTensors, an operator makes its own outputs.\n  Leave `out` out.")

    def _is_result(self, output: str, keywords: Keywords) -> bool:
        return output in self.required or bool(keywords.get(f"return_{output}"))

    def _keywords(self, arguments: Sequence[Any]) -> Keywords:
        # The dispatcher leaves out nothing, as no argument has a default.
        names = (self.arguments + self.outputs)[: len(arguments)]
        keywords = {name: value for name, value in zip(names, arguments, strict=True) if value is not None}
        for name, value in keywords.items():
            if name in self.code or (name == "device" and name in self.options and value.startswith("@")):
                keywords[name] = _named_by(value)
        return keywords

    def _returned(self, made: dict[str, Tensor], keywords: Keywords) -> Any:
        like = next(keywords[name] for name in self.inputs + self.outputs if name in keywords)
        results = tuple(made[name] if name in made else like.new_empty(0) for name in self.outputs)
        return results if len(results) > 1 else results[0]

    def _run(self, *arguments: Any) -> Any:
        keywords = self._keywords(arguments)
        results: Any = self.operator.run_core((), keywords, False)
        names = [name for name in self.outputs if self._is_result(name, keywords)]
        named = zip(names, results if len(names) > 1 else [results], strict=True)
        return self._returned({name: tensor for name, tensor in named if name not in keywords}, keywords)

    def _fake(self, *arguments: Any) -> Any:
        call = CallWithoutData(self.operator, self._keywords(arguments))
        like = next(iter(call.tensors.values()))
        made = {
            name: empty_output(like, shape, call.result_type(name), is_channels_last(call, name))
            for name, shape in call.made_shapes().items()
        }
        return self._returned(made, call.keywords)

    def _flops(self, *arguments: Any) -> Any:
        return CallWithoutData(self.operator, self._keywords(arguments)).flops()

    def _strategies(self, *arguments: Any) -> Iterator[Any]:
        from wavesmith._sharding import Described, strategies

        call = CallWithoutData(self.operator, self._keywords(arguments))

        def described(name: str, shape: Shape) -> Described:
            return Described(name, shape, self.operator.front_door.axes(name, len(shape), call.shapes))

        made = call.made_shapes()
        return strategies(
            call.shardings(),
            [
                described(name, made[name]) if name in made else Described(name, (), ())
                for name in self.outputs
            ],
            [described(name, call.shapes[name]) if name in call.shapes else None for name in self.arguments],
            next(iter(call.tensors.values())).mesh.size(),
        )


_DEFINED: dict[str, CustomOperators] = {}


def define(operator: Operator) -> None:
    if (earlier := _DEFINED.pop(operator.name, None)) is not None:
        earlier.library._destroy()
    _DEFINED[operator.name] = CustomOperators(operator)


def call(name: str, args: Sequence[Any], keywords: Keywords) -> Any:
    return _DEFINED[name].call(args, keywords)


_torch_autograd.define_built_in_gradients()
for _operator in OPERATORS.values():
    define(_operator)
