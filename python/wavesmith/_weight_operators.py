"""The functions of `wavesmith.ops` that make or take `PackedWeights`.

Each turns its arguments into those of its operator's signature, and takes those by name as well.
`torch.compile` traces them, so they keep to plain Python.
"""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from wavesmith._checkpoints import ceil_div, checked_group_size, packing_arguments
from wavesmith._core import Error, _quick_quantized_linear
from wavesmith._frameworks import framework_of, type_name
from wavesmith._front_doors import Keywords
from wavesmith._operators import Operator
from wavesmith._packed import PackedWeights, chip_of, require_same_chip

Arguments = tuple[tuple[Any, ...], Keywords]

_FULL_TYPE_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}


def _signature_without_self(function: Any) -> inspect.Signature:
    return inspect.Signature([*inspect.signature(function).parameters.values()][1:])


def _empty_like(array: Any, shape: list[int], dtype: str) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):  # `torch.compile` cannot trace `framework_of`.
        return array.new_empty(shape, dtype=getattr(torch, dtype))
    return framework_of(type(array)).empty(array, shape, dtype)


class PackWeights(Operator):
    def __call__(
        self,
        format: str,
        tensors: Mapping[str, Any] | None = None,
        device: Any = None,
        *,
        bits: int | None = None,
        group_size: int | None = None,
        zero_points: bool | None = None,
        act_order: bool | None = None,
        **keywords: Any,
    ) -> Any:
        options = {"group_size": group_size, "zero_points": zero_points, "act_order": act_order}
        if tensors is None and "qweight" in keywords:
            return super().__call__(format=format, device=device, **options, **keywords)
        arguments = self._spelled_out((format, tensors), {"bits": bits, **options, **keywords})[1]
        words = super().__call__(device=device, **arguments)
        # The layout has a scale for each 128 weights at least, so larger groups share the kernels of 128.
        size = arguments.get("group_size", 32)
        attributes = {
            "weight_format": arguments["weight_format"],
            "group_size": 128 if size % 128 == 0 else 64 if size % 64 == 0 else 32,
            "scale_dtype": arguments.get("scale_dtype", "bf16"),
            "zero_points": arguments.get("zero_points", False),
            "act_order": arguments.get("act_order", False),
        }
        return PackedWeights(words, arguments["out_features"], arguments["in_features"], attributes, device)

    def _spelled_out(self, args: tuple[Any, ...], keywords: Keywords) -> Arguments:
        if len(args) != 2:
            return args, keywords
        names = ("bits", "group_size", "zero_points", "act_order")
        arguments = packing_arguments(args[0], args[1], **{name: keywords.get(name) for name in names})
        others = {name: value for name, value in keywords.items() if name not in names}
        for name in others:
            if name in arguments:
                raise TypeError(f'"{name}" comes from the checkpoint\'s tensors, so it cannot be given.')
        return (), {**arguments, **others}

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature_without_self(PackWeights.__call__)


