"""Casts for `torch.autocast`. As in PyTorch, a weight is cast once in each autocast region."""

import weakref

import torch
from torch import Tensor

_CAST_TYPES = (torch.bfloat16, torch.float16, torch.float32)

# Under the weight's id, the type and the mode of autograd: the weight, its version, and its cast.
_casts: dict[tuple[int, torch.dtype, bool], tuple[Tensor, int, Tensor]] = {}


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype not in _CAST_TYPES or tensor.dtype == dtype:
        return tensor
    if torch.compiler.is_compiling() or not _is_weight(tensor):
        return tensor.to(dtype)
    key = (id(tensor), dtype, torch.is_grad_enabled())
    kept = _casts.get(key)
    if kept is not None and kept[1] == tensor._version:
        return kept[2]
    cast = tensor.to(dtype)
    if _casts or _clear_at_end_of_region(tensor.device):
        _casts[key] = tensor, tensor._version, cast
    return cast


def _is_weight(tensor: Tensor) -> bool:
    return (
        tensor.dtype == torch.float32
        and tensor.requires_grad
        and tensor.is_leaf
        and not tensor._is_view()
        and not tensor.is_inference()
        and not torch.is_inference_mode_enabled()
        and torch.is_autocast_cache_enabled()
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None
        and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is None
    )


def _clear_at_end_of_region(device: torch.device) -> bool:
    """PyTorch has no hook for the end of a region, but it clears its own cache there.

    So an empty weight is put into that cache, which alone keeps it alive. False if the cache did not take it.
    """
    with (
        torch.enable_grad(),
        torch.utils._python_dispatch._disable_current_modes(),
    ):
        empty = torch.empty(0, 0, dtype=torch.float32, device=device)
        marker = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        torch.addmm(marker, empty, empty)
    finalizer = weakref.finalize(marker, _casts.clear)
    del marker
    return finalizer.alive
