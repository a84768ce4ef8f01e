"""`ops.sample` against distributions that are worked out here, and against its own reference."""

import itertools
import math
import os

import numpy as np
import pytest

import wavesmith as ws
from wavesmith import ops

SIMULATORS = ["sim:sm_90a", "sim:gfx950"]
GPUS = [gpu.name for gpu in ws.Device.list() if gpu.target and gpu.name.startswith(("cuda", "hip"))]
INF, NAN = np.inf, np.nan


def opened(name):
    if name == "gpu" and not GPUS:
        pytest.skip("needs a GPU")
    return ws.Device.open(GPUS[0] if name == "gpu" else name)


@pytest.fixture(params=[*SIMULATORS, "gpu"])
def device(request):
    return opened(request.param)


def draws(logits, count, device, **settings):
    """Each comes from another position."""
    return ops.sample(np.tile(np.asarray(logits, np.float32), (count, 1)), device=device, **settings)


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    is_kept = (np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)
    probabilities = np.zeros(len(logits))
    probabilities[order[is_kept]] = weights[is_kept] / weights[is_kept].sum()
    return probabilities


def chi_squared_score(tokens, probabilities):
    """The statistic as a standard normal number, by Wilson and Hilferty's approximation."""
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    if counts[expected == 0].any():
        return math.inf
    is_rare = expected < 5
    counts, expected = (np.append(x[~is_rare], x[is_rare].sum()) for x in (counts, expected))
    cells = expected > 0
    freedom = cells.sum() - 1
    statistic = ((counts - expected)[cells] ** 2 / expected[cells]).sum()
    return ((statistic / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) / math.sqrt(2 / (9 * freedom))


@pytest.mark.parametrize("name", ["sim:gfx950", "gpu"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_k": 8, "top_p": 0.9},
        {"temperature": 1.5, "top_p": 0.7},
        {"min_p": 0.15},
    ],
    ids=str,
)
def test_draws_follow_the_exact_distribution(name, settings):
    # Twelve likely tokens, some of them tied, among many unlikely ones in several groups.
    logits = np.full(600, -5, np.float32)
    logits[[0, 1, 7, 8, 100, 255, 256, 300, 511, 512, 598, 599]] = [0, 3, 1, 2, 0.5, 1, 2.5, 1, -1, 2, 1, 1.5]
    tokens = draws(logits, 200_000 if name == "gpu" else 400, opened(name), seed=11, **settings)
    assert chi_squared_score(tokens, distribution(logits, **settings)) < 3.7  # One chance in 10,000.
    error = 1.05 if name == "gpu" else 2
    wrong = settings | {"temperature": settings.get("temperature", 1) * error}
    assert chi_squared_score(tokens, distribution(logits, **wrong)) > 3.7


@pytest.mark.parametrize("rest", [-INF, -1000])
def test_the_most_extreme_noise_picks_no_token_without_weight(device, rest):
    logits = np.full((2, 32000), rest, np.float32)
    logits[:, 1] = 0
    # With seed 0, Philox gives token 1 the words 0x34 and 0xFFFFFFDA at these positions.
    positions = np.array([21852796, 53729178])
    assert ops.sample(logits, top_k=2**30, top_p=1.0, positions=positions, device=device).tolist() == [1, 1]


def test_ties_go_to_the_lowest_indices(device):
    logits = np.zeros(1100)
    logits[[5, 600]], logits[1099] = -0.0, 0.1
    assert set(draws(logits, 30, device, top_k=3)) == {1099, 0, 1}
    assert set(draws(logits[:1099], 50, device, top_p=5.5 / 1099)) == {0, 1, 2, 3, 4, 5}
    logits[[700, 300]] = 4
    assert draws(logits, 1, device, temperature=0) == 300


def test_the_token_that_crosses_top_p_stays_and_top_p_follows_top_k(device):
    logits = np.log([0.1, 0.4, 0.2, 0.3])
    assert set(draws(logits, 25, device, top_p=0.5)) == {1, 3}
    assert set(draws(logits, 25, device, top_k=2, top_p=0.5)) == {1}
    assert set(draws(logits, 25, device, min_p=0.45)) == {1, 2, 3}


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.99}, {"temperature": INF}], ids=str)
def test_logits_that_are_not_finite(device, settings):
    assert set(draws([NAN, -INF, 2, NAN], 4, device, **settings)) == {2}
    assert set(draws([NAN, -INF, NAN, -INF], 2, device, **settings)) == {0}
    assert set(draws([NAN, INF, -INF, INF], 12, device, **settings)) == {1, 3}


