"""How `wavesmith.ops` takes part in PyTorch's autograd."""

import pytest
import torch

import wavesmith as ws
from wavesmith import ops

# Inductor would spend a minute in the C++ compiler for the CPU.
BACKENDS = {"cpu": "aot_eager", "cuda": "inductor"}


def leaf(*shape, dtype=torch.float32):
    """Small integers, whose products are exact."""
    return torch.randint(-3, 4, shape).to(dtype).requires_grad_()


def compiled(function, place="cpu"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=BACKENDS[place])


@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((2, 3, 8), (8, 4), (4,)),
        ((8,), (2, 8, 4), (2, 1)),
        ((3, 8), (8,), ()),
        ((2, 1, 3, 8), (3, 8, 4), (3, 4)),
    ],
)
def test_gemm_has_the_gradients_of_matmul(a, b, bias, place):
    a, b, bias = inputs = leaf(*a), leaf(*b), leaf(*bias)
    ours, theirs = ops.gemm(a, b, bias, alpha=2.0), 2 * (a @ b) + bias
    dc = leaf(*theirs.shape)
    gradients = [torch.autograd.grad(one, inputs, dc, create_graph=True) for one in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    second = [torch.autograd.grad(one[0].sum(), (b, dc)) for one in gradients]
    torch.testing.assert_close(*second, atol=0, rtol=0)


def test_a_gradient_can_be_compiled(place):
    a, b = leaf(3, 8), leaf(8, 4)
    ours = compiled(lambda a, b: ops.gemm(a, b), place)(a, b)
    gradients = [torch.autograd.grad(one.sum(), (a, b)) for one in (ours, a @ b)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("keywords", "name"), [({"epilogue": "gelu"}, "epilogue"), ({"dtype": "bf16"}, "dtype")]
)
def test_an_option_without_a_gradient_is_named(keywords, name):
    result = ops.gemm(leaf(3, 8), leaf(8, 4), **keywords)
    with pytest.raises(ws.Error, match=f'wavesmith.ops.gemm has no gradient with "{name}"'):
        result.sum().backward()


def test_a_written_output_would_lose_the_gradient():
    with pytest.raises(ws.Error, match="a requires a gradient"):
        ops.gemm(leaf(3, 8), torch.ones(8, 4), out=torch.empty(3, 4))


@pytest.fixture
def softmax(monkeypatch):
    """The operator, whose own gradient comes back after the test."""
    ops.gemm(leaf(1, 8), leaf(8, 1))  # The built-in gradients are defined at the first need.
    monkeypatch.setattr(ops.softmax, "gradient", None)
    return ops.softmax


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_gradient_of_ones_own_covers_only_what_it_lists(softmax, wrap):
    def backward(call):
        return {"x": call.gradient("y") * call.saved["sum"]}

    softmax.define_gradient(
        backward, inputs=["x"], outputs=["y"], saves=["sum"], needs=["sum"], options=["residual"]
    )
    x, residual = leaf(2, 4), leaf(2, 4)
    wrap(lambda x, residual: softmax(x, residual))(x, residual.detach()).sum().backward()
    assert torch.equal(x.grad, x + residual)
    with pytest.raises(ws.Error, match='no gradient for "residual"'):
        wrap(lambda x, residual: softmax(x, residual))(x, residual).sum().backward()
    with pytest.raises(ws.Error, match='no gradient through its output "sum"'):
        wrap(lambda x, residual: softmax(x, residual, return_sum=True)[1])(
            x, residual.detach()
        ).sum().backward()


def test_a_second_gradient_is_an_error_even_if_only_a_saved_tensor_needs_it(softmax):
    softmax.define_gradient(lambda call: {"x": call.saved["y"] + 1}, inputs=["x"], outputs=["y"], saves=["y"])
    x = leaf(2, 4)
    (dx,) = torch.autograd.grad(softmax(x).sum(), x, create_graph=True)
    with pytest.raises(ws.Error, match="softmax has no second gradient"):
        torch.autograd.grad((dx * x).sum(), x)


def test_a_faulty_gradient_is_an_error(softmax):
    with pytest.raises(ws.Error, match='"softmax" has no input "y"'):
        softmax.define_gradient(lambda call: {}, inputs=["y"], outputs=["y"])
    softmax.define_gradient(lambda call: {}, inputs=["x"], outputs=["y"])
    with pytest.raises(ws.Error, match='has given nothing for "x"'):
        softmax(leaf(2, 4)).sum().backward()
