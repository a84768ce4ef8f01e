"""The object that `ops.pack_weights` returns, and that `ops.quantized_linear` and `ops.moe` take."""

import copy
from collections.abc import Mapping
from functools import cache
from typing import Any

from wavesmith._core import Device, Error

_GPU_KINDS = {2: "cuda", 10: "hip", 13: "cuda"}  # By DLPack's numbers for their memory.


@cache
def _chip_named(device: str) -> str:
    return Device.open(device).target.name


def gpu_of(array: Any) -> str | None:
    """The name of the array's device, or None on the host."""
    memory, ordinal = array.__dlpack_device__()
    return f"{_GPU_KINDS[memory]}:{ordinal}" if memory in _GPU_KINDS else None


def chip_of(array: Any, device: Device | str | None) -> str:
    """The chip that computes with this array, where `device` is the one for arrays on the host."""
    device = gpu_of(array) or device or "auto"
    return device.target.name if isinstance(device, Device) else _chip_named(str(device))


def require_same_chip(packed_for: str, wanted: str) -> None:
    if packed_for != wanted:
        raise Error(
            f"these weights were packed for {packed_for}, and {wanted} may need another layout.\n"
            "  Call `pack_weights` on the device that is to use them."
        )


class PackedWeights:
    """One N x K matrix, or one for each expert, in the layout that one chip's kernels read.

    It is not a stored format, since another release may have another layout. Keep the checkpoint instead.
    """

    def __init__(
        self, words: Any, n: int, k: int, attributes: Mapping[str, Any], device: Device | str | None = None
    ) -> None:
        self.words = words
        """An i32 array, [words] or [experts, words]. Each matrix starts with a tag that kernels check."""
        self.n = n
        self.k = k
        self.attributes = dict(attributes)
        """The operators' `weight_format`, `group_size`, `scale_dtype`, `zero_points` and `act_order`."""
        self.device = device
        """Where calls run, if the words are on the host."""

    @property
    def experts(self) -> int | None:
        """None if the checkpoint's tensors had no axis of experts."""
        return self.words.shape[0] if self.words.ndim == 2 else None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights: [N, K], or [experts, N, K]."""
        return (*self.words.shape[:-1], self.n, self.k)

    @property
    def chip(self) -> str:
        return chip_of(self.words, self.device)

    def __getitem__(self, experts: int | slice) -> "PackedWeights":
        """A view of one expert, or of some."""
        if self.experts is None or isinstance(experts, tuple):
            raise TypeError("packed weights can be indexed only along an axis of experts.")
        return PackedWeights(self.words[experts], self.n, self.k, self.attributes, self.device)

    def to(self, device: Any) -> "PackedWeights":
        """Moves weights that were packed from PyTorch's tensors. The new device must have the same chip."""
        if not hasattr(self.words, "to"):
            raise TypeError(
                f"`to` moves PyTorch's tensors, and these words are a {type(self.words).__name__}."
            )
        words = self.words.to(device=device)
        on_host = None if gpu_of(words) else self.device if gpu_of(self.words) is None else f"sim:{self.chip}"
        require_same_chip(self.chip, chip_of(words, on_host))
        return PackedWeights(words, self.n, self.k, self.attributes, on_host)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedWeights":
        return PackedWeights(copy.deepcopy(self.words, memo), self.n, self.k, self.attributes, self.device)

    def __repr__(self) -> str:
        attributes = " ".join(f"{name}={value}" for name, value in self.attributes.items())
        return f"<PackedWeights {'x'.join(map(str, self.shape))}: {attributes}>"
