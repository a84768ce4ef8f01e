"""Puts a mixture's experts on `moe`, and its router on `route`."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe as transformers_moe

import wavesmith.torch
from wavesmith import ops
from wavesmith._front_doors import Keywords
from wavesmith._moe_probe import Routing, recognize_gate, recognize_router
from wavesmith._torch_twins import device_for
from wavesmith._transformers_layers import Layer, convert, refusal_of, run_operator
from wavesmith._transformers_quantized import HALF_TYPES, Quantization, QuantizedLayer, autocast_input

_WEIGHTS = ("gate_up_proj", "down_proj")


def _needs_pytorchs_gradient(module: nn.Module, *tensors: Tensor) -> bool:
    """`moe` and `route` have no gradient, and must not prevent a model's training."""
    if not torch.is_grad_enabled():
        return False
    if module.training:
        return True
    is_needed = any(tensor.requires_grad for tensor in (*tensors, *module.parameters()))
    if is_needed and not torch.compiler.is_compiling():
        warnings.warn(
            "Wavesmith leaves experts and routers to PyTorch while autograd records them. "
            "For inference on its kernels, call the model under `torch.no_grad()`.",
            stacklevel=1,  # So that it shows once, and not once for each caller.
        )
    return is_needed


def _matrices(experts: nn.Module) -> list[Tensor]:
    """Each as [experts, N, K]."""
    weights = [getattr(experts, name) for name in _WEIGHTS]
    return [weight.mT if experts.is_transposed else weight for weight in weights]


def _mix(
    experts: nn.Module, x: Tensor, matrices: list[Any], ids: Tensor, weights: Tensor, **keywords: Any
) -> Tensor:
    if experts.has_bias:
        keywords["gate_up_bias"] = experts.gate_up_proj_bias.to(x.dtype)
        keywords["down_bias"] = experts.down_proj_bias.to(x.dtype)
    result: Tensor = run_operator(ops.moe, x, *matrices, ids, weights, **experts.wavesmith_gate, **keywords)
    return result


class _Experts(Layer):
    wavesmith_gate: Keywords

    def forward(self, *args: Tensor, **keywords: Tensor) -> Tensor:
        x, ids, weights = (*args, *[keywords[name] for name in self.wavesmith_arguments[len(args) :]])
        matrices = _matrices(self)
        if (
            x.dtype not in HALF_TYPES
            or x.dtype != matrices[0].dtype
            or _needs_pytorchs_gradient(self, x, weights)
        ):
            return super().forward(*args, **keywords)
        matrices = [one if one.stride(-1) == 1 else one.contiguous() for one in matrices]
        return _mix(self, x, matrices, ids, weights, device=device_for(x, self.wavesmith_device))


class _QuantizedExperts(QuantizedLayer):
    def forward(self, *args: Tensor, **keywords: Tensor) -> Tensor:
        x, ids, weights = (*args, *[keywords[name] for name in self.wavesmith_arguments[len(args) :]])
        return _mix(self, autocast_input(x), [self.packed(name) for name in _WEIGHTS], ids, weights).to(
            x.dtype
        )


class _Router(Layer):
    wavesmith_routing: Routing

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        routing, x = self.wavesmith_routing, hidden_states
        if x.dtype not in routing.result_types or _needs_pytorchs_gradient(self, x):
            return super().forward(x)  # type: ignore[no-any-return]
        logits_type, weights_type = routing.result_types[x.dtype]
        bias, device = self._parameters.get("bias"), self.wavesmith_device
        logits = wavesmith.torch.linear(
            x.reshape(-1, x.shape[-1]).to(logits_type),
            self.weight.to(logits_type),
            None if bias is None else bias.to(logits_type),
            device=device,
        )
        weights, ids = run_operator(
            ops.route,
            logits,
            routing.top_k,
            bias=self.e_score_correction_bias.float() if routing.has_selection_bias else None,
            device=device_for(x, device),
            **routing.keywords,
        )
        return logits, weights.to(weights_type), ids.long()


def is_experts(module: nn.Module) -> bool:
    """Whether `use_experts_implementation` has described it. Its `forward` then has a documented meaning."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate"))


def _experts_refusal(module: nn.Module) -> str | None:
    if type(module).forward.__code__.co_filename != transformers_moe.__file__:
        return f"{type(module).__name__} has a `forward` of its own"
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return "its experts have no gate, or have a norm"
    parameters = dict(module.named_parameters())
    if parameters.keys() != {*_WEIGHTS, *(f"{name}_bias" for name in _WEIGHTS if module.has_bias)}:
        return f"it has the parameters {', '.join(parameters)}"
    is_split = getattr(module, "_is_expert_parallel", False) or hasattr(module, "_hf_tp_plan")
    if is_split or any(type(parameter) is not nn.Parameter for parameter in parameters.values()):
        return "its weights are split among devices, or are not plain tensors"
    if module.gate_up_proj.dtype not in HALF_TYPES:
        return f"its weight holds {module.gate_up_proj.dtype}"
    return refusal_of(module, "moe")


def adopt_experts(module: nn.Module) -> str | None:
    """Gives the reason if the module is left to PyTorch."""
    if not isinstance(module, Layer):
        if (refusal := _experts_refusal(module)) is not None:
            return refusal
        if (gate := recognize_gate(module)) is None:
            return f"{type(module).__name__} could not be shown to have one of `moe`'s activations"
        module.wavesmith_gate = gate
        module.wavesmith_arguments = tuple(inspect.signature(module.forward).parameters)[:3]
        if module.is_transposed:
            # Kernels need K to be contiguous. Only the strides change, so checkpoints work as before.
            for name in _WEIGHTS:
                getattr(module, name).data = getattr(module, name).data.mT.contiguous().mT
        convert(module, _Experts, "moe")
    return None


def quantize_experts(module: nn.Module, quantization: Quantization, device: str | None) -> str | None:
    """Takes experts that run `moe`, and gives the reason if they must stay as they are."""
    matrices = _matrices(module)
    if (refusal := quantization.refusal(*matrices)) is not None:
        return refusal
    packed = {name: quantization.pack(one, device) for name, one in zip(_WEIGHTS, matrices, strict=True)}
    convert(module, _QuantizedExperts, "moe")
    module.hold(packed)
    return None


def adopt_router(module: nn.Module) -> bool:
    """Takes any module that lies beside some experts, and gives whether it is a router that is now ours."""
    if not isinstance(module, Layer):
        is_plain = all(type(parameter) is nn.Parameter for parameter in module.parameters())
        if not is_plain or refusal_of(module, "route") or (routing := recognize_router(module)) is None:
            return False
        module.wavesmith_routing = routing
        convert(module, _Router, "route")
    return isinstance(module, _Router)
