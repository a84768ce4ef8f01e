"""`gated_activation` and `embedding`."""

import math

import numpy as np
import pytest

import wavesmith as ws
from wavesmith import ops

DEVICE = "sim:sm_90a"
FORMULAS = {
    "silu": lambda g, u: g / (1 + np.exp(-g)) * u,
    "gelu": lambda g, u: g * (1 + np.vectorize(math.erf)(g / math.sqrt(2))) / 2 * u,
    "gelu_tanh": lambda g, u: g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2 * u,
    "gpt_oss": lambda g, u: g.clip(max=7) / (1 + np.exp(-1.702 * g.clip(max=7))) * (u.clip(-7, 7) + 1),
}


@pytest.mark.parametrize("activation", FORMULAS)
def test_each_layout_gives_the_formula(activation):
    gate, up = np.random.default_rng(0).standard_normal((2, 2, 3, 20), np.float32) * 5
    exact = FORMULAS[activation](gate.astype(np.float64), up.astype(np.float64))
    for keywords in [
        {"x": np.concatenate([gate, up], -1)},
        {"x": np.stack([gate, up], -1).reshape(2, 3, 40), "interleaved": True},
        {"x": gate, "up": up, "out": gate},
    ]:
        y = ops.gated_activation(**keywords, activation=activation, device=DEVICE)
        np.testing.assert_allclose(y, exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("activation", "expected"), [("silu", -99.995), ("gpt_oss", -90)])
def test_the_limit_clamps_numbers_and_passes_nan(activation, expected):
    x = np.array([[20, -30], [np.inf, -np.inf], [np.nan, 1], [1, np.nan]], np.float32)
    y = ops.gated_activation(x, activation=activation, limit=10, device=DEVICE)
    np.testing.assert_allclose(y.ravel(), [expected, expected, np.nan, np.nan], atol=1e-3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "must be even, and it is 5"),
        ({"up": np.ones(5, np.float32), "interleaved": True}, "not both"),
        ({"up": np.ones(5, np.float32), "activation": "gelu", "alpha": 2}, '"alpha" goes with'),
    ],
)
def test_a_bad_gate_is_refused_by_name(keywords, message):
    with pytest.raises(ws.Error, match=message):
        ops.gated_activation(np.ones(5, np.float32), **keywords, device=DEVICE)


def test_ids_of_any_shape_take_their_rows():
    table, ids = np.arange(70, dtype=np.float16).reshape(7, 10)[:, 1:], np.array([[6, 0, 3], [3, 3, 1]])
    np.testing.assert_array_equal(ops.embedding(table, ids, device=DEVICE), table[ids])
    np.testing.assert_array_equal(
        ops.embedding(table, ids[:, 0], scale=2, device=DEVICE), 2 * table[ids[:, 0]]
    )


@pytest.mark.parametrize("bad", [-1, 7, 2**32 + 1])
def test_an_id_out_of_range_gives_nan_and_a_message(bad):
    table, ids = np.ones((7, 16), np.float16), np.array([2, bad, 6])
    y = ops.embedding(table, ids, device="emu:gfx950")
    np.testing.assert_array_equal(y, np.array([[1], [np.nan], [1]]).repeat(16, 1))
    for device in DEVICE, ws.Device.open("emu:gfx950", check=True):
        with pytest.raises(ws.Error, match=f'token 1 has the id {bad}, and "table" has 7 rows'):
            ops.embedding(table, ids, device=device)
