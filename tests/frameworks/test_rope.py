"""`ops.rope` against a worked example, and against the models of `transformers`."""

import numpy as np
import pytest
import torch

from wavesmith import ops


@pytest.mark.parametrize("device", ["auto", "sim:sm_90a", "emu:gfx942"])
def test_a_partial_rotation_takes_its_pairs_and_frequencies_from_the_rotated_part(device):
    x = np.array([[[1, 1, 0, 0, 5, 6, 7, 8]]], np.float32)
    result = ops.rope(x, np.array([1]), rotary_dim=4, device=device)
    np.testing.assert_allclose(result[0, 0], [0.5403, 0.99995, 0.8415, 0.0100, 5, 6, 7, 8], atol=5e-5)


def test_interleaved_pairs_are_complex_numbers(place):
    x, positions = torch.randn(5, 3, 16), torch.tensor([0, 1, 7, 4000, 131071])
    angles = positions[:, None, None] * 500.0 ** (torch.arange(8, dtype=torch.float64) / -8)
    turned = torch.view_as_complex(x.double().unflatten(-1, (8, 2))) * torch.polar(angles * 0 + 1, angles)
    result = ops.rope(x, positions, base=500, interleaved=True)
    torch.testing.assert_close(result, torch.view_as_real(turned).flatten(-2).float())


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "yarn", "factor": 8.0},
        {"rope_type": "yarn", "factor": 8.0, "beta_fast": 16.0, "truncate": False},
    ],
    ids=["linear", "llama3", "yarn", "yarn with a free ramp"],
)
def test_scaling_is_that_of_transformers(scaling):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    keywords = {"scaling" if name == "rope_type" else name: value for name, value in scaling.items()}
    if scaling["rope_type"] != "linear":
        keywords["original_length"] = 1024
        scaling = scaling | {"original_max_position_embeddings": 1024}
    config = llama.LlamaConfig(
        head_dim=64, max_position_embeddings=8192, rope_parameters=scaling | {"rope_theta": 5e4}
    )
    x, positions = torch.randn(4, 2, 64), torch.tensor([0, 3, 200, 1500])
    cosines, sines = llama.LlamaRotaryEmbedding(config)(x, positions[None])
    expected, _ = llama.apply_rotary_pos_emb(x, x, cosines[0], sines[0])
    # Their angles are products in f32.
    torch.testing.assert_close(ops.rope(x, positions, base=5e4, **keywords), expected, atol=1e-3, rtol=0)


def test_a_position_that_is_too_large_for_its_angle_gives_nan():
    result = ops.rope(np.ones((3, 1, 4), np.float32), np.array([2**31, 2**40, -(2**62)]), rotary_dim=2)
    assert np.isnan(result[:, 0]).tolist() == [[False] * 4, *[[True, True, False, False]] * 2]
