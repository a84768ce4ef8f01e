"""Each example of examples/python/tiles is right, and clean under the checker, on every device."""

import functools
import inspect
import re
import runpy
from pathlib import Path

import pytest
from tile_kernels import DEVICES, open_device

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/python/tiles").glob("*.py"))


@functools.cache
def names_of(path):
    return runpy.run_path(str(path))


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_right_and_clean(path, name):
    device = open_device(name)
    names_of(path)["check"](device)
    assert not device.is_simulated or device.report().is_clean


def test_no_kernel_names_a_lane_or_a_chip():
    assert len(EXAMPLES) == 9
    for path in EXAMPLES:
        kernel = inspect.getsource(names_of(path)[path.stem].__wrapped__)
        assert not re.search(r"lane|thread_id|wave_|target|hopper|amd|current_builder", kernel), path.name
