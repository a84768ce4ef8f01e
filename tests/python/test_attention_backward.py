"""The operator attention_backward, on the results of the forward pass."""

import os
import random

import ml_dtypes
import numpy as np
import pytest

import wavesmith as ws
from wavesmith import ops

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
GPUS = [gpu.name for gpu in ws.Device.list() if gpu.target and gpu.name.startswith(("cuda", "hip"))]
SIMULATORS = ["sim:sm_90a", "sim:gfx950", "sim:gfx942", "sim:sm_80", "sim:sm_89", "sim:gfx90a"]
EMULATORS = ["emu:gfx950", "emu:gfx942", "emu:gfx90a"]
DEVICES = SIMULATORS + EMULATORS if IS_LONG else SIMULATORS[:2]
BF16 = ml_dtypes.bfloat16


def opened(name):
    if name != "gpu":
        return ws.Device.open(name, check=True)
    if not GPUS:
        pytest.skip("needs a GPU")
    return ws.Device.open(GPUS[0])


@pytest.fixture(params=[*DEVICES, "gpu"])
def device(request):
    return opened(request.param)


def normal(*shape, dtype=np.float16, seed=0):
    """Without f16's subnormals, which one chip flushes."""
    values = np.random.default_rng([seed, *shape]).normal(size=shape)
    return np.where(np.abs(values) < 1e-3, 0, values).astype(dtype)


def inputs(queries, keys, size=16, heads=1, kv_heads=1, dtype=np.float16):
    """dO, q, k and v."""
    shapes = 2 * [(1, heads, queries, size)] + 2 * [(1, kv_heads, keys, size)]
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def starts(queries, keys):
    return {"query_starts": np.int32(queries), "key_starts": np.int32(keys)}


def gradients(d_o, q, k, v, device="sim:gfx950", backward=None, **keywords):
    o, lse = ops.attention(q, k, v, device=device, return_lse=True, **keywords)
    outputs = {name: np.full_like(x, np.nan) for name, x in (("dq", q), ("dk", k), ("dv", v))}
    return ops.attention_backward(
        d_o, q, k, v, o, lse, device=device, **outputs, **keywords, **backward or {}
    )


def exact(d_o, q, k, v, bias=0.0):
    """For equal numbers of heads."""
    d_o, q, k, v = (x.astype(float) for x in (d_o, q, k, v))
    scale = q.shape[-1] ** -0.5
    weights = np.exp(scale * q @ k.swapaxes(-1, -2) + bias)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    of_scores = weights * (d_o @ v.swapaxes(-1, -2) - (d_o * (weights @ v)).sum(-1, keepdims=True))
    return scale * of_scores @ k, scale * of_scores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ d_o


def assert_near(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=2e-3 * np.abs(other).max())


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_query_and_one_key_with_a_very_low_score(deterministic, device):
    d_o, q, k, v = (np.full((1, 1, 1, 16), value, np.float16) for value in (1, 4, -8, 1))
    dq, dk, dv = gradients(d_o, q, k, v, device, {"deterministic": deterministic})
    assert not dq.any()
    assert not dk.any()
    assert (dv == 1).all()


def test_a_packed_sequence_with_keys_and_no_queries(device):
    _, q, k, v = inputs(2, 4)
    v = np.round(v)
    dq, dk, dv = gradients(np.ones_like(q), q, k, v, device, **starts([0, 0, 2], [0, 3, 4]))
    assert (dv[0, 0].T == [0, 0, 0, 2]).all()
    assert not dk.any()
    assert not dq.any()


def test_rows_outside_every_sequence_get_zeros_and_may_hold_anything(device):
    arrays = inputs(50, 50)
    for array in arrays:
        array[:, :, :3] = array[:, :, 40:] = np.nan
    found = gradients(*arrays, device, **starts([3, 10, 40], [3, 10, 40]))
    for rows in (slice(3, 10), slice(10, 40)):
        assert_near([x[:, :, rows] for x in found], exact(*(x[:, :, rows] for x in arrays)))
    assert not any(x[:, :, :3].any() or x[:, :, 40:].any() for x in found)


