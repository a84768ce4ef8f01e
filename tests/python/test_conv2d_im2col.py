"""`conv2d` and its gradients where TMA's im2col mode loads the patches, and that mode from Python."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from test_conv2d import GPUS, IS_LONG, NO_GPU, channels_last, exact, in_random_layout, integers, open_device
from test_conv2d_backward import Layer, check

import wavesmith as ws
from wavesmith import hopper, ops

HOPPERS = [gpu.name for gpu in ws.Device.list() if gpu.name in GPUS and gpu.target.has(ws.Feature.tma)]
on_hopper = pytest.mark.parametrize("name", ["sim:sm_90a", *(HOPPERS or [NO_GPU])])

# With those that a gather cannot have: a multicast of the patches, three consumers, and the largest tiles.
CONFIGURATIONS = [
    "",
    "cluster_n=2 cluster_m=2 blocks=4",
    "splits=3 fix_up=second-kernel",
    "swapped=1 tile_m=32 cluster_n=4",
    "splits=2 fix_up=cluster",
    "ping_pong=1 blocks=2",
    "tile_m=192 tile_n=64 swapped=0",
    "tile_m=256 tile_n=192 swapped=0",
    "tile_m=96 tile_n=128 tile_k=128 swapped=1",
]


def random_layer(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    def pair(*choices):
        return pick(*choices), pick(*choices)

    groups = pick(1, 1, 1, 2)
    layer = Layer(
        groups * pick(32, 64, 64, 96, 128),
        groups * pick(32, 64, 96),
        size=(pick(2, 3), pick(1, 2, 3, 4))[:: pick(1, -1)],
        stride=pair(1, 1, 1, 2, 2, 3, 8),
        padding=(*pair(0, 1, 1, 2, 5), *pair(0, 1, 1, 2, 5)),
        dilation=pair(1, 1, 2, 3),
        groups=groups,
        image=pair(1, 2, 5, 8, 11),
        batch=pick(1, 2, 3),
        dtype=pick(bfloat16, np.float16),
        layout=pick("channels_last", "random"),
    )
    return layer if min(layer.room(0), layer.room(1)) >= 0 else random_layer(random)


def check_forward(layer, name, **options):
    random, device = np.random.default_rng(layer.channels), open_device(name)
    shapes = (
        (layer.batch, layer.channels, *layer.image),
        (layer.filters, layer.channels // layer.groups, *layer.size),
    )
    x, w = (integers(random, shape, layer.dtype) for shape in shapes)
    x = in_random_layout(random, x)[0] if layer.layout == "random" else channels_last(x)
    bias = integers(random, layer.filters, np.float32)
    y = ops.conv2d(x, channels_last(w), bias, device=device, **layer.keywords(), **options)
    assert np.array_equal(y, exact(x, w, bias, **layer.keywords()).astype(layer.dtype)), layer


@pytest.mark.parametrize("seed", range(180 if IS_LONG else 4))
@on_hopper
def test_random_layers_and_their_gradients_are_exact(name, seed):
    layer = random_layer(np.random.default_rng(seed))
    configuration = f"im2col=1 {CONFIGURATIONS[seed % len(CONFIGURATIONS)]}"
    check_forward(layer, name, configuration=configuration)
    check(layer, name, ["dw"], configuration=configuration)
    check(layer, name, ["dx"])


@pytest.mark.parametrize(
    "layer",
    [
        Layer(32, 32, (3, 1), (2, 1), (1, 1, 0, 0), image=(1, 5)),
        Layer(32, 32, batch=0),
        Layer(16, 16, (2, 2), dtype=np.float32),
        Layer(32, 32, (1, 2), padding=(0, 0, 128, 0), dilation=(1, 128), image=(2, 3), batch=1),
    ],
    ids=["an empty phase", "no images", "tf32", "the farthest corners"],
)
@on_hopper
def test_edge_cases(name, layer):
    tf32 = layer.dtype == np.float32
    check_forward(layer, name, configuration="im2col=1", tf32=tf32)
    check(layer, name, tf32=tf32)


def uses_im2col(operator, **settings):
    spec = operator.bundle("sm_90a", **settings)
    return any("offsets=2" in str(launch.kernel) for launch in spec.variants[-1].launches)


def test_it_is_the_default_within_its_limits():
    layer = {"channels": 64, "height": 32, "width": 32, "filters": 64}
    assert uses_im2col(ops.conv2d, **layer)
    assert uses_im2col(ops.conv2d_backward_weight, **layer, filter_size_h=3, filter_size_w=3)
    assert uses_im2col(
        ops.conv2d_backward_data, group_channels=64, dy_height=8, dy_width=8, filters=64, filter_height=3
    )
    assert not uses_im2col(ops.conv2d, **layer, stride_w=9)
    assert not uses_im2col(ops.conv2d, **layer, configuration="im2col=0")


def test_im2col_0_holds_for_every_phase_of_a_data_gradient():
    layer = {"group_channels": 64, "dy_height": 8, "dy_width": 8, "filters": 64, "filter_height": 3}
    assert not uses_im2col(ops.conv2d_backward_data, **layer, stride_h=2, configuration="im2col=0")
    check(Layer(64, 64, stride=(2, 1)), "sim:sm_90a", ["dx"], configuration="im2col=0")


@pytest.mark.parametrize(
    ("layer", "name", "message"),
    [
        (Layer(48, 8), "sim:sm_90a", "a multiple of 64 bytes, and they are 96"),
        (Layer(32, 8, stride=(1, 9)), "sim:sm_90a", "`stride` must be 1 to 8, not 9"),
        (Layer(32, 8, padding=(0, 0, 129, 0)), "sim:sm_90a", "`pad_before` must be -127 to 128, not 129"),
        (Layer(32, 8, dtype=np.float32), "sim:sm_90a", "f32 needs `tf32`"),
        (Layer(32, 8), "sim:gfx950", "gfx950 has no TMA"),
    ],
)
def test_asking_for_it_beyond_its_limits_names_the_limit(layer, name, message):
    with pytest.raises(ws.Error, match=f'cannot have "im2col=1": .*{message}'):
        check_forward(layer, name, configuration="im2col=1")


def loaded_pixels(device, start):
    """What `start` loads of two images of 4 by 4, whose pixels hold their numbers from 1."""
    b = ws.Builder("pixels", device.target, threads=1)
    x, out = (
        b.tensor_param("x", ws.TensorFormat(ws.i32, rank=4, alignment=16)),
        b.param("out", ws.pointer_to(ws.i32)),
    )
    landed = b.shared("landed", ws.u64, 1)
    hopper.mbarrier_init(landed, 1)
    hopper.fence_mbarrier_init(b)
    b.barrier()
    hopper.mbarrier_arrive(landed, 16 * 32)
    tile = start(b, x, landed)
    hopper.mbarrier_wait(landed, 0)
    for pixel in range(16):
        b.store(out + pixel, b.load(tile + 8 * pixel))
    images, result = device.upload(np.arange(1, 33).repeat(8), ws.i32), device.allocate(ws.i32, 16)
    device.load(b.finish()).launch(1, ws.Tensor.dense(images, (2, 4, 4, 8)), result)
    return result.download().tolist()


@on_hopper
def test_the_instruction_and_the_view_from_python(name):
    def by_instruction(b, x, landed):
        tile = b.shared("tile", ws.i32, 16 * 8, 128)
        pixels = hopper.im2col_map(x, 16, 8, [hopper.Im2colAxis(lower=-1, upper=-1)] * 2)
        hopper.tma_load_im2col(tile, pixels, [0, 1, 2, 0], [0, 0], landed)
        return tile

    def by_view(b, x, landed):
        view = hopper.im2col_view(x, 8, [hopper.FilterAxis(taps=3, pad_before=1, pad_after=1)] * 2)
        loader = ws.TileLoader(b, view, (16, 8), swizzle_bytes=0)
        tile = ws.SharedTile(b, "tile", loader.format)
        loader.start(ws.TileIndex(0, 0, shift=(11, 0)), tile, landed)
        return tile.base

    # Triton's im2col tutorial asserts this result of the same load on a GPU.
    expected = [7, 0, 9, 10, 11, 0, 0, 0, 0, 0, 17, 18, 19, 0, 21, 22]
    assert loaded_pixels(open_device(name), by_instruction) == expected
    assert loaded_pixels(open_device(name), by_view) == expected
