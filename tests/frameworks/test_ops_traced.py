"""`wavesmith.ops` under PyTorch's tracers, dispatch modes and tensor subclasses."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import wavesmith as ws
import wavesmith.torch
from wavesmith import ops

# Inductor would spend a minute in the C++ compiler for the CPU.
BACKENDS = {"cpu": "aot_eager", "cuda": "inductor"}

SQUARED = ws.Epilogue(lambda values: values.x * values.x + values.inputs[0])
STEEPER = ws.ScoreRule(lambda score, place: score * 2.0)


def normal(*shape):
    return torch.randn(shape).half()


def compiled(function, place="cpu", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=BACKENDS[place], **options)


def layer(x, residual, gain, qkv, gate_up, positions):
    normed, residual = ops.rms_norm(x, gain, residual=residual, return_sum=True, epsilon=1e-6)
    q, k, v = ops.gemm(normed, qkv).view(-1, 3, 2, 16).unbind(-3)
    q, k = (ops.rope(one, positions, base=500.0).transpose(0, 1) for one in (q, k))
    mixed, lse = ops.attention(q, k, v.transpose(0, 1), True, window=4, return_lse=True)
    mixed = mixed.transpose(0, 1).flatten(1)
    return ops.gemm(mixed[None], gate_up, epilogue="swiglu", out_dtype=torch.float32), residual, lse


def layer_inputs(tokens):
    weights = normal(32), normal(32, 96) / 6, normal(32, 48) / 6
    return normal(tokens, 32), normal(tokens, 32), *weights, torch.arange(tokens)


def test_compile_makes_one_graph_for_all_lengths(place):
    function = compiled(layer, place, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 11):
            inputs = layer_inputs(tokens)
            torch.testing.assert_close(function(*inputs), layer(*inputs), atol=0, rtol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, place):
    class Layer(torch.nn.Module):
        forward = staticmethod(layer)

    tokens = {0: torch.export.Dim("tokens", min=2, max=100)}
    shapes = [tokens, tokens, None, None, None, tokens]
    program = torch.export.export(Layer(), layer_inputs(5), dynamic_shapes=shapes, strict=strict)
    inputs = layer_inputs(7)
    torch.testing.assert_close(program.module()(*inputs), layer(*inputs), atol=0, rtol=0)


def test_masks_and_pages_export_for_all_lengths(place):
    class Attend(torch.nn.Module):
        def forward(self, q, pages, table, lengths, starts, mask):
            heads = ops.paged_attention(q, pages, pages[..., :16], table, lengths, starts).transpose(0, 1)
            return ops.attention(heads, heads, heads, mask=mask)

    def inputs(tokens):
        indices = (torch.tensor(one, dtype=torch.int32) for one in ([[1], [0]], [8, 7], [0, 1, tokens]))
        return normal(tokens, 2, 32), normal(2, 1, 8, 32), *indices, normal(tokens) > -1

    tokens = {0: torch.export.Dim("tokens", min=2, max=100)}
    program = torch.export.export(Attend(), inputs(5), dynamic_shapes=[tokens, *[None] * 4, tokens])
    given = inputs(7)
    torch.testing.assert_close(program.module()(*given), Attend()(*given), atol=0, rtol=0)


def test_meta_tensors_give_shapes_and_errors():
    inputs = layer_inputs(5)
    for ours, real in zip(layer(*(one.to("meta") for one in inputs)), layer(*inputs), strict=True):
        assert (ours.is_meta, ours.shape, ours.stride(), ours.dtype) == (
            True,
            real.shape,
            real.stride(),
            real.dtype,
        )
    with pytest.raises(ws.Error, match='axis "tokens" of "positions" must be 3, and it is 2'):
        ops.rope(torch.empty(3, 2, 8, device="meta"), torch.arange(2, device="meta"))


CALLS = {
    "a vector": lambda x: ops.gemm(x[0, 0], x.mT),
    "rounding": lambda x: ops.gemm(x.float(), x.mT.double(), dtype="bf16"),
    "rounded attention": lambda x: ops.attention(x.float(), x.float(), x.double(), dtype="bf16"),
    "widening": lambda x: ops.softmax(x, dtype=ws.f32),
    "a window": lambda x: ops.attention(x, x, x, window=(1, None), device="sim:gfx950"),
    "a mask": lambda x: ops.attention(x, x, x.repeat(1, 1, 2), mask=x[0, 0, :4] > 0, sinks=x[0, 0, :2]),
    "pages": lambda x: ops.paged_attention(
        x, x[:, None], x[:, None], *(torch.tensor(one, dtype=torch.int32) for one in ([[1, 0]], [7], [0, 2]))
    ),
    "groups": lambda x: ops.gemm(x[0], x.mT, group_sizes=torch.tensor([1, 2], dtype=torch.int32)),
    "a configuration": lambda x: ops.rope(x, torch.arange(2), configuration={"threads": 128}),
    "an epilogue": lambda x: ops.gemm(x, x.mT, epilogue=SQUARED, inputs=[x[0, 0, :4]]),
    "a rule": lambda x: ops.attention(x, x, x, rules=[STEEPER]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_traced_call_is_the_eager_one(call):
    x = normal(2, 4, 8)
    expected = call(x)
    torch.testing.assert_close(compiled(call)(x), expected, atol=0, rtol=0)
    torch.testing.assert_close(call(TwoTensor(x, x.clone())).b, expected, atol=0, rtol=0)
    with torch._subclasses.FakeTensorMode() as mode:
        fake = call(mode.from_tensor(x))
    assert (fake.shape, fake.dtype) == (expected.shape, expected.dtype)


def test_a_graph_follows_its_epilogue():
    x = torch.ones(8, 8).half()
    function = compiled(lambda epilogue: ops.gemm(x, x, epilogue=epilogue))
    for gain in (2.0, 3.0):
        assert (function(ws.Epilogue(lambda values, gain=gain: values.x * gain)) == 8 * gain).all()
    with pytest.raises(Exception, match=r"wavesmith\.Epilogue"):
        function(lambda values: values.x)


def test_compiled_calls_write_their_outputs(place):
    def step(x, residual, total):
        ops.rms_norm(x, residual=residual, out=x, sum=residual)
        return ops.gemm(x, x.T, out=total[:, :3], beta=2.0) + 1

    inputs = normal(3, 8), normal(3, 8), normal(3, 5)
    copies = [one.clone() for one in inputs]
    torch.testing.assert_close(compiled(step, place)(*inputs), step(*copies), atol=0, rtol=0)
    torch.testing.assert_close(list(inputs), copies, atol=0, rtol=0)


def test_a_traced_gradient_is_an_error_when_it_is_asked_for():
    result = compiled(lambda x: ops.route(x, 2)[0])(normal(2, 8).requires_grad_())
    with pytest.raises(ws.Error, match=r"wavesmith\.ops\.route has no gradient"):
        result.sum().backward()


def test_flop_counts_are_pytorchs():
    x, weight = normal(2, 3, 5, 8), normal(7, 8)

    def flops(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    expected = flops(lambda: functional.linear(x, weight))
    assert (
        flops(lambda: wavesmith.torch.linear(x, weight)) == flops(lambda: ops.gemm(x, weight.T)) == expected
    )
    expected = flops(lambda: x @ x.mT @ x)
    assert (
        flops(lambda: wavesmith.torch.attention(x, x, x)) == flops(lambda: ops.attention(x, x, x)) == expected
    )


@pytest.mark.parametrize(
    "program",
    [
        "assert torch.compile(lambda x: ws.ops.gemm(x, x), fullgraph=True, backend='eager')(x)[0, 0] == 8",
        "with FlopCounterMode(display=False) as counter: ws.ops.gemm(x, x)\n"
        "assert counter.get_total_flops() == 1024",
    ],
    ids=["compile", "counter"],
)
def test_the_first_call_may_be_a_traced_one(program):
    start = "import wavesmith as ws, torch\nfrom torch.utils.flop_counter import *\nx = torch.ones(8, 8)\n"
    subprocess.run([sys.executable, "-c", start + program], check=True)


def test_a_cuda_graph_replays_the_operators(cuda):
    with torch.device(cuda):
        inputs, others = layer_inputs(5), layer_inputs(5)
    layer(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layer(*inputs)
    torch._foreach_copy_(inputs, others)
    graph.replay()
    torch.testing.assert_close(results, layer(*others), atol=0, rtol=0)
