"""Attention, paged decode and the norms err at most twice as much as PyTorch's CPU kernels in the same type.

Both are measured against f64 on the same rounded inputs. With `-s`, it prints the ratios that it saw.
"""

import itertools
import os
import random
from collections import defaultdict

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from wavesmith import ops

IS_LONG_RUN = "WAVESMITH_TEST_LONG" in os.environ
DEVICES = ["sim:gfx942", "sim:gfx950", "sim:sm_90a", "emu:gfx942", "emu:gfx950"]
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
HEAD_SIZES = [64, 128, 256, 40]  # The kernels mask the last.


def cases(*choices):
    """Every combination on every device; in a quick run, each on one device, dealt out in turn."""
    combinations = list(itertools.product(*choices))
    if IS_LONG_RUN:
        return [(device, *combination) for device in DEVICES for combination in combinations]
    return [(device, *combination) for device, combination in zip(itertools.cycle(DEVICES), combinations)]


@pytest.fixture
def dice(request):
    """Seeded by the case's name, as is PyTorch's generator."""
    generator = random.Random(request.node.name)
    torch.manual_seed(generator.getrandbits(32))
    torch.set_num_threads(1)
    return generator


@pytest.fixture(scope="module")
def compare():
    seen = defaultdict(list)

    def check(kernel, ours, theirs, exact):
        assert ours.dtype == theirs.dtype
        errors = [(found.double() - exact).abs() for found in (ours, theirs)]
        largest = float(errors[0].max() / errors[1].max())
        typical = float(errors[0].norm() / errors[1].norm())
        seen[kernel].append((largest, typical))
        assert largest <= 2
        assert typical <= 2

    yield check
    for kernel, ratios in seen.items():
        largest, typical = (f"{min(column):.2f} to {max(column):.2f}" for column in zip(*ratios, strict=True))
        print(f"\n{kernel}, {len(ratios)} cases: largest error {largest}, root mean square {typical}")


def normal(dtype, *shape, deviation=1.0, mean=0.0):
    return (torch.randn(shape) * deviation + mean).to(TYPES[dtype])


def peer_and_exact(q, k, v, causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = functional.scaled_dot_product_attention(q, k, v, attn_mask=seen if causal else None)
    scores = q.double() @ k.double().mT / q.shape[3] ** 0.5
    return theirs, scores.masked_fill(~seen, -torch.inf).softmax(dim=-1) @ v.double()


@pytest.mark.parametrize(("device", "dtype", "head_size", "causal"), cases(TYPES, HEAD_SIZES, [False, True]))
def test_attention(compare, dice, device, dtype, head_size, causal):
    heads, key_heads = dice.choice([(1, 1), (2, 1), (4, 2), (3, 1)] if IS_LONG_RUN else [(1, 1), (2, 1)])
    queries = dice.randint(20, 150 if IS_LONG_RUN else 60)
    keys = queries + dice.randint(1, 500 if IS_LONG_RUN else 200)
    if not causal and dice.random() < 0.25:
        queries, keys = keys, queries
    # Wider queries make a few keys take most of the weight.
    q = normal(dtype, 1, heads, queries, head_size, deviation=dice.choice([0.5, 1, 3]))
    k, v = (normal(dtype, 1, key_heads, keys, head_size) for _ in range(2))
    ours = ops.attention(q, k, v, causal=causal, device=device)
    compare("attention", ours, *peer_and_exact(q, k, v, causal))


@pytest.mark.parametrize(("device", "dtype", "head_size"), cases(TYPES, HEAD_SIZES))
def test_paged_decode(compare, dice, device, dtype, head_size):
    key_heads, group = dice.choice([(1, 8), (2, 4), (1, 5)])
    page_size = dice.choice([16, 24, 64])
    lengths = [dice.randint(2, 100), dice.randint(100, 2000 if IS_LONG_RUN else 400)]
    pages_each = -(-max(lengths) // page_size)
    table = torch.randperm(2 * pages_each).view(2, pages_each).int()
    q = normal(dtype, 2, key_heads * group, head_size, deviation=dice.choice([0.5, 1, 3]))
    k, v = (normal(dtype, table.numel(), key_heads, page_size, head_size) for _ in range(2))
    ours = ops.paged_attention(q, k, v, table, torch.tensor(lengths).int(), device=device)
    for sequence, length in enumerate(lengths):
        keys, values = (x[table[sequence]].transpose(0, 1).flatten(1, 2)[None, :, :length] for x in (k, v))
        references = peer_and_exact(q[None, sequence, :, None], keys, values)
        compare("paged decode", ours[None, sequence, :, None], *references)


NORMS = {
    "rms_norm": lambda x, weight, _: functional.rms_norm(x, x.shape[1:], weight, eps=1e-5),
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, x.shape[1:], weight, bias),
    "softmax": lambda x, *_: x.softmax(dim=1),
}


@pytest.mark.parametrize(("device", "kind", "dtype", "columns"), cases(NORMS, TYPES, [77, 4096, 9001]))
def test_norm(compare, dice, device, kind, dtype, columns):
    x = normal(dtype, 5, columns, deviation=dice.choice([0.1, 1, 4]), mean=dice.choice([0, 3]))
    weight = None if kind == "softmax" else normal(dtype, columns)
    bias = normal(dtype, columns) if kind == "layer_norm" else None
    affine = {name: tensor for name, tensor in [("weight", weight), ("bias", bias)] if tensor is not None}
    ours = getattr(ops, kind)(x, **affine, device=device)
    widened = (None if tensor is None else tensor.double() for tensor in (x, weight, bias))
    compare(kind, ours, NORMS[kind](x, weight, bias), NORMS[kind](*widened))
