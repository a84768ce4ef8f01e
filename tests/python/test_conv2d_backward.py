"""The gradients of conv2d on small integers, whose sums are exact, against NumPy."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16
from test_conv2d import DEVICES, GPUS, IS_LONG, LONG_DEVICES, channels_last, in_random_layout, open_device

import wavesmith as ws
from wavesmith import ops


class Layer(NamedTuple):
    channels: int
    filters: int
    size: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (1, 1, 1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1
    image: tuple = (7, 6)
    batch: int = 2
    dtype: type = bfloat16
    layout: str = "channels_last"

    def keywords(self):
        padding = self.padding[:2], self.padding[2:]
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}

    def room(self, axis):
        """How far the window can move."""
        padded = self.image[axis] + sum(self.padding[2 * axis : 2 * axis + 2])
        return padded - (self.size[axis] - 1) * self.dilation[axis] - 1


def laid_out(random, values, layer):
    """A view with these values, and all its memory, the rest of which is NaN."""
    values = values.astype(layer.dtype)
    if layer.layout == "random":
        return in_random_layout(random, values)
    view = channels_last(values) if layer.layout == "channels_last" else values
    return view, view


def exact_gradients(layer, x, w, dy):
    top, bottom, left, right = layer.padding
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    padded = padded.reshape(layer.batch, layer.groups, w.shape[1], *padded.shape[2:])
    dy = dy.reshape(layer.batch, layer.groups, layer.filters // layer.groups, *dy.shape[2:])
    grouped = w.reshape(layer.groups, -1, *w.shape[1:])
    dx, dw = np.zeros_like(padded), np.zeros_like(grouped)
    for tap in itertools.product(*map(range, layer.size)):
        firsts = np.multiply(tap, layer.dilation)
        under = ..., *(slice(firsts[i], firsts[i] + layer.room(i) + 1, layer.stride[i]) for i in range(2))
        dx[under] += np.einsum("ngkpq,gkc->ngcpq", dy, grouped[(..., *tap)])
        dw[(..., *tap)] = np.einsum("ngkpq,ngcpq->gkc", dy, padded[under])
    dx = dx[..., top : top + layer.image[0], left : left + layer.image[1]]
    return dx.reshape(x.shape), dw.reshape(w.shape)


def check(layer, device_name, gradients=("dx", "dw"), **options):
    device = open_device(device_name)
    outputs = [layer.room(axis) // layer.stride[axis] + 1 for axis in range(2)]
    shapes = [
        (layer.batch, layer.channels, *layer.image),
        (layer.filters, layer.channels // layer.groups, *layer.size),
        (layer.batch, layer.filters, *outputs),
    ]
    random = np.random.default_rng([*layer.image, *layer.size, layer.filters])
    exact = [random.integers(-3, 4, shape).astype(np.float64) for shape in shapes]
    x, w, dy = (laid_out(random, one, layer)[0] for one in exact)
    expected = dict(zip(("dx", "dw"), exact_gradients(layer, *exact), strict=True))
    keywords = {**layer.keywords(), **options, "device": device}
    for name in gradients:
        out, memory = laid_out(random, np.full(expected[name].shape, np.nan), layer)
        if name == "dx":
            beyond = [layer.room(axis) % layer.stride[axis] for axis in range(2)]
            ops.conv2d_backward_data(dy, w, out=out, output_padding=beyond, **keywords)
        else:
            dbias = np.full(layer.filters, np.nan, np.float32)
            ops.conv2d_backward_weight(x, dy, out=out, dbias=dbias, filter_size=layer.size, **keywords)
            assert np.array_equal(dbias, exact[2].sum((0, 2, 3))), f"dbias of {layer}"
        assert np.array_equal(out, expected[name].astype(layer.dtype)), f"{name} of {layer}"
        assert np.count_nonzero(~np.isnan(memory)) == out.size, f"beside {name} of {layer}"


def random_layer(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    def pair(*choices):
        return pick(*choices), pick(*choices)

    groups, channels, filters = (
        pick(1, 1, 1, 2, 3),
        pick(1, 3, 4, 8, 16, 24, 64, 72),
        pick(1, 3, 4, 8, 16, 40, 64),
    )
    if random.random() < 0.2:
        groups, channels, filters = pick(2, 5, 8, 24, 136), 1, pick(1, 1, 2, 8)
    elif random.random() < 0.15:
        groups, channels, filters = pick(4, 5), *[pick(2, 4, 8)] * 2
    layer = Layer(
        groups * channels,
        groups * filters,
        size=pair(1, 1, 2, 3, 3, 4, 5),
        stride=pair(1, 1, 2, 2, 3, 5),
        padding=(*pair(0, 0, 1, 2, 5), *pair(0, 0, 1, 2, 5)),
        dilation=pick((1, 1), pair(1, 2, 3, 4)),
        groups=groups,
        image=pair(1, 2, 5, 8, 11, 16),
        batch=pick(1, 2, 3),
        dtype=pick(bfloat16, bfloat16, np.float16, np.float32),
        layout=pick("channels_last", "channels_last", "nchw", "random", "random"),
    )
    if random.random() < 0.1:
        layer = layer._replace(size=(1, 1), stride=(1, 1), padding=(0,) * 4)
    return layer if min(layer.room(0), layer.room(1)) >= 0 else random_layer(random)


LAYERS = {
    "four phases": Layer(16, 8, stride=(2, 2)),
    "phases without taps": Layer(16, 8, (1, 1), (2, 2), (0,) * 4),
    "an empty phase": Layer(16, 8, (3, 1), (2, 1), (1, 1, 0, 0), image=(1, 5), layout="nchw"),
    "a dilation that shares a factor with the stride": Layer(16, 8, (3, 1), (4, 1), dilation=(2, 1)),
    "a stem": Layer(3, 16, (7, 7), (2, 2), (3,) * 4),
    "patches": Layer(16, 8, (5, 5), (5, 5), (0,) * 4, image=(11, 10), batch=1),
    "many phases of filters that need padding": Layer(12, 3, (4, 4), (4, 4), (0,) * 4, image=(9, 8), batch=1),
    "many phases of a wide depthwise filter": Layer(
        2, 2, (4, 140), (4, 4), groups=2, image=(6, 141), batch=1
    ),
    "many dilated phases": Layer(8, 8, (9, 7), (7, 10), (20, 0, 1, 3), (2, 4), image=(13, 33), batch=1),
    "pointwise groups": Layer(32, 16, (1, 1), padding=(0,) * 4, groups=2, dtype=np.float32),
    "depthwise": Layer(24, 24, (5, 3), (2, 1), groups=24, image=(19, 17)),
    "no images": Layer(8, 8, batch=0),
}


@pytest.mark.parametrize("device", DEVICES if IS_LONG else DEVICES[:1])
@pytest.mark.parametrize("name", LAYERS)
def test_each_path_is_exact(name, device):
    check(LAYERS[name], device)


@pytest.mark.parametrize("device", DEVICES + (LONG_DEVICES if IS_LONG else []))
def test_random_layers_are_exact(device):
    random = np.random.default_rng([*device.encode()])
    for _ in range(2 if not IS_LONG else 150 if device in DEVICES else 20):
        check(random_layer(random), device)


@pytest.mark.skipif(not IS_LONG, reason="for a long run")
@pytest.mark.parametrize("device", DEVICES)
def test_random_tiles_are_exact(device):
    random = np.random.default_rng([*device.encode()])
    checked = 0
    while checked < 40:
        channels, filters = (int(random.choice([32, 64, 72, 128, 192])) for _ in range(2))
        layer = random_layer(random)._replace(channels=channels, filters=filters, groups=1, dtype=bfloat16)
        options = {
            "tile_m": random.choice([64, 96, 128, 192, 256]),
            "tile_n": random.choice([64, 128, 160, 256]),
        }
        for name, choices in {
            "splits": [2, 3],
            "cluster_m": [2, 4],
            "cluster_n": [2],
            "tile_k": [128],
        }.items():
            if random.random() < 0.25:
                options[name] = random.choice(choices)
        configuration = " ".join(f"{name}={value}" for name, value in options.items())
        try:
            check(layer, device, [random.choice(["dx", "dw"])], configuration=configuration)
        except ws.Error as error:
            if " can have " not in str(error):
                raise
        else:
            checked += 1


def test_random_layers_are_exact_on_a_gpu():
    if not GPUS:
        pytest.skip("needs a GPU")
    random = np.random.default_rng(0)
    for layer in [*LAYERS.values(), Layer(128, 256, image=(28, 28), batch=8)]:
        check(layer, GPUS[0])
    for _ in range(40):
        check(random_layer(random), GPUS[0])


@pytest.mark.parametrize(
    ("device", "fix_up"),
    [("sim:sm_90a", "cluster"), ("sim:sm_90a", "second-kernel"), ("sim:gfx950", "second-kernel")],
)
def test_the_pixels_may_be_split(device, fix_up):
    check(Layer(8, 16, image=(11, 13)), device, ["dw"], configuration={"splits": 3, "fix_up": fix_up})


@pytest.mark.parametrize("options", ["copies_w=1", "copies_w=0", "copies_w=0 tile_k=128 cluster_m=2"])
def test_tma_reads_the_filters_where_they_lie(options):
    layer = Layer(32, 128, (3, 5), (1, 2), groups=2, image=(3, 6), batch=1)
    check(layer, "sim:sm_90a", ["dx"], configuration=options)


def test_the_dilated_filter_of_one_channel():
    x = np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5)
    dy, dilations = (
        np.ones((1, 1, 2, 3), np.float32),
        {"dilation_h": 3, "dilation_w": 2, "device": "sim:gfx942"},
    )
    dw = ops.conv2d_backward_weight(x, dy, filter_size=2, **dilations)
    assert dw.tolist() == [[[[21, 33], [111, 123]]]]
    dx = ops.conv2d_backward_data(dy, np.ones((1, 1, 2, 2), np.float32), **dilations)
    assert dx[0, 0].tolist() == [[1, 1, 2, 1, 1]] * 2 + [[0] * 5] + [[1, 1, 2, 1, 1]] * 2


@pytest.mark.parametrize(
    ("operator", "shapes", "keywords", "message"),
    [
        ("data", [(1, 6, 3, 3), (8, 4, 3, 3)], {}, r'"filters" of "w" must be 6, and it is 8'),
        ("data", [(1, 8, 3, 3), (8, 4, 3, 3)], {"groups": 3}, "8 filters cannot be divided among 3 groups"),
        (
            "data",
            [(1, 8, 3, 3), (8, 4, 3, 3)],
            {"output_padding_w": 1},
            "less than the stride of 1, and it is 1",
        ),
        ("data", [(1, 8, 1, 3), (8, 4, 1, 1)], {"pad_top": 1}, "height of an image .* here it is 0"),
        ("data", [(1, 8, 0, 3), (8, 4, 3, 3)], {}, 'height of "dy" cannot be 0'),
        (
            "data",
            [(1, 8, 3, 3), (8, 4, 3, 3)],
            {"configuration": "copies_w=0"},
            "cannot read w where it lies",
        ),
        ("weight", [(1, 4, 5, 5), (1, 8, 3, 3)], {}, '"filter_size_h" and "filter_size_w" must give'),
        ("weight", [(1, 4, 5, 5), (1, 8, 3, 3)], {"filter_size": (3, 2)}, "must be 4, and it is 3"),
        (
            "weight",
            [(1, 4, 5, 5), (1, 6, 5, 5)],
            {"filter_size": 1, "groups": 3},
            "4 channels .* 3",
        ),
    ],
)
def test_a_wrong_shape_is_refused_with_its_numbers(operator, shapes, keywords, message):
    arrays = [np.zeros(shape, np.float16) for shape in shapes]
    with pytest.raises(ws.Error, match=message):
        getattr(ops, f"conv2d_backward_{operator}")(*arrays, **keywords, device="sim:gfx950")
