"""`conv2d` on small integers, whose results are exact, so that no slip hides in a tolerance."""

import mmap
import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

import wavesmith as ws
from wavesmith import ops

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
GPUS = [gpu.name for gpu in ws.Device.list() if gpu.target and gpu.name.startswith(("cuda", "hip"))]
DEVICES = ["sim:sm_90a", "sim:gfx950", "sim:gfx942", "sim:sm_80"]
LONG_DEVICES = ["sim:sm_89", "emu:gfx950", "emu:gfx942", "emu:gfx90a"]
NO_GPU = pytest.param(None, marks=pytest.mark.skip(reason="it needs a GPU"))


def open_device(name):
    return ws.Device.open(name) if name in GPUS else ws.Device.open(name, check=True)


def exact(x, w, bias=None, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *padding])
    spans = [(taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axis=(2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    parts = [
        np.tensordot(own, filters, axes=([1, 4, 5], [1, 2, 3]))
        for own, filters in zip(
            np.split(windows, groups, 1), np.split(w.astype(np.float64), groups), strict=True
        )
    ]
    y = np.concatenate(parts, axis=3) + (0 if bias is None else bias.astype(np.float64))
    return y.transpose(0, 3, 1, 2)


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def is_channels_last(array):
    return array.transpose(0, 2, 3, 1).flags.c_contiguous


def in_random_layout(random, array):
    """A view with the array's values. What lies between its elements is NaN."""
    kind = random.choice(["dense", "dense", "dense", "planar", "gaps", "gaps", "any"])
    order = {"planar": (0, 1, 2, 3), "any": tuple(random.permutation(4))}.get(kind, (0, 2, 3, 1))
    margins = random.choice([0, 8, 8, 1, 4], 4) * (kind in ("gaps", "any")) * (np.arange(4) > 0)
    steps = random.choice([1, 1, -1, 2], 4) if kind == "any" else np.ones(4, int)
    sizes = [array.shape[axis] * abs(steps[axis]) + margins[axis] for axis in order]
    whole = np.full(sizes, np.nan, array.dtype).transpose(np.argsort(order))
    view = whole[tuple(slice(margin, None) for margin in margins)][
        tuple(slice(None, None, step) for step in steps)
    ]
    view[...] = array
    return view, whole


def integers(random, shape, dtype):
    return random.integers(-2, 3, shape).astype(dtype)


def random_geometry(random):
    """The shapes of x and w, and the keywords."""
    kind = random.choice(
        ["usual", "usual", "pointwise", "few channels", "groups", "narrow groups", "depthwise"]
    )
    groups = int({"groups": random.integers(2, 5), "depthwise": random.choice([3, 16, 24, 136])}.get(kind, 1))
    channels = {"few channels": random.integers(1, 8), "depthwise": 1}.get(
        kind, random.choice([8, 12, 16, 24, 32, 64, 72, 128])
    )
    filters = random.choice([1, 1, 1, 2] if kind == "depthwise" else [1, 6, 8, 24, 64, 72, 136])
    if kind == "narrow groups":
        groups, channels = int(random.choice([4, 5, 36])), random.choice([2, 4, 8])
        filters = channels
    taps = [int(random.choice([1, 2, 3, 3, 4, 5, 7] if channels < 32 else [1, 2, 3])) for _ in range(2)]
    if random.random() < 0.1 and channels < 16:
        taps[random.integers(2)] = int(random.integers(27, 36))
    stride, dilation = ([int(random.choice([1, 1, 1, 1, 2, 2, 3, 9])) for _ in range(2)] for _ in range(2))
    padding = [tuple(int(random.choice([0, 0, 1, 1, 2, 3, 11])) for _ in range(2)) for _ in range(2)]
    if kind == "pointwise":
        taps, stride, padding = [1, 1], [1, 1], [(0, 0), (0, 0)]
    sides = [
        max((taps[axis] - 1) * dilation[axis] + 1 - sum(padding[axis]), 1) + int(random.integers(0, 14))
        for axis in range(2)
    ]
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (random.integers(1, 4), groups * channels, *sides), (groups * filters, channels, *taps), keywords


def random_configuration(random, target, w, keywords):
    """The default one, or one that takes another of the GEMM's main loops or schedules."""
    if random.random() < 0.3:
        return ""
    if w.shape[1] == 1 and keywords["groups"] > 1 and w.shape[3] <= 32:
        shares_rows = keywords["stride"][0] == keywords["dilation"][0] == 1
        return "rows=2" if shares_rows else f"columns={random.choice([1, 4, 8])}"
    if keywords["groups"] >= 4 and w.shape[0] == keywords["groups"] * w.shape[1] and w.shape[1] <= 8:
        return ""  # The layouts decide which kernel it is.
    choices = [
        "splits=3 fix_up=second-kernel",
        "blocks=2",
        "tile_m=64 tile_n=64 stages=2",
        "tile_m=128 tile_n=128",
    ]
    if w.dtype != np.float32:
        choices += ["tile_m=256 tile_n=128", "tile_m=128 tile_n=256 blocks=1"]
    if w.dtype != np.float32 and target.has(ws.Feature.wgmma):
        choices += ["splits=2 fix_up=cluster", "swapped=1 tile_m=40", "ping_pong=1 blocks=2", "cluster_m=2"]
    if w.dtype != np.float32 and target.has(ws.Feature.transposed_lds_reads):
        choices += ["tile_m=256 tile_n=256 tile_k=64", "tile_m=256 tile_n=256 tile_k=32"]
    return str(random.choice(choices))


@pytest.mark.parametrize("seed", range(150 if IS_LONG else 6))
@pytest.mark.parametrize("name", [*DEVICES, *(LONG_DEVICES if IS_LONG else ()), *GPUS])
def test_random_problems_layouts_and_configurations_are_exact(name, seed):
    random, device = np.random.default_rng([seed, *name.encode()]), open_device(name)
    dtype = [bfloat16, bfloat16, np.float16, np.float32][random.integers(4)]
    x_shape, w_shape, keywords = random_geometry(random)
    x, w = (in_random_layout(random, integers(random, shape, dtype))[0] for shape in (x_shape, w_shape))
    bias = (
        integers(random, w_shape[0], [dtype, np.float32][random.integers(2)])
        if random.random() < 0.6
        else None
    )
    expected = exact(x, w, bias, **keywords)
    if random.random() < 0.3:
        keywords["activation"], expected = "relu", np.maximum(expected, 0)
    keywords["tf32"] = bool(dtype == np.float32 and random.random() < 0.3)
    y, around = in_random_layout(random, np.full(expected.shape, np.nan, dtype))
    keywords |= {"out": y, "device": device}
    keywords["configuration"] = random_configuration(random, device.target, w, keywords)
    description = f"{[(one.shape, one.strides) for one in (x, w, y)]} {y.dtype} {keywords | {'out': None}}"
    try:
        ops.conv2d(x, w, bias, **keywords)
    except ws.Error as error:
        pytest.fail(f"{description}\n{error}")
    assert np.array_equal(y, expected.astype(dtype)), description
    assert np.count_nonzero(~np.isnan(around)) == y.size, description
    assert name in GPUS or not device.report().findings, description


@pytest.mark.parametrize("name", [*DEVICES, "emu:gfx950", *GPUS])
def test_one_channel_with_a_dilation(name):
    x = np.arange(25).reshape(1, 1, 5, 5).astype(np.float16)
    y = ops.conv2d(x, np.ones((1, 1, 2, 2), np.float16), dilation=(3, 2), device=open_device(name))
    assert y.tolist() == [[[[34, 38, 42], [54, 58, 62]]]]


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_a_nan_reaches_only_the_windows_and_the_group_that_hold_it(groups):
    """The channels, the image and K are all padded with zeros, and never with other data."""
    random = np.random.default_rng(groups)
    x, w = integers(random, (2, 6, 5, 6), np.float16), integers(random, (6, 6 // groups, 2, 3), np.float16)
    x[0, 3, 4, 0] = np.nan
    keywords = {"padding": ((1, 1), (1, 0)), "groups": groups}
    expected = np.maximum(exact(x, w, **keywords), 0)
    y = ops.conv2d(x, w, activation="relu", device="sim:gfx950", **keywords)
    assert np.count_nonzero(np.isnan(expected)) == 4 * 6 // groups
    np.testing.assert_array_equal(y, expected)


def test_the_result_is_channels_last_if_an_operand_is():
    random = np.random.default_rng(0)
    x, w = integers(random, (2, 8, 4, 5), bfloat16), integers(random, (8, 8, 3, 3), bfloat16)
    expected = exact(x, w)
    for image, filters in [(x, w), (channels_last(x), w), (x, channels_last(w))]:
        y = ops.conv2d(image, filters, device="sim:gfx942")
        assert np.array_equal(y, expected)
        assert (y.flags.c_contiguous, is_channels_last(y)) == (
            (True, False) if image is x and filters is w else (False, True)
        )
    one = ops.conv2d(channels_last(x)[1], w, device="sim:gfx942")
    assert np.array_equal(one, expected[1])
    assert is_channels_last(one[None])


@pytest.mark.parametrize(
    ("settings", "kernels"),
    [
        ({}, ["conv2d"]),
        ({"filter_height": 1}, ["conv2d"]),
        ({"channels": 3}, ["conv2d_pack_x", "conv2d_pack_w", "conv2d"]),
        ({"channels_last": "x,y"}, ["conv2d_pack_w", "conv2d"]),
        ({"groups": 64, "group_channels": 1, "channels_last": "none"}, ["conv2d"]),
    ],
)
def test_it_copies_only_what_it_cannot_load(settings, kernels):
    spec = ops.conv2d.bundle("gfx950", **{"channels": 64, "height": 256, "filters": 64} | settings)
    assert [launch.kernel.name for launch in spec.variants[-1].launches] == kernels


def test_a_bundle_takes_any_size_and_refuses_another_layout():
    random, device = np.random.default_rng(0), open_device("sim:sm_90a")
    bundle = ws.Bundle(device, ops.conv2d.bundle("sm_90a", channels=8, height=30, filters=16, dtype="f16"))
    w = integers(random, (16, 8, 3, 3), np.float16)

    def uploaded(image):
        _, channels, height, width = image.shape
        buffer = device.upload(image.transpose(0, 2, 3, 1).flatten())
        return ws.Tensor(buffer, image.shape, [height * width * channels, 1, width * channels, channels])

    for shape in [(1, 8, 3, 3), (3, 8, 9, 14)]:
        x = integers(random, shape, np.float16)
        expected = exact(x, w)
        y = uploaded(np.zeros(expected.shape, np.float16))
        bundle.run(uploaded(x), uploaded(w), y)
        assert np.array_equal(y.buffer.download(), expected.transpose(0, 2, 3, 1).flatten())
    with pytest.raises(
        ws.Error, match=r'"y" that is channels-last without gaps.*strides \(1344, 84, 12, 1\)'
    ):
        bundle.run(uploaded(x), uploaded(w), ws.Tensor.dense(y.buffer, y.extents))


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("name", ["sim:sm_90a", "emu:gfx950", "sim:gfx942"])
def test_images_that_lie_more_than_4_gib_apart(name, groups):
    random, apart = np.random.default_rng(0), 2**32 + 2**12
    memory = np.frombuffer(mmap.mmap(-1, apart + 2**12), np.float16)  # Only the pages that are touched exist.
    x, y = (
        np.lib.stride_tricks.as_strided(memory[first:], (2, 8, 4, 5), (apart, 2, 80, 16))
        for first in (0, 512)
    )
    x[...], w = integers(random, x.shape, np.float16), integers(random, (8, 8 // groups, 3, 3), np.float16)
    keywords = {"padding": ((1, 1), (1, 1)), "groups": groups}
    ops.conv2d(x, w, out=y, device=ws.Device.open(name), **keywords)
    assert np.array_equal(y, exact(x, w, **keywords))


@pytest.mark.parametrize(
    ("x", "w", "keywords", "message"),
    [
        (
            (1, 6, 5, 5),
            (4, 5, 3, 3),
            {},
            "the input has 6 channels, and 1 group.* with 5 channels each need 5",
        ),
        (
            (1, 6, 5, 5),
            (4, 2, 3, 3),
            {"groups": 2},
            "has 6 channels, and 2 group.* with 2 channels each need 4",
        ),
        ((1, 6, 5, 5), (4, 2, 3, 3), {"groups": 3}, "4 filters cannot be divided among 3 groups"),
        (
            (1, 6, 2, 5),
            (4, 6, 3, 3),
            {"stride": 2},
            "no height: the input's is 2, or 2 with .* of 3 .* spans 3",
        ),
        (
            (1, 6, 9, 4),
            (4, 6, 3, 3),
            {"dilation": 3, "padding": 1},
            "no width: the input's is 4, or 6 .* spans 7",
        ),
        ((1, 6, 0, 5), (4, 6, 1, 1), {"padding": 1}, "the height of an image is 1 to .*, and here it is 0"),
        ((1, 6, 5, 5), (0, 6, 3, 3), {}, "the filters cannot be empty, and they are 0.6.3.3"),
        ((1, 6, 5, 5), (4, 6, 3, 3), {"stride": (1, 0)}, '"stride_w" must lie from 1'),
        ((1, 6, 5, 5), (4, 6, 3, 3), {"padding": -1}, '"pad_top" must lie from 0'),
        ((1, 6, 5, 5), (4, 6, 3, 3), {"groups": 0}, '"groups" must lie from 1'),
        (
            (1, 6, 5, 5),
            (4, 6, 3, 3),
            {"bias": np.zeros(3, np.float16)},
            '"bias" must have 4 elements.* has 3',
        ),
        ((1, 8, 5, 5), (8, 8, 3, 3), {"configuration": "fix_up=last-block"}, "`cluster` or `second-kernel`"),
    ],
)
def test_bad_arguments_are_refused_by_their_numbers(x, w, keywords, message):
    with pytest.raises(ws.Error, match=message):
        ops.conv2d(np.zeros(x, np.float16), np.zeros(w, np.float16), device="sim:gfx950", **keywords)


# The batch, the channels, the side, the filters, their side, the stride and the groups.
REAL_LAYERS = [
    (32, 3, 224, 64, 7, 2, 1),
    (32, 64, 56, 64, 3, 1, 1),
    (32, 256, 56, 512, 1, 2, 1),
    (32, 128, 56, 128, 3, 2, 1),
    (32, 1024, 14, 256, 1, 1, 1),
    (1, 512, 7, 512, 3, 1, 1),
    (2, 4, 128, 320, 3, 1, 1),
    (2, 320, 64, 320, 3, 1, 1),
    (2, 2560, 8, 1280, 3, 1, 1),
    (1, 128, 512, 3, 3, 1, 1),
    (5, 256, 1024, 128, 3, 1, 1),  # Its x takes more than 2 GiB.
    (8, 128, 56, 128, 3, 1, 32),
    (8, 96, 56, 96, 7, 1, 96),
    (8, 144, 56, 144, 3, 2, 144),
]


@pytest.mark.parametrize("is_planar", [False, True])
@pytest.mark.parametrize("layer", REAL_LAYERS, ids=str)
@pytest.mark.parametrize("name", GPUS or [NO_GPU])
def test_real_layers_match_the_reference(name, layer, is_planar):
    batch, channels, side, filters, taps, stride, groups = layer
    random = np.random.default_rng(0)
    x = np.resize(random.standard_normal(1000003).astype(bfloat16), (batch, side, side, channels)).transpose(
        0, 3, 1, 2
    )
    w = (
        random.standard_normal((filters, taps, taps, channels // groups))
        .astype(bfloat16)
        .transpose(0, 3, 1, 2)
    )
    if is_planar:
        x, w = np.ascontiguousarray(x), np.ascontiguousarray(w)
    bias = random.standard_normal(filters).astype(bfloat16)
    result = ops.conv2d.verify(x, w, bias, stride=stride, padding=taps // 2, groups=groups, device=name)
    assert result.wrong == 0, result.first_wrong
