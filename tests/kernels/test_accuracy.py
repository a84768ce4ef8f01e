"""Attention and the norms err at most twice as much as PyTorch's fused kernels in the same type.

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

from wavesmith import Device, ops

IS_LONG_RUN = "WAVESMITH_TEST_LONG" in os.environ
DEVICES = ["sim:gfx942", "sim:gfx950", "sim:sm_90a", "emu:gfx942", "emu:gfx950"]
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
HEAD_SIZES = [64, 128, 256, 40]  # The kernels mask the last.


def cases(*choices):
    """Every combination on the GPU and every simulator; in a quick run, the simulators take turns."""
    combinations = list(itertools.product(*choices))
    everywhere = [*DEVICES, "cuda"] if IS_LONG_RUN else ["cuda"]
    in_turn = [] if IS_LONG_RUN else zip(itertools.cycle(DEVICES), combinations)
    return [(name, *choice) for name, choice in [*in_turn, *itertools.product(everywhere, combinations)]]


@pytest.fixture
def device(name):
    """The argument of our operators. For the GPU it is None, and PyTorch makes its tensors there."""
    if name != "cuda":
        yield name
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    else:
        with torch.device("cuda"):
            yield None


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


def peer_and_exact(q, k, v, causal=False, mask=None, sinks=None):
    k, v = (x.to(q.dtype).repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    queries, keys = q.shape[2], k.shape[2]
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    bias = torch.zeros(*q.shape[:3], keys, dtype=q.dtype).masked_fill(~seen, -torch.inf)
    if mask is not None:
        bias = bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    if sinks is not None:  # A sink is one more key, which is all zeros and has a bias.
        k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        bias = torch.cat([bias, sinks[:, None, None].expand(*q.shape[:3], 1)], dim=3)
    # The CPU's kernel wants values as wide as the keys.
    wide_v = functional.pad(v, (0, q.shape[3] - v.shape[3]))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
        theirs = functional.scaled_dot_product_attention(q, k, wide_v, attn_mask=bias)[..., : v.shape[3]]
    scores = q.double() @ k.double().mT / q.shape[3] ** 0.5 + bias
    return theirs, scores.softmax(dim=-1) @ v.double()


def fp8_of(device):
    return (
        torch.float8_e4m3fnuz
        if Device.open(device or "auto").target.name == "gfx942"
        else torch.float8_e4m3fn
    )


@pytest.mark.parametrize(("name", "dtype", "head_size", "causal"), cases(TYPES, HEAD_SIZES, [False, True]))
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


@pytest.mark.parametrize(
    ("name", "dtype", "head_size", "causal"),
    cases(TYPES, HEAD_SIZES if IS_LONG_RUN else [64, 128], [False, True]),
)
def test_attention_backward(compare, dice, device, dtype, head_size, causal):
    heads, queries = dice.choice([1, 2]), dice.randint(30, 300 if IS_LONG_RUN else 60)
    keys = queries + dice.randint(1, 500 if IS_LONG_RUN else 100)
    q = normal(dtype, 1, heads, queries, head_size, deviation=dice.choice([0.5, 1, 3]))
    k, v = (normal(dtype, 1, 1, keys, head_size) for _ in range(2))
    d_o = torch.randn_like(q)
    keywords = {"causal": causal, "device": device}
    results = ops.attention(q, k, v, return_lse=True, **keywords)
    ours = ops.attention_backward(d_o, q, k, v, *results, deterministic=dice.random() < 0.3, **keywords)

    leaves = [x.requires_grad_() for x in (q, k, v)]
    theirs = torch.autograd.grad(peer_and_exact(*leaves, causal)[0], leaves, d_o)
    wide = [x.detach().double().requires_grad_() for x in leaves]
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    scores = (wide[0] @ wide[1].mT / head_size**0.5).masked_fill(~seen, -torch.inf)
    exact = torch.autograd.grad(scores.softmax(dim=-1) @ wide[2], wide, d_o.double())
    for of, *three in zip("qkv", ours, theirs, exact, strict=True):
        compare(f"gradient of attention for {of}", *three)


FEATURES = ["mask", "bias", "sinks", "split KV", "fp8", "fp8 cache", "192 and 128", "MLA"]


@pytest.mark.parametrize(("name", "dtype", "feature"), cases(TYPES, FEATURES))
def test_serving(compare, dice, device, dtype, feature):
    length = 10 if device is None else 1
    heads, queries = (4, 3) if feature in ("split KV", "MLA") else (2, length * dice.randint(20, 40))
    keys = length * (1100 if feature == "split KV" else dice.randint(100, 200))
    head_size, value_size = {"192 and 128": (192, 128), "MLA": (576, 512)}.get(feature, (64, 64))
    q = normal(dtype, 1, heads, queries, head_size, deviation=dice.choice([0.5, 1, 3]))
    k = normal(dtype, 1, 1, keys, head_size)
    v = k[..., :value_size] if feature == "MLA" else normal(dtype, 1, 1, keys, value_size)
    options = {
        "mask": {"mask": torch.rand(queries, keys) < 0.5},
        "bias": {"mask": normal(dtype, heads, queries, keys)},
        "sinks": {"sinks": normal(dtype, heads, deviation=3), "causal": True},
    }.get(feature, {"causal": True})
    if "fp8" in feature:
        k, v = k.to(fp8_of(device)), v.to(fp8_of(device))
    given_q = q.to(fp8_of(device)) if feature == "fp8" else q
    out = q.new_empty(1, heads, queries, value_size)
    ops.attention(given_q, k, v, **options, out=out, device=device)
    compare(f"attention with {feature}", out, *peer_and_exact(given_q.to(q.dtype), k, v, **options))


PAGED_FEATURES = [
    *(f"decode {size}" for size in HEAD_SIZES),
    "mixed",
    "mixed fp8",
    "decode fp8",
    "decode MLA",
]


@pytest.mark.parametrize(("name", "dtype", "feature"), cases(TYPES, PAGED_FEATURES))
def test_paged(compare, dice, device, dtype, feature):
    batch, _, form = feature.partition(" ")
    key_heads, group = (1, 8) if form == "MLA" else dice.choice([(1, 8), (2, 4), (1, 5)])
    head_size = 576 if form == "MLA" else int(form) if form.isdigit() else 64
    page_size = dice.choice([16, 24, 64])
    longest = 2000 if IS_LONG_RUN or device is None else 150 if form == "MLA" else 400
    lengths = [dice.randint(20, 100), dice.randint(100, longest)]
    starts = [0, 20, 23] if batch == "mixed" else [0, 1, 2]
    pages_each = -(-max(lengths) // page_size)
    table = torch.randperm(2 * pages_each).view(2, pages_each).int()
    q = normal(dtype, starts[-1], key_heads * group, head_size, deviation=dice.choice([0.5, 1, 3]))
    k, v = (normal(dtype, table.numel(), key_heads, page_size, head_size) for _ in range(2))
    k, v = {"MLA": (k, k[..., :512]), "fp8": (k.to(fp8_of(device)), v.to(fp8_of(device)))}.get(form, (k, v))
    q_starts = torch.tensor(starts).int() if batch == "mixed" else None
    ours = ops.paged_attention(q, k, v, table, torch.tensor(lengths).int(), q_starts, device=device)
    for pages, length, (start, end) in zip(table, lengths, itertools.pairwise(starts), strict=True):
        keys, values = (x.to(q.dtype)[pages].transpose(0, 1).flatten(1, 2)[None, :, :length] for x in (k, v))
        queries, found = (x[None, start:end].transpose(1, 2) for x in (q, ours))
        compare(f"paged {batch}", found, *peer_and_exact(queries, keys, values, causal=True))


NORMS = {
    "rms_norm": lambda x, weight, _: functional.rms_norm(x, x.shape[1:], weight, eps=1e-5),
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, x.shape[1:], weight, bias),
    "softmax": lambda x, *_: x.softmax(dim=1),
}


@pytest.mark.parametrize(("name", "kind", "dtype", "columns"), cases(NORMS, TYPES, [77, 4096, 9001]))
def test_norm(compare, dice, device, kind, dtype, columns):
    x = normal(dtype, 5, columns, deviation=dice.choice([0.1, 1, 4]), mean=dice.choice([0, 3]))
    weight = None if kind == "softmax" else normal(dtype, columns)
    bias = normal(dtype, columns) if kind == "layer_norm" else None
    affine = {name: tensor for name, tensor in [("weight", weight), ("bias", bias)] if tensor is not None}
    ours = getattr(ops, kind)(x, **affine, device=device)
    widened = (None if tensor is None else tensor.double() for tensor in (x, weight, bias))
    compare(kind, ours, NORMS[kind](x, weight, bias), NORMS[kind](*widened))


def rotated(x, *_):
    """As models do it, with sines and cosines in the type of x."""
    angles = torch.arange(len(x))[:, None] * 10000.0 ** -(
        torch.arange(0, x.shape[1], 2).double() / x.shape[1]
    )
    cos, sin = torch.cat([angles.cos(), angles.cos()], 1), torch.cat([-angles.sin(), angles.sin()], 1)
    return x * cos.to(x.dtype) + x.roll(x.shape[1] // 2, 1) * sin.to(x.dtype)


def gated(activation):
    return lambda x, *_: activation(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1]


DIFFERENTIATED = {
    **NORMS,
    "rope": rotated,
    "silu": gated(functional.silu),
    "gelu": gated(functional.gelu),
    "gelu_tanh": gated(lambda gate: functional.gelu(gate, approximate="tanh")),
}


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "columns"),
    cases(DIFFERENTIATED, TYPES, [78, 2048, 9002] if IS_LONG_RUN else [250]),
)
def test_gradients(compare, dice, device, kind, dtype, columns):
    columns = min(columns, 4096) if kind == "rope" else columns
    x = normal(dtype, 9, columns, deviation=dice.choice([0.1, 1, 4]), mean=dice.choice([0, 3]))
    inputs = [x, normal(dtype, columns), normal(dtype, columns)]
    count = {"rms_norm": 2, "layer_norm": 3}.get(kind, 1)

    def ours(x, *vectors):
        if kind == "rope":
            return ops.rope(x[:, None], torch.arange(len(x)), device=device)[:, 0]
        if kind not in NORMS:
            return ops.gated_activation(x, activation=kind, device=device)
        return getattr(ops, kind)(x, *vectors[: count - 1], device=device)

    dy = torch.randn_like(DIFFERENTIATED[kind](*inputs))

    def gradients(function, dtype):
        leaves = [one.detach().to(dtype).requires_grad_() for one in inputs]
        return torch.autograd.grad(function(*leaves), leaves[:count], dy.to(dtype))

    theirs, exact = (gradients(DIFFERENTIATED[kind], one) for one in (x.dtype, torch.float64))
    for of, *three in zip(["x", "weight", "bias"], gradients(ours, x.dtype), theirs, exact, strict=False):
        compare(f"gradient of {kind} for {of}", *three)


@pytest.mark.parametrize(("name", "weight_format", "dtype"), cases(["int4", "int8", "mxfp4"], TYPES))
def test_quantized_gradient(compare, dice, device, weight_format, dtype):
    tensors = ops.quantize_weights(normal(dtype, 72, 128), weight_format, group_size=32, device=device)
    packed = ops.pack_weights(
        "mxfp4" if "blocks" in tensors else "compressed-tensors", tensors, device=device
    )
    # The weight stream is exact, where other methods would round each weight.
    eye = torch.eye(128, dtype=TYPES[dtype])
    weight = ops.quantized_linear(eye, packed, out_dtype="f32", configuration="tokens=32").T
    dy = normal(dtype, dice.randint(10, 40), 72)
    ours = ops.quantized_linear_backward(dy, packed)
    compare("gradient of quantized_linear", ours, dy @ weight.to(dy.dtype), dy.double() @ weight.double())
