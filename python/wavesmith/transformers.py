"""`use(model)` puts a model of Hugging Face's `transformers` on Wavesmith's operators."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

try:
    import transformers
except ModuleNotFoundError as error:
    error.msg = f"wavesmith.transformers needs `transformers` ({error.msg}). Run `pip install transformers`."
    raise
from torch import nn

from wavesmith import _transformers_attention, _transformers_experts, _transformers_layers
from wavesmith._core import Device
from wavesmith._packed import chip_of, require_same_chip
from wavesmith._transformers_layers import Layer
from wavesmith._transformers_quantized import Quantization, QuantizedLayer, quantize_linear

__all__ = ["Report", "use"]


@dataclass
class Report:
    """What `use` has done, under each module's name. Printing it gives a summary."""

    taken: dict[str, str] = field(default_factory=dict)
    """The operator that the module now runs."""
    left: dict[str, str] = field(default_factory=dict)
    """Why the module is left to PyTorch. Modules with no weights, such as activations, are not listed."""
    unquantized: dict[str, str] = field(default_factory=dict)
    """Why a module that is taken has kept its weights, though they were to be quantised."""

    def __str__(self) -> str:
        lines = []
        parts = {
            "Wavesmith runs:": self.taken,
            "Not quantised:": self.unquantized,
            "PyTorch runs:": self.left,
        }
        for title, modules in parts.items():
            groups = defaultdict(list)
            for name, text in modules.items():
                groups[text].append(name or "the model")
            lines += [title] * bool(groups)
            for text, (first, *others) in groups.items():
                lines.append(f"  {first}{f' and {len(others)} more' if others else ''}: {text}")
        return "\n".join(lines)


def _quantization(
    weight_format: str | None, group_size: int | None, zero_points: bool
) -> Quantization | None:
    if weight_format is None:
        return None
    if weight_format == "mxfp4":
        return Quantization(weight_format, None, False)
    quantization = Quantization(weight_format, group_size, bool(zero_points))
    quantization.check()
    return quantization


def _modules_beside_experts(model: nn.Module) -> set[nn.Module]:
    blocks = [
        block for block in model.modules() if any(map(_transformers_experts.is_experts, block.children()))
    ]
    return {module for block in blocks for module in block.children()}


def _modules_that_keep_weights(model: nn.Module, patterns: Sequence[str]) -> dict[nn.Module, str]:
    """The reason for each. Rounding a head or a router changes the results most, and saves little."""
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(False))
    kept = {}
    for module in _modules_beside_experts(model):
        if isinstance(module, nn.Linear):
            kept[module] = "it is a router or a gate of the experts"
    for name, module in model.named_modules():
        if any(owners[id(parameter)] > 1 for parameter in module.parameters(False)):
            kept.setdefault(module, "another module shares its weight")
        if (
            isinstance(module, transformers.PreTrainedModel)
            and (head := module.get_output_embeddings()) is not None
        ):
            kept[head] = "it is the output head"
        if any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for pattern in patterns):
            kept |= dict.fromkeys(module.modules(), "it is in `keep`")
    return kept


def use(
    model: nn.Module,
    device: str | None = None,
    *,
    attention: bool = True,
    linear: bool = True,
    norms: bool = True,
    experts: bool = True,
    quantize: str | None = None,
    quantize_experts: str | None = None,
    group_size: int | None = None,
    zero_points: bool = False,
    keep: Sequence[str] = (),
) -> Report:
    """Makes this model, and no other, run its attention, linear layers, norms and experts on our kernels.

    GPU tensors run on their GPU. CPU tensors run on `device`, which is the simulator by default. The model
    can be trained, with attention's dropout too. Experts and routers run on PyTorch in a call that needs a
    gradient.

    `quantize` rounds the weights of linear layers and experts to "int4", "int8" or "mxfp4", and
    `quantize_experts` those of experts alone. `group_size` and `zero_points` apply to the integers. Output
    heads, routers, and modules whose names match a pattern in `keep` keep their weights.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a model of `transformers`, not a {type(model).__name__}.")
    if device is not None:
        if not isinstance(device, str):
            raise TypeError('`device` must be a name, such as "sim:gfx950".')
        Device.open(device)  # A wrong name must fail before the model is changed.
    if not any(isinstance(module, transformers.PreTrainedModel) for module in model.modules()):
        raise TypeError(f"a {type(model).__name__} is not a model of `transformers`, and contains none.")

    of_linear = _quantization(quantize, group_size, zero_points)
    of_experts = _quantization(quantize_experts or quantize, group_size, zero_points)
    kept = _modules_that_keep_weights(model, [keep] if isinstance(keep, str) else keep)
    for module in model.modules():
        if isinstance(module, QuantizedLayer) and device is not None:
            require_same_chip(module.wavesmith_chip, chip_of(next(module.buffers()), device))

    refusals = _transformers_attention.adopt(model, is_wanted=attention)
    beside_experts = _modules_beside_experts(model)
    report = Report()
    for name, module in model.named_modules():
        if module in refusals:
            operator, refusal = "attention", refusals[module]
        elif _transformers_experts.is_experts(module) and (experts or isinstance(module, Layer)):
            operator, refusal = "moe", _transformers_experts.adopt_experts(module)
        elif _transformers_experts.is_experts(module):
            operator, refusal = "moe", "`experts` is False"
        elif experts and module in beside_experts and _transformers_experts.adopt_router(module):
            operator, refusal = "route", None
        else:
            operator, refusal = _transformers_layers.adopt(module, linear=linear, norms=norms)
        if refusal is not None:
            report.left[name] = refusal
        elif operator:
            module.wavesmith_device = device
            quantization = {"gemm": of_linear, "moe": of_experts}.get(operator)
            if quantization is not None and not isinstance(module, QuantizedLayer):
                quantize_module = (
                    quantize_linear if operator == "gemm" else _transformers_experts.quantize_experts
                )
                if reason := kept.get(module) or quantize_module(module, quantization, device):
                    report.unquantized[name] = reason
            report.taken[name] = getattr(module, "wavesmith_operator", operator)
    return report
