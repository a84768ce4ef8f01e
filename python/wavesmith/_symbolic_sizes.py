"""Evaluates an output's size from a signature, on sizes that may be PyTorch's symbolic ones."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from wavesmith._core import Error
from wavesmith._front_doors import Shape

# The operation, its number, its tensor and its operands, as `SizeExpression` has them in C++.
Expression = tuple[str, int, str, list[Any]]


def _divide(x: Any, y: Any) -> Any:
    return x // y if bool(x >= 0) == bool(y > 0) else -(-x // y)  # Formulas round towards zero.


_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "remainder": lambda x, y: x - _divide(x, y) * y,
    "ceil_div": lambda x, y: (x + y - 1) // y,
    "round_up": lambda x, y: (x + y - 1) // y * y,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "equal": lambda x, y: int(bool(x == y)),
    "unequal": lambda x, y: int(bool(x != y)),
    "less": lambda x, y: int(bool(x < y)),
    "less_or_equal": lambda x, y: int(bool(x <= y)),
    "greater": lambda x, y: int(bool(x > y)),
    "greater_or_equal": lambda x, y: int(bool(x >= y)),
}


def evaluate(expression: Expression, shapes: Mapping[str, Shape], numbers: Mapping[str, Any]) -> Any:
    operation, value, name, operands = expression

    def operand(place: int) -> Any:
        return evaluate(operands[place], shapes, numbers)

    match operation:
        case "constant":
            return value
        case "extent":
            return shapes[name][value] if -value <= len(shapes[name]) else 1
        case "size":
            return math.prod(shapes[name])
        case "number":
            return numbers[name]
        case "choose":
            return operand(1 if operand(0) != 0 else 2)
        case "both":
            return int(bool(operand(0) != 0 and operand(1) != 0))
        case "either":
            return int(bool(operand(0) != 0 or operand(1) != 0))
    if operation not in _BINARY:
        raise Error(f'an output\'s size depends on the {operation} of "{name}", which PyTorch cannot trace.')
    return _BINARY[operation](operand(0), operand(1))
