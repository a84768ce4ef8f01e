"""The twins of functions of `torch.nn.functional`, as custom operators for PyTorch 2.10 or later.

They run on their tensors' GPU and its current stream, and CPU tensors run on the device that `device` names,
which is the simulator by default. An eager call that needs no gradient goes straight to the kernel, because
PyTorch's dispatcher takes longer than a launch.
"""

import sys
from collections.abc import Sequence
from typing import Any

try:
    import torch
except ModuleNotFoundError as error:
    error.msg = f"wavesmith.torch needs PyTorch ({error.msg}). Run `pip install torch`."
    raise
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from wavesmith import _torch_attention, _torch_ops, _torch_twins  # noqa: F401 (exported programs need them)
from wavesmith._autocast import autocast, autocast_type
from wavesmith._core import Error, _quick_layer_norm, _quick_linear, _quick_rms_norm
from wavesmith._torch_conv2d import conv2d
from wavesmith._torch_library import call, refuse_forward_mode
from wavesmith._torch_twins import RMS_NORM_EPSILON, SIMULATOR

__all__ = ["attention", "conv2d", "layer_norm", "linear", "rms_norm", "scaled_dot_product_attention"]

# PyTorch's autocast runs `layer_norm` in float32 on a GPU, and `rms_norm` too from version 2.12.
_AUTOCASTS_TO_F32 = {
    (name, kind): torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{kind.upper()}")
    for name in ("rms_norm", "layer_norm")
    for kind in ("cpu", "cuda")
}


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, device: str | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, in bfloat16, float16, float32 or float64. It has gradients."""
    if _is_any_autocast_enabled() and (dtype := autocast_type(input)):
        input, weight = autocast(input, dtype), autocast(weight, dtype)
        bias = None if bias is None else autocast(bias, dtype)
    if not is_dynamo_compiling():
        result = _quick_linear(input, weight, bias, device or SIMULATOR)
        if result is not None:
            return result
    refuse_forward_mode("wavesmith.torch.linear", input, weight, bias)
    return call(_torch_twins.linear, input, weight, bias, device)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    device: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, in bfloat16 or float16.

    As there, `is_causal` aligns the first query with the first key. With a KV cache, pass
    `attn_mask=torch.nn.attention.bias.causal_lower_right(queries, keys)`. Dropout draws its seed from
    PyTorch's generator. It has gradients for a head_dim of up to 256.
    """
    aligns_last_key = False
    if attn_mask is not None:
        if is_causal:
            raise Error("attention takes `attn_mask` or `is_causal`, not both.")
        biases = sys.modules.get("torch.nn.attention.bias")  # Importing it takes a second, for torch._dynamo.
        if biases is not None and isinstance(attn_mask, biases.CausalBias):
            _check_causal_bias(attn_mask, query, key)
            aligns_last_key = attn_mask.variant == biases.CausalVariant.LOWER_RIGHT
            is_causal, attn_mask = True, None
    if _is_any_autocast_enabled() and (dtype := autocast_type(query)):
        query, key, value = autocast(query, dtype), autocast(key, dtype), autocast(value, dtype)
        attn_mask = None if attn_mask is None else autocast(attn_mask, dtype)
    return _torch_attention.attend(
        query,
        key,
        value,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=bool(enable_gqa),
        aligns_last_key=aligns_last_key,
        mask=attn_mask,
        dropout=dropout_p,
        device=device,
    )


scaled_dot_product_attention = attention


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    device: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.rms_norm`, in bfloat16, float16 or float32. It has gradients."""
    if _is_any_autocast_enabled():
        input, weight = _autocast_norm("rms_norm", input, weight)
    if not is_dynamo_compiling():
        epsilon = RMS_NORM_EPSILON if eps is None else eps
        result = _quick_rms_norm(input, normalized_shape, weight, None, epsilon, device or SIMULATOR)
        if result is not None:
            return result
    refuse_forward_mode("wavesmith.torch.rms_norm", input, weight)
    return call(_torch_twins.rms_norm, input, normalized_shape, weight, eps, device)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    device: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.layer_norm`, in bfloat16, float16 or float32. It has gradients."""
    if _is_any_autocast_enabled():
        input, weight, bias = _autocast_norm("layer_norm", input, weight, bias)
    if not is_dynamo_compiling():
        result = _quick_layer_norm(input, normalized_shape, weight, bias, eps, device or SIMULATOR)
        if result is not None:
            return result
    refuse_forward_mode("wavesmith.torch.layer_norm", input, weight, bias)
    return call(_torch_twins.layer_norm, input, normalized_shape, weight, bias, eps, device)


def _autocast_norm(name: str, input: Tensor, *others: Tensor | None) -> list[Any]:
    if not (_AUTOCASTS_TO_F32[name, "cuda" if input.is_cuda else "cpu"] and autocast_type(input)):
        return [input, *others]
    return [None if tensor is None else autocast(tensor, torch.float32) for tensor in (input, *others)]


def _check_causal_bias(mask: Any, query: Tensor, key: Tensor) -> None:
    if (mask.seq_len_q, mask.seq_len_kv) != (*query.shape[-2:-1], *key.shape[-2:-1]):
        raise Error(
            f"`attn_mask` is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys, "
            f"but query is {tuple(query.shape)} and key is {tuple(key.shape)}."
        )
