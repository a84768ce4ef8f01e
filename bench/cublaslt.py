"""cuBLASLt's best heuristics for PyTorch's bf16 tensors, with the settings of the library's `VendorBlas`."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from typing import Any

import torch

Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]

F32, BF16, COMPUTE_IN_F32 = 0, 14, 68
TRANSPOSE_FIRST, WORKSPACE_LIMIT, REDUCTION_MASK, REDUCE_IN_F32 = 3, 1, 3, 2
MOST_HEURISTICS = 8


class Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_int64 * 8),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("rest", c_int * 5),
    )


class CublasLt:
    """It lives as long as a benchmark's process, and so frees no descriptor."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
        version = self.library.cublasLtGetVersion()
        self.name = f"cuBLASLt {version // 10000}.{version // 100 % 100}.{version % 100}"
        self.workspace = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        self.handle = self._create("")
        self.operation = self._create("MatmulDesc", COMPUTE_IN_F32, F32)
        self._set("MatmulDesc", self.operation, TRANSPOSE_FIRST, c_int(1))
        self.preference = self._create("MatmulPreference")
        self._set("MatmulPreference", self.preference, WORKSPACE_LIMIT, c_size_t(len(self.workspace)))
        self._set("MatmulPreference", self.preference, REDUCTION_MASK, c_int(REDUCE_IN_F32))

    def candidates(self, m: int, n: int, k: int) -> list[Multiply]:
        """Each takes x[m, k], w[n, k] and c[m, n], and queues c = x·wᵀ on PyTorch's current stream."""
        # The library is column-major, so it computes cᵀ, and w is its first operand.
        of_w, of_x, of_c = (
            self._create("MatrixLayout", BF16, c_int64(rows), c_int64(columns), c_int64(rows))
            for rows, columns in ((k, n), (k, m), (n, m))
        )
        found, count = (Heuristic * MOST_HEURISTICS)(), c_int()
        problem = (self.handle, self.operation, of_w, of_x, of_c, of_c, self.preference)
        self._call("MatmulAlgoGetHeuristic", *problem, MOST_HEURISTICS, found, byref(count))

        def multiply(heuristic: Heuristic, x: torch.Tensor, w: torch.Tensor, c: torch.Tensor) -> None:
            x_at, w_at, c_at, workspace = (c_void_p(one.data_ptr()) for one in (x, w, c, self.workspace))
            operands = (byref(c_float(1)), w_at, of_w, x_at, of_x, byref(c_float(0)), c_at, of_c, c_at, of_c)
            means = (byref(heuristic), workspace, c_size_t(len(self.workspace)))
            stream = c_void_p(torch.cuda.current_stream().cuda_stream)
            self._call("Matmul", self.handle, self.operation, *operands, *means, stream)

        return [partial(multiply, one) for one in found[: count.value] if one.status == 0]

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.library, f"cublasLt{name}")(*arguments):
            raise RuntimeError(f"cublasLt{name} gave status {status}")

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        made = c_void_p()
        self._call(f"{kind}Create", byref(made), *arguments)
        return made

    def _set(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        self._call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
