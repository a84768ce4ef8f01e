"""Runs small kernels of tile values on host arrays."""

import math

import pytest

import wavesmith as ws

SIMULATED = ["sim:sm_90a", "sim:gfx942", "sim:gfx950", "emu:gfx942", "emu:gfx950"]
DEVICES = [*SIMULATED, "cuda"]


def open_device(name):
    if name != "cuda":
        return ws.Device.open(name, check=True)
    if not any(info.name.startswith("cuda") and info.target for info in ws.Device.list()):
        pytest.skip("there is no NVIDIA GPU")
    return ws.Device.open(name)


def format_of(array, element):
    """As much as the array allows."""
    strides = [stride // array.itemsize for stride in array.strides]
    axis = max(index for index, stride in enumerate(strides) if stride == 1)
    multiple = math.gcd(array.shape[axis], 16)
    alignment = math.gcd(multiple * ws.byte_size(element), 16)
    return ws.TensorFormat(
        element,
        array.ndim,
        contiguous_axis=axis,
        alignment=alignment,
        extent_multiple=multiple,
        max_pitch=1 << 16,
    )


def record(device, body, arrays, threads):
    """Each array may come with the element type that it has on the device."""
    b = ws.Builder("kernel", device.target, threads=threads)
    tensors, parameters = [], []
    for index, given in enumerate(arrays):
        array, element = given if isinstance(given, tuple) else (given, None)
        buffer = device.upload(array.ravel("K"), element)
        tensors.append(ws.Tensor(buffer, array.shape, [stride // array.itemsize for stride in array.strides]))
        parameters.append(b.tensor_param(f"x{index}", format_of(array, buffer.element)))
    body(b, *parameters)
    return b.finish(), tensors


def run(device, body, *arrays, threads=128, blocks=1):
    """Runs body(b, *tensors), and gives the arrays as it leaves them."""
    device = open_device(device) if isinstance(device, str) else device
    kernel, tensors = record(device, body, arrays, threads)
    device.load(kernel).launch(blocks, *tensors)
    device.synchronize()
    results = []
    for tensor, given in zip(tensors, arrays, strict=True):
        array = given[0] if isinstance(given, tuple) else given
        flat = tensor.buffer.values() if isinstance(given, tuple) else tensor.buffer.download()
        results.append(flat.reshape(array.shape, order="C" if array.flags.c_contiguous else "F"))
    return results
