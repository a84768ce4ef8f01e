"""wavesmith.torch against torch.nn.functional."""

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

import wavesmith as ws
import wavesmith.torch
from wavesmith.torch import attention, layer_norm, linear, rms_norm


def whole(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape).to(dtype)


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


@pytest.mark.parametrize(
    ("x", "weight", "bias"),
    [
        ((5, 16), (8, 16), None),
        ((2, 3, 17), (9, 17), (9,)),
        ((16,), (8, 16), (8,)),
        ((5, 16), (16,), None),
        ((5, 16), (8, 16), ()),
        ((5, 16), (8, 16), (5, 1)),
        ((0, 16), (8, 16), (8,)),
        ((5, 0), (8, 0), (8,)),
    ],
)
def test_linear_and_its_gradients(x, weight, bias, place):
    inputs = [whole(*shape).requires_grad_() for shape in (x, weight, bias) if shape is not None]
    ours, theirs = linear(*inputs), functional.linear(*inputs)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    upstream = whole(*theirs.shape)
    expected = torch.autograd.grad(theirs, inputs, upstream)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, upstream), expected, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_keeps_the_precision_of_wide_types(dtype, place):
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(2, 3, 17), (9, 17), (9,)]]
    ours, theirs = linear(*inputs), functional.linear(*inputs)
    tolerances = {"atol": 100 * torch.finfo(dtype).eps, "rtol": 0}
    torch.testing.assert_close(ours, theirs, **tolerances)
    gradients = [torch.autograd.grad(result.sum(), inputs) for result in (ours, theirs)]
    torch.testing.assert_close(*gradients, **tolerances)


def test_linear_has_second_gradients_and_takes_a_broadcast_one(place):
    x, weight = whole(4, 8).requires_grad_(), whole(3, 8).requires_grad_()

    def second(function):
        (first,) = torch.autograd.grad(function(x, weight).sum(), x, create_graph=True)
        return torch.autograd.grad((first * x).sum(), weight)

    torch.testing.assert_close(second(linear), second(functional.linear), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("q", "k", "options"),
    [
        ((2, 2, 5, 16), (2, 2, 9, 16), {}),
        ((2, 2, 5, 16), (2, 2, 9, 16), {"is_causal": True}),
        ((2, 2, 9, 16), (2, 2, 5, 16), {"is_causal": True}),
        ((1, 2, 1, 16), (1, 2, 800, 16), {"is_causal": True}),
        ((1, 4, 1, 16), (1, 2, 800, 16), {"enable_gqa": True, "scale": -0.5}),
        ((1, 4, 5, 16), (1, 2, 9, 16), {"enable_gqa": True, "scale": 0.7}),
        ((2, 4, 5, 16), (1, 1, 9, 16), {"scale": 0.0}),
        ((1, 1, 5, 16), (2, 3, 9, 16), {}),
        ((5, 16), (9, 16), {}),
        ((4, 5, 16), (2, 9, 16), {"enable_gqa": True}),
        ((2, 3, 2, 5, 16), (3, 2, 9, 16), {"is_causal": True}),
    ],
)
def test_attention(q, k, options, place):
    inputs = normal(*q), normal(*k), normal(*k)
    expected = functional.scaled_dot_product_attention(*(x.double() for x in inputs), **options)
    torch.testing.assert_close(attention(*inputs, **options), expected.half(), atol=3e-3, rtol=0)


@pytest.mark.parametrize("heads", [(4, 2, 1), (4, 1, 2), (4, 2, 4), (6, 2, 3), (12, 6, 4)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_keys_and_values_may_be_grouped_differently(heads, batch, place):
    q, k, v = (normal(*batch, count, 3, 8) for count in heads)
    expected = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True)
    torch.testing.assert_close(attention(q, k, v, enable_gqa=True), expected.half(), atol=3e-3, rtol=0)


@pytest.mark.parametrize(("queries", "keys"), [(3, 9), (1, 9), (5, 5)])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_pytorchs_causal_biases_are_honoured(bias, queries, keys, place):
    q, k, v = normal(1, 2, queries, 8), normal(1, 2, keys, 8), normal(1, 2, keys, 8)
    seen = torch.ones(queries, keys, dtype=torch.bool).tril(
        keys - queries if bias is causal_lower_right else 0
    )
    expected = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), seen)
    torch.testing.assert_close(attention(q, k, v, bias(queries, keys)), expected.half(), atol=3e-3, rtol=0)


