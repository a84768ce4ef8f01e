"""`wavesmith.transformers.use`, on tiny models with random weights."""

import copy
import os
import pickle
from collections import Counter

import pytest
import torch
from generation import WAYS, compare_tokens, greedy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import wavesmith as ws
from wavesmith.transformers import use

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
DECODER = {**SIZES, "vocab_size": 64, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
DECODER |= {"bos_token_id": None, "eos_token_id": None}
# Every token takes every expert, so that rounding cannot change its route.
CONFIGURATIONS = {
    "llama": {**DECODER, "tie_word_embeddings": True},
    "mistral": {**DECODER, "sliding_window": 3},
    "gemma2": {**DECODER, "num_hidden_layers": 2, "sliding_window": 3}
    | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {**DECODER, "num_hidden_layers": 2, "sliding_window": 3}
    | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {**DECODER, "num_key_value_heads": 2, "head_dim": 8, "first_k_dense_replace": 0}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
    | {
        "moe_intermediate_size": 32,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt2": {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0},
    "distilbert": {"n_layers": 1, "dim": 32, "hidden_dim": 32, "n_heads": 2, "vocab_size": 64},
    "t5": {"num_layers": 1, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "vocab_size": 64},
    "vit": {**SIZES, "image_size": 8, "patch_size": 4},
}


def model_of(name, kind=AutoModel, **changes):
    """Its weights are large enough for every mask, cap, sink and bias to show in its output."""
    config = AutoConfig.for_model(name, **{**CONFIGURATIONS.get(name, {}), **changes})
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_wide = parameter.ndim == 1 or "relative_attention_bias" in key
            parameter.normal_(0, 0.7 if is_wide else 0.1 if name == "t5" else 0.25)
    return model.to(torch.bfloat16).eval().requires_grad_(False)


def three_of(name, kind=AutoModel, device=None):
    """Ours, PyTorch's in bfloat16, and PyTorch's in float32."""
    theirs = model_of(name, kind)
    ours = copy.deepcopy(theirs)
    use(ours, device)
    return ours, theirs, copy.deepcopy(theirs).float()


def assert_within_bfloat16(run, models, most=0.05):
    ours, theirs, exact = (run(model).float() for model in models)
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm() < most * exact.norm()


def prompts(is_padded=True, side="left"):
    mask = torch.ones(2, 7, dtype=torch.long)
    mask[1, :2] = not is_padded
    return torch.randint(1, 64, (2, 7)), mask if side == "left" else mask.flip(1)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts, self.attention = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.name()] += 1
        if operator.name() == "wavesmith::attention":
            self.attention.append(
                dict(zip([one.name for one in operator._schema.arguments], args, strict=False))
            )
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", [name for name in CONFIGURATIONS if name != "vit"])
def test_a_model_matches_pytorchs(name, is_padded, place):
    ids, mask = prompts(is_padded, "right" if name in ("t5", "distilbert") else "left")
    others = {"decoder_input_ids": ids} if name == "t5" else {}
    models = three_of(name)
    assert_within_bfloat16(lambda model: model(ids, attention_mask=mask, **others)[0][mask.bool()], models)


def test_a_vision_model_matches_pytorchs(place):
    pixels = torch.randn(2, 3, 8, 8).bfloat16()
    assert_within_bfloat16(lambda model: model(pixels.to(model.dtype))[0], three_of("vit"))


@pytest.mark.parametrize(
    ("name", "way"),
    [("llama", way) for way in WAYS] + [("gemma2", "static cache"), ("gpt_oss", "second turn")],
)
def test_a_padded_batch_generates_pytorchs_tokens(name, way, place):
    (ours, *others), inputs = three_of(name, AutoModelForCausalLM), (*prompts(), 3)
    compare_tokens(WAYS[way](ours, *inputs), *(greedy(model, *inputs) for model in others))


@pytest.mark.parametrize("way", ["static cache", "second turn"])
def test_a_prompt_without_padding_generates_pytorchs_tokens(way, place):
    (ours, *others), inputs = three_of("llama", AutoModelForCausalLM), (*prompts(False), 2)
    compare_tokens(WAYS[way](ours, *inputs), *(greedy(model, *inputs) for model in others))


def test_a_decoder_can_be_made_bidirectional_though_its_layers_drop_keywords():
    ids, models = prompts()[0], three_of("llama")
    for model in models:
        model.layers[0].self_attn.register_forward_pre_hook(
            lambda layer, args, keywords: (args, {**keywords, "is_causal": None}), with_kwargs=True
        )
    assert_within_bfloat16(lambda model: model(ids, is_causal=False)[0], models)


def test_packed_sequences_do_not_see_each_other(place):
    ids, positions = prompts()[0], torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    models = three_of("llama")
    assert_within_bfloat16(lambda model: model(ids, position_ids=positions, use_cache=False)[0], models)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_the_report_lists_what_runs(name):
    model, (ids, _) = model_of(name), prompts()
    report = use(model)
    with Operators() as seen:
        model(ids, **{"decoder_input_ids": ids} if name == "t5" else {})
    ours = {
        key.removeprefix("wavesmith::"): count for key, count in seen.counts.items() if "wavesmith" in key
    }
    assert ours == Counter(one.replace("gemm", "linear") for one in report.taken.values())
    assert [
        key for key in seen.counts if key.startswith("aten") and ("addmm" in key or "softmax" in key)
    ] == []
    assert set(report.left.values()) == {"Embedding is not attention, a linear layer or a norm"}
    assert "more: gemm" in str(report)


def test_the_kernel_gets_causality_and_the_window_as_attributes():
    model, (ids, mask) = model_of("mistral"), prompts()
    use(model)
    with torch.inference_mode(), Operators() as seen:
        model(ids, attention_mask=mask)
        model(ids)
    padded, plain = seen.attention
    assert (padded["is_causal"], padded["window_before"], padded["mask"].shape) == (True, 2, (2, 1, 1, 7))
    assert (plain["is_causal"], plain["window_before"], plain["mask"]) == (True, 2, None)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_changed_in_place_is_read(mode):
    models, (ids, mask) = three_of("llama"), prompts()

    def hide_a_key(layer, args, keywords):
        given = keywords["attention_mask"]
        given[..., 3] = False if given.dtype == torch.bool else torch.finfo(given.dtype).min

    for model in models:
        model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with mode():
        assert_within_bfloat16(lambda model: model(ids, attention_mask=mask)[0][:, 2:], models)


@pytest.mark.parametrize(
    "keywords",
    [{"output_attentions": True}, {"cu_seq_lens_q": torch.tensor([0, 7])}, {"of_a_later_version": False}],
    ids=lambda keywords: next(iter(keywords)),
)
def test_what_is_not_honoured_is_refused_by_name(keywords):
    model = model_of("llama")
    use(model, linear=False, norms=False)
    with pytest.raises(ws.Error, match=f"`{next(iter(keywords))}`"):
        model(prompts()[0], **keywords)
    model.set_attn_implementation("eager")
    model(prompts()[0], **keywords)


def gradients_of(model, ids, mask, **others):
    """Of every parameter, as one vector."""
    model.requires_grad_().zero_grad()
    states = model(ids, attention_mask=mask, **others)[0][mask.bool()].float()
    (states * torch.linspace(-1, 1, states.numel()).view_as(states)).sum().backward()
    return torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])


