"""`dot` and the pipelined loop, as Python spells them. tests/tile/dot_test.cpp has the sweeps."""

import numpy as np
import pytest
from tile_kernels import DEVICES, open_device, record, run

import wavesmith as ws


@pytest.mark.parametrize("device", DEVICES)
def test_a_matmul_dequantises_its_weights_in_registers(device):
    m, n, k = 16, 64, 128

    def matmul(b, x, w, out):
        sums = b.var(ws.zeros((m, n)))
        inputs = [ws.tiles(x, (1, 0, None), (m, 64)), ws.tiles(w, (0, None), (n, 32))]
        for step, (a, packed) in ws.pipelined(k // 64, inputs):
            weights = ws.unpack4(ws.load(packed), ws.Format4.int4, a.dtype) * ws.cast(step + 1, ws.f16)
            sums.value = ws.dot(a, weights.T, sums)
        ws.store(out, (0, 0), sums)

    random = np.random.default_rng(0)
    x, w = random.integers(-3, 4, (2, m, k)).astype(np.float16), random.integers(-8, 8, (n, k))
    arrays = x, (w[:, ::2] & 15 | w[:, 1::2] << 4).astype(np.uint8), np.zeros((m, n), np.float32)
    np.testing.assert_array_equal(run(device, matmul, *arrays)[2], x[1] @ (w * np.repeat([1, 2], 64)).T)
    # Shared memory has room for the three stages, and none for the unpacked weights.
    kernel, _ = record(open_device(device), matmul, arrays, 128)
    assert kernel.shared_bytes <= 3 * (m * 64 * 2 + n * 32) + 2048


def test_mistakes_name_the_line():
    b = ws.Builder("refused", ws.Target.named("sm_90a"))
    x = b.tensor_param("x", ws.TensorFormat(ws.f16))
    with pytest.raises(ws.Error, match=r"test_dot\.py.*Tiles and SharedTiles, not .*TensorParam"):
        ws.dot(x, ws.zeros((8, 8)))
    with pytest.raises(ws.Error, match=r"(?s)test_dot\.py.*in Python None"):
        ws.tiles(x, (0, 0), (8, 8))
