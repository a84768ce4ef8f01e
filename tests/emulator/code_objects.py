"""Compiles, patches and runs code objects that Wavesmith did not make."""

import json
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
PROGRAM = Path(os.environ.get("WAVESMITH_PROGRAM", HERE.parents[1] / "build/wavesmith")).resolve()
CHIPS = ["gfx942", "gfx950", "gfx90a"]
IS_LONG_RUN = "WAVESMITH_TEST_LONG" in os.environ
# What the checker may say of the lack of each.
FINDINGS = {"s_waitcnt": {"wait_count", "race"}, "s_barrier": {"race", "unwritten"}, "s_nop": {"wait_states"}}


def clang(source, chip, *options):
    """`source` is HIP, or with "-xassembler" assembly."""
    target = [
        "-xhip",
        f"--offload-arch={chip}",
        "--offload-device-only",
        "--no-gpu-bundle-output",
        "-nogpuinc",
        "-nogpulib",
        "-O2",
    ]
    if "-xassembler" in options:
        target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={chip}"]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "k.hsaco"
        command = ["clang-22", *target, *options, "-", "-o", output]
        subprocess.run(command, input=source, text=True, check=True)
        return output.read_bytes()


@dataclass
class Outcome:
    status: int
    message: str
    kinds: set
    arrays: list


@dataclass
class Launch:
    binary: bytes
    chip: str
    kernel: str
    arguments: list = field(default_factory=list)  # Arrays, ints, floats and None.
    grid: str = "1"
    block: object = 64
    shared: int = 0

    def attempt(self, *options):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "k.hsaco").write_bytes(self.binary)
            words = [
                PROGRAM,
                "run",
                "k.hsaco",
                "--kernel",
                self.kernel,
                "--device",
                f"emu:{self.chip}",
                "--json",
            ]
            words += ["--grid", self.grid, "--block", str(self.block), "--shared", str(self.shared), *options]
            for index, argument in enumerate(self.arguments):
                if isinstance(argument, np.ndarray):
                    np.save(folder / f"{index}.npy", argument)
                    word = f"inout:{index}.npy"
                else:
                    word = {int: f"i32:{argument}", float: f"f32:{argument}"}.get(type(argument), "null")
                words += ["--arg", word]
            done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=300, check=False)
            findings = (json.loads(done.stdout or "{}").get("check") or {}).get("findings", [])
            arrays = [
                np.load(folder / f"{index}.npy") if isinstance(argument, np.ndarray) else None
                for index, argument in enumerate(self.arguments)
            ]
        return Outcome(done.returncode, done.stderr, {f["kind"] for f in findings}, arrays)

    def run(self):
        """The arguments afterwards. The checker must find nothing."""
        outcome = self.attempt("--check", "--seed", "1")
        assert outcome.status == 0, outcome.message
        return outcome.arrays

    def instructions(self):
        """(offset in the file, text) of the kernel's code, from LLVM's objdump."""
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.binary)
            listing = subprocess.check_output(
                ["llvm-objdump-22", "-p", f"--disassemble-symbols={self.kernel}", file.name], text=True
            )
        segment = re.search(r"LOAD off +(\w+) vaddr (\w+).*\n.*r-x", listing)
        shift = int(segment[1], 16) - int(segment[2], 16)
        lines = re.findall(r"^\t(.*?) *// ([0-9A-F]+):", listing, re.MULTILINE)
        return [(int(address, 16) + shift, text) for text, address in lines]

    def without(self, *offsets):
        """With `s_nop 0` in place of the one-word instructions there."""
        binary = bytearray(self.binary)
        for offset in offsets:
            binary[offset : offset + 4] = (0xBF800000).to_bytes(4, "little")
        return replace(self, binary=bytes(binary))

    def needed(self, mnemonic):
        """Those instructions, less the ones that cannot be shortened or plainly do nothing."""
        instructions = self.instructions()
        # Only old firmware runs the first 256 bytes of a kernel whose arguments are preloaded.
        preloads = [text.split()[0] for _, text in instructions[:64]].count("s_nop") > 32
        loads_in_flight = False
        for offset, text in instructions:
            if preloads and offset < instructions[0][0] + 256:
                continue
            is_idle = text == "s_nop 0" or (text == "s_waitcnt lgkmcnt(0)" and not loads_in_flight)
            if text.startswith(mnemonic) and not is_idle:
                yield offset, text
            loads_in_flight = text.startswith(("ds_", "s_load")) or (
                loads_in_flight and "lgkmcnt(0)" not in text
            )

    def unreported_mutants(self, mnemonic):
        """Takes out one such instruction at a time: two of them, or in a long run all."""
        places = list(self.needed(mnemonic))
        assert places
        print(len(places), "places")
        survivors = []
        for offset, text in places if IS_LONG_RUN else places[:: len(places) // 2 + 1]:
            outcome = self.without(offset).attempt("--check")
            assert outcome.status == bool(outcome.kinds), outcome.message
            if not outcome.kinds & FINDINGS[mnemonic]:
                survivors.append((hex(offset), text))
        return survivors