@pytest.mark.parametrize(
    "name", [name for name in CONFIGURATIONS if name != "vit"] if IS_LONG else ["gpt_oss", "t5"]
)
def test_a_models_gradients_match_pytorchs(name, place):
    ids, mask = prompts(True, "right" if name == "t5" else "left")
    others = {"decoder_input_ids": ids} if name == "t5" else {}
    assert_within_bfloat16(lambda model: gradients_of(model, ids, mask, **others), three_of(name), 0.2)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable.*:FutureWarning")
def test_attentions_dropout_follows_the_mode_and_the_seed_and_survives_checkpointing(place):
    model, inputs = model_of("llama", attention_dropout=0.5), prompts()
    use(model, linear=False, norms=False)

    def gradients(seed):
        torch.manual_seed(seed)
        return gradients_of(model, *inputs, use_cache=False)

    torch.testing.assert_close(gradients(1), gradients(2))
    model.train()
    first = gradients(1)
    assert (gradients(2) - first).norm() > 0.1 * first.norm()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(1), first)


def test_other_models_copies_and_checkpoints_are_unharmed(tmp_path):
    model, ids = model_of("llama", AutoModelForCausalLM), prompts()[0]
    sibling, state = type(model)(model.config).bfloat16(), model.state_dict()
    use(model, "sim:gfx950")
    with Operators() as seen:
        sibling(ids)
    assert not any("wavesmith" in name for name in seen.counts)
    assert list(model.state_dict()) == list(state)
    assert model.lm_head.weight is model.model.embed_tokens.weight

    logits = model(ids).logits
    for twin in [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]:
        with Operators() as seen:
            assert torch.equal(twin(ids).logits, logits)
        assert [call["device"] for call in seen.attention] == ["sim:gfx950"]
        twin.model.norm.weight.zero_()
        assert not twin(ids).logits.any()

    model.save_pretrained(tmp_path)
    assert "wavesmith" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), state, atol=0, rtol=0
    )
    torch.testing.assert_close(model.half()(ids).logits.float(), logits.float(), atol=0.2, rtol=0)


