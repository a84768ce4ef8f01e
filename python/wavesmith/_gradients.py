"""How an operator's gradient is described. `_torch_ops` hands it to PyTorch's autograd."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


def with_contiguous_rows(tensor: Any) -> Any:
    if tensor is None or tensor.ndim == 0 or tensor.stride(-1) == 1:
        return tensor
    return tensor.contiguous()


@dataclass(frozen=True)
class Backward:
    """What a gradient's function knows of a call. Everything is under its name in the signature."""

    wanted: frozenset[str]
    """The inputs whose gradients it must give."""
    gradients: Mapping[str, Any]
    """Those of the `outputs`, with any strides. One is None if its output has not reached the loss."""
    saved: Mapping[str, Any]
    """The tensors in `saves`, or None for those that the call did not have."""
    options: Mapping[str, Any]
    """The attributes among the `options` that the call gave, and its `device`."""
    shapes: Mapping[str, Sequence[Any]]
    """Of each input that the call gave."""
    dtypes: Mapping[str, Any]

    def gradient(self, output: str) -> Any:
        """With contiguous rows, which the gradient of a sum, for one, does not have."""
        return with_contiguous_rows(self.gradients[output])


@dataclass(frozen=True)
class Gradient:
    """`Operator.define_gradient` describes the fields."""

    backward: Callable[[Backward], Mapping[str, Any]]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    saves: Sequence[str] | Callable[[Collection[str]], Sequence[str]]
    options: tuple[str, ...]
    needs: tuple[str, ...]
    refusal: Callable[[Mapping[str, Any]], str | None] | None
    is_differentiable: bool
