"""Packed weights with PyTorch's tensors: eagerly, traced, and in CUDA graphs."""

import pytest
import torch
from generation import BACKENDS

import wavesmith as ws
from wavesmith import ops


def pack(weight, **options):
    device = None if weight.is_cuda else "sim:sm_90a"
    return ops.pack_weights(
        "compressed-tensors", ops.quantize_weights(weight, device=device, **options), device
    )


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(64, 64), (2, 64, 64), (2, 64, 32)]
        self.linear, self.gate_up, self.down = (pack(torch.randn(shape).bfloat16() / 8) for shape in shapes)
        self.bias = torch.randn(64).bfloat16()

    def forward(self, x, ids, weights):
        return ops.moe(ops.quantized_linear(x, self.linear, self.bias), self.gate_up, self.down, ids, weights)


def inputs(tokens):
    return torch.randn(tokens, 64).bfloat16(), torch.randint(2, (tokens, 1)), torch.rand(tokens, 1)


def test_compiled_and_exported_calls_give_the_eager_bits(place):
    torch.compiler.reset()
    block, first, second = Block(), inputs(3), inputs(4)
    with torch.device("cpu"):
        compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=BACKENDS[place])
        assert torch.equal(compiled(*first), block(*first))
        assert torch.equal(compiled(*second), block(*second))
        assert torch.equal(torch.export.export(block, first).module()(*first), block(*first))


def test_repeated_calls_follow_their_arguments(place):
    layers = [pack(torch.randn(64, 64).bfloat16(), zero_points=has_them) for has_them in (False, False, True)]
    for packed in layers * 2:
        x, bias = torch.randn(2, 2, 64).bfloat16(), torch.randn(64).bfloat16()
        # A call with keywords does not take the shortcut.
        assert torch.equal(ops.quantized_linear(x, packed, bias), ops.quantized_linear(x, packed, bias=bias))
    with pytest.raises(ws.Error, match='"x" must be 64, and it is 32'):
        ops.quantized_linear(x[..., :32], packed, bias)
    assert ops.quantized_linear(x.requires_grad_(), packed, bias).requires_grad


def test_quantising_and_packing_can_be_compiled(place):
    def product(x, weight):
        return ops.quantized_linear(x, pack(weight, zero_points=True))

    x, weight = torch.randn(3, 64).bfloat16(), torch.randn(64, 64).bfloat16()
    with torch.device("cpu"):
        compiled = torch.compile(product, fullgraph=True, backend=BACKENDS[place])
        assert torch.equal(compiled(x, weight), product(x, weight))


def test_a_graph_replays_packing_and_products(cuda):
    with torch.device(cuda):
        block, arguments, weight = Block(), inputs(5), torch.randn(4096, 64).bfloat16()

    def run():
        return ops.quantized_linear(block(*arguments), pack(weight, zero_points=True))

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    arguments[0].normal_(), weight.normal_()
    graph.replay()
    assert torch.equal(result, run())


def test_weights_move_only_to_their_own_chip(cuda):
    weight, x = torch.randn(16, 64).bfloat16(), torch.randn(3, 64).bfloat16()
    packed = pack(weight.to(cuda))
    assert torch.equal(packed.to("cpu").to(cuda).words, packed.words)
    torch.testing.assert_close(
        ops.quantized_linear(x, packed.to("cpu")), ops.quantized_linear(x.to(cuda), packed).cpu()
    )
    other = "sim:gfx942" if packed.chip != "gfx942" else "sim:sm_90a"
    with pytest.raises(ws.Error, match="were packed for"):
        ops.pack_weights("compressed-tensors", ops.quantize_weights(weight), other).to(cuda)
