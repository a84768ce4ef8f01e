"""SmolLM2-135M and ResNet-18 with their real weights. `make test-models` runs this."""

import copy
import os
import runpy
from pathlib import Path

import pytest
import torch
from convolutions import resnet18
from dequantized import dequantized_twins
from generation import WAYS, compare_tokens, greedy
from huggingface_hub import hf_hub_download, snapshot_download
from llm_programs import check_against, compile_bundles
from safetensors.torch import load_file
from test_transformers import Operators
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import wavesmith.torch
import wavesmith.transformers

pytestmark = pytest.mark.download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    except OSError:
        pytest.skip("Hugging Face cannot be reached")


@pytest.fixture(scope="module")
def models(tokenizer):
    """Ours, PyTorch's in bfloat16, and PyTorch's in float32. Large linear layers are too slow to simulate."""
    layers = {} if IS_LONG else {"num_hidden_layers": 2}
    theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **layers)
    ours = copy.deepcopy(theirs)
    wavesmith.transformers.use(ours.model, linear=not IS_LONG)
    return ours, theirs, copy.deepcopy(theirs).float()


@pytest.fixture(scope="module")
def prompts(tokenizer):
    texts = ["One, two, three, four, five,", "The capital of France is"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()
    return inputs.input_ids, inputs.attention_mask, 6 if IS_LONG else 3


@pytest.fixture(scope="module")
def expected(models, prompts):
    return [greedy(model, *prompts) for model in models[1:]]


@pytest.mark.parametrize("way", WAYS)
def test_a_padded_batch_generates_pytorchs_tokens(way, models, prompts, expected):
    assert compare_tokens(WAYS[way](models[0], *prompts), *expected) >= prompts[2]


def test_int4_gives_the_logits_of_its_dequantised_twin(tokenizer, place):
    """The simulator takes one layer, unless the run is a long one."""
    layers = {} if IS_LONG or place != "cpu" else {"num_hidden_layers": 1}
    with torch.device("cpu"):
        theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, **layers)
    ours = copy.deepcopy(theirs.to(place).requires_grad_(False))
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(place)
    unrounded = theirs(ids).logits.float()
    report = wavesmith.transformers.use(ours.model, quantize="int4")
    assert list(report.taken.values()).count("quantized_linear") == 7 * ours.config.num_hidden_layers
    twins, calls = dequantized_twins(ours, theirs, "int4"), {}
    for name in (name for name, operator in report.taken.items() if operator == "quantized_linear"):
        ours.model.get_submodule(name).register_forward_hook(
            lambda layer, args, y, name=name: calls.update({name: (args[0], y)})
        )
    found, narrow, exact = (one(ids).logits.float() for one in (ours, *twins))
    # The model amplifies rounding errors, so each layer is also compared on its own input.
    for name, (x, y) in calls.items():
        expected = twins[1].model.get_submodule(name)(x.float())
        assert (y - expected).norm() <= 2**-8 * expected.norm(), name
    assert (found - exact).norm() <= 2 * (narrow - exact).norm() < (unrounded - exact).norm() / 2


class Lora(nn.Module):
    def __init__(self, layer, rank=8):
        super().__init__()
        self.layer = layer
        self.down = nn.Parameter(torch.randn(rank, layer.in_features) * layer.in_features**-0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x):
        return self.layer(x) + (x.float() @ self.down.T @ self.up.T).to(x.dtype)


def lora_losses(model, batch, steps):
    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr=0.2)
    labels, losses = batch.input_ids.masked_fill(batch.attention_mask == 0, -100), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(**batch, labels=labels, use_cache=False).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_lora_steps_follow_pytorchs_loss(tokenizer, place):
    layers, steps = 2, 3
    with torch.device("cpu"):
        theirs = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, num_hidden_layers=layers)
    for layer in theirs.requires_grad_(False).model.layers:
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(layer.self_attn, name, Lora(getattr(layer.self_attn, name)))
    ours, exact = copy.deepcopy(theirs.to(place).train()), copy.deepcopy(theirs).float()
    wavesmith.transformers.use(ours.model, linear=IS_LONG or place != "cpu")
    texts = ["One, two, three, four, five,", "The capital of France is"]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(place)
    with Operators() as seen:
        found = lora_losses(ours, batch, steps)
    expected = lora_losses(exact, batch, steps)
    lora_losses(theirs, batch, steps)
    assert seen.counts["wavesmith_ops::attention_backward"] == layers * steps
    assert not any(name.startswith("aten") and "attention" in name for name in seen.counts)
    assert (found - expected).abs().max() < 0.05 * (expected[0] - expected[-1])

    # The losses hardly depend on the queries' and keys' gradients, so each adapter is compared too.
    for name in (name for name, _ in exact.named_parameters() if name.endswith(".up")):
        one, pytorchs, right = (model.get_parameter(name) for model in (ours, theirs, exact))
        assert (one - right).norm() <= 2 * (pytorchs - right).norm() < 0.2 * right.norm(), name


def test_the_example_continues_its_prompt(tokenizer, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "language_model.py"))
    example["main"](["--device", "cpu", *([] if IS_LONG else ["--no-linear"])])
    assert "Wavesmith: 'The United States of America'" in capsys.readouterr().out


@pytest.fixture(scope="module")
def folder_and_bundles(tokenizer, tmp_path_factory):
    folder = snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    return folder, compile_bundles(folder, tmp_path_factory.mktemp("bundles"), "emu")


@pytest.mark.parametrize("device", ["emu", "hip"])
def test_the_program_generates_pytorchs_tokens_from_bundles(device, tokenizer, folder_and_bundles):
    """The whole model. On "hip" it is the small library that runs it, through the stand-in."""
    texts = ["The capital of France is", "One, two, three, four, five,"][: 2 if IS_LONG else 1]
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    prompts = tokenizer(texts).input_ids
    answers = check_against(reference, *folder_and_bundles, device, prompts, 24 if IS_LONG else 3)
    assert tokenizer.decode(answers[0]).startswith(" Paris")


def test_resnet18_gives_pytorchs_logits(place):
    """The simulator takes a small image, unless the run is a long one."""
    try:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"), place)
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    side = 224 if IS_LONG or place != "cpu" else 48
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 6, 6), side, mode="bicubic")

    def logits(conv2d, dtype):
        def converted(tensor):
            layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            return tensor.to(dtype, memory_format=layout)

        return resnet18(
            {name: converted(one) for name, one in weights.items()}, converted(image), conv2d
        ).float()

    found = logits(wavesmith.torch.conv2d, torch.bfloat16)
    narrow, exact = (logits(torch.nn.functional.conv2d, dtype) for dtype in (torch.bfloat16, torch.float32))
    assert (found - exact).norm() <= 2 * (narrow - exact).norm() < (exact - exact.mean()).norm() / 4