def assert_is_pytorchs_attention(*arguments, **options):
    exact = [one if one.dtype == torch.bool else one.double() for one in arguments]
    with sdpa_kernel(SDPBackend.MATH):
        expected = functional.scaled_dot_product_attention(*exact, **options)
    torch.testing.assert_close(attention(*arguments, **options), expected.half(), atol=3e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("batch", "mask"),
    [
        ((2, 3), (2, 3, 5, 9)),
        ((2, 3), (2, 1, 1, 9)),
        ((2, 3), (3, 5, 1)),
        ((2, 3), (9,)),
        ((2, 3), ()),
        ((), (5, 9)),
        ((3,), (3, 1, 9)),
        ((2, 3, 2), (3, 1, 5, 9)),
    ],
)
def test_a_mask_is_broadcast(batch, mask, dtype, place):
    values = torch.randn(mask)
    given = values > -0.5 if dtype == torch.bool else values.masked_fill(values < -0.5, -torch.inf).to(dtype)
    assert_is_pytorchs_attention(normal(*batch, 5, 16), normal(*batch, 9, 16), normal(*batch, 9, 16), given)


def test_a_mask_may_have_any_strides_and_change_between_calls(place):
    q, k, v = normal(2, 4, 5, 16), normal(2, 2, 9, 16), normal(2, 2, 9, 16)
    for _ in range(2):
        for mask in [normal(9, 5, 4).permute(2, 1, 0), normal(19)[1::2].expand(2, 4, 5, 9)]:
            assert_is_pytorchs_attention(q, k, v, mask, enable_gqa=True)


def test_only_false_and_minus_infinity_hide_a_whole_row(place):
    q, k, v = normal(1, 2, 3, 16), normal(1, 2, 9, 16), normal(1, 2, 9, 16)
    seen = torch.tensor([[True], [False], [True]]).expand(3, 9)
    for mask in [seen, torch.where(seen, 0, -torch.inf)]:
        assert_is_pytorchs_attention(q, k, v, mask)
        assert not attention(q, k, v, mask)[:, :, 1].any()
    # The scores are lost in so large a sum, so the keys count alike.
    lowest = torch.where(seen, 0, torch.finfo(torch.float32).min)
    torch.testing.assert_close(attention(q, k, v, lowest)[:, :, 1], v.mean(2), atol=3e-3, rtol=0)


@pytest.mark.parametrize(("head_dim", "value_dim"), [(24, 16), (16, 32), (4, 4), (12, 16), (16, 3)])
def test_heads_may_have_any_size(head_dim, value_dim, place):
    q = normal(2, 5, 2, head_dim).transpose(1, 2)
    assert_is_pytorchs_attention(q, normal(2, 2, 9, head_dim), normal(2, 2, 9, value_dim), is_causal=True)


def test_a_mask_compiles_for_all_lengths(place):
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend=BACKENDS[place])
    with torch._dynamo.config.patch(error_on_recompile=True):
        for keys in (9, 11):
            inputs = (
                normal(3, 2, 5, 16),
                normal(3, 2, keys, 16),
                normal(3, 2, keys, 24),
                normal(3, 1, 1, keys) > 0,
            )
            assert torch.equal(compiled(*inputs), attention(*inputs))


def test_cpu_tensors_run_on_the_device_that_is_named():
    x = normal(1, 2, 3, 8)
    for function, arguments in [
        (linear, (x, x[0, 0])),
        (attention, (x, x, x)),
        (rms_norm, (x, [8])),
        (layer_norm, (x, [8])),
    ]:
        expected = function(*arguments)
        for first in [x, x.clone().requires_grad_()]:
            torch.testing.assert_close(
                function(first, *arguments[1:], device="emu:gfx950"), expected, atol=4e-3, rtol=0
            )
            with pytest.raises(ws.Error, match="nowhere"):
                function(first, *arguments[1:], device="nowhere")


