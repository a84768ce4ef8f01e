"""`wavesmith.transformers.use` on mixtures of experts, and with quantisation."""

import copy
import pickle
import warnings

import pytest
import torch
from dequantized import dequantized_twins
from generation import WAYS, compare_tokens, greedy
from test_transformers import DECODER, Operators, assert_within_bfloat16, model_of, prompts
from transformers import AutoModelForCausalLM

import wavesmith as ws
from wavesmith.transformers import use

QWEN = {**DECODER, "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": {**QWEN, "norm_topk_prob": True},
    "qwen2_moe": {**QWEN, "norm_topk_prob": False, "shared_expert_intermediate_size": 32},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
    "gpt_oss": {"num_local_experts": 8, "num_hidden_layers": 1, "swiglu_limit": 1.5},
}


def mixture(name, kind=AutoModelForCausalLM, **changes):
    model = model_of(name, kind, **{**MIXTURES.get(name, {}), **changes})
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    return model


def assert_same_logits(models):
    """A near tie may route a token otherwise in bfloat16, so two tokens may differ by more than rounding."""
    ids = prompts()[0]
    ours, theirs, exact = (model(ids).logits.flatten(0, 1).float() for model in models)
    our_errors, their_errors = ((one - exact).norm(dim=-1).sort().values[:-2] for one in (ours, theirs))
    assert our_errors.norm() <= 2 * their_errors.norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_matches_pytorchs(name, place):
    theirs = mixture(name)
    ours = copy.deepcopy(theirs)
    report = use(ours)
    assert {"moe", "route"} <= set(report.taken.values())
    assert all(torch.equal(one, theirs.state_dict()[key]) for key, one in ours.state_dict().items())
    assert_same_logits((ours, theirs, copy.deepcopy(theirs).float()))
    with Operators() as seen:
        ours(prompts()[0])
    assert seen.counts["wavesmith_ops::moe"] == seen.counts["wavesmith_ops::route"] == 1


@pytest.mark.parametrize(
    ("name", "weight_format", "options"),
    [
        ("qwen3_moe", "int4", {"group_size": 32}),
        ("deepseek_v3", "int8", {"group_size": 0, "zero_points": True}),
        ("gpt_oss", "mxfp4", {}),
        ("gpt2", "int4", {}),
    ],
)
def test_a_quantised_model_matches_its_dequantised_twin(name, weight_format, options, place):
    theirs = mixture(name)
    ours = copy.deepcopy(theirs)
    report = use(ours, quantize=weight_format, **options)
    assert "quantized_linear" in report.taken.values()
    assert report.unquantized == {"lm_head": "it is the output head"}
    assert [key for key, one in ours.named_parameters() if one.ndim == 3] == []
    assert_same_logits((ours, *dequantized_twins(ours, theirs, weight_format, **options)))


def test_a_quantised_mixture_generates_under_torch_compile(cuda):
    with torch.device(cuda):
        theirs, inputs = mixture("qwen3_moe", num_experts=2), (*prompts(), 2)
        ours = copy.deepcopy(theirs)
        use(ours, quantize="int4", group_size=32)
        twins = dequantized_twins(ours, theirs, "int4", group_size=32)
        compare_tokens(WAYS["compiled"](ours, *inputs), *(greedy(model, *inputs) for model in twins))


def test_a_quantised_mixture_can_be_exported():
    model, x = mixture("deepseek_v3"), torch.randn(1, 3, 32).bfloat16()
    use(model, quantize="int4", group_size=32)
    block = model.model.layers[0].mlp
    assert torch.equal(torch.export.export(block, (x,), strict=True).module()(x), block(x))


def test_what_is_quantised_can_be_chosen():
    model = mixture("qwen2_moe")
    assert "quantized_linear" not in use(model, quantize_experts="mxfp4").taken.values()
    assert model.model.layers[0].mlp.experts.down_proj is None
    report = use(model, quantize="int8", keep=["self_attn"])
    assert report.unquantized["model.layers.0.self_attn.q_proj"] == "it is in `keep`"
    assert "a gate of the experts" in report.unquantized["model.layers.0.mlp.shared_expert_gate"]
    assert report.taken["model.layers.0.mlp.shared_expert.up_proj"] == "quantized_linear"
    assert "Not quantised:" in str(report)


def test_a_quantised_model_is_copied_but_not_saved(tmp_path):
    model, ids = mixture("qwen3_moe"), prompts()[0]
    with pytest.raises(ws.Error, match="not 'int3'"):
        use(model, quantize="int3")
    with pytest.raises(ws.Error, match='"group_size" must be a multiple of 32'):
        use(model, quantize="int4", group_size=48)
    assert not any(hasattr(module, "wavesmith_device") for module in model.modules())
    use(model, quantize="int4", group_size=32)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)
    with pytest.raises(ws.Error, match="not a stored format"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ws.Error, match="packed for sm_90a"):
        use(model, "sim:gfx942")


def test_experts_that_compute_something_else_are_left():
    name = "model.layers.0.mlp.experts"
    assert "activations" in use(mixture("qwen3_moe", hidden_act="relu")).left[name]
    assert "float32" in use(mixture("qwen3_moe").float()).left[name]
    assert use(mixture("qwen3_moe"), experts=False).left[name] == "`experts` is False"


def test_a_router_with_more_choices_than_route_has_is_left():
    report = use(mixture("qwen3_moe", num_experts=40, num_experts_per_tok=33))
    assert "model.layers.0.mlp.gate" in report.left
    assert report.taken["model.layers.0.mlp.experts"] == "moe"


def test_a_mixture_trains_with_pytorchs_experts():
    theirs, ids = mixture("qwen3_moe", num_experts=2).requires_grad_(), prompts()[0]
    ours = copy.deepcopy(theirs)
    use(ours)

    def gradient(model):
        model(ids, labels=ids).loss.backward()
        return model.model.layers[0].mlp.experts.gate_up_proj.grad

    assert_within_bfloat16(gradient, (ours, theirs, copy.deepcopy(theirs).float()))


def test_inference_that_falls_back_to_pytorchs_experts_warns():
    model, ids = mixture("qwen3_moe", num_experts=2).requires_grad_().eval(), prompts()[0][:1, :2]
    use(model)
    with pytest.warns(UserWarning, match="torch.no_grad"), Operators() as seen:
        model(ids)
    assert "wavesmith_ops::moe" not in seen.counts
    with warnings.catch_warnings(), torch.no_grad(), Operators() as seen:
        warnings.filterwarnings("error", "Wavesmith")
        model(ids)
    assert seen.counts["wavesmith_ops::moe"] == 1
