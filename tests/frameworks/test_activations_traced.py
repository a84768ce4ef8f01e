"""The operators between a model's GEMMs, on PyTorch's tensors and under `torch.compile`."""

import torch

from wavesmith import ops


def layers(table, ids):
    x = ops.embedding(table, ids)
    return (
        *ops.route(ops.gated_activation(x), 2),
        *ops.quantize(x, scaling="row_block", gated=True),
        *ops.quantize(x, scaling="tensor", norm_weight=table[0], out_dtype="i8"),
        *ops.quantize_mx(x, scaling="mx_fp8"),
        *ops.quantize_mx(x),
    )


def test_a_traced_graph_has_the_eager_shapes_types_and_bits(place):
    table = torch.randn(9, 64, dtype=torch.bfloat16)
    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in 3, 5:
        ids = torch.arange(tokens)
        for traced, eager in zip(compiled(table, ids), layers(table, ids), strict=True):
            assert (traced.shape, traced.dtype) == (eager.shape, eager.dtype)
            assert torch.equal(traced.view(torch.uint8), eager.view(torch.uint8))