def test_a_causal_bias_compiles():
    q, k, bias = normal(1, 2, 3, 8), normal(1, 2, 9, 8), causal_lower_right(3, 9)
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, k, bias), ws.attention(q, k, k, causal=True, device="sim:sm_90a"))


def test_is_causal_aligns_the_first_keys_and_causal_the_last(place):
    q, k = torch.zeros(1, 1, 2, 8).half(), torch.zeros(1, 1, 4, 8).half()
    v = torch.arange(4).half()[:, None].expand(1, 1, 4, 8).contiguous()
    assert attention(q, k, v, is_causal=True)[0, 0, :, 0].tolist() == [0, 0.5]
    assert ws.attention(q, k, v, causal=True)[0, 0, :, 0].tolist() == [1, 1.5]


def test_attention_takes_views_and_keeps_the_querys_order(place):
    q, k, _ = normal(2, 7, 3, 2, 16).permute(2, 0, 3, 1, 4)
    v = normal(2, 2, 16, 7).mT
    result = attention(q, k, v)
    assert result.transpose(1, 2).is_contiguous()
    torch.testing.assert_close(result, functional.scaled_dot_product_attention(q, k, v), atol=3e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "axes", "eps"), [((2, 3, 40), 1, None), ((3, 5, 7), 2, 1e-6), ((9,), 1, 0.0), ((0, 8), 1, None)]
)
def test_rms_norm(shape, axes, eps, dtype, place):
    x = normal(*shape, dtype=dtype) / 1000  # So that epsilon matters.
    for weight in [None, normal(*shape[-axes:], dtype=dtype)]:
        arguments = x, shape[-axes:], weight, eps
        torch.testing.assert_close(rms_norm(*arguments), functional.rms_norm(*arguments))


@pytest.mark.parametrize(("shape", "axes"), [((2, 3, 40), 1), ((3, 5, 7), 2), ((0, 8), 1)])
def test_layer_norm(shape, axes, place):
    x, weight, bias = (normal(*one, dtype=torch.float32) for one in (shape, shape[-axes:], shape[-axes:]))
    for others in [(), (weight,), (None, bias), (weight, bias, 0.5)]:
        arguments = x, shape[-axes:], *others
        torch.testing.assert_close(layer_norm(*arguments), functional.layer_norm(*arguments))


def test_rms_norm_takes_views(place):
    x, weight = normal(8, 5).T, normal(16)[::2]
    torch.testing.assert_close(rms_norm(x, [8], weight), functional.rms_norm(x, [8], weight))


def test_a_repeated_call_follows_its_tensors_and_attributes(place):
    for offset, eps, scale in [(0, 1.0, 1.0), (8, 1.0, 1.0), (1, 1.0, 1.0), (8, 9.0, 0.5), (0, 1.0, 1.0)]:
        x, weight = normal(200)[offset : offset + 192].view(2, 4, 3, 8).transpose(1, 2), normal(8, 8)
        for ours, theirs, arguments, keywords in [
            (linear, functional.linear, (x, weight, weight[0]), {}),
            (linear, functional.linear, (x[0], weight, weight[:4]), {}),
            (linear, functional.linear, (x[0, 0], weight), {}),
            (rms_norm, functional.rms_norm, (x, [8], weight[1], eps), {}),
            (rms_norm, functional.rms_norm, (x[0, 0], [8], weight[1], eps), {}),
            (attention, functional.scaled_dot_product_attention, (x, x, x), {"scale": scale}),
        ]:
            exact = [one.double() if isinstance(one, torch.Tensor) else one for one in arguments]
            expected = theirs(*exact, **keywords).half()
            torch.testing.assert_close(ours(*arguments, **keywords), expected, atol=4e-3, rtol=2e-3)
    with pytest.raises(ws.Error, match="does not end in"):
        rms_norm(x[0, 0], [4], weight[1], eps)


