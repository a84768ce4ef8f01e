"""`ops.sample` with PyTorch's tensors, under its compiler and in its CUDA graphs."""

import torch

from wavesmith import ops


def test_it_is_traced_with_numbers_and_tensors_as_settings(place):
    def draw(logits, temperature, positions):
        return ops.sample(logits, temperature=temperature, top_k=20, seed=3, positions=positions)

    arguments = torch.randn(3, 300, dtype=torch.bfloat16), torch.tensor([1, 0, 0.5]), torch.arange(3)
    tokens = torch.compile(draw, fullgraph=True, backend="aot_eager")(*arguments)
    assert tokens.dtype == torch.int32
    assert torch.equal(tokens, draw(*arguments))
    assert tokens[1] == arguments[0][1].argmax()


def test_a_graphs_replays_follow_the_positions(cuda):
    logits, position = torch.randn(1, 128256, device=cuda), torch.zeros((), dtype=torch.int32, device=cuda)
    tokens = ops.sample(logits, top_p=0.9, positions=position)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.sample(logits, top_p=0.9, positions=position, out=tokens)
    for step in range(4):
        position.fill_(step)
        graph.replay()
        assert torch.equal(tokens, ops.sample(logits, top_p=0.9, positions=step))
