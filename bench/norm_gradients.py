"""The gradients of the norms beside a device copy and PyTorch, with both sides' errors against f64."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness import BY_THE_METHOD, Contender, Machine, copies, require_accuracy
from results import Section, Table, shape_text
from wavesmith import ops

KERNELS = ["rms_norm", "layer_norm", "softmax"]
ROW_LENGTHS = [768, 2048, 4096, 5120, 12288, 16384, 65536]
TYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
CONFIGURATIONS = ["stages=2", "stages=3", "stages=4", "stages=6"]
EPSILON = 1e-5


class Case:
    def __init__(self, machine: Machine, kernel: str, type_name: str, rows: int, columns: int) -> None:
        dtype = TYPES[type_name]
        self.kernel = kernel
        self.cells = [kernel, type_name, shape_text([rows, columns])]
        self.weight = machine.normal(columns, dtype=dtype)
        # The kernel reads two matrices and writes one, which is the traffic of copying one and a half.
        self.copied = torch.full((3 * rows * columns // 2,), torch.nan, dtype=dtype, device=machine.place)
        self.dx = self.copied[: rows * columns].view(rows, columns)
        self.sums = torch.empty(2, columns, dtype=dtype, device=machine.place)
        count = machine.sets_for(2 * self.dx.nbytes)
        self.sets = [machine.normal(2, rows, columns, dtype=dtype) for _ in range(count)]
        self.statistics = []  # PyTorch's forward saves them.
        for _, x in self.sets:
            if kernel == "softmax":
                x.copy_(x.softmax(-1))
            mean = x.float().mean(-1, keepdim=True) * (kernel == "layer_norm")
            self.statistics.append((mean, ((x - mean).square().mean(-1, keepdim=True) + EPSILON).rsqrt()))

    def ours(self, i: int, configuration: str = "") -> None:
        dy, x = self.sets[i]
        keywords: dict[str, Any] = {"out": self.dx, "configuration": configuration}
        if self.kernel != "softmax":
            keywords |= {"weight": self.weight, "dweight": self.sums[0], "epsilon": EPSILON}
        if self.kernel == "layer_norm":
            keywords["dbias"] = self.sums[1]
        getattr(ops, f"{self.kernel}_backward")(dy, x, **keywords)

    def theirs(self, i: int) -> Any:
        (dy, x), (mean, rstd), weight = self.sets[i], self.statistics[i], self.weight
        if self.kernel == "softmax":
            return [torch.ops.aten._softmax_backward_data(dy, x, -1, x.dtype)]
        if not x.is_cuda:  # Only a GPU has the fused kernels in these types.
            return self._by_autograd(dy, x)
        if self.kernel == "rms_norm":
            return torch.ops.aten._fused_rms_norm_backward(dy, x, weight.shape, rstd, weight, [True] * 2)
        return torch.ops.aten.native_layer_norm_backward(
            dy, x, weight.shape, mean, rstd, weight, weight, [True] * 3
        )

    def copies(self) -> list[Contender]:
        return copies([one.flatten()[: len(self.copied)] for one in self.sets], self.copied)

    def checked_errors(self) -> list[float]:
        """Ours and PyTorch's in dx, after `ours(0)`. It checks the other gradients too."""
        dy, x = self.sets[0].double()
        if self.kernel == "softmax":
            exact = [x * (dy - (dy * x).sum(-1, keepdim=True))]
        else:
            exact = self._by_autograd(dy, x)
        errors = [
            [float((one.double() - expected).abs().max()) for one in found]
            for expected, *found in zip(exact, [self.dx, *self.sums], self.theirs(0), strict=False)
        ]
        for ours, theirs in errors:
            # In f32 no final rounding hides the last few ULP, which depend on the order of the operations.
            require_accuracy(str(self.cells), ours, theirs, 8 if self.dx.dtype == torch.float32 else 2)
        return errors[0]

    def _by_autograd(self, dy: Tensor, x: Tensor) -> list[Tensor]:
        tensors = [x, self.weight, self.weight][: 3 if self.kernel == "layer_norm" else 2]
        leaves = [one.detach().to(x.dtype).requires_grad_() for one in tensors]
        y = getattr(functional, self.kernel)(leaves[0], self.weight.shape, *leaves[1:], eps=EPSILON)
        return list(torch.autograd.grad(y, leaves, dy))


def shares_of_a_copy(machine: Machine, case: Case, configurations: list[str]) -> list[str]:
    contenders: list[Contender] = [partial(case.ours, configuration=one) for one in configurations]
    for contender in contenders:
        case.dx.fill_(torch.nan)
        contender(0)
        case.checked_errors()
    seconds = machine.device_seconds([*contenders, *case.copies()], len(case.sets), is_search=True)
    return [f"{min(seconds[len(contenders) :]) / ours:.0%}" for ours in seconds[: len(contenders)]]


def measure(machine: Machine) -> Section:
    rows, columns = machine.pick((16384, 8192), (4, 256))
    main = Table(
        [
            "Gradient of",
            "Type",
            "Shape",
            "µs",
            "GB/s",
            "Of a copy",
            "Over PyTorch",
            "Error",
            "PyTorch's error",
        ]
    )
    configurations = machine.pick(CONFIGURATIONS, CONFIGURATIONS[:1])
    depths = Table(["Of a copy, by configuration", *configurations])
    for type_name in machine.pick(list(TYPES), ["bf16"]):
        for kernel in KERNELS:
            case = Case(machine, kernel, type_name, rows, columns)
            case.ours(0)
            errors = [f"{error:.1e}" for error in case.checked_errors()]
            contenders: list[Contender] = [case.ours, case.theirs, *case.copies()]
            ours, theirs, *copying = machine.device_seconds(contenders, len(case.sets))
            speeds = [
                f"{3 * case.dx.nbytes / ours / 1e9:.0f}",
                f"{min(copying) / ours:.1%}",
                f"{theirs / ours:.2f}",
            ]
            main.add(*case.cells, f"{ours * 1e6:.1f}", *speeds, *errors)
            if type_name == "bf16":
                depths.add(kernel, *shares_of_a_copy(machine, case, configurations))

    lengths = Table(["Of a copy, by row length", *KERNELS])
    for length in machine.pick(ROW_LENGTHS, [512]):
        cases = (Case(machine, kernel, "bf16", rows * columns // length, length) for kernel in KERNELS)
        lengths.add(str(length), *(shares_of_a_copy(machine, case, [""])[0] for case in cases))
    method = f"""Each is {BY_THE_METHOD}, beside PyTorch's own kernels and a device copy with the traffic
        of reading two matrices and writing one. The norms also give the gradient of the weight, and LayerNorm
        that of the bias. PyTorch is given the rows' statistics, which we compute again. An error is the
        largest difference from f64 in dx. The last two tables are in bf16, with as many elements, and are
        timed as a search is."""
    return Section(method, [main, depths, lengths])
