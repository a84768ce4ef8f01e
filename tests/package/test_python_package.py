"""The README's Python example: from the build tree, from the wheel in dist/, and from a git URL."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def check_readme_example(python, folder):
    """A comment after a `print` is what it must print."""
    example = re.search(r"```python\n(import .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    promised = re.findall(r"^print\(.*\)  # (.*)$", example, re.MULTILINE)
    assert promised
    assert output_of(python, "-c", example, cwd=folder).splitlines() == promised


def test_the_readmes_example(tmp_path):
    check_readme_example(sys.executable, tmp_path)


@pytest.fixture
def venv(tmp_path, monkeypatch):
    for name in ["PYTHONPATH", "LD_LIBRARY_PATH"]:
        monkeypatch.delenv(name, raising=False)
    output_of(os.environ.get("PYTHON", sys.executable), "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv"


def check_installation(venv):
    check_readme_example(venv / "bin/python", venv)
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


@pytest.mark.install
def test_the_wheel(venv):
    wheel = max(ROOT.glob("dist/wavesmith-*.whl"), key=os.path.getmtime)
    assert wheel.stat().st_size < 50e6
    output_of(venv / "bin/pip", "install", wheel)
    package = check_installation(venv)
    binaries = [package / "bin/wavesmith", *package.rglob("*.so")]
    found = re.findall(r"=> (.*?)(?: \(0x.*)?$", output_of("ldd", *binaries), re.MULTILINE)
    outside = {Path(path).name.split(".")[0] for path in found if not Path(path).is_relative_to(venv)}
    assert outside <= {"libc", "libm", "libstdc++", "libgcc_s", "libz"}


@pytest.mark.install
def test_a_git_url(venv):
    output_of(venv / "bin/pip", "install", f"git+{ROOT.as_uri()}")
    check_installation(venv)
