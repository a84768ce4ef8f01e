"""`wavesmith.torch.conv2d` and the gradients of `ops.conv2d`, beside PyTorch's."""

from functools import partial

import pytest
import torch
from convolutions import assert_as_accurate, results_of
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import wavesmith as ws
from wavesmith import ops
from wavesmith.torch import conv2d


def normal(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        ([(2, 16, 9, 8), (24, 16, 3, 3), (24,)], {"stride": 2, "padding": 1}),
        ([(4, 6, 7), (6, 2, 2, 4), (6,)], {"padding": "same", "dilation": (3, 1), "groups": 2}),
        ([(2, 8, 9, 9), (8, 1, 3, 3)], {"padding": "valid", "stride": [1], "groups": 8}),
    ],
    ids=["strided", "unbatched and same", "depthwise"],
)
def test_the_errors_are_at_most_twice_pytorchs(shapes, keywords, place):
    assert_as_accurate(conv2d, functional.conv2d, normal(*shapes), keywords)


def test_an_empty_batch_gives_gradients_of_zero(place):
    y, dx, dw, dbias = results_of(conv2d, normal((0, 8, 5, 5), (4, 8, 3, 3), (4,)), {"stride": 2})
    assert (y.shape, dx.shape, dw.shape, dbias.shape) == ((0, 4, 2, 2), (0, 8, 5, 5), (4, 8, 3, 3), (4,))
    assert not dw.any()
    assert not dbias.any()


@pytest.mark.parametrize("formats", ["nn", "ln", "nl"])
def test_the_result_has_pytorchs_memory_format(formats, place):
    names = {"n": torch.contiguous_format, "l": torch.channels_last}
    tensors = normal((1, 8, 3, 4), (8, 8, 2, 2))
    x, w = (one.contiguous(memory_format=names[name]) for one, name in zip(tensors, formats, strict=True))
    ours, theirs = conv2d(x, w), functional.conv2d(x, w)
    assert ours.stride()[1:] == theirs.stride()[1:]
    gradients = [torch.autograd.grad(y, x, torch.ones(y.shape).to(y))[0] for y in (ours, theirs)]
    assert gradients[0].stride()[1:] == gradients[1].stride()[1:]


def test_autocast_rounds_the_operands_and_gives_gradients_in_f32(place):
    tensors = normal((1, 8, 3, 4), (8, 8, 2, 2), (8,), dtype=torch.float32)
    with torch.autocast(place, torch.bfloat16):
        y = conv2d(*tensors)
    assert torch.equal(y, conv2d(*(one.bfloat16() for one in tensors)))
    y.sum().backward()
    assert {one.grad.dtype for one in tensors} == {torch.float32}
    assert torch.equal(tensors[2].grad, torch.full((8,), 6.0))


def test_it_compiles_with_dynamic_images(place):
    layer = partial(conv2d, stride=(2, 1), padding=1)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for height in (5, 6):
        x, *others = normal((2, 8, height, 4), (8, 8, 1, 3), (8,))
        tensors = [x.contiguous(memory_format=torch.channels_last), *others]
        for found, expected in zip(results_of(compiled, tensors), results_of(layer, tensors), strict=True):
            assert torch.equal(found, expected)
            assert found.stride() == expected.stride()


def test_its_flops_are_counted_as_pytorchs():
    counts = []
    for function in (conv2d, functional.conv2d):
        with FlopCounterMode(display=False) as counter:
            results_of(function, normal((1, 8, 3, 4), (8, 8, 2, 2)))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_gradient_penalty_has_pytorchs_gradients(place):
    def penalty(convolve, x, w, bias):
        y = convolve(x, w, bias, (2, 1), 1)
        gradients = torch.autograd.grad(y.square().sum(), (x, w, bias), create_graph=True)
        return sum(one.square().sum() for one in gradients)

    tensors = normal((1, 4, 4, 3), (4, 4, 2, 2), (4,), dtype=torch.float32)
    exact = results_of(partial(penalty, functional.conv2d), [one.double() for one in tensors])
    for found, expected in zip(results_of(partial(penalty, conv2d), tensors), exact, strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", functional.relu),
        ("gelu", functional.gelu),
        ("gelu_tanh", partial(functional.gelu, approximate="tanh")),
        ("silu", functional.silu),
    ],
)
def test_the_operators_activation_has_a_gradient(activation, function):
    tensors = normal((1, 4, 3, 3), (4, 4, 2, 2), (4,), dtype=torch.float32)
    found = results_of(ops.conv2d, tensors, {"activation": activation, "device": "sim:sm_90a"})
    exact = results_of(lambda *given: function(functional.conv2d(*given)), [one.double() for one in tensors])
    for ours, theirs in zip(found, exact, strict=True):
        torch.testing.assert_close(ours, theirs.float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"padding": "same", "stride": 2}, r"needs a stride of 1, not \(2, 2\)"),
        ({"padding": "full"}, 'not "full"'),
        ({"padding": -1}, '"pad_top" must lie from 0'),
        ({"stride": 0}, '"stride_h" must lie from 1'),
        ({"dilation": (1, 1, 1)}, "one number or two, not 3"),
        ({"groups": 2}, "the input has 4 channels.* need 8"),
        ({"dilation": 3}, "would have no height: the input's is 5"),
        ({"weight": torch.zeros(6, 4, 3).bfloat16()}, r"weight is \(6, 4, 3\)"),
        ({"weight": torch.zeros(6, 4, 3, 3)}, "bf16.* not f32"),
        ({"bias": torch.zeros(6)}, "must hold the input's torch.bfloat16"),
        ({"bias": torch.zeros(5).bfloat16()}, "6.* 5"),
        ({"input": torch.zeros(1, 4, 5, 5).double(), "weight": torch.zeros(6, 4, 3, 3).double()}, "not f64"),
    ],
)
def test_what_pytorch_refuses_is_refused_by_name(change, message):
    arguments = {"input": torch.zeros(1, 4, 5, 5).bfloat16(), "weight": torch.zeros(6, 4, 3, 3).bfloat16()}
    with pytest.raises(ws.Error, match=message):
        conv2d(**arguments | change)