Q = torch.zeros(1, 4, 3, 8, dtype=torch.float16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear(Q.int(), Q[0, 0].int()), '"a" must hold bf16, f16, f32 or f64, not i32'),
        (lambda: linear(Q, Q[0, 0].bfloat16()), '"b" must hold f16, not bf16'),
        (lambda: linear(Q.to("meta"), Q[0, 0].T.to("meta")), 'axis "k" of "b" must be 8, and it is 3'),
        (lambda: linear(Q, Q[0, 0].to("meta")), '"weight" is on another device'),
        (lambda: rms_norm(Q, [8], Q[0, 0, 0].to("meta")), '"weight" is on another device'),
        (lambda: rms_norm(Q, [8], Q[0, 0, 0, :4]), '"weight" must have 8 elements'),
        (lambda: linear(Q, Q[0]), r"weight is \(4, 3, 8\)"),
        (lambda: attention(Q, Q, Q, torch.ones(3, 3, dtype=torch.uint8)), "`attn_mask` must hold bool"),
        (lambda: attention(Q, Q, Q, torch.ones(3, 2)), 'axis "kv_length" of "mask" must be 3 or 1'),
        (lambda: attention(Q[0], Q[0], Q[0], torch.ones(1, 1, 3, 3)), "must broadcast to the scores"),
        (lambda: attention(Q, Q, Q, torch.ones(3, 3), is_causal=True), "not both"),
        (lambda: attention(Q, Q, Q, dropout_p=1.1), "`dropout_p` must be 0 to 1, not 1.1"),
        (lambda: attention(Q, Q[:, :2], Q[:, :2]), "enable_gqa=True"),
        (lambda: attention(Q, Q[:, :3], Q[:, :3], enable_gqa=True), "cannot be shared evenly"),
        (lambda: attention(Q, Q[:, :3], Q, enable_gqa=True), "must divide the query's"),
        (lambda: attention(Q, Q, Q, causal_lower_right(3, 4)), "is for 3 queries and 4 keys"),
        (lambda: attention(Q, Q, Q, causal_lower_right(3, 3), is_causal=True), "not both"),
        (lambda: attention(Q[..., :6], Q[..., :7], Q), "the same head_dim"),
        (lambda: attention(*[Q.float()] * 3), "not f32.\n.*`dtype`"),
        (lambda: rms_norm(Q.double(), [8]), '"x" must hold .* not f64'),
        (lambda: rms_norm(Q, [3]), "does not end in"),
        (lambda: rms_norm(Q, [3, 8], Q[0, 0].T), r"weight is \(8, 3\)"),
    ],
)
def test_what_is_not_supported_raises(call, message):
    with pytest.raises(ws.Error, match=message):
        call()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_missing_gradient_is_an_error_only_when_it_is_asked_for(is_compiled):
    function = torch.compile(attention, fullgraph=True, backend="aot_eager") if is_compiled else attention
    result = function(Q.clone().requires_grad_(), Q, Q.repeat(1, 1, 1, 33))
    with pytest.raises(ws.Error, match=r"wavesmith\.torch\.attention has no gradient with heads of 264"):
        result.sum().backward()


