"""PyTorch's own samples of its matrix products, through `wavesmith.gemm`."""

import pytest
import torch

import wavesmith as ws


@pytest.fixture(scope="module")
def op_db():
    """Importing it takes seconds, which a run of other tests should not pay."""
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize("name", ["matmul", "mm", "bmm"])
def test_the_samples_are_right_to_their_types_precision(name, dtype, op_db, place):
    (operator,) = (info for info in op_db if info.name == name and not info.variant_test_name)
    samples = list(operator.sample_inputs(place, dtype))
    assert samples
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        a, (b,) = sample.input, sample.args
        result, expected = ws.gemm(a, b), a.double() @ b.double()
        assert (result.dtype, result.shape, result.device) == (dtype, expected.shape, a.device)
        # K rounded products, summed in any order, and as much again for the reference.
        bound = a.shape[-1] * torch.finfo(dtype).eps * (a.double().abs() @ b.double().abs())
        assert ((result - expected).abs() <= bound).all(), sample.summary()