def test_what_cannot_be_taken_is_left_with_its_reason():
    model, ids = model_of("llama").float(), prompts()[0]
    mlp, expected = model.layers[0].mlp, model(ids)[0]
    mlp.up_proj.__class__ = type("Quantized", (nn.Linear,), {})
    mlp.down_proj.forward = mlp.down_proj.forward
    left = use(model).left
    assert "float32" in left["layers.0.self_attn"]
    assert "subclass" in left["layers.0.mlp.up_proj"]
    assert "`forward`" in left["layers.0.mlp.down_proj"]
    torch.testing.assert_close(model(ids)[0], expected, atol=1e-4, rtol=0)
    assert use(model.bfloat16()).taken["layers.0.self_attn"] == "attention"

    bloom = model_of("bloom", hidden_size=32, n_head=2, n_layer=1, vocab_size=64)
    assert "AttentionInterface" in use(bloom).left["h.0.self_attention"]
    assert bloom.config._attn_implementation == "eager"


def normalized(x, epsilon):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)


NORMS = {
    "plain": ("rms_norm", lambda m, x: normalized(x, m.tiny) * m.weight),
    "1 + weight": ("rms_norm", lambda m, x: normalized(x, m.tiny) * (1 + m.weight)),
    "centred": ("layer_norm", lambda m, x: normalized(x - x.mean(-1, keepdim=True), m.tiny) * m.weight),
    "epsilon outside": (
        None,
        lambda m, x: x / (x.square().mean(-1, keepdim=True).sqrt() + m.tiny) * m.weight,
    ),
    "clamped": (None, lambda m, x: normalized(x.clamp(-1e4, 1e4), m.tiny) * m.weight),
    "grouped": (None, lambda m, x: normalized(x.unflatten(-1, (2, -1)), m.tiny).flatten(-2) * m.weight),
    "scaled": (None, lambda m, x: normalized(x, m.tiny) * m.weight * m.gain),
}


@pytest.mark.parametrize(("operator", "forward"), NORMS.values(), ids=NORMS)
def test_a_norm_is_recognized_by_what_it_computes(operator, forward):
    norm = type("LlamaRMSNorm", (nn.Module,), {"forward": forward})()
    norm.weight, norm.gain, norm.tiny = nn.Parameter(torch.randn(32)), 1.001, 1e-6
    model, x = model_of("llama"), torch.randn(3, 32) / 1000
    model.norm, expected = norm, norm(x)
    report = use(model)
    assert (report.taken.get("norm"), "norm" in report.left) == (operator, operator is None)
    torch.testing.assert_close(norm(x), expected)


def test_an_adapter_beside_quantised_layers_gets_its_gradient():
    ids, theirs = prompts()[0], model_of("llama", AutoModelForCausalLM)
    ours = copy.deepcopy(theirs)
    report = use(ours, quantize="int4", group_size=32)
    quantised = [name for name, operator in report.taken.items() if operator == "quantized_linear"]
    assert len(quantised) == 7
    for name in quantised:
        theirs.get_submodule(name).weight.copy_(ours.get_submodule(name)(torch.eye(32).bfloat16()).T)
    start = torch.randn(2, 32, 4) / 8

    def gradient(model):
        a, b = adapter = start.to(model.dtype).requires_grad_()
        layer = model.model.layers[0].self_attn.q_proj
        layer.register_forward_hook(lambda layer, inputs, y: y + inputs[0] @ a @ b.T)
        return torch.autograd.grad(model(ids, labels=ids).loss, adapter)[0]

    assert_within_bfloat16(gradient, [ours, theirs, copy.deepcopy(theirs).float()])
