"""Where an operator's Python function differs from its signature.

`torch.compile` traces `spell_out` and `as_declared`, so those keep to plain Python.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from wavesmith._core import Declaration, Error

Keywords = dict[str, Any]
Shape = Sequence[Any]  # The sizes may be symbolic.
# An axis of a signature, and how far before it the dimension lies, where several stand for one axis.
Axis = tuple[str, int]


def axes_for(names: Sequence[str], rank: int) -> list[Axis]:
    """The axis of each dimension. Leading axes may be left out, and further dimensions repeat the first."""
    extra = [(names[0], distance) for distance in range(rank - len(names), 0, -1)]
    return [*extra, *((name, 0) for name in names[max(len(names) - rank, 0) :])]


class FrontDoor:
    """Inputs may come by position, in the signature's order, and everything else by its name."""

    conveniences: tuple[str, ...] = ()

    def __init__(self, declarations: Sequence[Declaration]) -> None:
        self.declarations = {one.name: one for one in declarations}

    def positional(self) -> list[str]:
        inputs = [one for one in self.declarations.values() if one.kind == "input"]
        return [one.name for one in sorted(inputs, key=lambda one: not one.is_required)]

    def spell_out(self, keywords: Keywords) -> Keywords:
        """Replaces the `conveniences` with arguments of the signature."""
        return keywords

    def axes(self, name: str, rank: int, shapes: Mapping[str, Shape]) -> list[Axis]:
        return axes_for(self.declarations[name].axes, rank)

    def result(self, shapes: Mapping[str, Shape], keywords: Keywords) -> tuple[Shape, Any] | None:
        """The result's shape and the FLOPs, where the signature cannot describe these arrays."""
        return None

    def checkable(self, shapes: Mapping[str, Shape], keywords: Keywords) -> Mapping[str, Shape]:
        """Checks the rules that are the front door's own, and gives shapes for the signature's."""
        return shapes


def _replace(keywords: Keywords, convenience: str, meaning: Keywords) -> Keywords:
    for name in meaning:
        if keywords.get(name) is not None and name != convenience:
            raise TypeError(f'give "{convenience}" or "{name}", not both.')
    return {**{name: value for name, value in keywords.items() if name != convenience}, **meaning}


def _with_return_lse_spelled_out(keywords: Keywords) -> Keywords:
    if "return_lse" not in keywords:
        return keywords
    return _replace(keywords, "return_lse", {"return_log_sum_exp": keywords["return_lse"]})


def _with_signed_seed(keywords: Keywords) -> Keywords:
    if isinstance(seed := keywords.get("seed"), int) and 2**63 <= seed < 2**64:
        return {**keywords, "seed": seed - 2**64}
    return keywords


class WithEpilogue(FrontDoor):
    conveniences = ("inputs",)

    def spell_out(self, keywords: Keywords) -> Keywords:
        epilogue = keywords.get("epilogue")
        if epilogue is not None and not isinstance(epilogue, str):
            keywords = _replace(keywords, "epilogue", {"epilogue_function": epilogue})
        if "inputs" in keywords:
            inputs = () if keywords["inputs"] is None else keywords["inputs"]
            if not isinstance(inputs, (list, tuple)):
                raise TypeError('"inputs" must be a list of arrays.')
            keywords = _replace(keywords, "inputs", {f"input{i}": one for i, one in enumerate(inputs)})
        return keywords


