"""The command line, the runtime's tests and the owner's report, on the stand-in for HIP."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WAVESMITH_BUILD", ROOT / "build")).resolve()
# The benchmarks launch thousands of times, which takes the emulator minutes.
LATER_STEPS = ["cli", "gemm", "gemm-f16-nn", "attention", "host-costs"]
REPORT = [sys.executable, ROOT / "scripts/amd_report.py", "--skip", *LATER_STEPS]

pytestmark = pytest.mark.skipif(
    not (BUILD / "tests/hip/libamdhip64.so.7").exists(), reason="the stand-in for HIP is not built"
)


def run(*command, gpus="gfx942:sramecc+:xnack-", status=0, **variables):
    stand_in = {"LD_LIBRARY_PATH": str(BUILD / "tests/hip"), "HIP_STAND_IN_GPUS": gpus}
    environment = os.environ | stand_in | {"CUDA_VISIBLE_DEVICES": ""} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def wavesmith(*words, **options):
    return json.loads(run(BUILD / "wavesmith", *words, "--json", **options).stdout)


def test_devices_and_auto():
    report = wavesmith("devices", gpus="gfx1100 gfx950:sramecc+:xnack-")
    assert report["auto"] == "hip:1"
    assert [
        (device["name"], device["target"]) for device in report["devices"] if "hip" in device["name"]
    ] == [
        ("hip:0", None),
        ("hip:1", "gfx950"),
    ]
    assert wavesmith("devices", gpus="")["auto"] == "sim:gfx950"


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_a_gemm(chip):
    report = wavesmith("gemm", "--shape", "33x65x520", "--splits", "2", "--verify", gpus=chip)
    assert (report["device"], report["verification"]["passed"]) == ("hip:0", True)


def test_hipblaslt_is_the_benchmarks_baseline():
    done = run(BUILD / "wavesmith", "bench", "gemm", "--shape", "2x4x8", "--layout", "tn", "--json")
    report = json.loads(done.stdout)
    assert report["baseline"] == "hipBLASLt 1.12.3"
    assert report["rows"][0]["ratio"] > 0
    assert "warning" not in done.stderr


def copy_of_hip(folder, name="libamdhip64.so"):
    (folder / "lib").mkdir(parents=True)
    return shutil.copy(BUILD / "tests/hip/libamdhip64.so.7", folder / "lib" / name)


def copies_loaded_by(steps, site, **variables):
    """The files of HIP that a Python process has after these steps. The stand-in's folder is the system's."""
    if not any((BUILD / "python/wavesmith").glob("_core*.so")):
        pytest.skip("the Python package is not built")
    program = f"""
import sys, numpy as np, wavesmith
def multiply():
    ones = np.ones((2, 2), np.float16)
    assert (wavesmith.gemm(ones, ones, device="hip") == 2).all()
{steps}
print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libamdhip64" in line}})"""
    path = os.pathsep.join([str(site), str(BUILD / "python")])
    return [
        Path(name) for name in run(sys.executable, "-c", program, PYTHONPATH=path, **variables).stdout.split()
    ]


@pytest.mark.parametrize("holder", ["torch", "_rocm_sdk_core"])
@pytest.mark.parametrize(
    "steps", ["multiply(); assert 'torch' not in sys.modules; import torch", "import torch; multiply()"]
)
def test_pytorch_and_we_share_its_hip_in_either_order(tmp_path, holder, steps):
    library = copy_of_hip(tmp_path / holder)
    copy_of_hip(tmp_path / "rocm")
    (tmp_path / "torch").mkdir(exist_ok=True)
    (tmp_path / "torch/__init__.py").write_text(f"import ctypes\nctypes.CDLL({str(library)!r})\n")
    assert copies_loaded_by(steps, tmp_path, ROCM_PATH=str(tmp_path / "rocm")) == [library]


def test_rocm_path_goes_before_the_systems_hip(tmp_path):
    library = copy_of_hip(tmp_path / "rocm", "libamdhip64.so.7")
    assert copies_loaded_by("multiply()", tmp_path, ROCM_PATH=str(tmp_path / "rocm")) == [library]
    assert wavesmith("devices", ROCM_PATH=str(tmp_path / "rocm"), LD_LIBRARY_PATH="")["auto"] == "hip:0"
    assert wavesmith("devices", ROCM_PATH=str(tmp_path / "nothing"))["auto"] == "hip:0"


def test_the_checker_takes_the_simulator_of_the_gpus_chip():
    assert wavesmith("gemm", "--shape", "1x1x1", "--check")["device"] == "sim:gfx942"


def test_a_fault_in_somebodys_code_object(tmp_path):
    source = ROOT / "tests/cli/run_kernels.ll"
    run("llc-22", "-mcpu=gfx942", "-filetype=obj", source, "-o", tmp_path / "k.o")
    run("ld.lld-22", "-shared", tmp_path / "k.o", "-o", tmp_path / "k.hsaco")
    launch = [
        "run",
        tmp_path / "k.hsaco",
        "--kernel",
        "census",
        "--grid",
        "1",
        "--block",
        "1",
        "--arg",
        "null",
    ]
    message = run(BUILD / "wavesmith", *launch, gpus="gfx950 gfx942", status=1).stderr
    assert "auto took hip:1" in message
    assert "hipDeviceSynchronize gave hipErrorLaunchFailure" in message


def test_the_report_on_the_runtimes_tests(tmp_path):
    done = run(*REPORT, "--build", BUILD, "--tests", "Runtime.*:Launches.*", "-o", tmp_path / "report")
    text = (tmp_path / "report").read_text()
    assert "hip:0: Stand-in, gfx942:sramecc+:xnack-" in text
    assert "Runtime.AStreamRunsItsWorkInOrder/hip" in text
    assert "skipped" not in done.stdout


def test_the_report_goes_on_after_a_failure_a_crash_and_a_hang(tmp_path):
    (tmp_path / "wavesmith").symlink_to(BUILD / "wavesmith")
    tests = tmp_path / "tests/wavesmith_tests"
    tests.parent.mkdir()
    tests.write_text(
        """#!/bin/sh
        case $1 in
          *list*) echo S.; printf '  %s\\n' fail/hip crash/hip hang/hip pass/hip pass/cuda ;;
          *fail*) echo the reason; exit 1 ;;
          *crash*) kill -KILL $$ ;;
          *hang*) exec sleep 600 ;;
        esac"""
    )
    tests.chmod(0o755)
    run(*REPORT, "--build", tmp_path, "--timeout", "2", "-o", tmp_path / "report", status=1)
    text = (tmp_path / "report").read_text()
    assert "Result (finished): 1 CRASHED, 1 FAILED, 1 TIMED OUT, 1 passed" in text
    assert "the reason" in text


def test_with_no_gpu_there_is_no_report(tmp_path):
    done = run(*REPORT, "--build", BUILD, "-o", tmp_path / "report", gpus="gfx908", status=2)
    assert "gfx908" in done.stderr
    assert not (tmp_path / "report").exists()
