"""Autograd through the norms, softmax, RoPE, the gated activations and quantised layers."""

import pytest
import torch
from torch.nn import functional

import wavesmith as ws
import wavesmith.torch
from wavesmith import ops

# Inductor would spend a minute in the C++ compiler for the CPU.
BACKENDS = {"cpu": "aot_eager", "cuda": "inductor"}


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def assert_same_gradients(ours, theirs, inputs, tolerance=2e-5):
    """Ours on the inputs, and theirs in f64. Each output gets a random gradient."""
    wide = [one.detach().double().requires_grad_() for one in inputs]
    results = [one if isinstance(one, tuple) else (one,) for one in (ours(*inputs), theirs(*wide))]
    given = [torch.randn_like(one) for one in results[0]]
    found = torch.autograd.grad(results[0], inputs, given)
    exact = torch.autograd.grad(results[1], wide, [one.double() for one in given])
    for one, other in zip(found, exact, strict=True):
        torch.testing.assert_close(one.double(), other, atol=tolerance * float(other.abs().max()), rtol=0)


def rotated(x, positions, pairs, factor=1.0):
    angles = positions[:, None, None] * 500 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.exp(1j * angles) * factor
    return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)


def gpt_oss(gate, up):
    gate = gate.clamp(max=1)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-1, 1) + 1)


