"""`ops.moe` with PyTorch's tensors: quantised weights, tracing, graphs, and real sizes on a GPU."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wavesmith as ws
from wavesmith import ops

FORMATS = ["plain", "fp8", "fp8 activations", "int4", "int8", "mxfp4"]


def routing(tokens, experts, top_k, skew=0.0):
    scores, ids = (torch.randn(tokens, experts) + skew * torch.randn(experts)).topk(top_k)
    return {"expert_ids": ids, "expert_weights": scores.softmax(-1)}


def matrices(experts, hidden, intermediate, dtype=torch.bfloat16):
    shapes = {"gate_up": (experts, 2 * intermediate, hidden), "down": (experts, hidden, intermediate)}
    return {name: torch.randn(shape, dtype=dtype) * shape[2] ** -0.5 for name, shape in shapes.items()}


def in_blocks(weights, fp8=torch.float8_e4m3fn):
    """The operator's arguments, with scales that differ widely, and the weights that they stand for."""
    arguments, exact = {}, {}
    for name, w in weights.items():
        scales = 2 ** (4 * torch.rand(len(w), *(-(-size // 128) for size in w.shape[1:])) - 8)
        spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, : w.shape[1], : w.shape[2]]
        arguments |= {name: (w / spread).clamp(-240, 240).to(fp8), f"{name}_scales": scales}
        exact[name] = arguments[name].float() * spread
    return arguments, exact


def in_format(weights, weight_format, device=None, **options):
    if weight_format == "plain":
        return weights
    if weight_format.startswith("fp8"):
        return in_blocks(weights)[0] | {"quantize_activations": weight_format != "fp8"}
    checkpoint = "mxfp4" if weight_format == "mxfp4" else "compressed-tensors"
    quantized = {
        n: ops.quantize_weights(w, weight_format, device=device, **options) for n, w in weights.items()
    }
    return {name: ops.pack_weights(checkpoint, tensors, device=device) for name, tensors in quantized.items()}


def in_torch(x, gate_up, down, expert_ids, expert_weights):
    gate, up = torch.einsum("tknd,td->tkn", gate_up.float()[expert_ids], x.float()).chunk(2, -1)
    outputs = torch.einsum("tkdn,tkn->tkd", down.float()[expert_ids], torch.nn.functional.silu(gate) * up)
    return torch.einsum("tkd,tk->td", outputs, expert_weights)


def relative_error(y, exact):
    return float((y - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("device", "tokens", "quantizes"),
    [("sim:sm_90a", 2, False), ("sim:sm_90a", 34, False), ("sim:sm_90a", 34, True), ("sim:gfx942", 34, True)],
)
def test_fp8_weights_take_each_blocks_scale(device, tokens, quantizes):
    fp8 = torch.float8_e4m3fnuz if device == "sim:gfx942" else torch.float8_e4m3fn
    arguments, exact = in_blocks(matrices(2, 144, 144), fp8)
    x, chosen = torch.randn(tokens, 144, dtype=torch.bfloat16), routing(tokens, 2, 1)
    x[0] = 0  # Its scale must not be 0.
    y = ops.moe(
        x, **arguments, **chosen, quantize_activations=quantizes, device=ws.Device.open(device, check=True)
    )
    lowest, highest = (0.01, 0.06) if quantizes else (0, 0.01)
    assert lowest < relative_error(y, in_torch(x, **exact, **chosen)) < highest


@pytest.mark.parametrize("configuration", ["method=unsorted", "method=specialized resident=1"])
def test_packed_weights_match_their_dequantized_twin(configuration):

    weights = {name: torch.randint(-7, 8, w.shape) / 64 for name, w in matrices(2, 160, 160).items()}
    checkpoint = {
        name: {
            "weight_packed": ((w * 64 + 8).int().unflatten(2, (-1, 8)) << 4 * torch.arange(8)).sum(3).int(),
            "weight_scale": torch.full((*w.shape[:2], 5), 1 / 64, dtype=torch.bfloat16),
            "weight_shape": torch.tensor(w.shape[1:]),
        }
        for name, w in weights.items()
    }
    packed = {
        n: ops.pack_weights("compressed-tensors", one, device="sim:sm_90a") for n, one in checkpoint.items()
    }
    x, chosen = torch.randn(5, 160, dtype=torch.bfloat16), routing(5, 2, 1)
    y = ops.moe(x, **packed, **chosen, configuration=configuration)
    assert relative_error(y, in_torch(x, **weights, **chosen)) < 0.005


def test_fp8_weights_need_their_scales_and_others_the_type_of_x():
    x, chosen, weights = torch.ones(1, 16, dtype=torch.bfloat16), routing(1, 2, 1), matrices(2, 16, 16)
    with pytest.raises(ws.Error, match='need "gate_up_scales"'):
        ops.moe(
            x,
            **{name: w.to(torch.float8_e4m3fn) for name, w in weights.items()},
            **chosen,
            device="sim:sm_90a",
        )
    with pytest.raises(ws.Error, match='"gate_up" must hold bf16, not f16'):
        ops.moe(x, **{name: w.half() for name, w in weights.items()}, **chosen, device="sim:sm_90a")


def test_it_is_traced_whole(place):
    x, chosen, weights = torch.randn(3, 32, dtype=torch.bfloat16), routing(3, 4, 2), matrices(4, 32, 16)

    def layer(x):
        return ops.moe(x, weights["gate_up"], weights["down"], chosen["expert_ids"], chosen["expert_weights"])

    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_a_graph_replays_with_other_routing(cuda, tokens):
    with torch.device(cuda):
        weights, chosen = matrices(8, 256, 128), routing(tokens, 8, 2)
        x = torch.randn(tokens, 256, dtype=torch.bfloat16)
        ops.moe(x, **weights, **chosen)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = ops.moe(x, **weights, **chosen)
        for skew in (0, 1, 100):
            for name, tensor in routing(tokens, 8, 2, skew).items():
                chosen[name].copy_(tensor)
            graph.replay()
            assert relative_error(y, in_torch(x, **weights, **chosen)) < 0.01


def random_call(choose, weight_format):
    unit = 32 if weight_format == "mxfp4" else 16 if "fp8" in weight_format else choose.choice([1, 8, 64, 64])
    hidden, intermediate = (unit * choose.randint(1, most // unit) for most in (1500, 700))
    experts, tokens = choose.choice([1, 3, 8, 60, 160]), int(2 ** choose.uniform(0, 12.5))
    dtype, is_integer = choose.choice([torch.bfloat16, torch.float16]), weight_format.startswith("int")
    options = {"group_size": choose.choice([32, 64, 128]), "zero_points": choose.random() < 0.5}
    call = in_format(
        matrices(experts, hidden, intermediate, dtype), weight_format, **options if is_integer else {}
    )
    call |= routing(tokens, experts, choose.randint(1, min(experts, 8)), choose.choice([0, 1, 5]))
    call["expert_ids"][torch.rand(call["expert_ids"].shape) < choose.choice([0, 0.1, 0.9])] = -1
    shapes = {
        "gate_up_bias": (experts, 2 * intermediate),
        "down_bias": (experts, hidden),
        "residual": (tokens, hidden),
    }
    call |= {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items() if choose.random() < 0.3}
    call |= {"activation": choose.choice(["silu", "gelu", "gpt_oss"]), "interleaved": choose.random() < 0.3}
    return call | {"x": torch.randn(tokens, hidden, dtype=dtype)}


@pytest.mark.parametrize("weight_format", FORMATS)
def test_random_layers_match_the_reference_and_repeat(cuda, weight_format):
    choose = random.Random(weight_format)
    with torch.device(cuda):
        calls = [
            random_call(choose, weight_format) for _ in range(24 if os.getenv("WAVESMITH_TEST_LONG") else 4)
        ]
    torch.cuda.synchronize()

    def check(call):
        verification = ops.moe.verify(**call)
        assert verification.wrong == 0, verification.first_wrong
        assert all(torch.equal(ops.moe(**call), ops.moe(**call)) for _ in range(3))

    with ThreadPoolExecutor() as pool:
        list(pool.map(check, calls))
