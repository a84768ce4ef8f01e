"""`route`: ties, NaN, groups, and the routers of real models written out in NumPy."""

import os

import ml_dtypes
import numpy as np
import pytest

import wavesmith as ws
from wavesmith import ops

DEVICES = ["sim:sm_90a", "sim:gfx942"]
DTYPES = [ml_dtypes.bfloat16, np.float16, np.float32]
DEEPSEEK = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


def best(scores, count):
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_ties_go_to_the_lowest_index(device, dtype):
    logits = np.random.default_rng(0).integers(-2, 3, (2, 3, 128)).astype(np.float64)
    logits[0, 0] = [-0.0, 0.0] * 64
    logits[0, 1] = -np.inf
    logits[0, 1, 99] = -5
    weights, ids = ops.route(logits.astype(dtype), 8, device=device)
    np.testing.assert_array_equal(ids, best(logits, 8))
    powers = np.exp(np.take_along_axis(logits, ids, -1))
    np.testing.assert_allclose(weights, powers / powers.sum(-1, keepdims=True), rtol=2e-6)
    assert (weights.dtype, ids.dtype) == (np.float32, np.int32)


@pytest.mark.parametrize("device", DEVICES)
def test_deepseek_chooses_by_the_biased_scores_and_weighs_by_the_plain_ones(device):
    random = np.random.default_rng(1)
    logits, bias = random.standard_normal((6, 256), np.float32), random.standard_normal(256, np.float32) / 4
    scores = 1 / (1 + np.exp(-logits.astype(np.float64)))
    grouped = (scores + bias).reshape(6, 8, 32)
    is_kept = best(np.sort(grouped)[..., -2:].sum(-1), 8).argsort() < 4
    expected = best(np.where(is_kept[..., None], grouped, -np.inf).reshape(6, 256), 8)
    weights, ids = ops.route(logits, 8, bias=bias, **DEEPSEEK, device=device)
    np.testing.assert_array_equal(ids, expected)
    chosen = np.take_along_axis(scores, expected, -1)
    np.testing.assert_allclose(weights, 2.5 * chosen / chosen.sum(-1, keepdims=True), rtol=2e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("biased", [[-0.1, -0.2, -0.5, -0.6], [-0.1, -0.2, -0.1, -0.2], [-np.inf] * 4])
def test_a_dropped_group_loses_to_negative_scores_and_groups_tie_to_the_lowest(device, biased):
    bias, groups = np.array(biased, np.float32) - 0.5, {"groups": 2, "top_groups": 1}
    weights, ids = ops.route(
        np.zeros(4, np.float32), 2, scoring="sigmoid", bias=bias, **groups, device=device
    )
    assert ids.tolist() == [0, 1]
    assert weights.tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("device", ["sim:sm_90a", "emu:gfx950"])
@pytest.mark.parametrize("keywords", [{}, {**DEEPSEEK, "bias": np.zeros(40, np.float32)}])
def test_nan_gives_distinct_ids_and_nan_weights(device, keywords):
    logits = np.zeros((4, 40), ml_dtypes.bfloat16)
    logits[0], logits[1], logits[2, 33] = np.nan, -np.nan, np.nan
    weights, ids = ops.route(logits, 6, **keywords, device=device)
    assert ids.tolist() == [[*range(6)], [*range(6)], [33, *range(5)], [*range(6)]]
    assert np.isnan(weights[:3]).all()
    assert np.isfinite(weights[3]).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, '"top_k" is missing'),
        ({"top_k": 0}, "top_k"),
        ({"top_k": 13}, "exceeds the 12 experts"),
        ({"top_k": 5, "groups": 3, "top_groups": 1}, "exceeds the 4 experts"),
        ({"top_k": 1, "groups": 5, "top_groups": 1}, '"groups" must divide'),
        ({"top_k": 1, "groups": 3}, 'needs "top_groups"'),
    ],
)
def test_a_bad_call_is_refused_by_name(keywords, message):
    with pytest.raises(ws.Error, match=message):
        ops.route(np.zeros((2, 12), np.float32), **keywords, device="sim:sm_90a")


def random_call(random, tokens):
    groups = int(random.choice([1, 1, 1, 2, 3, 8, 17, 32]))
    size, top_groups = int((1024 // groups + 1) ** random.random() ** 0.5), int(random.integers(groups)) + 1
    logits = random.standard_normal((tokens, groups * size + 1)) * random.choice([0.1, 3, 30])
    return {
        "logits": logits.astype(DTYPES[random.integers(3)])[:, 1:],
        "top_k": int(random.integers(min(size * top_groups, 32))) + 1,
        "bias": random.standard_normal(groups * size, np.float32) / 8 if random.integers(2) else None,
        "scoring": str(random.choice(["softmax", "sigmoid"])),
        "renormalize": bool(random.integers(2)),
        "groups": groups,
        "top_groups": top_groups,
    }


@pytest.mark.parametrize("device", DEVICES)
def test_random_calls_match_the_reference(device):
    device = ws.Device.open(device, check=True)
    random = np.random.default_rng(device.target.wave_size)
    for _ in range(200 if os.environ.get("WAVESMITH_TEST_LONG") else 8):
        keywords = random_call(random, 3)
        result = ops.route.verify(**keywords, device=device)
        assert result.wrong == 0, (result.first_wrong, keywords)
    assert not device.report().findings
