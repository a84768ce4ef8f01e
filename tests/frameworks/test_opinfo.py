"""PyTorch's own samples of the functions that have twins here."""

import os

import pytest
import torch
from convolutions import assert_as_accurate
from torch.nn import functional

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


def with_gradients(function, tensors, upstream):
    inputs = [one.detach().to(upstream.dtype).requires_grad_() for one in tensors]
    result = function(*inputs)
    return [result.detach(), *torch.autograd.grad(result, inputs, upstream)]


def magnitudes(q, k, v, d_o, weights, factors):
    """The result and the gradients of q, k, v and the bias, with each term replaced by its magnitude."""
    q, k, v, d_o = (one.detach().double().abs() for one in (q, k, v, d_o))
    d_weights = d_o @ v.mT * factors
    d_scores = weights * (d_weights + (weights * d_weights).sum(-1, keepdim=True))
    scale, kept = q.shape[-1] ** -0.5, weights * factors
    return [kept @ v, scale * d_scores @ k, scale * d_scores.mT @ q, kept.mT @ d_o, d_scores]


def check_attention(sample):
    """Dropout's mask is read from a call with the same seed, equal scores and an identity V."""
    keywords = dict(sample.kwargs)
    tensors = [sample.input, *sample.args, *([keywords.pop("attn_mask")] if "attn_mask" in keywords else [])]
    q, k, v = tensors[:3]
    identity = torch.eye(k.shape[-2], dtype=q.dtype).expand(*k.shape[:-1], -1)

    def ours(*inputs):
        torch.manual_seed(1)
        return wavesmith.torch.scaled_dot_product_attention(*inputs, **keywords)

    def weights(q, k, v, *mask):
        is_causal = keywords["is_causal"]
        return functional.scaled_dot_product_attention(q, k, identity.double(), *mask, is_causal=is_causal)

    p = keywords["dropout_p"]
    factors = (ours(0 * q, k, identity) != 0).double() / (1 - p) if p else 1.0
    exact_weights = weights(*(one.detach().double() for one in tensors))
    d_o = torch.randn(*exact_weights.shape[:-1], v.shape[-1]).to(q.dtype)
    found = with_gradients(ours, tensors, d_o)
    expected = with_gradients(lambda *wide: (weights(*wide) * factors) @ wide[2], tensors, d_o.double())
    limits = torch.finfo(q.dtype)
    for one, right, size in zip(
        found, expected, magnitudes(q, k, v, d_o, exact_weights, factors), strict=False
    ):
        # A term is rounded up to four times, by half of eps each: as a weight, in O, in dS and in the result.
        # Weights below f32's normal range are flushed to zero, before they meet factors of up to 9.
        bound = 2 * limits.eps * size.sum_to_size(right.shape) + max(limits.tiny, 2.0**-110)
        assert (one.dtype, one.shape) == (q.dtype, right.shape)
        assert ((one - right).abs() <= bound).all(), sample.summary()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
def test_the_samples_of_attention_and_their_gradients(dtype, op_db, place):
    (operator,) = (info for info in op_db if info.name == "nn.functional.scaled_dot_product_attention")
    samples = list(operator.sample_inputs(place, dtype))
    if os.environ.get("WAVESMITH_TEST_LONG") or place != "cpu":
        samples += [sample.noncontiguous() for sample in samples]
    else:
        samples = [samples[2], samples[20], samples[-1].noncontiguous()]
    assert any("attn_mask" in one.kwargs for one in samples)
    assert any(one.kwargs["dropout_p"] for one in samples)
    for sample in samples:
        check_attention(sample)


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
        # The default of `rms_norm` follows the type, and f64 must take that of bf16.
        usual = (
            {"eps": torch.finfo(torch.float32).eps} if (name, dtype) == ("rms_norm", torch.float64) else {}
        )
        y = function(*args, **usual | sample.kwargs)
        return y, *torch.autograd.grad(
            y, [one for one in args if isinstance(one, torch.Tensor)], dy.to(dtype)
        )

    for sample in samples if "WAVESMITH_TEST_LONG" in os.environ else samples[1::3]:
        dy = torch.randn_like(sample.input)
        ours = results(getattr(wavesmith.torch, name), sample, torch.bfloat16, dy)
        exact = results(getattr(torch.nn.functional, name), sample, torch.float64, dy)
        for found, expected in zip(ours, exact, strict=True):
            assert found.dtype == torch.bfloat16
            # Each is rounded once, after f32 has summed terms of up to about 100.
            torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=2**-8)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_samples_of_conv2d_with_their_gradients(op_db, place):
    (operator,) = (info for info in op_db if info.name == "nn.functional.conv2d")
    samples = list(operator.sample_inputs(place, torch.bfloat16))
    samples += [sample.noncontiguous() for sample in samples]
    for sample in samples if "WAVESMITH_TEST_LONG" in os.environ else samples[::13]:
        tensors = [sample.input, *sample.args]
        assert_as_accurate(wavesmith.torch.conv2d, torch.nn.functional.conv2d, tensors, sample.kwargs)
