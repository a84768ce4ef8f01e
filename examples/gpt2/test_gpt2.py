from collections import Counter

import gpt2
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, GPT2Config, GPT2LMHeadModel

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


def test_a_padded_batch_is_refused(small_model):
    gpt2.use_wavesmith(small_model.half())
    with pytest.raises(wavesmith.Error, match="attn_mask"):
        small_model(torch.tensor([[0, 7, 11]]), attention_mask=torch.tensor([[0, 1, 1]]))


@pytest.mark.download
def test_the_real_model_picks_pytorchs_token_on_the_simulator(capsys):
    try:
        AutoConfig.from_pretrained(gpt2.MODEL)
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    assert gpt2.main(["--device", "cpu"]) == 0
    assert "Wavesmith: 'The United States of America'" in capsys.readouterr().out