def test_a_query_that_sees_no_key_has_no_gradient(device):
    arrays = inputs(20, 30)
    mask = normal(20, 30) > 0
    mask[[0, 7]] = False
    found = gradients(*arrays, device, mask=mask)
    assert_near(found, exact(*arrays, np.where(mask, 0, -np.inf)))
    assert not found[0][:, :, [0, 7]].any()


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_large_finite_bias_on_a_whole_row_only_shifts_it(deterministic, device):
    """The lowest two swallow the scores, as in the forward pass, so those rows' weights are equal."""
    d_o, q, k, v = inputs(70, 40)
    q, k = np.round(q), np.round(k)
    bias = np.zeros((70, 1), np.float32)
    bias[[0, 5, 33, 68, 69], 0] = np.finfo(np.float32).min, -1e9, -1e6, -1e4, 1e6
    scores = q.astype(float) @ k.swapaxes(-1, -2) / 4
    found = gradients(d_o, q, k, v, device, {"deterministic": deterministic}, mask=bias)
    assert_near(found, exact(d_o, q, k, v, np.where(bias <= -1e9, -scores, 0)))


def test_scores_too_large_for_f32_give_nan_and_no_wrong_number(device):
    d_o, q, k, v = inputs(8, 8, dtype=BF16)
    right = gradients(d_o, q, k, v, device)[0]
    q[:, :, 3] *= BF16(2**24)
    dq, dk, dv = (x.astype(float) for x in gradients(d_o, q, k, v, device))
    assert all(np.isnan(x).all() for x in (dq[:, :, 3], dk, dv))
    np.testing.assert_array_equal(np.delete(dq, 3, 2), np.delete(right, 3, 2).astype(float))
    o, lse = ops.attention(q, k, v, return_lse=True, device=device)
    assert ops.attention_backward.verify(d_o, q, k, v, o, lse, device=device).wrong == 0


@pytest.mark.parametrize("keys", [0, 3])
def test_a_sink_as_low_as_the_bias_shares_the_weight_with_the_keys(keys, device):
    d_o, q, k, v = inputs(70, keys, heads=2)
    lowest = np.full(2, np.finfo(np.float32).min)
    d_lse = normal(1, 2, 70, dtype=np.float32)
    backward = {"return_d_sinks": True, "d_log_sum_exp": d_lse}
    *_, d_sinks = gradients(d_o, q, k, v, device, backward, sinks=lowest, mask=lowest[:1])
    o = v.astype(float).sum(2, keepdims=True) / (keys + 1)
    assert_near([d_sinks], [(d_lse - (d_o * o).sum(-1)).sum((0, 2)) / (keys + 1)])


@pytest.mark.parametrize("bias", [-1e4, np.finfo(np.float32).min])
def test_the_reference_allows_for_a_coarse_log_sum_exp(bias):
    d_o, q, k, v = inputs(8, 8)
    d_o[:, :, :2] = 0
    keywords = {"mask": np.float32([bias]), "sinks": np.float32([bias]), "device": "sim:gfx950"}
    o, lse = ops.attention(q, k, v, return_lse=True, **keywords)
    result = ops.attention_backward.verify(d_o, q, k, v, o, lse, return_d_sinks=True, **keywords)
    assert result.wrong == 0, result.first_wrong


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_scores_give_zeros(queries, keys, device):
    assert not any(x.any() for x in gradients(*inputs(queries, keys), device))


@pytest.mark.parametrize("name", ["sim:gfx90a", "sim:sm_80"])
def test_small_weights_and_gradients_survive_in_f16(name):
    """Every weight and most of dS lie below f16's normal range, where gfx90a's MFMAs see zeros."""
    d_o, q, k, v = inputs(40, 40)
    sinks = np.float32([14])
    d_o, v = d_o * np.float16(64), v / np.float16(16)
    q, k = np.sign(q), np.sign(k)
    o, lse = ops.attention(q, k, v, sinks=sinks, return_lse=True, device=name)
    _, dk, dv = ops.attention_backward(d_o, q, k, v, o, lse, sinks=sinks, device=name)
    weights = np.exp(k.astype(float) @ q.swapaxes(-1, -2) / 4 - lse[:, :, None])
    assert weights.max() < 2**-14
    assert_near([dv], [weights @ d_o])
    if name == "sim:gfx90a":
        differences = v.astype(float) @ d_o.swapaxes(-1, -2) - (d_o.astype(float) * o).sum(-1)[:, :, None]
        assert_near([dk], [(weights * differences) @ q / 4])


