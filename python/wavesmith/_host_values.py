"""Values on the host, on their way to a device, and the checks that they lose nothing on it."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wavesmith._core import Error
from wavesmith._frameworks import MASK_REFUSAL

_EXACT_IN_F64 = 2**53  # f64 holds every integer up to this.


def as_array(values: Any) -> Any:
    """A NumPy array of the values. PyTorch's tensors stay as they are, as NumPy lacks some types."""
    if isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ())):
        return values
    if not isinstance(values, Sequence):
        return np.asanyarray(values)
    if any(isinstance(part, np.ndarray) and hasattr(part, "mask") for part in _array_parts(values)):
        raise Error(f"a part of the {type(values).__name__} {MASK_REFUSAL}")
    array = np.asarray(values)
    if array.dtype == np.float64 and (np.abs(array) >= _EXACT_IN_F64).any():
        return _without_rounded_integers(values, array)
    return array


def _array_parts(values: Sequence[Any]) -> Iterator[Any]:
    """What nested sequences hold, but for the sequences that hold nothing but Python's numbers."""
    if isinstance(values, str | memoryview) or set(map(type, values)) <= {bool, int, float}:
        return
    for part in values:
        yield from _array_parts(part) if isinstance(part, Sequence) else (part,)


def _without_rounded_integers(values: Sequence[Any], floats: Any) -> Any:
    """NumPy makes floats of a list that mixes integers with floats, or i64 with u64."""
    given = [x.item() if isinstance(x, np.generic) else x for x in np.array(values, object).flat]
    rounded = [x for x in given if isinstance(x, int) and float(x) != x]
    if not rounded:
        return floats
    if all(isinstance(x, int) and x >= 0 for x in given):
        return np.array(given, np.uint64)
    raise Error(
        f"the integer {rounded[0]} is inexact in f64, the only type for it and the numbers beside it.\n"
        "  Pass an array of the type that you mean."
    )


def require_exact_product(a: Any, b: Any, bias: Any) -> None:
    """Refuses integer arrays unless f64 holds every partial sum of a @ b + bias, in whatever order."""
    arrays = [np.zeros((), int) if x is None else _as_numpy(x) for x in (a, b, bias)]
    a, b, bias = (np.abs(x.astype(np.float64)) for x in arrays)
    if a.max(initial=0) * b.max(initial=0) * a.shape[-1] + bias.max(initial=0) < _EXACT_IN_F64:
        return
    largest = np.max(a @ b + bias, initial=0)
    if largest == _EXACT_IN_F64:  # A sum just beyond the limit rounds to it.
        largest = np.max(a.astype(np.uint64) @ b.astype(np.uint64) + bias.astype(np.uint64))
    if int(largest) > _EXACT_IN_F64:
        raise Error(
            f"integers are multiplied in f64, where this product would be inexact: its terms add up to "
            f'{largest:.3g}, beyond 2^53.\n  To accept the rounding, pass `dtype="f64"`.'
        )


def rounded_integers(array: Any, float_bytes: int) -> Any:
    return _as_numpy(array).astype(f"f{float_bytes}")


def _as_numpy(array: Any) -> Any:
    return np.asarray(array) if isinstance(array, np.ndarray) else np.from_dlpack(array)
