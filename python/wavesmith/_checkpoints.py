"""From a checkpoint's tensors to the arguments of the operator `pack_weights`.

Errors here use the checkpoint's own names. docs/quantized-weights.md describes the formats.
"""

import operator
import sys
from collections.abc import Mapping
from typing import Any

from wavesmith._core import Error
from wavesmith._frameworks import type_name
from wavesmith._front_doors import Keywords

_GPTQ_NAMES = {"qweight": "qweight", "scales": "scales", "qzeros": "qzeros", "g_idx": "g_idx"}
# The checkpoint's name for each of the operator's inputs, and for two other entries.
_NAMES = {
    "awq": {"qweight": "qweight", "scales": "scales", "qzeros": "qzeros"},
    "gptq": _GPTQ_NAMES,
    "gptq_v2": _GPTQ_NAMES,
    "compressed-tensors": {
        "qweight": "weight_packed",
        "scales": "weight_scale",
        "qzeros": "weight_zero_point",
        "g_idx": "weight_g_idx",
        "shape": "weight_shape",
        "group_size": "group_size",
    },
    "mxfp4": {"qweight": "blocks", "scales": "scales"},
}
_SCALE_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def checked_group_size(given: Any) -> int | None:
    """0 stands for scales by channel. A size that was saved beside the tensors comes back as an array."""
    if given is None:
        return None
    try:
        size = operator.index(given)
    except TypeError:
        raise TypeError(f"`group_size` must be an integer, not {given!r}.") from None
    if size < -1:
        raise Error(f"`group_size` must be a multiple of 32, or 0 or -1 for scales by channel, not {size}.")
    return max(size, 0)


