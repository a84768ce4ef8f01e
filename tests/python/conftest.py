import numpy as np
import pytest

import wavesmith as ws


@pytest.fixture
def b():
    return ws.Builder("kernel", ws.Target.named("gfx950"), threads=64)


@pytest.fixture
def evaluate():
    """Runs function(b, *values) with a thread for each element of the arrays, and gives its results."""

    def run(function, *arrays, device="sim:gfx950"):
        device = ws.Device.open(device, check=True)
        b = ws.Builder("kernel", device.target, threads=len(arrays[0]))
        buffers = [device.upload(np.asarray(array)) for array in arrays]
        pointers = [b.param(f"x{i}", ws.pointer_to(buffer.element)) for i, buffer in enumerate(buffers)]
        result = function(b, *(b.load(pointer + b.thread_id()) for pointer in pointers))
        b.store(b.param("out", ws.pointer_to(result.type.element)) + b.thread_id(), result)
        out = device.allocate(result.type.element, len(arrays[0]))
        device.load(b.finish()).launch(1, *buffers, out)
        return out.download().tolist()

    return run
