import pytest
import torch

import wavesmith

GPUS = [gpu.name for gpu in wavesmith.Device.list() if gpu.target and gpu.name.startswith(("cuda", "hip"))]


@pytest.fixture
def cuda():
    if not GPUS or not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """Where PyTorch makes its tensors."""
    with torch.device(request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"):
        yield request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