class Gemm(WithEpilogue):
    """It has the shapes of `numpy.matmul`. gemm_call.cpp is the other half."""

    def positional(self) -> list[str]:
        return ["a", "b", "bias", "out", "device"]

    def axes(self, name: str, rank: int, shapes: Mapping[str, Shape]) -> list[Axis]:
        if min(len(shapes["a"]), len(shapes["b"])) < 2:
            return [("", 0)] * rank  # A vector's axes are not the last ones of the signature.
        return super().axes("c" if name == "bias" else name, rank, shapes)

    def result(self, shapes: Mapping[str, Shape], keywords: Keywords) -> tuple[Shape, Any] | None:
        a, b = tuple(shapes["a"]), tuple(shapes["b"])
        if not a or not b or not shapes.keys().isdisjoint(("a_scales", "b_scales", "group_sizes")):
            return None
        import torch

        halves = 2 if keywords.get("gated") or keywords.get("epilogue") == "swiglu" else 1
        columns = [b[-1] // halves] if len(b) > 1 else []
        shape = [*torch.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *columns]
        return shape, 2 * halves * math.prod(shape) * a[-1]

    def checkable(self, shapes: Mapping[str, Shape], keywords: Keywords) -> Mapping[str, Shape]:
        result = self.result(shapes, keywords)
        if result is None:
            return shapes
        product, b = tuple(result[0]), shapes["b"]
        matrices = {"a": shapes["a"][-2:], "b": b[-2:] if len(b) > 1 else (b[0], 1)}
        of_one_product = (*matrices["a"][:-1], product[-1] if len(b) > 1 else 1)
        for name, shape in shapes.items():
            if name == "bias" and len(shape) == 1 < len(b) and shape[0] != 1:
                matrices[name] = shape
            elif name not in matrices:
                fits = all(
                    size in (1, whole) for size, whole in zip(shape[::-1], product[::-1], strict=False)
                )
                if not fits or len(shape) > len(product):
                    raise Error(
                        f'"{name}" must broadcast to the product, {product}, and it is {tuple(shape)}.'
                    )
                matrices[name] = matrices["b"][-1:] if name == "bias" else of_one_product
        return matrices


class PagedAttention(FrontDoor):
    conveniences = ("return_lse",)

    def positional(self) -> list[str]:
        return [
            name for name in super().positional() if self.declarations[name].is_required or name == "q_starts"
        ]

    def spell_out(self, keywords: Keywords) -> Keywords:
        keywords = _with_return_lse_spelled_out(keywords)
        window = keywords.get("window")
        if isinstance(window, (list, tuple)):
            if len(window) != 2:
                raise TypeError('"window" must be a count of keys, or (before, after).')
            keywords = _replace(keywords, "window", {"window_before": window[0], "window_after": window[1]})
        return keywords


class Attention(PagedAttention):
    def positional(self) -> list[str]:
        return ["q", "k", "v", "causal", "device"]

    def spell_out(self, keywords: Keywords) -> Keywords:
        return _with_signed_seed(super().spell_out(keywords))


class AppendKv(FrontDoor):
    def positional(self) -> list[str]:
        return ["k", "v", "k_pages", "v_pages", "page_table", "kv_lengths", "q_starts"]


class FusedLinear(FrontDoor):
    def positional(self) -> list[str]:
        return ["x", "weight", "bias"]


class FusedQkv(FrontDoor):
    def positional(self) -> list[str]:
        return ["x", "weight", "k_pages", "v_pages", "page_table", "kv_lengths"]


class Quantize(FrontDoor):
    def positional(self) -> list[str]:
        return ["x"]

    def spell_out(self, keywords: Keywords) -> Keywords:
        has_type = any(keywords.get(name) is not None for name in ("out", "y", "out_dtype"))
        if keywords.get("scaling") == "mx_fp8" and not has_type:
            return {**keywords, "out_dtype": "e4m3"}
        return keywords


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    values = tuple(value) if isinstance(value, (list, tuple)) else (value,)
    if len(values) not in (1, 2):
        raise TypeError(f'"{name}" must be a number, or (height, width).')
    return values[0], values[-1]


class Convolution(FrontDoor):
    """`stride`, `dilation` and `padding` are each a number or a pair. So is the padding along one axis."""

    conveniences: tuple[str, ...] = ("stride", "padding", "dilation")

    def spell_out(self, keywords: Keywords) -> Keywords:
        keywords = {name: value for name, value in keywords.items() if value is not None}
        for name in self.conveniences:
            if name in keywords and name != "padding":
                down, across = _pair(name, keywords[name])
                keywords = _replace(keywords, name, {f"{name}_h": down, f"{name}_w": across})
        if "padding" not in keywords:
            return keywords
        rows, columns = _pair("padding", keywords["padding"])
        (top, bottom), (left, right) = _pair("padding", rows), _pair("padding", columns)
        edges = {"pad_top": top, "pad_bottom": bottom, "pad_left": left, "pad_right": right}
        return _replace(keywords, "padding", edges)


class ConvolutionBackwardData(Convolution):
    conveniences = (*Convolution.conveniences, "output_padding")


class ConvolutionBackwardWeight(Convolution):
    conveniences = (*Convolution.conveniences, "filter_size")


class Route(FrontDoor):
    def positional(self) -> list[str]:
        return ["logits", "top_k"]


class Moe(FrontDoor):
    def positional(self) -> list[str]:
        return ["x", "gate_up", "down", "expert_ids", "expert_weights"]


class MergeAttention(FrontDoor):
    conveniences = ("return_lse",)

    def positional(self) -> list[str]:
        return ["partial_o", "partial_lse"]

    def spell_out(self, keywords: Keywords) -> Keywords:
        return _with_return_lse_spelled_out(keywords)

    def as_declared(self, keywords: Keywords) -> tuple[Keywords, bool]:
        """Views that suit the signature, and whether they have gained an axis of one query."""
        for name, other in [("partial_o", "other_o"), ("partial_lse", "other_lse")]:
            if isinstance(parts := keywords.get(name), (list, tuple)):
                if len(parts) != 2:
                    raise TypeError(f'"{name}" is a list of two parts, or one array with its parts stacked.')
                keywords = _replace(keywords, name, {name: parts[0][None], other: parts[1]})
        if getattr(keywords.get("partial_o"), "ndim", None) != 4:
            return keywords, False
        views = dict(keywords)
        for name, array in keywords.items():
            if array is not None and name in ("partial_o", "other_o", "o", "out"):
                views[name] = array[..., None, :]
            elif array is not None and name in ("partial_lse", "other_lse", "log_sum_exp"):
                views[name] = array[..., None]
        return views, True


class Sample(FrontDoor):
    """A setting's keyword takes a number, or an array with an element for each row."""

    def positional(self) -> list[str]:
        return ["logits"]

    def spell_out(self, keywords: Keywords) -> Keywords:
        for name in ("temperature", "top_k", "top_p", "min_p", "seed", "position"):
            plural = f"{name}s"
            if keywords.get(name) is not None and keywords.get(plural) is not None:
                raise TypeError(f'give "{name}" or "{plural}", not both.')
            value: Any = keywords.get(name)
            if hasattr(value, "__dlpack__"):
                keywords = _replace(keywords, name, {plural: value if value.ndim else value[None]})
        keywords = _with_signed_seed(keywords)
        positions = keywords.get("positions")
        if positions is None:
            return keywords
        if not hasattr(positions, "__dlpack__"):
            return _replace(keywords, "positions", {"position": positions})
        return keywords if positions.ndim else {**keywords, "positions": positions[None]}


_FRONT_DOORS = {
    "gemm": Gemm,
    "quantized_linear": WithEpilogue,
    "attention": Attention,
    "paged_attention": PagedAttention,
    "append_kv": AppendKv,
    "fused_linear": FusedLinear,
    "fused_qkv": FusedQkv,
    "merge_attention": MergeAttention,
    "moe": Moe,
    "sample": Sample,
    "quantize": Quantize,
    "quantize_mx": Quantize,
    "route": Route,
    "conv2d": Convolution,
    "conv2d_backward_data": ConvolutionBackwardData,
    "conv2d_backward_weight": ConvolutionBackwardWeight,
}


def front_door_of(name: str, declarations: Sequence[Declaration]) -> FrontDoor:
    return _FRONT_DOORS.get(name, FrontDoor)(declarations)
