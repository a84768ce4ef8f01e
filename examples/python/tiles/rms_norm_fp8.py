"""RMSNorm of x + residual, quantised to fp8 with a scale for each row. The sum is stored too."""

import sys

import ml_dtypes
import numpy as np

import wavesmith as ws
from wavesmith import Const, TensorParam


@ws.kernel
def rms_norm_fp8(
    x: TensorParam,
    residual: TensorParam,
    weight: TensorParam,
    total: TensorParam,
    y: TensorParam,
    scales: TensorParam,
    epsilon: float,
    columns: Const[int],
    largest: Const[float],
) -> None:
    row, shape = (ws.block_id(), 0), (1, columns)
    h = ws.load(x, row, shape).to(ws.f32) + ws.load(residual, row, shape).to(ws.f32)
    ws.store(total, row, h)
    h *= ws.fast_rsqrt((h * h).sum() * (1 / columns) + epsilon) * ws.load(weight, 0, shape).to(ws.f32)
    scale = ws.max(abs(h).max(), 1e-12) * (1 / largest)
    ws.store(scales, ws.block_id(), scale)
    ws.store(y, row, ws.fast_divide(h, scale))


def check(device: ws.Device) -> None:
    random = np.random.default_rng(0)
    x, residual = random.standard_normal((2, 3, 1200)).astype(ml_dtypes.bfloat16)
    weight = random.standard_normal(1200).astype(ml_dtypes.bfloat16)
    formats = {ws.e4m3: (ml_dtypes.float8_e4m3fn, 448), ws.e4m3fnuz: (ml_dtypes.float8_e4m3fnuz, 240)}
    fp8, largest = formats[device.target.native_e4m3]
    total, y, scales = np.empty_like(x), np.empty(x.shape, fp8), np.empty(3, np.float32)
    rms_norm_fp8[len(x)](x, residual, weight, total, y, scales, 1e-5, 1200, largest, device=device)

    h = x.astype(np.float32) + residual.astype(np.float32)
    np.testing.assert_array_equal(total, h.astype(total.dtype))
    h *= weight.astype(np.float32) / np.sqrt((h * h).mean(axis=1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(scales, abs(h).max(axis=1) / largest, rtol=1e-5)
    np.testing.assert_allclose(y.astype(np.float32), h / scales[:, None], rtol=2**-4, atol=2**-10)


if __name__ == "__main__":
    check(ws.Device.open(*sys.argv[1:]))
