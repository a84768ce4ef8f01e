"""The gradient of `ops.gemm`, where it is a plain product and a bias."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from wavesmith import ops
from wavesmith._gradients import Backward


def _factors_to_save(wanted: Collection[str]) -> list[str]:
    return [saved for saved, other in ("ab", "ba") if other in wanted]


def _refusal(keywords: Mapping[str, Any]) -> str | None:
    a = keywords["a"]
    if not a.dtype.is_floating_point or a.dtype.itemsize == 1 or keywords["b"].dtype != a.dtype:
        return f"operands of {a.dtype} and {keywords['b'].dtype}"
    return None


def _backward(call: Backward) -> dict[str, Any]:
    a_shape, b_shape = call.shapes["a"], call.shapes["b"]
    # A vector is a matrix of one row on the left, or of one column on the right.
    a_matrices = tuple(a_shape) if len(a_shape) > 1 else (1, *a_shape)
    b_matrices = tuple(b_shape) if len(b_shape) > 1 else (*b_shape, 1)
    dc = call.gradients["c"]
    results = {"bias": dc.sum_to_size(call.shapes["bias"])} if "bias" in call.wanted else {}
    dc = dc.to(call.dtypes["a"])
    dc = dc if len(b_shape) > 1 else dc.unsqueeze(-1)
    dc = dc if len(a_shape) > 1 else dc.unsqueeze(-2)
    if (
        len(b_matrices) == 2
    ):  # The batches are then more rows, whose sum one product takes in its accumulator.
        a_matrices = (math.prod(a_matrices[:-1]), a_matrices[-1])
        dc = dc.reshape(a_matrices[0], b_matrices[1])
    options = {name: value for name, value in call.options.items() if name != "out_dtype"}
    if "a" in call.wanted:
        da = ops.gemm(dc, call.saved["b"].reshape(b_matrices).mT, **options)
        results["a"] = da.sum_to_size(a_matrices).reshape(a_shape)
    if "b" in call.wanted:
        db = ops.gemm(call.saved["a"].reshape(a_matrices).mT, dc, **options)
        results["b"] = db.sum_to_size(b_matrices).reshape(b_shape)
    return results


ops.gemm.define_gradient(
    _backward,
    inputs=["a", "b", "bias"],
    outputs=["c"],
    saves=_factors_to_save,
    options=["alpha", "tf32", "batch_invariant", "out_dtype"],
    refusal=_refusal,
    is_differentiable=True,
)
