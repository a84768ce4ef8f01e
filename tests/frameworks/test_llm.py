"""examples/llm on small models with random weights. test_pretrained.py runs it on real ones."""

import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from llm_programs import PROGRAMS, ROOT, answers_of, check_against, compile_bundles, generate, run
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

IS_LONG = bool(os.environ.get("WAVESMITH_TEST_LONG"))
DEVICE = "cuda" if torch.cuda.is_available() else "hip"
GROUP = 128
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 300,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
GPTQ = {"quant_method": "gptq", "bits": 4}
ROTATED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": GROUP}}},
    "transform_config": {"config_groups": {"v": {"type": "hadamard"}}},
}
KINDS = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "qwen3": {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
}
# One prompt has nothing to prefill, and with chunks of 16 the others cross chunks and pages.
PROMPTS = [torch.randint(300, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (14, 1, 37)]


def save_random(kind, folder, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **KINDS[kind]), dtype=dtype)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model.save_pretrained(folder, **options)
    return model.eval()


def edit_config(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def nibbles(codes, axis, order=range(8)):
    """Packs each eight codes along an axis into an int32."""
    eights = codes.long().movedim(axis, -1).unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int().movedim(-1, axis).contiguous()


def quantize(weight, method):
    """Gives the weights that the codes stand for, and the checkpoint's tensors."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 7.5).to(weight.dtype)
    zeros = torch.full(scales.shape, 8) if method == "at load" else torch.randint(6, 11, scales.shape)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    rounded = ((codes - zeros[..., None]) * scales[..., None]).flatten(1).to(weight.dtype)
    codes, by_group = codes.flatten(1), scales.T.contiguous()
    awq = (0, 2, 4, 6, 1, 3, 5, 7)
    return rounded, {
        "at load": {"weight": weight},
        "awq": {"qweight": nibbles(codes.T, 1, awq), "qzeros": nibbles(zeros.T, 1, awq), "scales": by_group},
        "gptq": {"qweight": nibbles(codes.T, 0), "qzeros": nibbles(zeros.T - 1, 1), "scales": by_group},
        "compressed-tensors": {
            "weight_packed": nibbles(codes, 1),
            "weight_zero_point": nibbles(zeros, 0),
            "weight_scale": scales,
        },
    }[method]


def quantize_checkpoint(folder, method):
    """Rewrites the folder, and gives a model with the weights that it then stands for."""
    file = folder / "model.safetensors"
    rounded, stored = {}, {}
    for name, tensor in load_file(file).items():
        if name.endswith("_proj.weight"):
            rounded[name], parts = quantize(tensor.clone(), method)
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            rounded[name] = stored[name] = tensor.clone()
    plain = shutil.copytree(folder, folder.with_name("rounded"))
    save_file(rounded, plain / file.name)
    save_file(stored, file)
    if method == "compressed-tensors":
        weights = {"num_bits": 4, "type": "int", "symmetric": False, "group_size": GROUP}
        entry = {"format": "pack-quantized", "config_groups": {"group_0": {"weights": weights}}}
    else:
        entry = {"bits": 4, "group_size": GROUP}
    if method != "at load":
        edit_config(folder, quantization_config={"quant_method": method, **entry})
    return AutoModelForCausalLM.from_pretrained(plain)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The transformers model, its folder of several shards, and its bundles."""
    folder = tmp_path_factory.mktemp("llama")
    model = save_random("llama", folder / "model", max_shard_size="300KB")
    assert len(list(folder.glob("model/*.safetensors"))) > 1
    return model, folder / "model", compile_bundles(folder / "model", folder / "bundles", DEVICE)


@pytest.fixture
def copy_of_llama(llama, tmp_path):
    return shutil.copytree(llama[1], tmp_path / "model")


def error_of(model, bundles, prompts, *words):
    done = generate(model, bundles, DEVICE, prompts, *words, status=1)
    assert done.stdout == ""
    return done.stderr


def test_a_batch_gives_the_logits_of_transformers_with_any_chunks_and_steps_ahead(llama):
    answers = check_against(*llama, DEVICE, PROMPTS, 5, "--chunk", 16)
    words = ["--tokens", 5, "--ignore-eos", "--chunk", 16, "--ahead", 3]
    assert answers_of(generate(*llama[1:], DEVICE, PROMPTS, *words)) == answers


def long_only(*values):
    return pytest.param(*values, marks=pytest.mark.skipif(not IS_LONG, reason="it needs WAVESMITH_TEST_LONG"))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("qwen3_moe", "awq"),
        long_only("qwen3_moe", None),
        long_only("qwen3_moe", "at load"),
        long_only("qwen3", None),
        long_only("qwen3", "gptq"),
        long_only("llama", "at load"),
        long_only("llama", "compressed-tensors"),
    ],
)
def test_other_architectures_and_formats(kind, method, tmp_path):
    folder = tmp_path / "model"
    model = save_random(kind, folder, torch.float16 if method in ("awq", "gptq") else torch.bfloat16)
    if method is not None:
        model = quantize_checkpoint(folder, method)
    bundles = compile_bundles(
        folder, tmp_path / "bundles", DEVICE, *(["--int4"] if method == "at load" else [])
    )
    check_against(model, folder, bundles, DEVICE, PROMPTS, 4, "--chunk", 32)


