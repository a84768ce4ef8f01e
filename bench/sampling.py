"""`sample` beside FlashInfer's samplers, which compile with nvcc at their first use."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from harness import BY_THE_METHOD, Machine
from results import Section, Table
from wavesmith import TimingMethod, ops

VOCABULARY = 128256
DEVIATION = 3
METHOD = TimingMethod(pause_seconds=0.005)  # These kernels draw little power.
USUAL = {"top_k": 50, "top_p": 0.9}
# The logits' type, and the settings.
CASES: list[tuple[torch.dtype, dict[str, Any]]] = [
    (torch.float32, USUAL),
    (torch.bfloat16, USUAL),
    (torch.bfloat16, {"temperature": 0}),
    (torch.float32, {}),
    (torch.float32, {"top_p": 0.9}),
    (torch.float32, {"min_p": 0.05}),
    (torch.float32, {"top_k": 1000}),
]


def rival_for(settings: dict[str, Any]) -> Callable[[torch.Tensor], object]:
    if "temperature" in settings:
        return lambda logits: logits.argmax(-1)
    theirs = importlib.import_module("flashinfer.sampling")
    state = {"seed": 0, "offset": 0}  # A graph's capture cannot read the generator's.
    if not settings:
        return lambda logits: theirs.sampling_from_logits(logits, **state)
    if len(settings) == 2:
        return lambda logits: theirs.top_k_top_p_sampling_from_logits(logits, **settings, **state)
    draw = getattr(theirs, f"{next(iter(settings))}_sampling_from_probs")
    return lambda logits: draw(theirs.softmax(logits), **settings, **state)


def time_case(machine: Machine, batch: int, dtype: torch.dtype, settings: dict[str, Any]) -> list[float]:
    """Our seconds, and on a GPU the rival's."""
    vocabulary = machine.pick(VOCABULARY, 64)
    sets = min(machine.sets_for(batch * vocabulary * dtype.itemsize), 64)
    logits = machine.normal(sets, batch, vocabulary, dtype=dtype) * DEVIATION
    tokens = torch.empty(batch, dtype=torch.int32, device=machine.place)
    if (verification := ops.sample.verify(logits[0, :4], **settings)).wrong:
        raise RuntimeError(f"with {settings}, {verification.first_wrong}")
    contenders = [lambda i: ops.sample(logits[i], out=tokens, seed=i, **settings)]
    if not machine.is_smoke:
        rival = rival_for(settings)
        contenders.append(lambda i: rival(logits[i]))
    # Each is timed by itself, as one count of launches cannot suit times that differ tenfold.
    return [machine.device_seconds([one], sets, method=machine.pick(METHOD, None))[0] for one in contenders]


def measure(machine: Machine) -> Section:
    table = Table(["Settings", "Logits", "Batch", "Ours, µs", "The rival, µs", "Ratio"])
    for dtype, settings in machine.pick(CASES, CASES[:1]):
        for batch in machine.pick((1, 32, 256), (1,)):
            times = time_case(machine, batch, dtype, settings)
            words = " ".join(f"{name}={value}" for name, value in settings.items()) or "no filter"
            cells = [f"{times[0] * 1e6:.1f}", f"{times[-1] * 1e6:.1f}", f"{times[-1] / times[0]:.1f}"]
            table.add(words, "f32" if dtype == torch.float32 else "bf16", batch, *cells)
    if not machine.is_smoke:
        machine.versions.append(f"FlashInfer {importlib.import_module('flashinfer').__version__}")
    method = f"""The vocabulary has {VOCABULARY:,} tokens, whose logits are normal with a standard deviation
        of {DEVIATION}. The rival is FlashInfer's sampler for those settings, with its softmax where it takes
        probabilities, and `torch.argmax` for greedy rows. Both are {BY_THE_METHOD}, with shorter pauses and
        at most 64 sets of logits. So L2 holds those of one row, as it does after a model's last layer."""
    return Section(method, [table])
