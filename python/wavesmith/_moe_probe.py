"""Finds out what a mixture's experts and its router compute, by running them on random numbers.

As with norms, each model has classes of its own, and their names do not say how they clamp or normalise.
"""

import copy
import inspect
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from wavesmith._front_doors import Keywords

_ROUTER_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# The limits of `route`. It has as many groups as choices at most.
_MOST_EXPERTS, _MOST_CHOICES = 1024, 32


def _positive_numbers(module: nn.Module) -> list[float]:
    values = [value for owner in module.modules() for value in vars(owner).values()]
    return sorted({float(value) for value in values if type(value) in (int, float) and 1e-6 <= value <= 1e6})


def _gated(x: Tensor, interleaved: bool, activation: str, limit: float | None, alpha: float | None) -> Tensor:
    gate, up = (x[:, ::2], x[:, 1::2]) if interleaved else x.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation in ("gelu", "gelu_tanh"):
        return functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up
    return gate * torch.sigmoid((alpha or 1) * gate) * (up + (activation == "gpt_oss"))


def _gate_forms(numbers: list[float]) -> Iterator[Keywords]:
    for interleaved, limit in product([False, True], [None, *numbers]):
        forms: list[tuple[str, float | None]] = [("silu", None), ("gelu", None), ("gelu_tanh", None)]
        if limit is not None:
            forms += product(["gpt_oss"], [1.702, *numbers])
        for activation, alpha in forms:
            yield {"interleaved": interleaved, "activation": activation, "limit": limit, "alpha": alpha}


def recognize_gate(experts: nn.Module) -> Keywords | None:
    """The keywords of `ops.moe` that compute the experts' `_apply_gate`."""
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        # The rows range over many magnitudes, so that any clamp shows.
        x = torch.randn(40, 32, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        x *= 2 ** torch.linspace(-3, 20, 40, dtype=torch.float32)[:, None]
        try:
            found = experts._apply_gate(x.clone())
        except Exception:  # It is anybody's code, on an input that it was perhaps not meant for.
            return None
        tolerance = 1e-5 * x.abs().amax(-1, keepdim=True).clamp(max=10) ** 2
        for form in _gate_forms(_positive_numbers(experts)) if found.shape == (40, 16) else ():
            expected = _gated(x, **form)
            if ((found - expected).abs() <= 1e-5 * expected.abs() + tolerance / 10).all():
                return {name: value for name, value in form.items() if value}
    return None


class Routing(NamedTuple):
    top_k: int
    keywords: Keywords  # For `ops.route`.
    has_selection_bias: bool
    # By the type of the input: those of the logits and of the weights.
    result_types: dict[torch.dtype, tuple[torch.dtype, torch.dtype]]


def _routed(logits: Tensor, bias: Tensor | None, top_k: int, form: Keywords) -> Tensor:
    """Each expert's weight, which is 0 unless it is chosen."""
    scores = logits.sigmoid() if form["scoring"] == "sigmoid" else logits.softmax(-1)
    keys = scores if bias is None else scores + bias
    if form.get("groups", 1) > 1:
        grouped = keys.unflatten(-1, (form["groups"], -1))
        merits = grouped.topk(1 if bias is None else 2).values.sum(-1)
        is_dropped = merits < merits.topk(form["top_groups"]).values[:, -1:]
        keys = grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(-2)
    weights = scores * (keys >= keys.topk(top_k).values[:, -1:])
    return form["scale"] * (weights / weights.sum(-1, keepdim=True) if form["renormalize"] else weights)


def _routing_forms(router: nn.Module) -> Iterator[Keywords]:
    groups = getattr(router, "num_group", None) or getattr(router, "n_group", None) or 1
    grouping = {"groups": groups, "top_groups": getattr(router, "topk_group", None) or groups}
    scales = {1.0, float(getattr(router, "routed_scaling_factor", 1.0))}
    for scoring, renormalize, scale in product(["softmax", "sigmoid"], [True, False], scales):
        for extra in [{}, grouping] if groups > 1 else [{}]:
            yield {"scoring": scoring, "renormalize": renormalize, "scale": scale, **extra}


def _run_router(router: nn.Module, x: Tensor, tensors: dict[str, Tensor]) -> Any:
    probe = copy.copy(router)
    for kind in ("_parameters", "_buffers"):
        vars(probe)[kind] = {name: tensors.get(name) for name in vars(router)[kind]}
    return type(router).forward(probe, x)


def _probe_router(router: nn.Module, held: dict[str, Tensor]) -> Routing | None:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    width = held["weight"].shape[1]
    # Scores of every size choose the experts, but none is so large that sigmoids tie.
    x = normal(64, width) * torch.linspace(0.5, 2, 64, dtype=torch.float32)[:, None]
    tensors = {
        name: normal(*one.shape) * (width**-0.5 if name == "weight" else 0.2) for name, one in held.items()
    }
    logits, weights, ids = _run_router(router, x, tensors)
    if not torch.allclose(logits, functional.linear(x, tensors["weight"], tensors.get("bias")), 1e-4, 1e-4):
        return None
    found, bias = torch.zeros_like(logits).scatter(1, ids, weights), tensors.get("e_score_correction_bias")
    for form in _routing_forms(router):
        if torch.allclose(found, _routed(logits, bias, ids.shape[1], form), 1e-4, 1e-7):
            if logits.shape[1] > _MOST_EXPERTS or max(ids.shape[1], form.get("groups", 1)) > _MOST_CHOICES:
                return None
            result_types = {}
            for dtype in _ROUTER_TYPES:
                narrowed = {
                    **tensors,
                    **{name: tensors[name].to(dtype) for name in {"weight", "bias"} & {*held}},
                }
                logits, weights, _ = _run_router(router, x[:1].to(dtype), narrowed)
                result_types[dtype] = logits.dtype, weights.dtype
            return Routing(ids.shape[1], form, bias is not None, result_types)
    return None


def recognize_router(router: nn.Module) -> Routing | None:
    """It takes a module that gives the logits of a linear layer, the weights and the ids of its choices."""
    held = {**dict(router.named_parameters()), **dict(router.named_buffers())}
    if "weight" not in held or not held.keys() <= {"weight", "bias", "e_score_correction_bias"}:
        return None
    if held["weight"].ndim != 2 or len(inspect.signature(type(router).forward).parameters) != 2:
        return None
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        try:
            return _probe_router(router, held)
        except Exception:  # As above.
            return None
