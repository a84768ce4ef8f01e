"""An operator that is registered from Python gets all that the library's have."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import wavesmith as ws


def register_fold(name="fold", sign=1.0, configurations=({"threads": 64}, {"threads": 128})):
    """y[i, j] = gain · (x[i, j] + x[i, j + columns / 2]). With another sign, it is wrong."""
    s = ws.Signature()
    s.dtype("dtype", [ws.f32, ws.f16])
    s.input("x", ["rows", "columns"], "dtype", contiguous_rows=True, merging_leading_axes=True)
    s.output("y", ["rows", ("half", "columns / 2")], "dtype", contiguous_rows=True, merging_leading_axes=True)
    s.real("gain", 1, at_run_time=True, within=(-8, 8))
    s.require("columns % 2 == 0 && columns <= 128", 'axis "columns" of "x" must be even, not {columns}.')
    s.shard(["rows"])

    def build(target, spec, configuration):
        b = ws.Builder("fold", target, threads=configuration["threads"])
        x, y = (b.tensor_param(name, ws.TensorFormat(spec.dtype(name))) for name in "xy")
        gain, half, row = b.param("gain", ws.f32), spec.fields["columns"] // 2, ws.cast(b.block_id(), ws.i64)
        with b.when(b.thread_id() < half):
            source = x.data + row * x.strides[0] + b.thread_id()
            total = ws.cast(b.load(source), ws.f32) + ws.cast(b.load(source + half), ws.f32) * sign
            b.store(y.data + row * y.strides[0] + b.thread_id(), ws.cast(total * gain, spec.dtype("y")))
        return ws.BundleLaunch(b.finish(), "rows")

    def reference(call, arrays):
        y = call.number("gain") * np.add(*np.split(arrays["x"], 2, axis=1))
        return {"y": (y, 2**-22 * np.abs(y))}

    return ws.register_operator(
        name,
        s,
        [ws.Implementation("plain", build, configurations=configurations)],
        description="Adds the halves of each row.",
        specialize=lambda call: {"columns": call.axis("columns")},
        reference=reference,
        samples=[{"rows": 3, "columns": 100}, "rows=2 columns=6 dtype=f16 gain=2"],
        generate=lambda call, name, random: random.uniform(1, 2, (call.axis("rows"), call.axis("columns"))),
        flops=lambda call: call.axis("rows") * call.axis("columns"),
    )


@pytest.fixture
def fold():
    return register_fold()


def test_it_is_among_the_operators(fold):
    assert ws.ops.fold is fold
    assert "fold" in ws.operator_names()
    x = np.array([[1, 2, 30, 40]], np.float32)
    assert fold(x, gain=2).tolist() == [[62, 84]]
    with pytest.raises(ws.Error, match='axis "columns" of "x" must be even, not 3'):
        fold(x[:, :3])
    with pytest.raises(ws.Error, match='"gain" must lie from -8 to 8'):
        fold(x, gain=9)


@pytest.mark.parametrize("device", ["sim:sm_90a", "emu:gfx950"])
def test_its_reference_tells_right_from_wrong(fold, device):
    right, wrong = fold.verify_samples(device), register_fold("flawed", -1.0).verify_samples(device)
    assert (right.compared, right.wrong) == (156, 0)
    assert wrong.wrong == 156
    assert 'element (0, 0) of "y"' in wrong.first_wrong


def test_it_is_tuned_and_a_wrong_winner_is_refused(fold, place):
    x = torch.randn(4, 8)
    assert [timing.name for timing in fold.tune(x, store=False).timings] == ["threads=64", "threads=128"]
    with pytest.raises(ws.Error, match="wrong result"):
        register_fold("flawed", -1.0).tune(x, store=False)


def test_its_bundle_is_saved_and_opened(fold, tmp_path):
    ws.save_bundle(fold.bundle("gfx950", rows=1, columns=4), tmp_path / "fold")
    device = ws.Device.open("emu:gfx950")
    x, y = device.upload([1, 2, 30, 40], ws.f32), device.allocate(ws.f32, 2)
    ws.Bundle.open(device, tmp_path / "fold").run(
        ws.Tensor.dense(x, (1, 4)), ws.Tensor.dense(y, (1, 2)), -1.0
    )
    assert y.values().tolist() == [-31, -42]


def test_pytorch_compiles_it_and_counts_its_flops(fold, place):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: ws.ops.fold(x, gain=2) + 1, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in [torch.randn(2, 3, 8), torch.randn(5, 4, 12)]:
            torch.testing.assert_close(compiled(x), 2 * torch.add(*x.chunk(2, -1)) + 1)
    with FlopCounterMode(display=False) as counter:
        fold(x)
    assert counter.get_total_flops() == x.numel()


def test_a_new_definition_replaces_the_old_one():
    x = torch.ones(1, 2)
    for sign, expected in [(1.0, 2), (-1.0, 0)]:
        register_fold(sign=sign)
        assert ws.ops.fold(x).item() == expected
        torch.compiler.reset()
        assert torch.compile(ws.ops.fold, fullgraph=True, backend="aot_eager")(x).item() == expected


def test_mistakes_in_a_definition_are_named():
    with pytest.raises(ws.Error, match='already an operator "rope"'):
        register_fold("rope")
    with pytest.raises(KeyError, match="threads"):
        register_fold(configurations=())(np.ones((1, 2), np.float32))
    s = ws.Signature()
    s.input("x", ["n"], ws.f32)
    s.output("y", ["n"], ws.f32)
    idle = ws.register_operator("idle", s, [ws.Implementation("plain", lambda *_: None)])
    with pytest.raises(ws.Error, match=r"`build` must give a BundleLaunch.* not NoneType"):
        idle(np.ones(2, np.float32))
    with pytest.raises(ws.Error, match="no samples"):
        idle.verify_samples()
