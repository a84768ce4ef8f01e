"""The warp-specialised kernels of `attention_backward`, on seeded random problems and configurations."""

import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

import wavesmith as ws
from wavesmith import ops

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
HEAD_SIZES = [(64, 64)] * 3 + [(128, 128)] * 3
OTHER_HEAD_SIZES = [(24, 24), (80, 80), (64, 128), (128, 40), (192, 128), (160, 160), (256, 256), (64, 256)]


@pytest.fixture
def simulator():
    return ws.Device.open("sim:sm_90a", check=True)


@pytest.fixture
def gpu():
    for found in ws.Device.list():
        if found.target and found.name.startswith("cuda"):
            device = ws.Device.open(found.name)
            if device.target.has(ws.Feature.wgmma):
                return device
    pytest.skip("needs a GPU with wgmma")


def normal(random, shape, dtype):
    """Heads or tokens are the outer axis."""
    array = random.standard_normal(shape, np.float32).astype(dtype)
    return array if random.random() < 0.5 else np.ascontiguousarray(array.swapaxes(1, 2)).swapaxes(1, 2)


def with_forward(device, d_o, q, k, v, **keywords):
    return d_o, q, k, v, *ops.attention(q, k, v, device=device, return_lse=True, **keywords)


def random_mask(random, shape):
    """Each cell of 128 by 128 scores is hidden or left alone, perhaps but for one score, or is random."""
    bias = random.standard_normal(shape, np.float32)
    bias[bias < -1] = -np.inf
    for batch, head, row, column in np.ndindex(*shape[:2], *(-(-size // 128) for size in shape[2:])):
        cell = bias[batch, head, 128 * row :, 128 * column :][:128, :128]
        kind = random.integers(5)
        if kind < 4:
            cell[...] = [0, -np.inf][kind % 2]
        if kind in (2, 3):
            cell[tuple(random.integers(cell.shape))] = [-np.inf, 0][kind % 2]
    return bias > -np.inf if random.random() < 0.5 else bias


def random_keywords(random, batch, heads, queries, keys):
    keywords = {"causal": bool(random.random() < 0.6)}
    if keywords["causal"] and random.random() < 0.3:
        keywords["causal_alignment"] = "first_key"
    if random.random() < 0.25:
        keywords["window_before"] = int(random.integers(keys))
        if not keywords["causal"]:
            keywords["window_after"] = int(random.integers(keys))
    if random.random() < 0.15:
        keywords["soft_cap"] = 3.0
    if random.random() < 0.15:
        keywords |= {"dropout": 0.25, "seed": int(random.integers(1000))}
    if batch == 1 and random.random() < 0.5:
        count = random.integers(2, 6)
        for name, rows in (("query_starts", queries), ("key_starts", keys)):
            keywords[name] = np.sort([0, *random.integers(0, rows + 1, count - 1), rows]).astype(np.int32)
    elif random.random() < 0.4:
        shape = [size if random.random() < 0.6 else 1 for size in (batch, heads, queries)]
        keywords["mask"] = random_mask(random, (*shape, keys))
    return keywords


def random_call(random, device, longest, most_heads):
    """Gives the arguments, the keywords, and a configuration that no other implementation takes."""
    head_dim, value_dim = random.choice(HEAD_SIZES if random.random() < 0.6 else OTHER_HEAD_SIZES)
    batch, group = random.integers(1, 3), random.choice([1, 1, 2, 3])
    kv_heads = random.integers(1, max(most_heads // (batch * group), 1) + 1)
    queries, keys = random.integers(1, longest, 2)
    if random.random() < 0.5:
        queries = keys = random.choice([queries, -(-queries // 128) * 128])
    dtype = bfloat16 if random.random() < 0.7 else np.float16
    tensors = [
        normal(random, (batch, *shape), dtype)
        for shape in [
            (kv_heads * group, queries, value_dim),
            (kv_heads * group, queries, head_dim),
            (kv_heads, keys, head_dim),
            (kv_heads, keys, value_dim),
        ]
    ]
    keywords = random_keywords(random, batch, kv_heads * group, queries, keys)
    is_single = max(head_dim, value_dim) <= 128 and random.random() < 0.65
    configuration = {
        "passes": 1 if is_single else 2,
        "turns": str(
            random.choice(["automatic", "products", "gradients", "automatic" if is_single else "softmax"])
        ),
        "atomics": int(is_single and random.random() < 0.25),
        "stages": int(random.choice([0, 0, 1, 2])),
        "blocks": int(random.choice([0, 0, 50] if longest > 1000 else [0, 1, 2, 3])),
    }
    return with_forward(device, *tensors, **keywords), keywords | {"device": device}, configuration


def assert_verified(arguments, keywords, configuration):
    result = ops.attention_backward.verify(*arguments, configuration=configuration, **keywords)
    assert result.compared > 0
    assert result.wrong == 0, result.first_wrong


@pytest.mark.parametrize("seed", range(300 if IS_LONG else 3))
def test_random_problems_match_the_reference(simulator, seed):
    longest, most_heads = (400, 4) if IS_LONG else (100, 1)
    assert_verified(*random_call(np.random.default_rng(seed), simulator, longest, most_heads))


@pytest.mark.parametrize("seed", range(40))
def test_realistic_problems_on_the_gpu(gpu, seed):
    arguments, keywords, configuration = random_call(np.random.default_rng([seed, 1]), gpu, 3000, 32)
    assert_verified(arguments, keywords, configuration)

    # The reference takes only some rows of a large problem. Unaligned rows get the portable kernels.
    unaligned = np.pad(arguments[0], [(0, 0)] * 3 + [(0, 4)])[..., :-4]
    portable = ops.attention_backward(unaligned, *arguments[1:], configuration="separate_dq=1", **keywords)
    runs = [ops.attention_backward(*arguments, configuration=configuration, **keywords) for _ in range(3)]
    for gradients in runs:
        for name, ours, first, theirs in zip("qkv", gradients, runs[0], portable, strict=True):
            sizes = np.linalg.norm(theirs.astype(np.float32), axis=-1)
            differences = np.linalg.norm(ours.astype(np.float32) - theirs.astype(np.float32), axis=-1)
            assert (differences <= 0.02 * np.maximum(sizes, sizes.mean()) + 1e-4).all(), name
            if name != "q" or configuration["passes"] == 2:
                assert ours.tobytes() == first.tobytes(), name


@pytest.mark.parametrize("passes", [1, 2])
def test_one_block_takes_causal_tiles_in_pairs(simulator, passes):
    # Three tiles a head make a pair and a lone middle one. The last head's go singly.
    random = np.random.default_rng(passes)
    tensors = [normal(random, (1, 2, 260, 8), bfloat16) for _ in range(4)]
    arguments = with_forward(simulator, *tensors, causal=True)
    assert_verified(arguments, {"causal": True, "device": simulator}, {"passes": passes, "blocks": 1})


@pytest.mark.parametrize("seed", range(60 if IS_LONG else 2))
def test_a_mask_is_skipped_only_where_its_summary_allows(simulator, seed):
    random = np.random.default_rng([seed, 2])
    heads, queries, keys = (2, *random.integers(129, 400, 2)) if IS_LONG else (1, 140, 270)
    head_dim = random.choice([8, 72])
    shapes = [(1, heads, queries, head_dim)] * 2 + [(1, 1, keys, head_dim)] * 2
    keywords = {"mask": random_mask(random, (1, heads, queries, keys))}
    arguments = with_forward(simulator, *(normal(random, shape, bfloat16) for shape in shapes), **keywords)
    assert_verified(arguments, keywords | {"device": simulator}, {"passes": 1 + seed % 2})


@pytest.mark.parametrize("passes", [1, 2])
def test_nan_in_one_sequence_does_not_reach_its_neighbours(simulator, passes):
    random = np.random.default_rng(0)
    tensors = [normal(random, (1, 1, 40, 64), bfloat16) for _ in range(4)]
    for tensor in tensors:
        tensor[:, :, 10:25] = np.nan
    starts = np.array([0, 10, 25, 40], np.int32)
    keywords = {"query_starts": starts, "key_starts": starts}
    arguments = with_forward(simulator, *tensors, **keywords)
    for gradient in ops.attention_backward(
        *arguments, device=simulator, configuration={"passes": passes}, **keywords
    ):
        spoiled = np.isnan(gradient.astype(np.float32)).any(axis=-1).ravel()
        assert np.flatnonzero(spoiled).tolist() == list(range(10, 25))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"configuration": "passes=3"}, "1 or 2, not 3"),
        ({"configuration": "passes=1", "deterministic": True}, "not deterministic"),
        ({"configuration": "passes=1 turns=softmax"}, "not at its softmax"),
        ({"configuration": "stages=8"}, "8 stages need"),
        ({"configuration": "blocks=-1"}, "cannot be negative"),
    ],
)
def test_a_configuration_that_cannot_be_met_is_refused(simulator, keywords, message):
    x = np.zeros((1, 1, 8, 64), bfloat16)
    with pytest.raises(ws.Error, match=message):
        ops.attention_backward(x, x, x, x, x, np.zeros((1, 1, 8), np.float32), device=simulator, **keywords)
