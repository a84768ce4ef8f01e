"""PyTorch's own samples of its matrix products and of its attention."""

import os

import pytest
import torch

import wavesmith as ws
import wavesmith.torch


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
def test_the_samples_of_attention(dtype, op_db, place):
    (operator,) = (info for info in op_db if info.name == "nn.functional.scaled_dot_product_attention")
    samples = [one for one in operator.sample_inputs(place, dtype) if one.kwargs["dropout_p"] == 0]
    assert any("attn_mask" in one.kwargs for one in samples)
    for sample in samples + [sample.noncontiguous() for sample in samples]:
        result = wavesmith.torch.scaled_dot_product_attention(sample.input, *sample.args, **sample.kwargs)
        exact = sample.transform(lambda one: one.double() if isinstance(one, torch.Tensor) else one)
        expected = torch.nn.functional.scaled_dot_product_attention(exact.input, *exact.args, **exact.kwargs)
        # The weights and the result are each rounded once.
        bound = torch.finfo(dtype).eps * float(exact.args[1].abs().max())
        torch.testing.assert_close(result, expected.to(dtype), atol=bound, rtol=0)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_the_samples_of_the_norms_with_their_gradients(name, op_db, place):
    (operator,) = (info for info in op_db if info.name == f"nn.functional.{name}")
    samples = list(operator.sample_inputs(place, torch.bfloat16, requires_grad=True))
    samples += [sample.noncontiguous() for sample in samples]
    assert samples

    def results(function, sample, dtype, dy):
        def leaf(one):
            return one.detach().to(dtype).requires_grad_() if isinstance(one, torch.Tensor) else one

        args = [*map(leaf, (sample.input, *sample.args))]
        y = function(*args, **{"eps": 1e-5, **sample.kwargs})
        return y, *torch.autograd.grad(
            y, [one for one in args if isinstance(one, torch.Tensor)], dy.to(dtype)
        )

    for sample in samples if "WAVESMITH_TEST_LONG" in os.environ else samples[::5]:
        dy = torch.randn_like(sample.input)
        ours = results(getattr(wavesmith.torch, name), sample, torch.bfloat16, dy)
        exact = results(getattr(torch.nn.functional, name), sample, torch.float64, dy)
        for found, expected in zip(ours, exact, strict=True):
            assert found.dtype == torch.bfloat16
            # Each is rounded once, after f32 has summed terms of up to about 100.
            torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=2**-8)