def _has_readable_values(array: Any) -> bool:
    """Reading waits for the GPU, which is impossible while a graph is traced or captured."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return True
    if torch.compiler.is_compiling() or array.is_meta:
        return False
    is_plain = type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain and not (array.is_cuda and torch.cuda.is_current_stream_capturing())


class _Layer:
    """One layer's entries, under the operator's names."""

    def __init__(self, format: str, tensors: Mapping[str, Any]) -> None:
        self.format = format
        self.names = dict(_NAMES[format])
        self.entries: Keywords = {}
        self.unknown = []
        for key, value in tensors.items():
            # A key may keep its module's prefix, as "mlp.down_proj_blocks" does.
            roles = [
                role
                for role, name in _NAMES[format].items()
                if key == name or str(key).endswith(("." + name, "_" + name))
            ]
            if value is None or str(key).endswith("bias"):
                continue
            if not roles:
                self.unknown.append(key)
            elif roles[0] in self.entries:
                raise Error(
                    f'"{self.names[roles[0]]}" and "{key}" are both given.\n  Pack one layer at a time.'
                )
            else:
                self.entries[roles[0]], self.names[roles[0]] = value, key

    def require(self, role: str, remedy: str = "") -> Any:
        if role not in self.entries:
            given = ", ".join([f'"{name}"' for name in [*map(self.names.get, self.entries), *self.unknown]])
            raise Error(
                f'"{self.names[role]}" is missing from this {self.format} checkpoint, '
                f"which has {given or 'nothing'}.{remedy}"
            )
        return self.entries[role]

    def refuse_unknown(self) -> None:
        """A misspelt optional tensor would otherwise change the weights without a word."""
        if self.unknown:
            known = ", ".join([name for role, name in _NAMES[self.format].items() if role != "group_size"])
            raise Error(f'"{self.unknown[0]}" is not a tensor of {self.format}.\n  Its tensors are {known}.')

    def array(self, role: str, types: tuple[str, ...], ranks: tuple[int, ...]) -> Any:
        array, name = self.require(role), self.names[role]
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f'"{name}" must be an array, not a {type(array).__name__}.')
        if type_name(array.dtype) not in types:
            raise Error(f'"{name}" must hold {" or ".join(types)}, not {type_name(array.dtype)}.')
        if array.ndim not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise Error(f'"{name}" must have {wanted} axes, and it is {list(array.shape)}.')
        if 0 in array.shape[array.ndim - ranks[0] :]:
            raise Error(f'"{name}" is empty: it is {list(array.shape)}.')
        return array

    def described(self, role: str) -> str:
        return f'"{self.names[role]}" is {list(self.entries[role].shape)}'

    def require_shape(self, role: str, shape: tuple[int, ...], reason: str) -> None:
        found = tuple(self.entries[role].shape)
        if found != shape:
            raise Error(f'"{self.names[role]}" must be {list(shape)}, and it is {list(found)}.\n  {reason}.')


def _mxfp4_arguments(layer: _Layer) -> Keywords:
    layer.require("qweight")
    scales = layer.array("scales", ("uint8", "float8_e8m0fnu"), (2, 3))
    blocks = layer.array("qweight", ("uint8",), (scales.ndim, scales.ndim + 1))
    layer.refuse_unknown()
    *outer, groups = scales.shape
    inner = (groups, 16) if blocks.ndim > scales.ndim else (groups * 16,)
    layer.require_shape("qweight", (*outer, *inner), layer.described("scales"))
    if type_name(scales.dtype) != "uint8":
        scales = scales.view(blocks.dtype)
    tensors = {"qweight": blocks.reshape((*outer, groups * 16)), "scales": scales}
    return {**tensors, "out_features": outer[-1], "in_features": groups * 32, "weight_format": "mxfp4"}


class _IntegerLayer:
    """Works out the sizes that the caller has not given."""

    def __init__(self, layer: _Layer, bits: int | None, needs_zeros: bool) -> None:
        self.layer = layer
        self.is_n_major = layer.format == "compressed-tensors"
        self.qweight = layer.array("qweight", ("int32",), (2, 3))
        self.experts = tuple(self.qweight.shape[:-2])
        self.scales = layer.array("scales", tuple(_SCALE_TYPES), (2, 3))
        if needs_zeros:
            layer.require("qzeros", "\n  If the weights are symmetric, pass `zero_points=False`.")
        self.qzeros = layer.array("qzeros", ("int32",), (2, 3)) if "qzeros" in layer.entries else None
        self.g_idx = layer.array("g_idx", ("int32", "int64"), (1, 2)) if "g_idx" in layer.entries else None
        self.n, self.groups = self._n_first(self.scales.shape[-2:])
        stated_k = self._stated_k(is_needed=bits is None)
        layer.refuse_unknown()
        self.bits = bits or self._bits(stated_k)
        self.per_word = 32 // self.bits
        self.k = stated_k or self._n_first(self.qweight.shape[-2:])[1] * self.per_word
        self._check_shapes()

    def _n_first(self, pair: Any) -> tuple[int, int]:
        """It also does the reverse."""
        return (pair[0], pair[1]) if self.is_n_major else (pair[1], pair[0])

    def _stated_k(self, is_needed: bool) -> int | None:
        layer = self.layer
        if layer.format == "awq":
            return int(self.qweight.shape[-2])
        if self.is_n_major and (is_needed or "shape" in layer.entries):
            shape, name = layer.require("shape", "\n  Without it, pass `bits`."), layer.names["shape"]
            if not _has_readable_values(shape):
                raise Error(f'"{name}" cannot be read while a graph is traced or captured.\n  Give a tuple.')
            sizes = shape.tolist() if hasattr(shape, "tolist") else shape
            # The stacked tensors of several experts have a row for each.
            if getattr(shape, "ndim", 1) == 2 and sizes and all(row == sizes[0] for row in sizes):
                sizes = sizes[0]
            is_list = isinstance(sizes, (list, tuple)) and all(isinstance(size, int) for size in sizes)
            if not is_list or tuple(sizes[:-1]) not in ((self.n,), (*self.experts, self.n)) or sizes[-1] < 1:
                raise Error(f'"{name}" must hold [{self.n}, K], and it holds {sizes}.\n  {self._sources()}.')
            return int(sizes[-1])
        return None if self.g_idx is None else int(self.g_idx.shape[-1])

    def _sources(self) -> str:
        roles = [role for role in ("qweight", "scales", "qzeros", "g_idx") if role in self.layer.entries]
        return ", ".join([self.layer.described(role) for role in roles])

    def _bits(self, k: int | None) -> int:
        along_n, along_k = self._n_first(self.qweight.shape[-2:])
        if self.layer.format == "awq":
            role, count, words = "qweight", self.n, along_n
        elif k is not None:
            role, count, words = "qweight", k, along_k
        elif self.qzeros is not None:
            role, count, words = "qzeros", self.n, self.qzeros.shape[-1]
        else:
            role, count, words = "qweight", 1, 1
        fitting = [bits for bits in (4, 8) if ceil_div(count * bits, 32) == words]
        if len(fitting) > 1:
            raise Error(f"the shapes do not say if these are 4 or 8 bits: {self._sources()}.\n  Pass `bits`.")
        if not fitting:
            source = f', "{self.layer.names["shape"]}" gives a K of {k}' if self.is_n_major else ""
            raise Error(
                f'"{self.layer.names[role]}" packs {count} numbers into {words} words, which is neither '
                f"4 nor 8 bits each.\n  {self._sources()}{source}."
            )
        return fitting[0]

    def _check_shapes(self) -> None:
        n_words, k_words = ceil_div(self.n, self.per_word), ceil_div(self.k, self.per_word)
        codes = (n_words, self.k) if self.layer.format == "awq" else (self.n, k_words)
        reason = f"N is {self.n} and K is {self.k}, in {self.bits} bits: {self._sources()}"
        if self.layer.format == "awq" and self.n % self.per_word != 0:
            raise Error(f"AWQ's N must be a multiple of {self.per_word}.\n  {reason}.")
        shapes = {"scales": (self.n, self.groups), "qweight": codes, "qzeros": (n_words, self.groups)}
        for role, shape in shapes.items():
            if role in self.layer.entries:
                self.layer.require_shape(role, (*self.experts, *self._n_first(shape)), reason)
        if self.g_idx is not None:
            self.layer.require_shape("g_idx", (*self.experts, self.k), reason)

    def group_size(self, given: int | None, group_lists: list[list[int]]) -> int:
        """0 stands for scales by channel."""
        k, groups, scales = self.k, self.groups, self.layer.described("scales")
        if given is None and groups > 1 and group_lists:
            given = group_lists[0].count(0)
            if given % 32 != 0 or given == 0 or ceil_div(k, given) != groups:
                raise Error(
                    f'"{self.layer.names["g_idx"]}" puts {given} of {k} inputs in group 0, and {scales}.\n'
                    "  Each group but the last must have the same multiple of 32."
                )
        if given is not None:
            wanted = ceil_div(k, given) if given > 0 else 1
            if wanted != groups:
                raise Error(f"a K of {k} has {wanted} groups with a `group_size` of {given}, and {scales}.")
            return given
        if groups == 1:
            # Both are right, but a mixture's two matrices must agree, and so small a K is likelier a group.
            return k if k in (32, 64, 96) else 0
        fitting = [k // groups] if k % (32 * groups) == 0 else []
        # AWQ has no short last group. Only powers of two are tried, or many layers would have several sizes.
        if self.layer.format != "awq":
            fitting += [
                32 << i for i in range(20) if ceil_div(k, 32 << i) == groups and 32 << i not in fitting
            ]
        if not fitting:
            raise Error(
                f"a K of {k} does not split into {groups} groups of a multiple of 32: {self._sources()}.\n"
                "  If the last group is a short one, pass `group_size`."
            )
        if len(fitting) > 1:
            raise Error(f"{scales}, which fits groups of {fitting[0]} or {fitting[1]}.\n  Pass `group_size`.")
        return fitting[0]

    def is_reordered(self, group_size: int, group_lists: list[list[int]]) -> bool:
        plain = [column // (group_size or self.k) for column in range(self.k)]
        if any(sorted(groups) != plain for groups in group_lists):
            raise Error(
                f'"{self.layer.names["g_idx"]}" must put {group_size or self.k} inputs in each of the groups '
                f"0 to {self.groups - 1}, or fewer in the last."
            )
        return any(groups != plain for groups in group_lists)

    def is_symmetric(self) -> bool:
        """GPTQ stores zero points even then. Kernels are faster without them."""
        if self.qzeros is None or not _has_readable_values(self.qzeros):
            return self.qzeros is None
        ones = 0x11111111 if self.bits == 4 else 0x01010101
        word = ones * ((1 << self.bits - 1) - (self.layer.format == "gptq"))
        differences = self.qzeros ^ (word - (word >> 31 << 32))
        by_word = differences.swapaxes(-1, -2) if self.is_n_major else differences
        # What pads the last word means nothing.
        whole, spare_bits = divmod(self.n * self.bits, 32)
        return not (by_word[..., :whole].any() or (by_word[..., whole:] & (1 << spare_bits) - 1).any())


def packing_arguments(
    format: str,
    tensors: Mapping[str, Any],
    *,
    bits: int | None = None,
    group_size: int | None = None,
    zero_points: bool | None = None,
    act_order: bool | None = None,
) -> Keywords:
    format = "compressed-tensors" if format == "compressed_tensors" else format
    if not isinstance(format, str) or format not in _NAMES:
        raise Error(
            f'"{format}" is not a format of quantised weights.\n  The formats are {", ".join(_NAMES)}.'
        )
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"`tensors` must be a dict by the checkpoint's names, not a {type(tensors).__name__}."
        )
    layer = _Layer(format, tensors)
    if format == "mxfp4":
        if bits not in (None, 4) or group_size not in (None, 32) or zero_points or act_order:
            raise Error("MXFP4 has 4 bits and groups of 32, with neither zero points nor act-order.")
        return {**_mxfp4_arguments(layer), "format": format}
    if bits not in (None, 4, 8):
        raise Error(f"`bits` must be 4 or 8, not {bits}.")
    group_size, stated = checked_group_size(group_size), checked_group_size(layer.entries.get("group_size"))
    if stated is not None:
        if group_size not in (None, stated):
            raise Error(f'`group_size` is {group_size}, and "{layer.names["group_size"]}" holds {stated}.')
        group_size = stated
    if act_order and "g_idx" not in layer.names:
        raise Error(f"{format} has no act-order.")
    if act_order:
        layer.require("g_idx")

    needs_zeros = format != "compressed-tensors" if zero_points is None else zero_points
    sizes = _IntegerLayer(layer, bits, needs_zeros)
    g_idx, group_lists = sizes.g_idx, []
    if g_idx is not None and _has_readable_values(g_idx):
        group_lists = g_idx.reshape((-1, sizes.k)).tolist()
    group_size = sizes.group_size(group_size, group_lists)
    is_reordered = sizes.is_reordered(group_size, group_lists) if group_lists else g_idx is not None
    if act_order is False and is_reordered and group_lists:
        raise Error(f'`act_order` is False, and "{layer.names["g_idx"]}" reorders the inputs.')
    if zero_points is False and not sizes.is_symmetric() and _has_readable_values(sizes.qzeros):
        raise Error(
            f'`zero_points` is False, and "{layer.names["qzeros"]}" is not that of symmetric weights.'
        )
    act_order = is_reordered if act_order is None else act_order
    zero_points = not sizes.is_symmetric() if zero_points is None else zero_points
    return {
        "qweight": sizes.qweight,
        "scales": sizes.scales,
        "qzeros": sizes.qzeros if zero_points else None,
        "g_idx": g_idx if act_order else None,
        "format": format.replace("-", "_"),
        "out_features": sizes.n,
        "in_features": sizes.k,
        "weight_format": f"int{sizes.bits}",
        "group_size": group_size,
        "scale_dtype": _SCALE_TYPES[type_name(sizes.scales.dtype)],
        "zero_points": zero_points,
        "act_order": act_order,
    }
