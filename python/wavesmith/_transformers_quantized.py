"""Replaces a layer's weights with quantised, packed ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from wavesmith import ops
from wavesmith._autocast import autocast, autocast_type
from wavesmith._core import Error
from wavesmith._packed import PackedWeights, chip_of, require_same_chip
from wavesmith._torch_twins import device_for
from wavesmith._transformers_layers import Layer, convert, own_class, run_operator

HALF_TYPES = (torch.bfloat16, torch.float16)


class Quantization(NamedTuple):
    weight_format: str
    group_size: int | None
    zero_points: bool

    def check(self) -> None:
        """A wrong argument must fail before the model is changed."""
        if self.weight_format not in ("int4", "int8", "mxfp4"):
            raise Error(f'weights can be quantised to "int4", "int8" or "mxfp4", not {self.weight_format!r}.')
        self.pack(torch.zeros(1, 32, device="cpu"), None)

    def refusal(self, *weights: Tensor) -> str | None:
        """Each weight has K as its last axis."""
        for weight in weights:
            if type(weight) not in (Tensor, nn.Parameter) or weight.is_meta or weight.numel() == 0:
                return "its weight is not a plain tensor in memory"
            if weight.dtype not in HALF_TYPES:
                return f"its weight holds {weight.dtype}, and not bfloat16 or float16"
            if self.weight_format == "mxfp4" and weight.shape[-1] % 32 != 0:
                return f"MXFP4 needs a multiple of 32 inputs, and it has {weight.shape[-1]}"
        return None

    def pack(self, weight: Tensor, device: str | None) -> PackedWeights:
        device = device_for(weight, device)
        options = {"group_size": self.group_size, "zero_points": self.zero_points, "device": device}
        tensors = ops.quantize_weights(weight.detach(), self.weight_format, **options)
        format = "mxfp4" if "blocks" in tensors else "compressed-tensors"
        packed: PackedWeights = ops.pack_weights(format, tensors, **options)
        return packed


class QuantizedLayer(Layer):
    """Each weight NAME is None, and its words are the buffer `packed_NAME`, which moves with the model."""

    wavesmith_chip: str
    wavesmith_formats: dict[str, tuple[int, int, Any]]

    def hold(self, weights: dict[str, PackedWeights]) -> None:
        self.wavesmith_formats = {name: (one.n, one.k, one.attributes) for name, one in weights.items()}
        for name, packed in weights.items():
            self.wavesmith_chip = packed.chip
            setattr(self, name, None)
            self.register_buffer(f"packed_{name}", packed.words, persistent=False)

    def packed(self, name: str) -> PackedWeights:
        words = self._buffers[f"packed_{name}"]
        on_host = None if words.is_cuda else self.wavesmith_device or f"sim:{self.wavesmith_chip}"
        return PackedWeights(words, *self.wavesmith_formats[name], on_host)

    def _apply(self, function: Callable[[Tensor], Tensor], *args: Any, **keywords: Any) -> Any:
        moved = function(next(iter(self._buffers.values())).new_empty(0, dtype=torch.int32))
        if moved.is_cuda:
            require_same_chip(self.wavesmith_chip, chip_of(moved, None))
        return super()._apply(function, *args, **keywords)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # A checkpoint without these weights would load with random ones. Only tracers pass `keep_vars`.
        if not keep_vars:
            raise Error(
                f'"{prefix.removesuffix(".")}" has packed weights, which are not a stored format.\n'
                "  Save the model before you quantise it, or save what `ops.quantize_weights` returns."
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)


def autocast_input(x: Tensor) -> Tensor:
    dtype = autocast_type(x)
    return x if dtype is None else autocast(x, dtype)


class _QuantizedLinear(QuantizedLayer):
    def forward(self, input: Tensor) -> Tensor:
        x, packed = autocast_input(input), self.packed("weight")
        result: Tensor = run_operator(ops.quantized_linear, x, packed, self.bias, constant_weights=True)
        return result


def quantize_linear(module: nn.Module, quantization: Quantization, device: str | None) -> str | None:
    """Takes a layer that runs `gemm`, and gives the reason if it must stay as it is."""
    weight = module.weight.t() if own_class(module) is Conv1D else module.weight
    if (refusal := quantization.refusal(weight)) is not None:
        return refusal
    packed = quantization.pack(weight, device)
    convert(module, _QuantizedLinear, "quantized_linear")
    module.hold({"weight": packed})
    return None
