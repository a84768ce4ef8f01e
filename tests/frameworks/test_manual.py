"""The manual's Python samples run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "page",
    [
        "pytorch.md",
        "adding-an-operator.md",
        "attention.md",
        "attention-backward.md",
        "kv-cache.md",
        "moe.md",
        "decode.md",
        "convolution.md",
        "sampling.md",
        "activations.md",
        "quantization.md",
        "quantized-weights.md",
    ],
)
def test_the_samples_run(page):
    samples = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL
    )
    assert samples
    subprocess.run([sys.executable, "-c", "\n".join(samples)], check=True)