ROWS, VECTOR = (2, 3, 24), (24,)
CASES = {
    "rms_norm": (
        lambda x, w, b, r: ops.rms_norm(x, w, b, r, epsilon=0.1, return_sum=True),
        lambda x, w, b, r: (functional.rms_norm(x + r, VECTOR, w, 0.1) + b, x + r),
        [ROWS, VECTOR, VECTOR, ROWS],
    ),
    "layer_norm": (ops.layer_norm, lambda x, w, b: functional.layer_norm(x, VECTOR, w, b), [VECTOR] * 3),
    "the sum alone": (
        lambda x, r: ops.layer_norm(x, residual=r, return_sum=True)[1],
        torch.add,
        [ROWS, ROWS],
    ),
    "softmax": (
        lambda x, r: ops.softmax(x, r, return_sum=True),
        lambda x, r: ((x + r).softmax(-1), x + r),
        [ROWS, ROWS],
    ),
    "rope": (
        lambda x: ops.rope(x, torch.arange(2) + 900, base=500.0, rotary_dim=16, attention_factor=1.5),
        lambda x: rotated(x, torch.arange(2) + 900, 8, 1.5),
        [ROWS],
    ),
    "silu": (ops.gated_activation, lambda x: functional.silu(x[..., :12]) * x[..., 12:], [ROWS]),
    "gelu": (
        lambda x, up: ops.gated_activation(x, up, activation="gelu"),
        lambda x, up: functional.gelu(x) * up,
        [ROWS, ROWS],
    ),
    "gelu_tanh of the gate alone": (
        lambda x: ops.gated_activation(x, torch.full(ROWS, 2.0), activation="gelu_tanh"),
        lambda x: functional.gelu(x, approximate="tanh") * 2,
        [ROWS],
    ),
    "gpt_oss": (
        lambda x: ops.gated_activation(x, activation="gpt_oss", limit=1.0, interleaved=True),
        lambda x: gpt_oss(x[..., ::2], x[..., 1::2]),
        [ROWS],
    ),
    "twin of rms_norm": (
        lambda x, w: wavesmith.torch.rms_norm(x.mT, (24, 3), w.T, 0.1),
        lambda x, w: functional.rms_norm(x.mT, (24, 3), w.T, 0.1),
        [ROWS, (3, 24)],
    ),
    "twin of layer_norm": (
        lambda x, b: wavesmith.torch.layer_norm(x, VECTOR, None, b),
        lambda x, b: functional.layer_norm(x, VECTOR, None, b),
        [ROWS, VECTOR],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_pytorchs(name, place):
    ours, theirs, shapes = CASES[name]
    assert_same_gradients(ours, theirs, leaves(*shapes))


@pytest.mark.parametrize("name", ["rms_norm", "softmax", "rope", "gated_activation"])
def test_naming_the_dtype_of_the_result_keeps_the_gradient(name):
    (x,), others = leaves(ROWS), [torch.arange(2)] * (name == "rope")
    results = [getattr(ops, name)(x, *others, out_dtype=dtype) for dtype in (None, "f32")]
    assert torch.equal(*(torch.autograd.grad(one.square().sum(), x)[0] for one in results))


def test_an_argument_that_is_not_a_tensor_is_named():
    with pytest.raises(TypeError, match="positions must be a tensor"):
        ops.rope(*leaves(ROWS), [0, 1])
    with pytest.raises(ws.Error, match="all its arrays are PyTorch's"):
        ops.rope(*leaves(ROWS), torch.arange(2).numpy())


def packed_layer(n, k, weight_format="int4"):
    """Packed weights, and their values."""
    tensors = ops.quantize_weights(torch.randn(n, k).bfloat16() / k**0.5, weight_format, group_size=32)
    packed = ops.pack_weights("mxfp4" if weight_format == "mxfp4" else "compressed-tensors", tensors)
    return packed, ops.quantized_linear(torch.eye(k).bfloat16(), packed, out_dtype="f32").T.double()


@pytest.mark.parametrize("keywords", [{}, {"out_dtype": "f32"}])
def test_a_quantised_layer(keywords, place):
    packed, weight = packed_layer(24, 64)
    assert_same_gradients(
        lambda x, bias, r: ops.quantized_linear(x, packed, bias, epilogue="residual", inputs=[r], **keywords),
        lambda x, bias, r: x @ weight.T + bias + r,
        leaves((2, 3, 64), VECTOR, ROWS, dtype=torch.bfloat16),
        tolerance=2**-7,
    )
    with pytest.raises(ws.Error, match='no gradient with the epilogue "gelu"'):
        ops.quantized_linear(*leaves((2, 64), dtype=torch.bfloat16), packed, epilogue="gelu").sum().backward()


def test_a_block_trains_alike_when_it_is_compiled(place):
    packed = packed_layer(64, 32, "mxfp4")[0]

    def block(x, weight, bias):
        normed, total = ops.rms_norm(x, weight, residual=x, return_sum=True)
        hidden = ops.gated_activation(ops.quantized_linear(normed, packed))
        turned = ops.rope(hidden.view(-1, 2, 16), torch.arange(len(x))).flatten(1)
        return ops.softmax(wavesmith.torch.layer_norm(turned, [32], weight, bias)), total

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=BACKENDS[place])
    inputs, given = leaves((5, 32), (32,), (32,), dtype=torch.bfloat16), [torch.randn(5, 32).bfloat16()] * 2
    gradients = [torch.autograd.grad(one(*inputs), inputs, given) for one in (compiled, block)]
    torch.testing.assert_close(
        *gradients, **({"atol": 0, "rtol": 0} if place == "cpu" else {"atol": 0.05, "rtol": 0.05})
    )


def test_a_wider_bias_gets_all_of_its_gradient(place):
    x, weight = (one.detach().bfloat16() for one in leaves((3, 8), (8,)))
    (bias,), dy = leaves((8,)), torch.tensor([[256.0], [1], [0.5]]).bfloat16().expand(3, 8)
    for given in (weight, None):
        assert torch.autograd.grad(ops.layer_norm(x, given, bias), bias, dy)[0].tolist() == [257.5] * 8


@pytest.mark.parametrize(
    "norm", [ops.rms_norm, lambda x: wavesmith.torch.rms_norm(x, [8])], ids=["ops", "twin"]
)
def test_a_second_gradient_is_an_error(norm):
    (x,) = leaves((2, 8))
    (dx,) = torch.autograd.grad(norm(x).sum(), x, create_graph=True)
    with pytest.raises(ws.Error, match="rms_norm has no second gradient"):
        (dx.square().sum() + x.sum()).backward()


def test_steps_of_qlora_follow_those_on_dense_weights(place):
    (gate_up, dense_gate_up), (down, dense_down) = packed_layer(64, 32), packed_layer(32, 32)
    x, target = torch.randn(2, 8, 32).bfloat16()
    start = [torch.randn(32, 4) / 6, torch.zeros(4, 32), torch.ones(32)]

    def ours(a, b, weight):
        normed = ops.rms_norm(x + ops.gemm(ops.gemm(x, a.bfloat16()), b.bfloat16()), weight)
        return ops.quantized_linear(ops.gated_activation(ops.quantized_linear(normed, gate_up)), down)

    def theirs(a, b, weight):
        normed = functional.rms_norm(x + x.float() @ a @ b, [32], weight, 1e-5).double()
        gate, up = (normed @ dense_gate_up.T).chunk(2, -1)
        return (functional.silu(gate) * up) @ dense_down.T

    def losses(model):
        parameters, found = [one.clone().requires_grad_() for one in start], []
        for _ in range(4):
            loss = (model(*parameters).float() - target).square().mean()
            with torch.no_grad():
                for one, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                    one -= gradient
            found.append(loss.detach())
        return torch.stack(found)

    found, expected = losses(ours), losses(theirs)
    assert expected[-1] < 0.8 * expected[0]
    torch.testing.assert_close(found, expected, atol=0, rtol=0.01)
