"""The reference and the input generator of an operator that is defined in Python, as C++ calls them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from wavesmith._core import Call, Error


def expected_values(
    reference: Callable[[Call, dict[str, Any]], Mapping[str, Any]],
    call: Call,
    tensors: dict[str, tuple[bytes, list[int]]],
    outputs: dict[str, list[int]],
) -> dict[str, tuple[list[float], list[float]]]:
    """For each output, its values and the errors that they may have, in row-major order."""
    arrays = {name: np.frombuffer(data).reshape(shape) for name, (data, shape) in tensors.items()}
    given = reference(call, arrays)
    expected = {}
    for name, extents in outputs.items():
        if not isinstance(given, Mapping) or name not in given:
            raise Error(f'the reference must give a dict with the output "{name}".')
        values, errors = given[name] if isinstance(given[name], tuple) else (given[name], 0)
        shape = tuple(extents)
        if np.shape(values) != shape:
            raise Error(f'the reference gives "{name}" the shape {np.shape(values)}, and it is {shape}.')
        expected[name] = _flat(values), _flat(np.broadcast_to(errors, shape))
    return expected


def generated_values(
    generate: Callable[[Call, str, np.random.Generator], Any], call: Call, name: str, seed: int
) -> list[float] | None:
    values = generate(call, name, np.random.default_rng(seed))
    return None if values is None else _flat(values)


def _flat(values: Any) -> list[float]:
    flat: list[float] = np.asarray(values, np.float64).ravel().tolist()
    return flat
