"""Our LLVM must live in one process with those of Triton, PyTorch and the system, whoever comes first."""

import ctypes.util
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import wavesmith

PARTIES = ["wavesmith", "triton", "torch", "llvm"]
ORDERS = list(itertools.permutations(PARTIES))
# Each is first once and last once, and ours comes both before and after each of the others.
QUICK_ORDERS = [tuple(PARTIES[i:] + PARTIES[:i]) for i in range(4)]


@pytest.mark.parametrize(
    "order", ORDERS if os.environ.get("WAVESMITH_TEST_LONG") else QUICK_ORDERS, ids="-".join
)
def test_each_compiles_after_all_are_loaded(order, tmp_path):
    pytest.importorskip("triton")
    library = ctypes.util.find_library("LLVM-22")
    if library is None:
        pytest.skip("needs a shared LLVM 22")
    caches = {"WAVESMITH_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("load_llvms.py"), library, *order]
    result = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout.split()) == (0, list(order)), result.stderr


def test_the_package_exports_no_llvm_symbol():
    assert wavesmith.Device.list()
    mapped = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    libraries = [path for path in mapped if "libwavesmith" in path or "wavesmith/_core" in path]
    assert len(libraries) >= 2
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "--demangle", *libraries], text=True)
    assert "PyInit__core" in exported
    assert [
        line for line in exported.splitlines() if any(n in line for n in ["llvm::", "lld::", " LLVM"])
    ] == []
