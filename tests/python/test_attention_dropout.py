"""Attention's dropout, against the mask that the operator itself reveals."""

import os

import numpy as np
import pytest

import wavesmith as ws
from wavesmith import ops

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
GPUS = [gpu.name for gpu in ws.Device.list() if gpu.target and gpu.name.startswith(("cuda", "hip"))]
DEVICES = ["sim:sm_90a", "sim:gfx950"] + ["sim:sm_80", "sim:gfx90a", "emu:gfx942", "emu:gfx950"] * IS_LONG
DROPOUT = {"dropout": 0.25, "seed": 7, "offset": 3}


@pytest.fixture(params=[*DEVICES, "gpu"])
def device(request):
    if request.param != "gpu":
        return ws.Device.open(request.param, check=True)
    if not GPUS:
        pytest.skip("needs a GPU")
    return ws.Device.open(GPUS[0])


def kept(batch, heads, queries, keys, device="sim:sm_90a", kv_heads=None, **keywords):
    """Equal scores and an identity V make the output the weights."""
    q = np.zeros((batch, heads, queries, 8), np.float16)
    k = np.zeros((batch, kv_heads or heads, keys, 8), np.float16)
    v = np.broadcast_to(np.eye(keys, keys + -keys % 8, dtype=np.float16), (*k.shape[:3], keys + -keys % 8))
    return ops.attention(q, k, v.copy(), device=device, **keywords)[..., :keys] != 0


@pytest.fixture(scope="module")
def mask():
    return kept(2, 2, 256, 256, **DROPOUT)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16)


def dropped_attention(q, k, v, is_kept):
    scores = q.astype(float) @ k.astype(float).swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    log_sum_exp = np.logaddexp.reduce(scores, axis=-1)
    weights = np.exp(scores - log_sum_exp[..., None]) * is_kept / (1 - DROPOUT["dropout"])
    return weights @ v.astype(float), log_sum_exp


@pytest.mark.parametrize("configuration", ["tile_keys=32", "splits=2"])
def test_the_mask_depends_on_neither_the_chip_nor_the_tiles_nor_the_sizes(mask, configuration, device):
    found = kept(1, 2, 70, 150, device, kv_heads=1, configuration=configuration, **DROPOUT)
    assert np.array_equal(found, mask[:1, :, :70, :150])


def test_the_output_has_the_kept_weights_and_the_log_sum_exp_has_all(mask, device):
    q, k, v = normal(2, 1, 20, 16), normal(2, 1, 150, 16), normal(2, 1, 150, 8)
    found = ops.attention(q, k, v, device=device, return_lse=True, **DROPOUT)
    for one, expected in zip(found, dropped_attention(q, k, v, mask[:, :1, :20, :150]), strict=True):
        np.testing.assert_allclose(one, expected, atol=1e-3)


def test_a_packed_sequence_has_the_mask_of_a_padded_one(mask, device):
    starts = {"query_starts": np.array([0, 5, 14], np.int32), "key_starts": np.array([0, 11, 32], np.int32)}
    found = kept(1, 1, 14, 32, device, **starts, **DROPOUT)[0, 0]
    assert np.array_equal(found[:5, :11], mask[0, 0, :5, :11])
    assert np.array_equal(found[5:, 11:], mask[1, 0, :9, :21])


@pytest.mark.parametrize("splits", [1, 2])
def test_the_f64_fallback_drops_the_same_keys(mask, splits, device):
    """The scores are equal, but too large for f32 to resolve."""
    q, k = np.full((2, 1, 3, 8), 1000, np.float16), np.full((2, 1, 70, 8), 50000, np.float16)
    v = normal(2, 1, 70, 8)
    found = ops.attention(q, k, v, device=device, configuration={"splits": splits}, **DROPOUT)
    np.testing.assert_allclose(found, dropped_attention(0 * q, k, v, mask[:, :1, :3, :70])[0], atol=1e-3)


def test_values_that_are_a_view_of_the_keys_have_dropout_too():
    q, latent = normal(1, 2, 3, 576), normal(1, 1, 70, 576)
    assert ops.attention.verify(q, latent, latent[..., :512], device="sim:sm_90a", **DROPOUT).wrong == 0


def test_the_random_state_is_added_to_the_seed_and_the_offset(mask):
    state = np.array([7 - 2**62, 4])
    found = kept(1, 1, 16, 16, dropout=0.25, seed=2**62, offset=-1, random_state=state)
    assert np.array_equal(found, mask[:1, :1, :16, :16])
    assert np.array_equal(*(kept(1, 1, 16, 16, dropout=0.25, seed=seed) for seed in (-1, 2**64 - 1)))


def standardized(is_kept, probability=0.25):
    return (is_kept - (1 - probability)) / np.sqrt(probability * (1 - probability))


def assert_is_noise(products):
    """Each has a mean of 0 and a variance of 1, if the draws are independent."""
    assert abs(products.sum()) < 4.5 * np.sqrt(products.size)


@pytest.mark.parametrize("probability", [0.01, 0.9])
def test_the_share_that_is_dropped(probability):
    z = standardized(kept(1, 1, 256, 256, dropout=probability), probability)
    assert_is_noise(z)
    for axis in (2, 3):  # The shares of single rows, and of columns, scatter as binomial ones do.
        assert 0.7 < np.mean(z.sum(axis) ** 2) / 256 < 1.4


def test_the_draws_are_independent(mask):
    z = standardized(mask)
    assert_is_noise(z)
    assert_is_noise(z[0] * z[1])
    assert_is_noise(z[:, 0] * z[:, 1])
    assert_is_noise(z[0, 1] * z[1, 0])
    assert_is_noise(np.triu(z * z.swapaxes(2, 3), 1) * np.sqrt(2))
    for distance in (1, 2, 8, 64):
        along_keys = z[..., distance:] * z[..., :-distance]
        assert_is_noise(along_keys)
        assert_is_noise(z[:, :, distance:] * z[:, :, :-distance])
        # The corners of a square, which a mask of the form f(query) ^ g(key) would tie together.
        assert_is_noise(along_keys[:, :, distance:] * along_keys[:, :, :-distance])
    # No rows or columns are alike, or the largest singular value would exceed that of noise, 2·√256.
    assert np.linalg.norm(z, 2, axis=(2, 3)).max() < 2.1 * np.sqrt(256)


@pytest.mark.parametrize("other", [{"seed": 8}, {"seed": 7 + 2**32}, {"offset": 4}, {"offset": 3 + 2**32}])
def test_another_seed_or_offset_gives_an_independent_mask(mask, other):
    assert_is_noise(standardized(kept(1, 1, 64, 64, **DROPOUT | other)) * standardized(mask[0, 0, :64, :64]))


def test_a_probability_of_0_keeps_all_and_1_keeps_nothing():
    x = normal(1, 1, 9, 8)
    plain, none, everything = (ops.attention(x, x, x, dropout=p, device="sim:sm_90a") for p in (None, 0, 1))
    assert np.array_equal(plain, none)
    assert not everything.any()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dropout": 1.5}, '"dropout"'),
        ({"dropout": np.nan}, '"dropout"'),
        ({"seed": 1}, '"seed".*"dropout"'),
        ({"dropout": 0.1, "random_state": np.arange(3)}, '"random_state"'),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(ws.Error, match=message):
        kept(1, 1, 8, 8, **keywords)
