"""Attention in PyTorch's autograd: `ops.attention`, and the twin with its dropout."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import wavesmith as ws
from wavesmith import ops
from wavesmith.torch import attention

# Inductor would spend a minute in the C++ compiler for the CPU.
BACKENDS = {"cpu": "aot_eager", "cuda": "inductor"}


def leaf(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype).requires_grad_()


def qkv(queries=5, keys=9):
    return leaf(2, 2, queries, 8), leaf(2, 1, keys, 8), leaf(2, 1, keys, 8)


def on(place):
    return {"device": "sim:sm_90a"} if place == "cpu" else {}


def assert_same_gradients(ours, exact, inputs, tolerance=3e-3):
    """Each function gives one tensor or several. `exact` gets the inputs in f64."""
    wide = [one.detach().double().requires_grad_() for one in inputs]
    found, expected = (torch.utils._pytree.tree_leaves(one) for one in (ours(*inputs), exact(*wide)))
    upstream = [torch.randn_like(one) for one in found]
    found += torch.autograd.grad(found, inputs, upstream)
    expected += torch.autograd.grad(
        expected, wide, [one.double() for one in upstream], materialize_grads=True
    )
    for one, right in zip(found, expected, strict=True):
        assert one.shape == right.shape
        assert (one - right).norm() <= tolerance * right.norm() + 1e-6


def exact_attention(q, k, v, bias=0.0, *, scale=None, cap=None, sinks=None, factors=1.0):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = (scores if cap is None else cap * torch.tanh(scores / cap)) + bias
    log_sum_exp = scores.logsumexp(-1)
    if sinks is not None:
        log_sum_exp = torch.logaddexp(log_sum_exp, sinks[:, None])
    return (torch.exp(scores - log_sum_exp[..., None]) * factors) @ v, log_sum_exp


def band(lowest, highest):
    """The bias of 5 queries that see those of 9 keys whose index exceeds theirs by this much."""
    return torch.ones(5, 9).triu(lowest).tril(highest).log()


def distances():
    return (torch.arange(4, 9)[:, None] - torch.arange(9)).abs()


FROM_KEY_2 = ws.ScoreRule(keys=lambda place: (2, None))
# Our keywords, and those of `exact_attention`.
KEYWORDS = {
    "a window": lambda: ({"causal": True, "window": 3, "scale": 0.7}, {"bias": band(2, 4), "scale": 0.7}),
    "two sides": lambda: ({"window": (1, 2), "batch_invariant": True}, {"bias": band(3, 6)}),
    "first key": lambda: ({"causal": True, "causal_alignment": "first_key"}, {"bias": band(-9, 0)}),
    "cap and ALiBi": lambda: (
        {"soft_cap": 1.5, "alibi": True},
        {"cap": 1.5, "bias": -torch.tensor([2**-4, 2**-8])[:, None, None] * distances()},
    ),
    "a boolean mask": lambda: ({"mask": band(0, 5) == 0}, {"bias": band(0, 5)}),
    "a rule of keys": lambda: ({"rules": [FROM_KEY_2]}, {"bias": (torch.arange(9) >= 2).log()}),
    "scales": lambda: (
        {"q_scale": 0.5, "k_scale": 3.0, "v_scale": 2.0},
        {"scale": 1.5 / 8**0.5, "factors": 2},
    ),
}


@pytest.mark.parametrize("case", KEYWORDS.values(), ids=KEYWORDS)
def test_the_operator_has_gradients_through_both_outputs(case, place):
    ours, exact = case()
    assert_same_gradients(
        lambda *inputs: ops.attention(*inputs, return_lse=True, **ours, **on(place)),
        lambda *inputs: exact_attention(*inputs, **exact),
        qkv(),
    )


@pytest.mark.parametrize("output", [0, 1], ids=["o", "log_sum_exp"])
def test_a_bias_and_sinks_have_gradients(output, place):
    def ours(q, k, v, bias, sinks):
        return ops.attention(q, k, v, mask=bias, sinks=sinks, return_lse=True, **on(place))[output]

    def exact(q, k, v, bias, sinks):
        return exact_attention(q, k, v, bias, sinks=sinks)[output]

    assert_same_gradients(ours, exact, [*qkv(), leaf(2, 1, 9, dtype=torch.float32), leaf(2)])


def test_a_packed_batch_of_rounded_operands_has_gradients(place):
    starts = torch.tensor([0, 2, 5], dtype=torch.int32)
    bias = torch.block_diag(torch.ones(2, 2), torch.ones(3, 3)).log()
    assert_same_gradients(
        lambda *x: ops.attention(*x, query_starts=starts, key_starts=starts, dtype="f16", **on(place)),
        lambda *x: exact_attention(*x, bias)[0],
        [leaf(5, 8, dtype=torch.float32) for _ in range(3)],
    )


def weights_kept(attend, batch, heads, queries, keys):
    """Equal scores and an identity V make the output the weights."""
    q, k = torch.zeros(batch, heads, queries, 8).half(), torch.zeros(batch, heads, keys, 8).half()
    return attend(q, k, torch.eye(keys).half().repeat(batch, heads, 1, 1)) != 0


@pytest.mark.parametrize("device", ["sim:sm_90a", "sim:gfx950", "gpu"])
def test_the_backward_pass_draws_the_forwards_mask(device, request):
    def attend(*inputs):
        return ops.attention(*inputs, dropout=0.3, seed=5, offset=2, random_state=state, device=simulator)

    simulator = None if device == "gpu" else device
    with torch.device("cpu" if simulator else request.getfixturevalue("cuda")):
        state = torch.tensor([1, 2**40])
        factors = weights_kept(attend, 2, 2, 70, 136) / 0.7
        assert_same_gradients(attend, lambda *x: exact_attention(*x, factors=factors)[0], qkv(70, 136))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 16)], {"enable_gqa": True, "is_causal": True}),
        ([(6, 5, 8), (2, 9, 8), (3, 9, 8)], {"enable_gqa": True}),
        ([(1, 5, 8), (2, 1, 3, 9, 8), (2, 1, 9, 8)], {}),
        ([(5, 12), (9, 12), (9, 3), (9,)], {}),
        ([(2, 2, 2, 5, 8), (2, 2, 9, 8), (9, 8), (2, 1, 1, 1, 9)], {}),
        ([(2, 2, 5, 8), (2, 2, 9, 8), (2, 2, 9, 8), (2, 2, 5, 9)], {"scale": -0.5}),
        ([(2, 0, 8), (2, 9, 8), (2, 9, 8)], {}),
        ([(2, 5, 8), (2, 0, 8), (2, 0, 8)], {}),
    ],
)
def test_the_twins_gradients_undo_its_broadcasts_and_padding(shapes, options, place):
    ours, theirs = (partial(one, **options) for one in (attention, functional.scaled_dot_product_attention))
    assert_same_gradients(ours, theirs, [leaf(*shape) for shape in shapes])


@pytest.mark.parametrize("spread", [1, 5])
def test_the_errors_are_at_most_twice_those_of_pytorchs_fused_kernel(spread, place):
    def results(function, dtype):
        inputs = [one.to(dtype).requires_grad_() for one in drawn.clone()[:3]]
        result = function(*inputs, is_causal=True)
        return result, *torch.autograd.grad(result, inputs, drawn[3].to(dtype))

    drawn = (spread * torch.randn(4, 1, 2, 48, 8)).bfloat16()
    exact = results(functional.scaled_dot_product_attention, torch.float64)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused = results(functional.scaled_dot_product_attention, torch.bfloat16)
    for ours, theirs, right in zip(results(attention, torch.bfloat16), fused, exact, strict=True):
        assert (ours - right).norm() <= 2 * (theirs - right).norm()


def test_views_and_a_broadcast_gradient(place):
    def loss(function, tokens, bias):
        q, k = tokens.permute(2, 0, 3, 1, 4)
        v = k[:1].mT.contiguous().mT.expand(2, -1, -1, -1)
        result = function(q, k, v, bias.expand(2, 2, 5, 5))
        assert function is not attention or result.transpose(1, 2).is_contiguous()
        return result.sum()

    assert_same_gradients(
        lambda *inputs: loss(attention, *inputs),
        lambda *inputs: loss(functional.scaled_dot_product_attention, *inputs),
        [leaf(2, 5, 2, 2, 8), leaf(5)],
    )


def test_autocast_gives_gradients_in_the_inputs_type(place):
    def ours(*inputs):
        with torch.autocast(place, torch.float16):
            return attention(*inputs, causal_lower_right(5, 9))

    inputs = [one.detach().float().requires_grad_() for one in qkv()]
    assert_same_gradients(ours, lambda *wide: exact_attention(*wide, band(-9, 4))[0], inputs)


def seeded_dropout(*inputs, seed=1):
    torch.manual_seed(seed)
    return attention(*inputs, dropout_p=0.4)


def test_the_twins_dropout_follows_the_seed_in_both_passes(place):
    kept = weights_kept(seeded_dropout, 2, 2, 5, 9)
    assert abs(kept.float().mean() - 0.6) < 4 * math.sqrt(0.24 / kept.numel())
    assert not torch.equal(kept, weights_kept(lambda *x: attention(*x, dropout_p=0.4), 2, 2, 5, 9))
    assert not torch.equal(kept, weights_kept(lambda *x: seeded_dropout(*x, seed=2), 2, 2, 5, 9))
    assert_same_gradients(seeded_dropout, lambda *x: exact_attention(*x, factors=kept / 0.6)[0], qkv())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(use_reentrant, place):
    def gradients(run):
        torch.manual_seed(1)
        inputs = qkv()
        run(lambda *x: attention(*x, dropout_p=0.4), *inputs).square().sum().backward()
        return [one.grad for one in inputs]

    found = gradients(lambda *arguments: checkpoint(*arguments, use_reentrant=use_reentrant))
    torch.testing.assert_close(found, gradients(lambda function, *inputs: function(*inputs)))


def test_compiled_dropout_differs_from_call_to_call_and_has_its_own_gradient(place):
    def twice(q, k, v):
        return attention(q, k, v, dropout_p=0.4), attention(q, k, v, dropout_p=0.4)

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, backend=BACKENDS[place])
    q, k, _ = qkv(keys=8)
    v = torch.eye(8).half().repeat(2, 2, 1, 1).requires_grad_()
    weights = [*compiled(q, k, v), *compiled(q, k, v)]
    assert len({tuple((one != 0).flatten().tolist()) for one in weights}) == 4
    upstream = torch.randn_like(weights[1])
    (dv,) = torch.autograd.grad(weights[1], v, upstream)
    torch.testing.assert_close(dv, weights[1].mT @ upstream, atol=5e-3, rtol=0)


def test_training_compiles_once_for_all_lengths(place):
    def both(q, k, v, bias):
        twin = attention(q, k, v, bias, enable_gqa=True)
        return twin, *ops.attention(q, k, v, mask=bias, return_lse=True, **keywords)

    def exact(*inputs):
        o, log_sum_exp = exact_attention(*inputs)
        return o, o, log_sum_exp

    torch.compiler.reset()
    keywords, compiled = on(place), torch.compile(both, fullgraph=True, dynamic=True, backend=BACKENDS[place])
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries, keys in [(5, 9), (7, 11)]:
            assert_same_gradients(compiled, exact, [*qkv(queries, keys), leaf(queries, keys)])


def test_a_program_that_was_exported_for_inference_has_gradients():
    class Attend(torch.nn.Module):
        forward = staticmethod(lambda q, k, v: attention(q, k, v))

    program = torch.export.export(Attend(), tuple(one.detach() for one in qkv())).module()
    assert_same_gradients(program, functional.scaled_dot_product_attention, qkv())


def test_a_graphs_replays_draw_new_masks(cuda):
    q, k, _ = (one.detach().cuda() for one in qkv(keys=8))
    v = torch.eye(8).half().repeat(2, 2, 1, 1).cuda().requires_grad_()

    def step():
        weights = attention(q, k, v, dropout_p=0.4)
        return weights.detach(), *torch.autograd.grad(weights.sum(), v)

    step()
    graph, masks = torch.cuda.CUDAGraph(), set()
    with torch.cuda.graph(graph):
        weights, dv = step()
    for _ in range(3):
        graph.replay()
        masks.add(tuple((weights != 0).flatten().tolist()))
        torch.testing.assert_close(dv[..., 0], weights.sum(2), atol=5e-3, rtol=0)
    assert len(masks) == 3


class BackwardCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name() == "wavesmith_ops::attention_backward":
            self.calls.append(
                {one.name: value for one, value in zip(operator._schema.arguments, args, strict=True)}
            )
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("function", [attention, ops.attention], ids=["twin", "operator"])
def test_the_backward_pass_follows_deterministic_algorithms(function):
    result = function(*qkv(), device="sim:sm_90a").sum()
    with BackwardCalls() as seen:
        try:
            for is_deterministic in (True, False):
                torch.use_deterministic_algorithms(is_deterministic)
                result.backward(retain_graph=True)
        finally:
            torch.use_deterministic_algorithms(False)
    assert [call["_deterministic"] for call in seen.calls] == [True, False]


@pytest.mark.parametrize("function", [attention, ops.attention], ids=["twin", "operator"])
def test_what_has_no_gradient_is_an_error_when_it_is_asked_for(function):
    q, k, v = qkv()
    (dq,) = torch.autograd.grad(function(q, k, v, device="sim:sm_90a").sum(), q, create_graph=True)
    with pytest.raises(ws.Error, match="attention has no second gradient"):
        dq.sum().backward()
    result = function(q, k, leaf(2, 1, 9, 264), device="sim:sm_90a")
    with pytest.raises(ws.Error, match="no gradient with heads of 264, since the limit is 256"):
        result.sum().backward()


def test_a_rule_that_changes_scores_has_no_gradient():
    result = ops.attention(*qkv(), rules=[lambda score, place: score * 2.0], device="sim:sm_90a")
    with pytest.raises(ws.Error, match="rule"):
        result.sum().backward()


def test_a_rule_whose_closure_has_changed_since_the_forward_is_an_error():
    results = []
    for end in (4, 6):
        rule = ws.ScoreRule(keys=lambda place: (None, end))  # noqa: B023 (the mistake that is to be caught)
        results.append(ops.attention(*qkv(), rules=[rule], device="sim:sm_90a"))
    results[1].sum().backward()
    with pytest.raises(ws.Error, match='closure of "rules" has changed since the forward'):
        results[0].sum().backward()