def test_a_tensors_settings_need_not_be_legal(device):
    logits = np.array([0, 0.5, 0.25, 0], np.float32)
    for name, values in {
        "temperature": [-1, NAN, 1e-44],
        "top_p": [0, -1, 1e-44],
        "min_p": [1, 2, INF],
    }.items():
        assert set(draws(logits, 3, device, **{name: np.array(values, np.float32)})) == {1}
    unfiltered = draws(logits, 6, device).tolist()
    for name, values in {
        "top_k": [-5, 4, 2**32 + 1],
        "top_p": [2, NAN, INF],
        "min_p": [-1, NAN, -INF],
    }.items():
        assert draws(logits, 6, device, **{name: np.array(values * 2)}).tolist() == unfiltered


def test_a_draw_depends_on_neither_the_batch_nor_the_configuration(device):
    logits = np.random.default_rng(0).normal(size=(5, 1032)).astype(np.float16)
    positions, seeds = np.array([9, 2**40, 0, 3, 3]), np.array([1, 1, -1, 2**62 + 1, 2**62])
    together = ops.sample(logits, top_p=0.8, seed=seeds, positions=positions, device=device)
    unaligned = np.pad(logits, ((0, 0), (1, 0)))[:, 1:]
    for row, token in enumerate(together):
        own = {
            "seed": int(seeds[row]) % 2**64,
            "positions": int(positions[row]),
            "configuration": "threads=128",
        }
        assert ops.sample(unaligned[row : row + 1], top_p=0.8, device=device, **own) == token


def test_random_rows_match_the_reference(device):
    rng = np.random.default_rng(1)
    is_long = not device.is_simulated or os.environ.get("WAVESMITH_TEST_LONG")
    sizes = [(1, 4), (7, 8), (2100, 12), (9000, 4)] + [(50257, 64), (128256, 64), (300000, 16)] * bool(
        is_long
    )
    for (vocabulary, rows), dtype in itertools.product(sizes, ["bf16", "f16", "f32"]):
        logits = rng.normal(size=(rows, vocabulary)) * rng.choice([0, 0.01, 1, 5], (rows, 1))
        logits += rng.choice([0, -30, 30], (rows, 1))
        logits[rng.random(logits.shape) < rng.choice([0, 0, 0.5, 0.999], (rows, 1))] = -INF
        verification = ops.sample.verify(
            logits.astype(np.float32),
            dtype=dtype,
            temperature=rng.choice([0, 0.1, 0.7, 1, 1, 3], rows).astype(np.float32),
            top_k=rng.choice([0, 0, 0, 1, 2, 5, 50, 400, 3000, vocabulary - 1], rows),
            top_p=rng.choice([1, 1, 0.95, 0.5, 0.001], rows).astype(np.float32),
            min_p=rng.choice([0, 0, 0.02, 0.7], rows).astype(np.float32),
            seed=rng.integers(-(2**63), 2**63 - 1, rows),
            device=device,
        )
        assert (verification.compared, verification.wrong) == (rows, 0), verification.first_wrong


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, '"temperature" must lie from 0'),
        ({"top_p": 1.5}, '"top_p" must lie from 0 to 1'),
        ({"top_k": np.arange(3)}, 'axis "rows" of "top_ks" must be 2 or 1'),
        ({"seed": 1, "seeds": np.arange(2)}, 'give "seed" or "seeds", not both'),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((ws.Error, TypeError), match=message):
        draws([0, 1], 2, SIMULATORS[0], **settings)


def test_an_empty_vocabulary_is_refused():
    with pytest.raises(ws.Error, match='"vocabulary" of "logits" must be 1 to'):
        draws([], 2, SIMULATORS[0])
