import os
import sys

import gpt2
import numpy as np
import pytest


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(step, *options):
        program = os.environ.get("WAVESMITH_PROGRAM", str(gpt2.PROGRAM))
        monkeypatch.setattr(sys, "argv", ["gpt2.py", step, str(tmp_path), "--program", program, *options])
        return gpt2.main()

    return run


def test_multiplying_needs_only_numpy(example, monkeypatch, tmp_path, capfd):
    for package in ["huggingface_hub", "safetensors", "tokenizers"]:
        monkeypatch.setitem(sys.modules, package, None)
    generator = np.random.default_rng(0)
    np.save(tmp_path / gpt2.EMBEDDINGS_FILE, generator.normal(size=(5, 96)))
    np.save(tmp_path / gpt2.WEIGHTS_FILE, generator.normal(size=(96, 40)))
    assert example("multiply") == 0
    assert "every element is within" in capfd.readouterr().out


@pytest.mark.download
def test_real_weights(example, tmp_path):
    status = example("save")
    if status == gpt2.STATUS_NO_HUB:
        pytest.skip("Hugging Face cannot be reached")
    assert status == 0
    assert np.load(tmp_path / gpt2.WEIGHTS_FILE).shape == (768, 2304)
    for device in ["sim:gfx942", "sim:gfx950", "sim:sm_90a"]:
        assert example("multiply", "--device", device) == 0
