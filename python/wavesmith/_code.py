"""Python functions that are built into an operator's kernels."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from wavesmith._core import EpilogueValues, Error, QueryPlace, ScorePlace, Value
from wavesmith._tuples import Operand

_HELD: "weakref.WeakValueDictionary[str, Held]" = weakref.WeakValueDictionary()


class Held:
    """An object that text can name, as PyTorch's graphs hold nothing but tensors, numbers and text."""

    def __init__(self, value: object) -> None:
        self._value = value
        # Random, so that a graph from another process cannot find some other function under it.
        self.handle = f"@{uuid.uuid4().hex}"
        _HELD[self.handle] = self

    @staticmethod
    def named(handle: str) -> Any:
        if (held := _HELD.get(handle)) is None:
            raise Error(
                "this graph was traced with an epilogue, a score rule or a Device that no longer exists.\n"
                "  Keep the `wavesmith.Epilogue` or `wavesmith.ScoreRule`, or trace the graph again."
            )
        return held if held._value is None else held._value


class Epilogue(Held):
    """What a GEMM does to its result before it is stored.

    `ops.gemm` takes the function itself too. Only `torch.compile` and `torch.export` need this class.
    """

    def __init__(self, function: Callable[[EpilogueValues], Value]) -> None:
        super().__init__(None)
        self.function = function

    def __repr__(self) -> str:
        return f"Epilogue({self.function!r})"


class ScoreRule(Held):
    """Changes or masks attention's scores.

    `change` takes a scaled f32 score and gives another, where minus infinity masks it. `keys` gives the
    (begin, end) of the keys that a query sees, where None is the sequence's own bound. Blocks of keys outside
    that range are never loaded. `derivative` gives that of `change` at a score, for the backward pass.
    """

    def __init__(
        self,
        change: Callable[[Value, ScorePlace], Operand] | None = None,
        *,
        keys: Callable[[QueryPlace], tuple[Operand | None, Operand | None]] | None = None,
        derivative: Callable[[Value, ScorePlace], Operand] | None = None,
    ) -> None:
        super().__init__(None)
        self.change = change
        self.keys = keys
        self.derivative = derivative

    def __repr__(self) -> str:
        derivative = f", derivative={self.derivative!r}" if self.derivative else ""
        return f"ScoreRule({self.change!r}, keys={self.keys!r}{derivative})"
