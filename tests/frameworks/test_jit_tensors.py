"""`@ws.kernel` on PyTorch's tensors."""

import pytest
import torch

import wavesmith as ws


@ws.kernel(threads=64)
def scale(x, y, factor):
    b = ws.current_builder()
    for i in range(b.global_thread_id(), y.extents[0], b.grid_size() * b.threads):
        product = ws.cast(b.load(x.data + i * x.strides[0]), ws.f32) * factor
        b.store(y.data + i * y.strides[0], ws.cast(product, y.format.element))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_strided_tensors(place, dtype):
    x, y = torch.randn(300, dtype=dtype), torch.zeros(600, dtype=dtype)
    scale[2](x, y[1::2], 2.0)
    assert torch.equal(y[1::2], 2 * x)
    assert not y[::2].any()


def test_autograd_sees_which_tensor_was_written(place):
    x, y = torch.ones(8), torch.ones(8)
    scale[1](x, y, 2.0)
    assert (x._version, y._version) == (0, 1)
    with pytest.raises(ws.Error, match="x requires a gradient"):
        scale[1](x.requires_grad_(), y, 2.0)
    with torch.inference_mode():
        z = torch.empty(8)
        scale[1](x, z, 3.0)
    assert z.tolist() == [3] * 8


def test_the_current_stream_orders_the_launch(cuda):
    x = torch.ones(1 << 20, device=cuda)
    scale[64](x, x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x += 1
        scale[64](x, x, 3.0)
    stream.synchronize()
    assert (x == 6).all()


def test_a_tuned_kernel_in_a_graph(cuda, tmp_path):
    tuned = ws.autotune([{"threads": 64}, {"threads": 256}], file=ws.TuningFile(tmp_path / "tuning.json"))(
        scale
    )
    x = torch.ones(1 << 20, device=cuda)
    tuned[64](x, x, 2.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tuned[64](x, x, 2.0)
    graph.replay()
    assert (x == 4).all()
