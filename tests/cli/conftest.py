"""Drives the built program: the one that WAVESMITH_PROGRAM names, or else build/wavesmith."""

import functools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("WAVESMITH_PROGRAM", ROOT / "build/wavesmith")).resolve()
SIMULATORS = ["sim:gfx942", "sim:gfx950", "sim:sm_90a"]


class CommandLine:
    """Runs the program in a folder of its own."""

    def __init__(self, program, folder):
        self.program = program
        self.folder = folder
        self.environment = {}

    def run(self, *words, status=0, **options):
        done = subprocess.run(
            [self.program, *(word if isinstance(word, bytes) else str(word) for word in words)],
            cwd=self.folder,
            env=os.environ | self.environment,
            capture_output=True,
            encoding="utf-8",
            errors="backslashreplace",
            timeout=600,
            check=False,
            **options,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def json(self, *words, status=0):
        return json.loads(self.run(*words, "--json", status=status).stdout)

    def refusal(self, *words, **options):
        """The message of a command that must end with status 2, and change no file."""
        before = self.files()
        done = self.run(*words, status=2, **options)
        assert done.stdout == ""
        assert self.files() == before
        return done.stderr

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}

    def save(self, a, b):
        np.save(self.folder / "a.npy", a)
        np.save(self.folder / "b.npy", b)

    def multiply_saved(self, *options, device="sim:gfx950"):
        self.run("gemm", "a.npy", "b.npy", "-o", "c.npy", "--device", device, *options)
        return np.load(self.folder / "c.npy")

    def multiply(self, a, b, *options, device="sim:gfx950"):
        self.save(a, b)
        return self.multiply_saved(*options, device=device)

    def refusal_of_saved(self, *options, device="sim:gfx950"):
        (self.folder / "c.npy").write_text("an earlier result")
        return self.refusal("gemm", "a.npy", "b.npy", "-o", "c.npy", "--device", device, *options)


@functools.cache
def has_gpu(family="cuda"):
    devices = CommandLine(PROGRAM, ROOT).json("devices")["devices"]
    return any(device["available"] and device["name"].startswith(family) for device in devices)


@pytest.fixture
def cli(tmp_path):
    return CommandLine(PROGRAM, tmp_path)


def flawed_program(flaw):
    if named := os.environ.get(f"WAVESMITH_{flaw.upper()}_PROGRAM"):
        return Path(named)
    program = PROGRAM.parent / f"tests/wavesmith_{flaw}"
    if not program.exists():
        pytest.skip(f"the target wavesmith_{flaw} is not built")
    return program


@pytest.fixture
def faulty_cli(tmp_path):
    """The program with faulty_gemm.cpp in place of the library's GEMM and attention."""
    return CommandLine(flawed_program("faulty"), tmp_path)


@pytest.fixture
def racy_cli(tmp_path):
    """The program with racy_gemm.cpp, whose GEMM lacks a barrier."""
    return CommandLine(flawed_program("racy"), tmp_path)


@pytest.fixture
def cuda():
    if not has_gpu():
        pytest.skip("no supported GPU")
    return "cuda"


@pytest.fixture(params=[*SIMULATORS, "cuda", pytest.param("hip", marks=pytest.mark.hip)])
def device(request):
    if request.param not in SIMULATORS and not has_gpu(request.param):
        pytest.skip("no supported GPU")
    return request.param


@pytest.fixture
def integers():
    """Makes arrays whose products are exact in every input type."""
    generator = np.random.default_rng(1)
    return lambda *shape: generator.integers(-4, 5, shape).astype(np.float32)
