"""DTensor's sharding rules, on two processes with gloo. Run as a program, this file is one of them."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional

import wavesmith.torch
from wavesmith import ops

WIDTH, HEAD_DIM = 32, 8


class Linear(nn.Linear):
    def forward(self, x):
        return wavesmith.torch.linear(x, self.weight, self.bias)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (
            Linear(WIDTH, size) for size in (WIDTH, WIDTH // 2, WIDTH // 2, WIDTH)
        )
        self.up, self.down = Linear(WIDTH, 48), Linear(48, WIDTH)

    def mlp(self, x):
        return self.down(functional.gelu(self.up(x)))

    def forward(self, x):
        normed = wavesmith.torch.rms_norm(x, [WIDTH])
        q, k, v = (
            part(normed).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for part in (self.q, self.k, self.v)
        )
        mixed = wavesmith.torch.attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(wavesmith.torch.layer_norm(x, [WIDTH]))


def check_block(mesh):
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    whole, x = Block().half(), torch.randn(2, 5, WIDTH).half()
    plan = {name: ColwiseParallel(use_local_output=False) for name in ("q", "k", "v", "up")}
    split = parallelize_module(
        copy.deepcopy(whole), mesh, plan | {"o": RowwiseParallel(), "down": RowwiseParallel()}
    )
    with torch.no_grad(), CommDebugMode() as communication:
        result = split(x)
    torch.testing.assert_close(result, whole(x), atol=5e-3, rtol=0)
    assert {str(name): count for name, count in communication.get_comm_counts().items()} == {
        "c10d_functional.all_reduce": 2
    }

    for model in (whole, split):
        model.mlp(x).sum().backward()
    for name in ("up.weight", "up.bias", "down.weight", "down.bias"):
        expected = whole.get_parameter(name).grad
        torch.testing.assert_close(
            split.get_parameter(name).grad.full_tensor(), expected, atol=1e-2, rtol=1e-2
        )


def check_every_placement(mesh):
    """However its arguments are split, a call gives the result of the whole tensors."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    def whole(*shape):
        return torch.randint(-2, 3, shape).half()

    gqa = [whole(2, 6, 3, 8), whole(2, 3, 5, 8), whole(2, 3, 5, 8)]
    masked = [whole(2, 4, 3, 8), whole(2, 2, 5, 8), whole(2, 2, 5, 8), whole(2, 1, 3, 5) >= 0]
    cases = [
        (ops.gemm, [whole(3, 5, 8), whole(8, 7), whole(7)]),
        (ops.gemm, [whole(2, 1, 4, 8), whole(3, 8, 6), whole(4, 1)]),
        (ops.gemm, [whole(2, 4, 8), whole(8)]),
        (lambda a, b: ops.gemm(a, b, epilogue="swiglu"), [whole(4, 8), whole(8, 8)]),
        (lambda *qkv: ops.attention(*qkv, causal=True, return_lse=True), gqa),
        (lambda *qkv: ops.attention(*qkv, alibi=True), [whole(1, 4, 3, 8) for _ in range(3)]),
        (lambda q, k, v, mask, sinks: ops.attention(q, k, v, mask=mask, sinks=sinks), [*masked, whole(4)]),
        (lambda *tensors: wavesmith.torch.attention(*tensors, enable_gqa=True), masked),
        (ops.attention, [whole(1, 4, 3, 8), whole(1, 1, 3, 8), whole(1, 1, 3, 8)]),
        (
            lambda x, y, w: ops.rms_norm(x, w, residual=y, return_sum=True),
            [whole(2, 3, 8), whole(2, 3, 8), whole(8)],
        ),
        (ops.rope, [whole(3, 2, 8), torch.arange(3)]),
        (lambda *qkv: wavesmith.torch.attention(*qkv, enable_gqa=True), gqa),
        (lambda x: (wavesmith.torch.rms_norm(x, [8]), wavesmith.torch.rms_norm(x, [4, 8])), [whole(2, 4, 8)]),
        (wavesmith.torch.linear, [whole(2, 3, 8), whole(5, 8), whole(3, 1)]),
    ]
    for function, tensors in cases:
        expected = function(*tensors)
        for dimension in range(1, 5):
            for others in (Replicate(), Shard(-dimension)):
                placements = [Shard(-dimension), *[others] * (len(tensors) - 1)]
                split = [
                    distribute_tensor(
                        one, mesh, [placement if one.ndim >= dimension else Replicate()], src_data_rank=None
                    )
                    for one, placement in zip(tensors, placements, strict=True)
                ]
                result = torch.utils._pytree.tree_map(lambda one: one.full_tensor(), function(*split))
                torch.testing.assert_close(result, expected, atol=2e-3, rtol=0)

    a, b = distribute_tensor(whole(4, 8), mesh, [Shard(1)]), distribute_tensor(whole(8, 4), mesh, [Shard(0)])
    assert ops.gemm(a, b).placements[0].is_partial()
    q = distribute_tensor(whole(1, 4, 3, 8), mesh, [Shard(1)])
    assert ops.attention(q, q, q).placements == (Shard(1),)

    by_token = distribute_tensor(whole(2, 4, 2, 8), mesh, [Shard(1)]).transpose(1, 2)
    result = wavesmith.torch.attention(by_token, by_token, by_token).transpose(1, 2).reshape(2, 4, 16)
    assert result.full_tensor().shape == (2, 4, 16)
    # Each shard of this bias has one element, which would be broadcast.
    weight, bias = (distribute_tensor(whole(*shape), mesh, [Shard(0)]) for shape in [(4, 8), (2,)])
    for call in [lambda: wavesmith.torch.linear(a, weight, bias), lambda: ops.gemm(a, weight.T, bias)]:
        with pytest.raises(RuntimeError, match='"bias" must have 4 elements'):
            call()
    odd = distribute_tensor(torch.full((4,), 2**24 + 1), mesh, [Replicate()])
    assert (ops.gemm(a.long() * 0, b.long(), odd).full_tensor() == 2**24 + 1).all()


