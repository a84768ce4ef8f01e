from collections import Counter
from types import SimpleNamespace

import gpt2
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    AutoConfig,
    BertConfig,
    BertModel,
    DynamicCache,
    GPT2Config,
    GPT2LMHeadModel,
    MistralConfig,
    MistralModel,
)

import wavesmith


class CountOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.name()] += 1
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def small_model():
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2)).eval()


SIZES = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "vocab_size": 99,
    "initializer_range": 0.2,
}


@pytest.fixture
def bert():
    torch.manual_seed(0)
    return BertModel(BertConfig(**SIZES)).eval()


@torch.no_grad()
def test_every_product_is_ours_and_the_logits_agree(small_model):
    prompt = torch.tensor([[5, 7, 11, 13, 17]])
    expected = small_model(prompt).logits
    tokens = gpt2.continuation(small_model, prompt, 3)
    gpt2.use_wavesmith(small_model.half())
    with CountOperators() as seen:
        logits = small_model(prompt).logits
    assert (seen.counts["wavesmith::linear"], seen.counts["wavesmith::attention"]) == (2 * 4 + 1, 2)
    assert [name for name in seen.counts if "mm" in name or "scaled_dot" in name] == []
    torch.testing.assert_close(logits.float(), expected, atol=0.02, rtol=0)
    assert gpt2.continuation(small_model, prompt, 3) == tokens


@torch.no_grad()
def test_several_tokens_follow_a_kv_cache(small_model):
    prompt = torch.arange(5, 14)[None]
    expected = small_model(prompt).logits[:, 6:]
    gpt2.use_wavesmith(small_model.half())
    cache = DynamicCache()
    small_model(prompt[:, :6], cache=cache)
    logits = small_model(prompt[:, 6:], cache=cache).logits
    torch.testing.assert_close(logits.float(), expected, atol=0.02, rtol=0)


def test_several_tokens_beside_a_kv_cache_are_refused_without_a_mask():
    query, cache = torch.zeros(1, 2, 3, 8).half(), torch.zeros(1, 2, 9, 8).half()
    with pytest.raises(wavesmith.Error, match="3 causal queries on 9 keys need an `attention_mask`"):
        gpt2.attend(SimpleNamespace(is_causal=True), query, cache, cache, None)


@torch.no_grad()
def test_an_encoder_sees_the_later_tokens(bert):
    prompt = torch.arange(10, 20).view(2, 5)
    expected = bert(prompt).last_hidden_state
    gpt2.use_wavesmith(bert.half())
    torch.testing.assert_close(bert(prompt).last_hidden_state.float(), expected, atol=0.02, rtol=0)


@torch.no_grad()
def test_grouped_heads_are_honoured_and_a_window_until_it_hides_a_key():
    torch.manual_seed(0)
    model = MistralModel(MistralConfig(**SIZES, num_key_value_heads=1, sliding_window=6)).eval()
    prompt = torch.arange(10, 19)[None]
    expected = model(prompt[:, :5]).last_hidden_state
    gpt2.use_wavesmith(model.half())
    torch.testing.assert_close(model(prompt[:, :5]).last_hidden_state.float(), expected, atol=0.02, rtol=0)
    with pytest.raises(wavesmith.Error, match="attn_mask"):
        model(prompt)


@pytest.mark.parametrize("name", ["small_model", "bert"])
@pytest.mark.parametrize("mask", [[0, 1, 1], [1, 1, 0]])
def test_a_padded_batch_is_refused(name, mask, request):
    model = request.getfixturevalue(name)
    gpt2.use_wavesmith(model.half())
    with pytest.raises(wavesmith.Error, match="attn_mask"):
        model(torch.tensor([[3, 7, 11]] * 2), attention_mask=torch.tensor([[1, 1, 1], mask]))


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_keyword_is_causal_overrides_the_layers(is_causal):
    layer, x = SimpleNamespace(is_causal=not is_causal), torch.randn(1, 2, 5, 8).half()
    output, _ = gpt2.attend(layer, x, x, x, None, is_causal=is_causal, softcap=None, output_attentions=False)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=is_causal)
    torch.testing.assert_close(output.transpose(1, 2), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("softcap", 30.0),
        ("sliding_window", 2),
        ("s_aux", torch.zeros(2)),
        ("position_bias", torch.zeros(1, 2, 5, 5)),
        ("output_attentions", True),
        ("dropout", 0.1),
        ("of_a_later_version", 0),
    ],
)
def test_a_keyword_that_is_not_honoured_is_refused(name, value):
    x = torch.zeros(1, 2, 5, 8).half()
    with pytest.raises(wavesmith.Error, match=name):
        gpt2.attend(SimpleNamespace(is_causal=True), x, x, x, None, **{name: value})


@pytest.mark.download
def test_the_real_model_picks_pytorchs_token_on_the_simulator(capsys):
    try:
        AutoConfig.from_pretrained(gpt2.MODEL)
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    assert gpt2.main(["--device", "cpu"]) == 0
    assert "Wavesmith: 'The United States of America'" in capsys.readouterr().out
