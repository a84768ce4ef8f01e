"""Our kernels on PyTorch's tensors, through bridge.cpp."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.int32: "i32"}
NORMS = ["rms", "layer", "softmax"]  # In the order of ws::Norm.

Tensors = Sequence["torch.Tensor | None"]
Plan = Callable[[Tensors], None]


class Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("element", ctypes.c_char_p),
        ("rank", ctypes.c_int64),
        ("extents", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
    )


def arrays_of(tensors: Tensors) -> "ctypes.Array[Array]":
    def array_of(x: torch.Tensor) -> Array:
        element = "e4m3" if x.dtype == torch.float8_e4m3fn else ELEMENTS[x.dtype]
        return Array(x.data_ptr(), element.encode(), x.dim(), tuple(x.shape), x.stride())

    return (Array * len(tensors))(*(Array() if x is None else array_of(x) for x in tensors))


class Bridge:
    """On a simulator the tensors are the CPU's, which tries a benchmark out but measures nothing."""

    def __init__(self, build: Path, device: str) -> None:
        self.is_simulated = device != "cuda"
        torch.set_default_device("cpu" if self.is_simulated else "cuda")
        torch.zeros(1)  # PyTorch makes its CUDA context now, and we join it.
        self.description = f"{device}, a simulator" if self.is_simulated else torch.cuda.get_device_name()
        self._library = ctypes.CDLL(str(build.resolve() / "bench/libbench_bridge.so"))
        self._connection = ctypes.c_void_p()
        self._call("open_connection", device.encode(), ctypes.byref(self._connection))

    def __enter__(self) -> "Bridge":
        return self

    def __exit__(self, *_: object) -> None:
        self._library.close_connection(self._connection)

    def norm(self, kind: str, tensors: Tensors, threads_per_row: int = 0) -> Plan:
        """The tensors are x, y, the weight, the bias, the residual and the sum."""
        return self._plan("plan_norm", tensors, NORMS.index(kind), threads_per_row)

    def attention(self, tensors: Tensors, causal: bool) -> Plan:
        """The tensors are Q, K, V and O."""
        return self._plan("plan_attention", tensors, causal)

    def decode(self, tensors: Tensors) -> Plan:
        """The tensors are Q, K, V, O, the page table and the lengths."""
        return self._plan("plan_decode", tensors)

    def gemm(self, tensors: Tensors, tune: bool = False) -> Plan:
        """The tensors are A, B, C and the group sizes. It takes the stored winner, if there is one."""
        return self._plan("plan_gemm", tensors, tune)

    def _plan(self, function: str, tensors: Tensors, *options: int) -> Plan:
        plan = ctypes.c_void_p()
        self._call(function, self._connection, arrays_of(tensors), *options, ctypes.byref(plan))

        def run(given: Tensors) -> None:
            stream = ctypes.c_void_p(0 if self.is_simulated else torch.cuda.current_stream().cuda_stream)
            self._call("run_plan", self._connection, arrays_of(given), plan, stream)

        return run

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        if (message := function(*arguments)) is not None:
            raise RuntimeError(message.decode())