@pytest.mark.parametrize("name", ["sim:gfx950", "sim:sm_80"])
def test_splitting_a_group_changes_no_result(name):
    d_o, q, k, v = inputs(20, 20, heads=4)
    dq, dk, dv = exact(d_o, q, k, v)
    for splits in (1, 2, 4):
        found = gradients(d_o, q, k, v, name, {"configuration": {"head_splits": splits}})
        assert_near(found, [dq, dk.sum(1, keepdims=True), dv.sum(1, keepdims=True)])


def test_a_batch_invariant_sequence_has_the_same_bits_in_any_batch(device):
    arrays = inputs(90, 90, heads=2, dtype=BF16)
    keywords = {"batch_invariant": True, "causal": True}
    packed = gradients(*arrays, device, **keywords, **starts([0, 17, 90], [0, 17, 90]))
    alone = gradients(*(x[:, :, 17:].copy() for x in arrays), device, **keywords, **starts([0, 73], [0, 73]))
    assert all(np.array_equal(x[:, :, 17:], y) for x, y in zip(packed, alone, strict=True))


def test_deterministic_runs_have_the_same_bits_on_a_gpu():
    arrays = inputs(2048, 2048, 128, heads=8, kv_heads=2, dtype=BF16)
    first, *others = (
        gradients(*arrays, opened("gpu"), {"deterministic": True}, causal=True) for _ in range(4)
    )
    assert all(np.array_equal(x, y) for other in others for x, y in zip(first, other, strict=True))


def test_a_rule_may_bound_the_keys(device):
    arrays = inputs(40, 40)
    chunks = ws.ScoreRule(keys=lambda place: (place.position & -16, (place.position | 15) + 1))
    index = np.arange(40) // 16
    assert_near(
        gradients(*arrays, device, rules=chunks),
        exact(*arrays, np.where(index[:, None] == index, 0, -np.inf)),
    )


def test_rules_with_derivatives_follow_the_chain_rule(device):
    d_o, q, k, v = inputs(20, 30)
    triple = ws.ScoreRule(lambda score, _: 3 * score, derivative=lambda *_: 3.0)
    squash = ws.ScoreRule(
        lambda score, place: ws.select(place.key == 5, -np.inf, ws.tanh(score)),
        derivative=lambda score, _: 1 - ws.tanh(score) * ws.tanh(score),
    )
    found = gradients(d_o, q, k, v, device, rules=[triple, squash])
    assert_near(found, gradients(d_o, q, k, v, device, scale=0.75, soft_cap=1.0, mask=np.arange(30) != 5))


def test_bad_starts_are_reported_or_give_nan():
    d_o, q, k, v = inputs(20, 20)
    arguments = (d_o, q, k, v, d_o, np.zeros((1, 1, 20), np.float32))
    bad = starts([0, 30, 20], [0, 10, 20])
    with pytest.raises(ws.Error, match="query_starts gives sequence 0 the rows from 0 up to 30, of 20"):
        ops.attention_backward(*arguments, **bad, device="sim:gfx950")
    assert all(np.isnan(x).all() for x in ops.attention_backward(*arguments, **bad, device="emu:gfx950"))


@pytest.mark.parametrize(
    ("size", "keywords", "message"),
    [
        (264, {}, 'head sizes up to 256, and axis "head_dim" is 264'),
        (16, {"rules": [ws.ScoreRule(), lambda score, _: 2 * score]}, 'rule 1 of "rules" .* no derivative'),
        (16, {"mask": np.ones(3, bool), "return_d_mask": True}, '"mask" is boolean'),
        (16, {"deterministic": True, "configuration": "separate_dq=0"}, '"separate_dq" cannot be 0'),
        (16, {"configuration": "tile_queries=24"}, '"tile_queries" is 16, 32 or 64, not 24'),
        (256, {"configuration": "waves=8 wave_keys=64 registers=neither"}, "no tiles with .* fit gfx950"),
    ],
)
def test_refusals(size, keywords, message):
    d_o, q, k, v = inputs(2, 3, size)
    with pytest.raises(ws.Error, match=message):
        ops.attention_backward(
            d_o, q, k, v, d_o, np.zeros((1, 1, 2), np.float32), device="sim:gfx950", **keywords
        )


