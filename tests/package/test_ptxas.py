"""Where the library looks for ptxas, in folders that are laid out as pip does it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("WAVESMITH_BUILD", Path(__file__).resolve().parents[2] / "build"))
PLACES = ["path", "nvidia/cuda_nvcc/bin", "nvidia/cu13/bin"]


@pytest.fixture
def site(tmp_path):
    """Each ptxas fails, so that the warnings name all that were tried."""
    for folder in ["wavesmith/bin", "wavesmith/lib", *PLACES]:
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "wavesmith/__init__.py").touch()
    shutil.copy(BUILD / "wavesmith", tmp_path / "wavesmith/bin")
    for library in BUILD.glob("libwavesmith.so*"):
        for folder in ["lib", "lib64"]:
            (tmp_path / "wavesmith" / folder).mkdir(exist_ok=True)
            (tmp_path / "wavesmith" / folder / library.name).symlink_to(library)
    for place in PLACES:
        (tmp_path / place / "ptxas").write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / place / "ptxas").chmod(0o700)
    return tmp_path.resolve()


def tried(site):
    command = ["compile", "gemm", "--target", "sm_90a", "--shape", "64x64x64", "--emit", "asm", "-o", "k.ptx"]
    result = subprocess.run(
        [site / "wavesmith/bin/wavesmith", *command, "--no-cache"],
        cwd=site,
        env={"PATH": str(site / "path")},
        capture_output=True,
        text=True,
        check=True,
    )
    return re.findall(rf"{re.escape(str(site))}/(\S+)/ptxas was passed over", result.stderr)


def test_the_path_goes_first_and_then_nvidias_wheels(site):
    assert tried(site) == PLACES


def test_a_library_outside_the_package_runs_nothing_from_beside_it(site):
    (site / "wavesmith/__init__.py").unlink()
    assert tried(site) == ["path"]
