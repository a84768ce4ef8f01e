"""Finds the copy of HIP that an installed PyTorch would load, without importing it.

PyTorch's wheels for ROCm bring their own HIP. If the system's is loaded first, PyTorch finds no GPU.
"""

import importlib.util
from pathlib import Path

from wavesmith._core import prefer_hip_library

# PyTorch's own wheels have it inside; those that AMD builds depend on a package that has it.
_PACKAGES = ("torch", "_rocm_sdk_core")


def _folders_of(package: str) -> list[str]:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # The program blocks the package, or has a mock in its place.
        return []
    return list(spec.submodule_search_locations or []) if spec else []


def prefer_pytorchs_hip() -> None:
    for package in _PACKAGES:
        for folder in _folders_of(package):
            for library in sorted(Path(folder, "lib").glob("libamdhip64.so*")):
                prefer_hip_library(str(library))
