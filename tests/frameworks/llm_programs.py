"""Runs the programs of examples/llm, and holds their results to those of transformers."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WAVESMITH_BUILD", ROOT / "build")).resolve()
PROGRAMS = BUILD / "examples" / "llm"


def run(program, *words, prompts=(), status=0, environment=None):
    if not (PROGRAMS / program).exists():
        pytest.skip("examples/llm is not built")
    done = subprocess.run(
        [PROGRAMS / program, *map(str, words)],
        input="".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts),
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=1500,
        check=False,
    )
    assert done.returncode == status, done.stderr
    return done


def compile_bundles(model, bundles, device, *words):
    run("llm_compile", model, "--target", "sm_90a" if device == "cuda" else "gfx950", "-o", bundles, *words)
    return bundles


def generate(model, bundles, device, prompts, *words, status=0):
    """`device` is "emu", "cuda", or "hip" for the small library on the stand-in for HIP."""
    if device == "hip" and not (BUILD / "tests/hip/libamdhip64.so.7").exists():
        pytest.skip("the stand-in for HIP is not built")
    stand_in = {"LD_LIBRARY_PATH": str(BUILD / "tests/hip"), "HIP_STAND_IN_GPUS": "gfx950"}
    program, name = ("llm_emulated", "emu:gfx950") if device == "emu" else ("llm", device)
    environment = stand_in if device == "hip" else {}
    return run(
        program,
        model,
        bundles,
        "--device",
        name,
        *words,
        prompts=prompts,
        status=status,
        environment=environment,
    )


def answers_of(done):
    answers = {}
    for line in done.stdout.splitlines():
        sequence, token = map(int, line.split())
        answers.setdefault(sequence, []).append(token)
    return [answers[sequence] for sequence in sorted(answers)]


def check_against(reference, model, bundles, device, prompts, count, *words):
    """Generates greedily, and gives the answers. `reference` is the transformers model in 16 bits.

    Each token must be that of the model in float32, unless the two logits are within the error of 16 bits.
    """
    file = Path(bundles) / "logits.f32"
    done = generate(
        model, bundles, device, prompts, "--tokens", count, "--ignore-eos", "--logits", file, *words
    )
    answers = answers_of(done)
    ours = torch.from_numpy(np.fromfile(file, np.float32)).view(count, len(prompts), -1).transpose(0, 1)
    assert ours.argmax(-1).tolist() == answers

    def logits_of(network):
        with torch.no_grad():
            sequences = [torch.tensor([[*p, *a[:-1]]]) for p, a in zip(prompts, answers, strict=True)]
            return torch.cat([network(ids, logits_to_keep=count).logits for ids in sequences]).float()

    dtype = reference.dtype
    theirs = logits_of(reference)
    exact = logits_of(reference.float())
    for parameter in reference.parameters():  # RoPE's frequencies, which are buffers, must keep float32.
        parameter.data = parameter.data.to(dtype)
    # A router's near tie gives a token other experts in 16 bits, so one token's error may be an outlier.
    our_errors, their_errors = ((logits - exact).norm(dim=-1) for logits in (ours, theirs))
    assert our_errors.median() <= 1.5 * their_errors.median()
    assert our_errors.max() <= 2 * their_errors.max()
    shortfall = exact.amax(-1) - exact.gather(-1, torch.tensor(answers)[..., None])[..., 0]
    assert shortfall.max() <= 2 * (theirs - exact).abs().max()
    return answers
