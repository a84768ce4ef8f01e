"""The README's Python example: from the build tree, from the wheel in dist/, and from a git URL."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLCHAIN = ROOT / ".toolchain"


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def check_readme_example(*python, folder):
    """A comment after a `print` is what it must print."""
    example = re.search(r"```python\n(import .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    promised = re.findall(r"^print\(.*\)  # (.*)$", example, re.MULTILINE)
    assert promised
    assert output_of(*python, "-c", example, cwd=folder).splitlines() == promised


def test_the_readmes_example(tmp_path):
    check_readme_example(sys.executable, folder=tmp_path)


@pytest.fixture
def venv(tmp_path, monkeypatch):
    for name in ["PYTHONPATH", "LD_LIBRARY_PATH"]:
        monkeypatch.delenv(name, raising=False)
    output_of(os.environ.get("PYTHON", sys.executable), "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv"


def check_installation(venv):
    check_readme_example(venv / "bin/python", folder=venv)
    output_of(venv / "bin/wavesmith", "gemm", "--shape", "32x32x32", "--device", "emu:gfx950", "--verify")
    assert subprocess.run([venv / "bin/wavesmith", "no-such-command"], capture_output=True).returncode == 2
    (package,) = venv.glob("lib/*/site-packages/wavesmith")
    assert "def compile_ahead(" in (package / "_core/__init__.pyi").read_text()
    for name in [
        "py.typed",
        "lib/libwavesmith_runtime.so",
        "include/wavesmith/wavesmith.hpp",
        "lib/cmake/Wavesmith/WavesmithConfig.cmake",
    ]:
        assert (package / name).is_file()
    return package


@pytest.fixture
def wheel():
    return max(ROOT.glob("dist/wavesmith-*.whl"), key=os.path.getmtime)


@pytest.mark.install
def test_the_wheel(venv, wheel):
    assert wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 50e6
    output_of(venv / "bin/pip", "install", wheel)
    package = check_installation(venv)
    binaries = [package / "bin/wavesmith", *package.rglob("*.so")]
    found = re.findall(r"=> (.*?)(?: \(0x.*)?$", output_of("ldd", *binaries), re.MULTILINE)
    outside = {Path(path).name.split(".")[0] for path in found if not Path(path).is_relative_to(venv)}
    assert outside <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s"}
    assert re.findall(r"(?:RPATH|RUNPATH) +(?:.*:)?/.*", output_of("objdump", "-p", *binaries)) == []


@pytest.mark.install
def test_the_wheel_on_the_oldest_glibc(venv, wheel):
    python = venv / "bin/python"
    if not python.resolve().is_relative_to(TOOLCHAIN):
        pytest.skip("only conda-forge's Python is known to run on glibc 2.28")
    output_of(venv / "bin/pip", "install", wheel)
    glibc = TOOLCHAIN / "x86_64-conda-linux-gnu/sysroot/lib64"
    loader = [glibc / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", f"{glibc}:{TOOLCHAIN}/lib"]
    version = "import os, wavesmith; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert output_of(*loader, python, "-c", version, cwd=venv) == "glibc 2.28\n"
    check_readme_example(*loader, python, folder=venv)
    (program,) = venv.glob("lib/*/site-packages/wavesmith/bin/wavesmith")
    output_of(*loader, program, "gemm", "--shape", "32x32x32", "--device", "emu:gfx950", "--verify")


@pytest.mark.install
@pytest.mark.parametrize(("extra", "packages"), [("[ptxas]", []), ("", ["nvidia-cuda-nvcc==13.*"])])
def test_ptxas_from_nvidias_wheels(venv, wheel, extra, packages):
    output_of(venv / "bin/pip", "install", f"{wheel}{extra}", *packages)
    alone = {"cwd": venv, "env": {"PATH": "/nonexistent", "WAVESMITH_CACHE_DIR": str(venv / "cache")}}
    command = ["compile", "gemm", "--target", "sm_90a", "--shape", "64x64x64", "-o", "gemm.cubin"]
    output_of(venv / "bin/wavesmith", *command, **alone)
    assert (venv / "gemm.cubin").read_bytes().startswith(b"\x7fELF")
    kernel = "ws.Builder('empty', ws.Target.named('sm_90a')).finish()"
    script = f"import wavesmith as ws; print(ws.compile({kernel}).binary[:4])"
    assert output_of(venv / "bin/python", "-c", script, **alone) == "b'\\x7fELF'\n"


@pytest.mark.install
def test_a_git_url(venv):
    output_of(venv / "bin/pip", "install", f"git+{ROOT.as_uri()}")
    check_installation(venv)