def test_a_config_that_contradicts_itself_or_its_weights_is_read_as_transformers_does(
    copy_of_llama, tmp_path
):
    edit_config(
        copy_of_llama,
        tie_word_embeddings=True,
        original_max_position_embeddings=128,
        rope_parameters=LLAMA3_ROPE | {"attention_factor": 2.0},
    )
    bundles = compile_bundles(copy_of_llama, tmp_path / "bundles", DEVICE)
    model = AutoModelForCausalLM.from_pretrained(copy_of_llama)
    check_against(model, copy_of_llama, bundles, DEVICE, PROMPTS[:1], 2)


def test_a_sequence_ends_at_its_stop_token_and_the_others_go_on(llama, copy_of_llama):
    free = answers_of(generate(*llama[1:], DEVICE, PROMPTS[:2], "--tokens", 4, "--ignore-eos"))
    stop = next(token for token in free[0][:3] if token not in free[1])
    (copy_of_llama / "generation_config.json").write_text(json.dumps({"eos_token_id": [299, stop]}))
    stopped = answers_of(generate(copy_of_llama, llama[2], DEVICE, PROMPTS[:2], "--tokens", 4))
    assert stopped == [free[0][: free[0].index(stop) + 1], free[1]]


def test_each_prompt_draws_with_its_own_seed(llama):
    def draw(count, seed):
        words = ["--tokens", 4, "--ignore-eos", "--temperature", 2, "--top-k", 100, "--seed", seed]
        return answers_of(generate(*llama[1:], DEVICE, [[7]] * count, *words))

    first, second = draw(2, 5)
    assert first != second
    assert draw(1, 6) == [second]


@pytest.mark.parametrize("kept", [0, 40, -1])
def test_a_truncated_file_is_named(llama, copy_of_llama, kept):
    shard = min(copy_of_llama.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:kept])
    assert f"{shard} is truncated" in error_of(copy_of_llama, llama[2], [[1]])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "mamba"}, 'the architecture "mamba" is not supported; llama, qwen3'),
        ({"attention_bias": True}, '"attention_bias": true in config.json is not supported'),
        ({"rope_parameters": {"rope_type": "longrope"}}, 'the RoPE scaling "longrope" is not supported'),
        ({"hidden_size": "wide"}, '"hidden_size" in config.json must be an integer'),
        ({"dtype": "float32"}, "weights of float32 are not supported"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "desc_act": True}}, "it has act-order"),
        ({"rope_scaling": YARN}, '"rope_scaling" and "rope_parameters" in config.json disagree'),
        ({"rope_parameters": {"full_attention": YARN}}, "RoPE with"),
        ({"is_causal": False}, '"is_causal": false in config.json is not supported'),
        ({"quantization_config": GPTQ | {"format": "marlin"}}, "must be gptq or gptq_v2"),
        ({"quantization_config": GPTQ | {"dynamic": {"+:.*mlp.*": {"desc_act": True}}}}, "of their own"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "format": "gemv"}}, "its GEMM layout"),
        ({"quantization_config": ROTATED}, "it has transforms"),
    ],
)
def test_an_unsupported_model_is_refused(copy_of_llama, tmp_path, entries, message):
    edit_config(copy_of_llama, **entries)
    assert message in run("llm_compile", copy_of_llama, "--target", "gfx950", "-o", tmp_path, status=1).stderr


def test_bundles_of_another_model_are_refused(llama, copy_of_llama):
    edit_config(copy_of_llama, rms_norm_eps=0.5)
    message = error_of(copy_of_llama, llama[2], [[1]])
    assert """are for another model: its "rms_norm_eps" is 1e-06, and this one's is 0.5""" in message


def test_weights_that_do_not_fit_their_config_are_refused(llama, copy_of_llama):
    name = "model.layers.1.self_attn.k_proj.weight"
    shard = (
        copy_of_llama / json.loads(next(copy_of_llama.glob("*.index.json")).read_text())["weight_map"][name]
    )
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    save_file(tensors | {name: tensors[name][:64]}, shard)
    assert f"{name} has the shape [64,128], and config.json calls for [128,128]" in error_of(
        copy_of_llama, llama[2], [[1]]
    )
    del tensors[name]
    save_file(tensors, shard)
    assert f'has no tensor "{name}"' in error_of(copy_of_llama, llama[2], [[1]])


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([[1] * 40], "the KV cache holds 32 tokens, and the prompts and their answers need 48"),
        ([[1], [2], [3]], "the KV cache holds 32 tokens, and the prompts and their answers need 48"),
        ([[1] * 255], "255 tokens and 2 new ones exceed the model's context of 256"),
        ([[1], [5, 300]], "word 2 of prompt 2 is not a token id"),
        ([["hello"]], "word 1 of prompt 1 is not a token id"),
        ([[1], []], "prompt 2 is empty"),
        ([], "there is no prompt"),
    ],
)
def test_bad_prompts_are_refused(llama, prompts, message):
    assert message in error_of(*llama[1:], prompts, "--cache", 32, "--tokens", 2)


def test_the_program_is_short_and_links_only_the_small_library(llama):
    names = ["generate.cpp"]
    lines = 0
    for name in names:
        text = (ROOT / "examples" / "llm" / name).read_text()
        names += [header for header in re.findall(r'#include "(.*)"', text) if header not in names]
        lines += text.count("\n")
    assert len(names) > 1
    assert lines <= 600
    libraries = subprocess.check_output(["ldd", PROGRAMS / "llm"], text=True)
    assert re.findall(r"^\s*(libwavesmith\w*|libLLVM|libpython)", libraries, re.MULTILINE) == [
        "libwavesmith_runtime"
    ]
