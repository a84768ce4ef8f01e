"""What DLPack does not say of an array's framework. None is imported until one of its arrays comes."""

import importlib
import math
import sys
from types import SimpleNamespace
from typing import Any

from wavesmith._core import Error

_HOST_MEMORIES = (1, 3, 11)  # DLPack's numbers for plain and pinned memory.

MASK_REFUSAL = (
    "is a masked array, whose mask would be lost.\n  Give the masked elements a value with `filled`."
)


def _empty_in_order(library: Any, shape: list[int], dtype: str, strides: list[int] | None) -> Any:
    if strides is None:
        return library.empty(shape, dtype)
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    stored = library.empty([shape[axis] for axis in order], dtype)
    return stored.transpose([order.index(axis) for axis in range(len(shape))])


class Framework:
    """Any library with DLPack, such as JAX."""

    def refusal(self, array: Any) -> str | None:
        """Why the array's memory does not stand for it, to follow the argument's name."""
        return None

    def context_refusal(self) -> str | None:
        """Likewise, for what holds of all its arrays just now. It is asked once in a call."""
        return None

    def exportable(self, array: Any) -> tuple[Any, str | None]:
        """What to call `__dlpack__` on, and the name of the array's type if that holds only its bits."""
        return array, None

    def empty(self, like: Any, shape: list[int], dtype: str, strides: list[int] | None = None) -> Any:
        """`strides` leave no gaps. A framework whose arrays are always row-major ignores them."""
        if hasattr(like, "__array_namespace__"):
            library, place = like.__array_namespace__(), like.device
        elif like.__dlpack_device__()[0] in _HOST_MEMORIES:
            import numpy

            library, place = numpy, "cpu"
        else:
            library = place = None
        if not hasattr(library, dtype):
            raise Error(
                f"a {type(like).__name__} has no `__array_namespace__` that makes arrays of {dtype}.\n"
                "  Convert it with some framework's `from_dlpack`, or pass `out`."
            )
        return library.empty(tuple(shape), dtype=getattr(library, dtype), device=place)

    def zeros(self, like: Any, shape: list[int], dtype: str) -> Any:
        empty = self.empty(like, shape, dtype)
        return self.library(empty).zeros_like(empty)

    def contiguous(self, array: Any) -> Any:
        return self.library(array).reshape(array, (-1,), copy=True).reshape(array.shape)

    def library(self, array: Any) -> Any:
        """The module that computes with the array, on its GPU."""
        if not hasattr(array, "__array_namespace__"):
            raise Error(
                f"a {type(array).__name__} has no `__array_namespace__` to convert it to another `dtype`.\n"
                "  Convert it first."
            )
        return array.__array_namespace__()

    def converted(self, array: Any, dtype: str) -> Any:
        library = self.library(array)
        return library.astype(array, getattr(library, dtype))

    def extremes(self, array: Any) -> list[float]:
        """The largest finite magnitude, and infinity if there is one. It waits for the GPU."""
        library = self.library(array)
        if "float64" not in str(array.dtype):
            array = self.converted(array, "float32")
        largest = float(library.max(library.where(library.isfinite(array), library.abs(array), 0)))
        return [largest, math.inf] if library.any(library.isinf(array)) else [largest]

    def current_stream(self, array: Any) -> int | None:
        """With None, work goes on the default stream, and the call waits for it."""
        return None

    def is_capturing(self, array: Any) -> bool:
        return False

    def note_write(self, array: Any) -> None:
        pass


