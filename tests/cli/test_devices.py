"""Which target each NVIDIA GPU gets, on a stand-in for the driver that only describes one."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = os.environ.get("WAVESMITH_PROGRAM", ROOT / "build/wavesmith")
DESCRIBES_A_GPU = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetName(char* name, int size, int device) { return strcpy(name, "Stand-in"), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  int capability, shared, threads, blocks;
  sscanf(getenv("STAND_IN_GPU"), "%d %d %d %d", &capability, &shared, &threads, &blocks);
  *value = which == 75 ? capability / 10 : which == 76 ? capability % 10 : which == 97 ? shared
         : which == 39 ? threads : which == 106 ? blocks : 100;
  return 0;
}
"""
# The compute capability, a block's shared memory, and the threads and blocks of an SM.
GPUS = {
    "T4": "75 65536 1024 16",
    "A100": "80 166912 2048 32",
    "RTX 3090": "86 101376 1536 16",
    "L4": "89 101376 1536 24",
    "H100": "90 232448 2048 32",
    "B200": "100 232448 2048 32",
    "RTX 5090": "120 101376 1536 24",
}


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    names = set(re.findall(r'"(cu[A-Z]\w+)"', (ROOT / "src/runtime/cuda/driver.hpp").read_text()))
    others = "".join(
        f"int {name}() {{ return 0; }}\n" for name in names if f" {name}(" not in DESCRIBES_A_GPU
    )
    command = ["cc", "-xc", "-w", "-shared", "-fPIC", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DESCRIBES_A_GPU + others, text=True, check=True)

    def run(gpu, *words, target=""):
        environment = {
            "LD_LIBRARY_PATH": str(folder),
            "STAND_IN_GPU": GPUS[gpu],
            "WAVESMITH_CUDA_TARGET": target,
        }
        return subprocess.run(
            [PROGRAM, *words], env=os.environ | environment, capture_output=True, text=True, check=False
        )

    return run


def listed(done):
    return json.loads(done.stdout)["devices"][0]


@pytest.mark.parametrize(
    ("gpu", "target", "leaves_instructions"),
    [
        ("A100", "sm_80", False),
        ("RTX 3090", "sm_80", False),
        ("L4", "sm_89", False),
        ("H100", "sm_90a", False),
        ("B200", "sm_89", True),
        ("RTX 5090", "sm_89", True),
    ],
)
def test_a_gpu_takes_the_nearest_target(on_gpu, gpu, target, leaves_instructions):
    device = listed(on_gpu(gpu, "devices", "--json"))
    assert (device["name"], device["target"]) == ("cuda:0", target)
    assert ("are not used" in device["description"]) == leaves_instructions
    assert re.search(rf"cuda:0 +{target} +Stand-in", on_gpu(gpu, "devices").stdout)


def test_a_gpu_before_ampere_or_a_later_target_is_refused(on_gpu):
    assert "is sm_75, and only Ampere" in listed(on_gpu("T4", "devices", "--json"))["description"]
    assert "cannot run sm_89" in listed(on_gpu("A100", "devices", "--json", target="sm_89"))["description"]
    assert "cannot run sm_90a" in on_gpu("B200", "verify", "gemm", "--device", "cuda:0:sm_90a").stderr


@pytest.mark.parametrize(
    ("gpu", "device", "target", "fits"),
    [
        ("A100", "cuda", "", True),
        ("RTX 3090", "cuda", "", False),
        ("B200", "cuda", "", True),
        ("H100", "cuda:sm_80", "sm_89", True),
        ("H100", "cuda", "sm_89", False),
        ("L4", "cuda:0:sm_80", "", False),
    ],
)
def test_kernels_are_held_to_the_gpus_and_the_targets_shared_memory(on_gpu, gpu, device, target, fits):
    needs_108_kib = ["--shape", "64x64x256", "--config", "tile_m=32 tile_n=64 tile_k=64 stages=9"]
    # The stand-in computes nothing, so only the choice of a configuration can be seen.
    done = on_gpu(gpu, "gemm", *needs_108_kib, "--device", device, target=target)
    assert ("do not fit in shared memory" in done.stderr) != fits, done.stderr