def test_forward_mode_is_an_error():
    with pytest.raises(ws.Error, match="no forward-mode gradient"):
        torch.func.jvp(lambda x: linear(x, Q[0, 0]), (Q,), (Q,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, place):
    x, weight = whole(2, 4, 8).float(), whole(3, 8).float().requires_grad_()
    with torch.autocast(place, dtype):
        torch.testing.assert_close(linear(x, weight), functional.linear(x, weight))
        assert attention(x, x, x).dtype == dtype
        assert rms_norm(x.to(dtype), [8]).dtype == functional.rms_norm(x.to(dtype), [8]).dtype
        linear(x, weight).sum().backward()
    assert torch.equal(weight.grad, x.sum((0, 1)).expand(3, 8))


class CastCounter(TorchDispatchMode):
    casts = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.casts += operator is torch.ops.aten._to_copy.default and args[0].shape == (3, 8)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_autocast_casts_a_weight_once_in_a_region(mode, place):
    x, weight = torch.ones(2, 8), torch.nn.Parameter(torch.ones(3, 8))
    for value in (1, 2):
        weight.data.fill_(value)  # Its version does not show this.
        with mode(), torch.autocast(place, torch.bfloat16), CastCounter() as counter:
            assert all((linear(x, weight) == 8 * value).all() for _ in range(3))
        assert counter.casts == 1
        assert not wavesmith._autocast._casts


def test_a_cached_cast_loses_neither_an_update_nor_a_gradient(place):
    x, weight = torch.ones(2, 8), torch.nn.Parameter(torch.ones(3, 8))
    with torch.autocast(place, torch.bfloat16):
        with torch.no_grad():
            linear(x, weight)
            weight.mul_(2)
            assert (linear(x, weight) == 16).all()
        (linear(x, weight) + linear(x, weight)).sum().backward()
    assert (weight.grad == 4).all()
    with torch.autocast(place, torch.bfloat16, cache_enabled=False), CastCounter() as counter:
        linear(x, weight) + linear(x, weight)
    assert counter.casts == 2


def test_the_profiler_sees_the_operators():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        linear(Q, Q[0, 0])
    assert "wavesmith::linear" in {event.name for event in profile.events()}


def test_rms_norm_autocasts_to_f32_where_pytorchs_does(monkeypatch):
    monkeypatch.setitem(wavesmith.torch._AUTOCASTS_TO_F32, ("rms_norm", "cpu"), True)
    x, weight = normal(3, 8), normal(8)
    assert rms_norm(x, [8], weight).dtype == torch.float16
    with torch.autocast("cpu", torch.float16):
        result = rms_norm(x, [8], weight)
    torch.testing.assert_close(result, functional.rms_norm(x.float(), [8], weight.float()))


def test_pytorchs_own_checks_of_an_operator(place):
    q = normal(2, 5, 2, 8).transpose(1, 2)
    operators = torch.ops.wavesmith
    torch.library.opcheck(operators.linear, [whole(*s).requires_grad_() for s in [(2, 3, 8), (8, 8), (8,)]])
    torch.library.opcheck(operators.attention, (q, q, q, True, None, False))
    torch.library.opcheck(operators.attention, (q, q, q, False, None, False, False, True, normal(5, 5) > 0))
    torch.library.opcheck(operators.rms_norm, (q, [8], normal(8), None))
    torch.library.opcheck(operators.layer_norm, (q, [8], None, normal(8), 0.5))


# Inductor would spend a minute in the C++ compiler for the CPU.
BACKENDS = {"cpu": "aot_eager", "cuda": "inductor"}


def block(x, gain, weight):
    heads = linear(rms_norm(x, [32], gain), weight).view(*x.shape[:2], 3, 2, 16).permute(2, 0, 3, 1, 4)
    return attention(*heads, is_causal=True).transpose(1, 2).flatten(2) + x


def test_compile_makes_one_graph_for_all_lengths(place):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=BACKENDS[place])
    gain, weight = normal(32), normal(96, 32) / 6
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 11):
            x = normal(4, length, 32)
            torch.testing.assert_close(compiled(x, gain, weight), block(x, gain, weight))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_it_still_compiles_and_exports(mode, place):
    inputs = normal(2, 5, 32), torch.nn.Parameter(normal(32)), torch.nn.Parameter(normal(96, 32) / 6)
    expected = block(*inputs).detach()

    class Block(torch.nn.Module):
        forward = staticmethod(block)

    with mode():
        compiled = torch.compile(block, fullgraph=True, backend=BACKENDS[place])
        for function in [block, compiled, torch.export.export(Block(), inputs).module()]:
            torch.testing.assert_close(function(*inputs), expected)


def test_compile_trains_a_linear_layer(place):
    inputs = [whole(*shape).requires_grad_() for shape in [(2, 3, 8), (8, 8), (8,)]]
    compiled = torch.compile(linear, fullgraph=True, backend=BACKENDS[place])
    ours, theirs = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled, functional.linear))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_compile_records_its_own_cuda_graphs(cuda):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    gain, weight = normal(32).cuda(), normal(96, 32).cuda() / 6
    for _ in range(4):
        x = normal(2, 9, 32).cuda()
        torch.testing.assert_close(compiled(x, gain, weight), block(x, gain, weight))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