class QuantizeWeights(Operator):
    """It makes its own outputs, whose types follow from an attribute, and names them as a checkpoint does."""

    def __call__(
        self,
        weight: Any,
        weight_format: str = "int4",
        *,
        group_size: int | None = None,
        zero_points: bool = False,
        scale_dtype: Any = None,
        **keywords: Any,
    ) -> dict[str, Any]:
        options = {"group_size": group_size, "zero_points": zero_points, "scale_dtype": scale_dtype}
        arguments = self._spelled_out((weight, weight_format), {**options, **keywords})[1]
        super().__call__(**arguments)
        codes, scales = arguments["qweight"], arguments["scales"]
        if weight_format == "mxfp4":
            return {"blocks": codes.reshape((*scales.shape, 16)), "scales": scales}
        tensors = {"weight_packed": codes, "weight_scale": scales, "weight_shape": tuple(weight.shape)}
        if arguments.get("qzeros") is not None:
            tensors["weight_zero_point"] = arguments["qzeros"]
        # The shapes tell the size of the groups only if it is a power of two, and the last is not short.
        size, k = arguments["group_size"], weight.shape[-1]
        is_evident = k % size == 0 and size & (size - 1) == 0 if size else k >= 128
        return tensors if is_evident else {**tensors, "group_size": size}

    def _spelled_out(self, args: tuple[Any, ...], keywords: Keywords) -> Arguments:
        given = {**dict(zip(("weight", "weight_format"), args, strict=False)), **keywords}
        weight, weight_format = given.get("weight"), given.get("weight_format", "int4")
        zero_points, scale_type = given.pop("zero_points", False), given.pop("scale_dtype", None)
        is_mxfp4, size = weight_format == "mxfp4", checked_group_size(given.get("group_size"))
        if is_mxfp4 and (size not in (None, 32) or zero_points or scale_type is not None):
            raise Error("MXFP4 has groups of 32 with a byte for a scale, and no zero points.")
        size = 32 if is_mxfp4 else 128 if size is None else size
        given["group_size"] = size
        shape = tuple(getattr(weight, "shape", ()))
        if len(shape) < 2:
            return (), given  # The operator has the error for it.

        *experts, n, k = shape
        own_type = type_name(given["weight"].dtype)
        scale_type = type_name(scale_type or (own_type if own_type in _FULL_TYPE_NAMES.values() else "f32"))
        per_word = 2 if is_mxfp4 else 4 if weight_format == "int8" else 8
        groups = ceil_div(k, size) if size else 1
        outputs = {
            "qweight": ([n, ceil_div(k, per_word)], "uint8" if is_mxfp4 else "int32"),
            "scales": ([n, groups], "uint8" if is_mxfp4 else _FULL_TYPE_NAMES.get(scale_type, scale_type)),
        }
        if not is_mxfp4 and outputs["scales"][1] not in _FULL_TYPE_NAMES.values():
            raise Error(f"`scale_dtype` must be bf16, f16 or f32, not {scale_type}.")
        if zero_points:
            outputs["qzeros"] = ([ceil_div(n, per_word), groups], "int32")
        if "out" in given:
            given["qweight"] = given.pop("out")
        for name, (extents, dtype) in outputs.items():
            if given.get(name) is None:
                given[name] = _empty_like(weight, [*experts, *extents], dtype)
        return (), given

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature_without_self(QuantizeWeights.__call__)


def _with_format_of(packed: PackedWeights, keywords: Keywords) -> Keywords:
    """Adds the weights' attributes and their device to a call's keywords."""
    for name in keywords:
        if name in packed.attributes:
            raise TypeError(f'"{name}" comes from the packed weights, so it cannot be given.')
    device = keywords.get("device")
    if device is None:
        return {**keywords, **packed.attributes, "device": packed.device}
    if device != packed.device:
        _require_chip_of(packed, device)
    return {**keywords, **packed.attributes}


def _require_chip_of(packed: PackedWeights, device: Any) -> None:
    compiler = sys.modules.get("torch.compiler")
    if compiler is None or not compiler.is_compiling():  # A traced call leaves it to the tag.
        require_same_chip(packed.chip, chip_of(packed.words, device))


def _require_last_axis(array: Any, array_name: str, size: int, name: str, packed: PackedWeights) -> None:
    # The words alone would not show a size that differs within the padding.
    shape = getattr(array, "shape", None)
    if shape and shape[-1] != size:
        raise Error(
            f'the last axis of "{array_name}" must be {size}, and it is {shape[-1]}.\n'
            f'  "{name}" is {list(packed.shape)}.'
        )


def _require_inputs(x: Any, name: str, packed: PackedWeights) -> None:
    _require_last_axis(x, "x", packed.k, name, packed)


def _require_one_matrix(packed: PackedWeights) -> None:
    if packed.words.ndim != 1 and packed.experts != 1:
        raise Error(f'"packed" holds {packed.experts} experts.\n  Take one of them, as in `packed[0]`.')


class _TakesPackedWeights(Operator):
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        args, keywords = self._unpacked(args, keywords)
        return super().__call__(*args, **keywords)

    def _spelled_out(self, args: tuple[Any, ...], keywords: Keywords) -> Arguments:
        return super()._spelled_out(*self._unpacked(args, keywords))

    def _unpacked(self, args: tuple[Any, ...], keywords: Keywords) -> Arguments:
        raise NotImplementedError

    def _by_name(self, args: tuple[Any, ...], keywords: Keywords) -> Keywords:
        if len(args) > len(self.positional):
            raise TypeError(
                f'"{self.name}" takes up to {len(self.positional)} arguments by position, not {len(args)}.'
            )
        named = dict(zip(self.positional, args, strict=False))
        for name in keywords:
            if name in named:
                raise TypeError(f'"{self.name}" is given "{name}" twice.')
        return {**named, **keywords}