class NumPy(Framework):
    """Its DLPack knows neither masks, nor the types of `ml_dtypes`, nor the other byte order."""

    def __init__(self, array_type: Any) -> None:
        self._numpy = sys.modules["numpy"]
        self._is_masked = hasattr(array_type, "mask")

    def refusal(self, array: Any) -> str | None:
        return MASK_REFUSAL if self._is_masked else None

    def exportable(self, array: Any) -> tuple[Any, str | None]:
        dtype = array.dtype
        is_extension = dtype.type.__module__.partition(".")[0] == "ml_dtypes" and dtype.itemsize <= 2
        if not is_extension and dtype.char not in "?bBhHiIlLqQefd":
            return self._numpy.empty(0), dtype.name  # The caller refuses it by that name.
        if not dtype.isnative or any(stride % dtype.itemsize for stride in array.strides):
            array = array.astype(dtype.newbyteorder("="))
            array.flags.writeable = False  # What is written to a copy would be lost.
        return (array.view(f"u{dtype.itemsize}"), dtype.name) if is_extension else (array, None)

    def empty(self, like: Any, shape: list[int], dtype: str, strides: list[int] | None = None) -> Any:
        if dtype.startswith(("bfloat", "float8")) and "ml_dtypes" not in sys.modules:
            importlib.import_module("ml_dtypes")  # It teaches NumPy those names.
        return _empty_in_order(self._numpy, shape, dtype, strides)

    def library(self, array: Any) -> Any:
        return self._numpy


class PyTorch(Framework):
    """Its stream comes from DLPack's exchange table."""

    def __init__(self, array_type: Any) -> None:
        self._torch = torch = sys.modules["torch"]
        self._forward_ad = torch.autograd.forward_ad
        self._is_wrapper = array_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__

    def refusal(self, array: Any) -> str | None:
        if self._is_wrapper:
            return (
                f"is a {type(array).__name__}, whose memory is not its content.\n"
                "  Make it a plain tensor. A call with nothing but PyTorch's tensors may have subclasses."
            )
        if array.requires_grad and self._torch.is_grad_enabled():
            return (
                "requires a gradient, which would be lost.\n"
                "  Use `detach()` or `torch.no_grad()`. An operator that has a gradient records it only if "
                "all its arrays are PyTorch's."
            )
        if self._forward_ad._current_level >= 0 and self._forward_ad.unpack_dual(array).tangent is not None:
            return "has a forward-mode gradient, which would be lost."
        try:
            address = array.data_ptr()
        except RuntimeError:
            return f"has no strided memory: its layout is {array.layout}.\n  Call `to_dense()`."
        # A slice of a tensor without storage has its offset for an address.
        if 0 < address < 1 << 44 and address == array.storage_offset() * array.itemsize:
            return "has no memory of its own."
        return "is a lazily negated view.\n  Call `resolve_neg()`." if array.is_neg() else None

    def context_refusal(self) -> str | None:
        if _is_pytorch_observing(self._torch):
            return (
                "is being traced or transformed by PyTorch, which cannot see this call.\n"
                "  Use `wavesmith.ops` with nothing but PyTorch's tensors, or make the call inside a "
                "`torch.library.custom_op`."
            )
        return None

    def empty(self, like: Any, shape: list[int], dtype: str, strides: list[int] | None = None) -> Any:
        # DLPack's own allocator gives tensors that cannot be resized, and that `record_stream` ignores.
        if strides is not None:
            return like.new_empty_strided(shape, strides, dtype=getattr(self._torch, dtype))
        return like.new_empty(shape, dtype=getattr(self._torch, dtype))

    def contiguous(self, array: Any) -> Any:
        return array.contiguous()

    def library(self, array: Any) -> Any:
        return self._torch

    def converted(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(self._torch, dtype))

    def is_capturing(self, array: Any) -> bool:
        return bool(self._torch.cuda.is_current_stream_capturing())

    def note_write(self, array: Any) -> None:
        # So that autograd notices if it had saved the old content.
        self._torch.autograd.graph.increment_version(array)


class CuPy(Framework):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def empty(self, like: Any, shape: list[int], dtype: str, strides: list[int] | None = None) -> Any:
        with like.device:
            return _empty_in_order(self._cupy, shape, dtype, strides)

    def zeros(self, like: Any, shape: list[int], dtype: str) -> Any:
        with like.device:
            return self._cupy.zeros(shape, dtype)

    def contiguous(self, array: Any) -> Any:
        with array.device:
            return array.copy()

    def library(self, array: Any) -> Any:
        return self._cupy

    def converted(self, array: Any, dtype: str) -> Any:
        with array.device:
            return array.astype(dtype)

    def current_stream(self, array: Any) -> int | None:
        return int(self._cupy.cuda.get_current_stream(array.device.id).ptr)

    def is_capturing(self, array: Any) -> bool:
        return bool(self._cupy.cuda.get_current_stream(array.device.id).is_capturing())


