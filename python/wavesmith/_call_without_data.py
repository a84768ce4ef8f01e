"""Checks and shapes for a call whose tensors are fake ones, or DTensor's descriptions."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from wavesmith import _core
from wavesmith._front_doors import Keywords, Shape
from wavesmith._operators import Operator
from wavesmith._symbolic_sizes import evaluate

# It stands for a size that depends on data, where only ranks and types count.
_ANY_SIZE = 8


def _example(size: Any) -> Any:
    """The value that a symbolic size had in the traced call. None if it depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


class CallWithoutData:
    """A tensor among the keywords is anything with a `shape` and a `dtype`."""

    def __init__(self, operator: Operator, keywords: Keywords) -> None:
        self.keywords = keywords
        self.core, self.door = operator.core, operator.front_door
        self.declarations = self.door.declarations
        self.tensors = {
            name: keywords[name] for name, one in self.declarations.items() if one.axes and name in keywords
        }
        self.attributes = {
            name: _example(value) for name, value in keywords.items() if name not in self.tensors
        }
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        self.leading: Shape = ()
        self.merged = {name: self._with_leading_axes_merged(name) for name in self.shapes}
        self.examples = {name: [*map(_example, shape)] for name, shape in self.merged.items()}
        self.is_known = all(None not in shape for shape in self.examples.values())

    def _with_leading_axes_merged(self, name: str) -> Shape:
        declaration, shape = self.declarations[name], self.shapes[name]
        count = len(shape) - len(declaration.axes) + 1
        if not declaration.merging_leading_axes or count < 2:
            return shape
        self.leading = self.leading or shape[:count]
        return (math.prod(shape[:count]), *shape[count:])

    def _declared(
        self, shapes: Mapping[str, Shape] | None = None
    ) -> dict[str, tuple[_core.Scalar, list[int]]]:
        return {
            name: (
                _core._element_of(getattr(self.tensors[name], "tensor_meta", self.tensors[name]).dtype),
                [_ANY_SIZE if size is None else size for size in shape],
            )
            for name, shape in (shapes or self.examples).items()
        }

    def check(self) -> None:
        """Where a size depends on data, the rules wait for the real call."""
        inputs = [name for name, one in self.declarations.items() if one.kind == "input" and one.is_required]
        if not all(name in self.tensors for name in inputs):
            self.core.check(self._declared(), self.attributes)
        if self.is_known:
            self.core.check(
                self._declared(self.door.checkable(self.examples, self.attributes)), self.attributes
            )

    def result_type(self, output: str) -> Any:
        return getattr(torch, self.core.result_type(output, self._declared(), self.attributes))

    def made_shapes(self) -> dict[str, Shape]:
        """Of the outputs that the call makes."""
        self.check()
        names = [
            name
            for name, one in self.declarations.items()
            if one.kind == "output"
            and name not in self.tensors
            and (one.is_required or self.keywords.get(f"return_{name}"))
        ]
        if own := self.door.result(self.shapes, self.attributes):
            return dict.fromkeys(names, own[0])
        return {name: self._shape_of(name) for name in names}

    def _shape_of(self, output: str) -> Shape:
        numbers = {name: one.default for name, one in self.declarations.items()} | self.keywords
        expressions = self.core.output_expressions(output, self._declared(), self.attributes)
        shape = [evaluate(expression, self.merged, numbers) for expression in expressions]
        if self.leading and self.declarations[output].merging_leading_axes:
            return [*self.leading, *shape[1:]]
        return shape

    def flops(self) -> Any:
        own = self.door.result(self.shapes, self.attributes)
        return own[1] if own else round(self.core.flops(self._declared(), self.attributes))

    def shardings(self) -> list[_core.Sharding]:
        # Partial sums of integers would be neither exact nor checked for it.
        are_floats = all(
            getattr(one, "tensor_meta", one).dtype.is_floating_point for one in self.tensors.values()
        )
        allowed = self.core.shardings(self._declared(), self.attributes)
        return [sharding for sharding in allowed if are_floats or not sharding.gives_partial_sums]