class QuantizedLinear(_TakesPackedWeights):
    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # A decode step makes hundreds of these calls, whose kernels take only microseconds.
        compiler = sys.modules.get("torch.compiler")
        is_eager = compiler is not None and not compiler.is_dynamo_compiling()
        is_usual = is_eager and 2 <= len(args) <= 3 and len(keywords) == ("constant_weights" in keywords)
        if is_usual and isinstance(packed := args[1], PackedWeights):
            bias, is_constant = args[2] if len(args) == 3 else None, keywords.get("constant_weights")
            result = _quick_quantized_linear(
                args[0], packed.words, bias, packed.n, packed.k, packed.attributes, is_constant, packed.device
            )
            if result is not None:
                return result
        return super().__call__(*args, **keywords)

    def _unpacked(self, args: tuple[Any, ...], keywords: Keywords) -> Arguments:
        if len(args) < 2:
            keywords = self._by_name(args, keywords)
            args = (keywords.pop("x", None), keywords.pop("packed", None))
        packed = args[1]
        if not isinstance(packed, PackedWeights):
            if "out_features" not in keywords:
                raise TypeError(
                    f'"packed" must be what `ops.pack_weights` returns, not a {type(packed).__name__}.\n'
                    '  Bare words need "out_features" and the attributes of their format.'
                )
            return args, keywords
        _require_inputs(args[0], "packed", packed)
        _require_one_matrix(packed)
        keywords = _with_format_of(packed, keywords)
        if keywords.setdefault("out_features", packed.n) != packed.n:
            raise TypeError('"out_features" comes from the packed weights, so it cannot be given.')
        return (args[0], packed.words, *args[2:]), keywords


class QuantizedLinearBackward(_TakesPackedWeights):
    def _unpacked(self, args: tuple[Any, ...], keywords: Keywords) -> Arguments:
        packed = args[1] if len(args) > 1 else keywords.get("packed")
        if not isinstance(packed, PackedWeights):
            return args, keywords
        keywords = _with_format_of(packed, self._by_name(args, keywords))
        _require_last_axis(keywords.get("dy"), "dy", packed.n, "packed", packed)
        _require_one_matrix(packed)
        if keywords.setdefault("in_features", packed.k) != packed.k:
            raise TypeError('"in_features" comes from the packed weights, so it cannot be given.')
        return (), {**keywords, "packed": packed.words}


class FusedProjection(_TakesPackedWeights):
    """`weight` may be packed."""

    def _unpacked(self, args: tuple[Any, ...], keywords: Keywords) -> Arguments:
        packed = args[1] if len(args) > 1 else keywords.get("weight")
        if not isinstance(packed, PackedWeights):
            return args, keywords
        keywords = _with_format_of(packed, self._by_name(args, keywords))
        _require_inputs(keywords.get("x"), "weight", packed)
        keywords.update(weight=None, packed=packed.words, out_features=packed.n)
        return (), keywords


class Moe(_TakesPackedWeights):
    def _unpacked(self, args: tuple[Any, ...], keywords: Keywords) -> Arguments:
        gate_up = args[1] if len(args) > 1 else keywords.get("gate_up")
        down = args[2] if len(args) > 2 else keywords.get("down")
        if not isinstance(gate_up, PackedWeights) and not isinstance(down, PackedWeights):
            return args, keywords
        if not isinstance(gate_up, PackedWeights) or not isinstance(down, PackedWeights):
            raise TypeError('"gate_up" and "down" must both be packed weights, or neither.')
        if gate_up.words.ndim != 2 or down.words.ndim != 2 or (gate_up.n, gate_up.k) != (2 * down.k, down.n):
            raise Error(
                '"gate_up" must be [experts, 2 * intermediate, hidden] and "down" [experts, hidden, '
                f"intermediate], and they are {list(gate_up.shape)} and {list(down.shape)}."
            )
        if gate_up.attributes != down.attributes:
            name = next(name for name, value in down.attributes.items() if gate_up.attributes[name] != value)
            raise Error(
                f'"gate_up" and "down" must have one format, and their `{name}` is '
                f"{gate_up.attributes[name]} and {down.attributes[name]}.\n"
                "  Pass `pack_weights` the same for both."
            )
        if down.device != gate_up.device:
            _require_chip_of(down, gate_up.device)
        keywords = _with_format_of(gate_up, self._by_name(args, keywords))
        _require_inputs(keywords.get("x"), "gate_up", gate_up)
        keywords["gate_up"] = keywords["down"] = None
        keywords["packed_gate_up"], keywords["packed_down"] = gate_up.words, down.words
        keywords["intermediate_size"] = down.k
        return (), keywords


WEIGHT_OPERATORS: dict[str, type[Operator]] = {
    "pack_weights": PackWeights,
    "quantize_weights": QuantizeWeights,
    "quantized_linear": QuantizedLinear,
    "quantized_linear_backward": QuantizedLinearBackward,
    "fused_linear": FusedProjection,
    "fused_qkv": FusedProjection,
    "moe": Moe,
}