def laid_out(dice, array):
    """The same elements with heads or rows outermost, perhaps reversed, and with gaps between the rows."""
    batch, heads, rows, size = array.shape
    gap = dice.choice([0] * 12 + [8, 4, 2, 1])
    if dice.random() < 0.5:
        view = np.empty((batch, rows, heads, size + gap), array.dtype).swapaxes(1, 2)
    else:
        view = np.empty((batch, heads, rows, size + gap), array.dtype)
    view = view[:, :, :: -1 if dice.random() < 0.03 else 1, gap:]
    view[...] = array
    return view


def random_scoring(dice, batch, heads, queries, keys, dtype):
    choices = [
        (0.2, {"soft_cap": dice.choice([1.0, 30.0])}),
        (0.1, {"alibi": True}),
        (0.2, {"sinks": normal(heads, dtype=dice.choice([np.float32, dtype]))}),
        (0.2, {"scale": dice.choice([-0.1, 0.0, 0.3])}),
        (0.2, {"dropout": dice.choice([0.1, 0.6, 1.0]), "seed": dice.getrandbits(40)}),
    ]
    keywords = {
        name: value for chance, more in choices if dice.random() < chance for name, value in more.items()
    }
    causal = {"causal": True, "causal_alignment": dice.choice(["first_key", "last_key"])}
    sides = {"window_before": dice.randint(0, 100), "window_after": dice.choice([0, 5, 70, 2**30 - 1025])}
    keywords |= dice.choice([{}, causal, causal | {"window": dice.randint(1, 100)}, sides])
    if batch == 1 and dice.random() < 0.5:
        count = dice.randint(2, 5)
        return keywords | starts(*(sorted(dice.choices(range(n + 1), k=count)) for n in (queries, keys)))
    if dice.random() < 0.3:
        bias = normal(*(dice.choice([1, n, n]) for n in (batch, heads, queries, keys)), dtype=np.float32)
        hidden = np.where(bias > -0.5, bias, -np.inf)
        keywords["mask"] = dice.choice([bias > -0.5, hidden, hidden.astype(dtype)])
    return keywords


@pytest.mark.parametrize("seed", range(108 if IS_LONG else 6))
def test_random_calls_match_the_reference(seed):
    dice = random.Random(seed)
    names = GPUS or (SIMULATORS + EMULATORS if IS_LONG else SIMULATORS)
    device = opened("gpu" if GPUS else names[seed % len(names)])
    dtype = dice.choice([np.float16, BF16])
    batch, kv_heads, group = dice.choice([1, 1, 2]), dice.choice([1, 1, 2]), dice.choice([1, 1, 2, 3])
    longest = (600 if IS_LONG else 200) // (batch * kv_heads)
    queries, keys = dice.randint(1, longest // (2 * group)), dice.randint(1, longest)
    size = dice.choice([64, 128, 8 * dice.randint(1, 32)])
    value_size = dice.choice([size, size, 8 * dice.randint(1, 32)])
    heads = kv_heads * group
    shapes = [
        (heads, queries, value_size),
        (heads, queries, size),
        (kv_heads, keys, size),
        (kv_heads, keys, value_size),
    ]
    d_o, q, k, v = (
        laid_out(dice, normal(batch, *shape, dtype=dtype, seed=i)) for i, shape in enumerate(shapes)
    )
    keywords = random_scoring(dice, batch, heads, queries, keys, dtype)
    o, lse = ops.attention(q, k, v, return_lse=True, device="sim:sm_80", **keywords)
    o[np.abs(o) < 1e-4] = 0

    keywords |= {name: laid_out(dice, x) for name, x in (("dq", q), ("dk", k), ("dv", v))}
    keywords["deterministic"] = dice.random() < 0.3
    if "sinks" in keywords:
        keywords["d_sinks"] = np.empty_like(keywords["sinks"])
    if "mask" in keywords and keywords["mask"].dtype != bool and dice.random() < 0.5:
        keywords["d_mask"] = np.empty((batch, heads, queries, keys), keywords["mask"].dtype)
    if dice.random() < 0.2:
        keywords["d_log_sum_exp"] = normal(*lse.shape, dtype=np.float32)
    result = ops.attention_backward.verify(d_o, q, k, v, laid_out(dice, o), lse, device=device, **keywords)
    assert result.wrong == 0, result.first_wrong