def check_attentions_gradients(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    def gradients(function, tensors):
        torch.manual_seed(1)
        inputs = [one.detach().requires_grad_() for one in tensors]
        return torch.autograd.grad(function(*inputs).square().sum(), inputs)

    def twin(dropout):
        return lambda *tensors: wavesmith.torch.attention(*tensors, dropout_p=dropout, enable_gqa=True)

    # The one KV head, and the bias, are shared by the shards.
    tensors = [
        torch.randn(shape).half() for shape in [(2, 2, 3, 8), (2, 1, 5, 8), (2, 1, 5, 8), (1, 1, 3, 5)]
    ]
    for function in [twin(0.0), twin(0.5), lambda q, k, v, bias: ops.attention(q, k, v, mask=bias)]:
        expected = gradients(function, tensors)
        for dimension in (0, 1):
            split = [
                distribute_tensor(one, mesh, [Shard(dimension)] if one.shape[dimension] > 1 else None)
                for one in tensors
            ]
            found = [one.full_tensor() for one in gradients(function, split)]
            torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)


def check_gradients_of_split_rows(mesh):
    """As in sequence parallelism, where each device has a partial sum of the weight's gradient."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    x, dy, weight, bias = torch.randn(2, 4, 8), torch.randn(2, 4, 8), torch.randn(8), torch.randn(8)
    for norm in (ops.layer_norm, lambda x, *vectors: wavesmith.torch.layer_norm(x, [8], *vectors)):
        whole = [one.clone().requires_grad_() for one in (x, weight, bias)]
        split = [distribute_tensor(one, mesh, [Shard(1) if one.ndim > 1 else Replicate()]) for one in whole]
        found = torch.autograd.grad(norm(*split), split, distribute_tensor(dy, mesh, [Shard(1)]))
        assert [one.placements[0].is_partial() for one in found] == [False, True, True]
        expected = torch.autograd.grad(norm(*whole), whole, dy)
        torch.testing.assert_close([one.full_tensor() for one in found], list(expected))


def test_two_processes_match_one(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store"]) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    torch.manual_seed(0)
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    check_block(mesh)
    check_every_placement(mesh)
    check_attentions_gradients(mesh)
    check_gradients_of_split_rows(mesh)
    distributed.destroy_process_group()