def _is_pytorch_observing(torch: Any) -> bool:
    """Inside a custom operator all of these are off."""
    core = torch._C
    return bool(
        core._is_tracing()
        or core._len_torch_dispatch_stack()
        or core._are_functorch_transforms_active()
        or (
            core._is_torch_function_mode_enabled()
            and core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch)
        )
    )


def needs_pytorchs_dispatcher(arguments: list[Any]) -> bool:
    """Whether PyTorch has to see a call with these arguments, as a custom operator."""
    torch = sys.modules["torch"]
    arrays = [one for one in arguments if hasattr(one, "__dlpack__")]
    if not all(isinstance(one, torch.Tensor) and not one.is_nested for one in arrays):
        return False
    return (
        _is_pytorch_observing(torch)
        or all(one.is_meta for one in arrays)
        or any(type(one).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for one in arrays)
    )


def needs_gradient(arguments: list[Any]) -> bool:
    """Whether the arrays are all PyTorch's, and autograd is to record a call with them."""
    torch = sys.modules["torch"]
    arrays = [one for one in arguments if hasattr(one, "__dlpack__")]
    return (
        torch.is_grad_enabled()
        and all(isinstance(one, torch.Tensor) and not one.is_nested for one in arrays)
        and any(one.requires_grad for one in arrays)
    )


def pytorch_internals() -> SimpleNamespace | None:
    """What pytorch.cpp calls. None if "torch" lacks some of it, as while it is being imported."""
    try:
        torch = sys.modules["torch"]
        core = torch._C

        def has_only_default_device() -> bool:
            modes = map(core._get_function_stack_at, range(core._len_torch_function_stack()))
            return all(type(mode).__name__ == "DeviceContext" for mode in modes)

        tensor_guards = core._dynamo.guards.TensorGuards

        def guard_if_plain(tensors: tuple[Any, ...]) -> tuple[Any, bool] | None:
            """A test that other tensors are like these, and whether any of these requires a gradient.

            It is Dynamo's. In one call it compares each tensor's `requires_grad` and its dispatch keys as the
            dispatcher would see them now, which show lazy negation, tracing and `torch.func` transforms.
            """
            with core.DisableTorchFunction():
                is_observed = core._is_tracing() or core._are_functorch_transforms_active()
                if is_observed or any(tensor.is_neg() for tensor in tensors):
                    return None
                free = [[None] * tensor.ndim for tensor in tensors]
                guard = tensor_guards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free)
                return guard.check, any(tensor.requires_grad for tensor in tensors)

        return SimpleNamespace(
            torch=torch,
            guard_if_plain=guard_if_plain,
            count_dispatch_modes=core._len_torch_dispatch_stack,
            forward_ad=torch.autograd.forward_ad,
            profiler=torch.autograd.profiler,
            increment_versions=core._increment_version,
            is_function_mode_on=core._is_torch_function_mode_enabled,
            has_only_default_device=has_only_default_device,
            current_gpu=getattr(core, "_cuda_getDevice", None),
            # Inductor's generated code allocates with these, which skip the dispatcher.
            empty_on_gpu=core._dynamo.guards._empty_strided_cuda,
            empty_on_host=core._dynamo.guards._empty_strided_cpu,
        )
    except AttributeError:
        return None


def framework_of(array_type: type) -> Framework:
    packages = {base.__module__.partition(".")[0] for base in array_type.__mro__}
    if "torch" in packages:
        return PyTorch(array_type)
    if "numpy" in packages:
        return NumPy(array_type)
    return CuPy() if "cupy" in packages else Framework()


def type_name(dtype: Any) -> str:
    """The name of a type of NumPy, JAX or PyTorch, such as "float16". A string is its own name."""
    if isinstance(dtype, type):
        return dtype.__name__
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")
