"""A kernel function's parameters, and what each becomes inside it."""

import inspect
import re
import sys
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

from wavesmith import _core
from wavesmith._core import Builder, Error, Scalar, TensorFormat

_T = TypeVar("_T")
_CONSTANT = "built into the kernel"

Const = Annotated[_T, _CONSTANT]

LAUNCH_OPTIONS = ("threads", "device", "stream")


class Parameter(NamedTuple):
    name: str
    is_constant: bool
    # Of a number, if the annotation gives it: a Scalar, `int`, `float` or `bool`.
    type: Any
    default: Any
    is_positional: bool

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty


def definition_error(function: Callable[..., Any], message: str) -> Error:
    code = function.__code__
    return Error(f"{code.co_filename.rpartition('/')[2]}:{code.co_firstlineno}: {message}")


def _evaluated(function: Callable[..., Any], annotation: object) -> object:
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, function.__globals__)
    except NameError:  # A local import is out of reach by now.
        if re.search(r"\bConst\b", annotation):
            return Const
        return Scalar.__members__.get(annotation.rpartition(".")[2])


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    parameters = []
    for given in inspect.signature(function).parameters.values():
        if given.kind in (given.VAR_POSITIONAL, given.VAR_KEYWORD):
            raise definition_error(function, f"a kernel cannot take `{given}`.\n  Name each parameter.")
        if given.name in LAUNCH_OPTIONS:
            raise definition_error(
                function, f"`{given.name}` is an option of every launch.\n  Give the parameter another name."
            )
        annotation = _evaluated(function, given.annotation)
        # In `int | None` or `Annotated[ws.Value, ws.i32]`, one part counts.
        parts = [annotation, *typing.get_args(annotation)]
        parts += [inner for part in parts[1:] for inner in typing.get_args(part)]
        types: list[Any] = [part for part in parts if isinstance(part, Scalar)]
        types += [part for part in parts if part is int or part is float or part is bool]
        parameters.append(
            Parameter(
                given.name,
                any(part is _CONSTANT for part in parts),
                types[0] if types else None,
                given.default,
                given.kind != given.KEYWORD_ONLY,
            )
        )
    return parameters


def defaults_of(function: Any) -> tuple[Any, ...]:
    return function.__defaults__, *(function.__kwdefaults__ or {}).items()


def device_name(name: str) -> str:
    """As the builder takes it."""
    plain = re.sub(r"[^A-Za-z0-9_]", lambda found: f"u{ord(found[0]):x}", name.strip("<>"))
    return plain if plain[0].isalpha() else f"k{plain}"


def _plain_number(value: Any) -> Any:
    is_numpys = isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))
    return value.item() if is_numpys else value


class Arguments:
    """The arguments of one specialisation. An array stands for all that have its TensorFormat."""

    def __init__(self, parameters: list[Parameter], values: Mapping[str, Any]) -> None:
        self.constants: dict[str, Any] = {}
        self.types: dict[str, TensorFormat | Scalar] = {}
        # The floats that are f32 because nothing says otherwise.
        self.untyped_floats: list[str] = []
        numbers = []
        for parameter in parameters:
            name, value = parameter.name, _plain_number(values[parameter.name])
            if parameter.is_constant or value is None:
                self.constants[name] = value
                continue
            array = value if isinstance(value, TensorFormat) else _core._format_of(value, name)
            if array is not None and not isinstance(parameter.type, Scalar):
                self.types[name] = array
            elif isinstance(value, int | float):
                self.types[name] = Scalar.i64  # This keeps its place in the order.
                numbers.append((parameter, value))
            else:
                wanted = "an array or a number" if array is None else "a number"
                raise Error(f'"{name}" must be {wanted}, not a {type(value).__name__}.')
        has_f64 = any(getattr(one, "element", None) == Scalar.f64 for one in self.types.values())
        self.float_type = Scalar.f64 if has_f64 else Scalar.f32
        for parameter, value in numbers:
            self.types[parameter.name] = self._type_of(parameter, value)

    def _type_of(self, parameter: Parameter, value: float) -> Scalar:
        declared = parameter.type or type(value)
        if isinstance(declared, Scalar):
            return declared
        if declared is bool:
            return Scalar.i1
        if issubclass(declared, int):
            return Scalar.u64 if isinstance(value, int) and value >= 2**63 else Scalar.i64
        if self.float_type == Scalar.f32:
            self.untyped_floats.append(parameter.name)
        return self.float_type

    def declare(self, b: Builder) -> dict[str, Any]:
        """What the function gets."""
        declared = dict(self.constants)
        for name, kind in self.types.items():
            if isinstance(kind, TensorFormat):
                declared[name] = b.tensor_param(device_name(name), kind)
            elif kind == Scalar.i1:
                declared[name] = b.param(device_name(name), Scalar.u8) != 0
            else:
                declared[name] = b.param(device_name(name), kind)
        return declared
