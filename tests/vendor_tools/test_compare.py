"""Runs compare.py against scripts that stand in for NVIDIA's tools."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = os.environ["WAVESMITH_VENDOR_TOOLS"]

# The real program runs on the simulator, so the arguments that reach it are tested too.
SANITIZER = """
tool=$2
while [ "${1#--}" != "$1" ]; do shift 2; done
"$@"
case "$tool $3 $4" in
  "racecheck read_after_write"*" faulty")
    echo "========= Error: Race reported between Write access at read_after_write+0x10"
    echo "=========     and Read access at read_after_write+0x20"
    echo "========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)";;
  racecheck*) echo "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)";;
  *) echo "========= ERROR SUMMARY: 0 errors";;
esac
"""
NCU = """
echo '==PROF== Connected to process 1'
echo '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"'
row() { echo "\\"0\\",\\"$1\\",\\"l1tex__data_$2_mem_shared_op_ld.sum\\",\\"\\",\\"$3\\""; }
for name in load4_stride1 load4_stride2; do
  row $name pipe_lsu_wavefronts 2,049; row $name bank_conflicts_pipe_lsu 1,024
  row $name pipe_lsu_wavefronts 4,097; row $name bank_conflicts_pipe_lsu 2,048
done
"""


def compare(folder: Path, tools: dict[str, str], *options: str) -> subprocess.CompletedProcess[str]:
    for name, script in tools.items():
        (folder / name).write_text("#!/bin/sh\n" + script)
        (folder / name).chmod(0o755)
    command = [sys.executable, str(Path(__file__).with_name("compare.py")), PROGRAM, "--device", "sim:sm_90a"]
    command += ["--raw", str(folder / "raw"), "--only", "^(read|write)_after_write$", *options]
    return subprocess.run(command, env={**os.environ, "PATH": str(folder)}, capture_output=True, text=True)


def test_the_sanitizers_verdicts_stand_beside_ours(tmp_path: Path) -> None:
    result = compare(tmp_path, {"compute-sanitizer": SANITIZER}, "--skip", "ncu")
    row = "| `read_after_write` | race | silent | **flags it** | silent | silent | clean | silent |"
    assert row in result.stdout
    assert "| `write_after_write` | race | silent | silent | silent | silent | clean |" in result.stdout
    assert not list(tmp_path.glob("raw/write_after_write.*"))
    assert result.returncode == 0
    assert "Race reported" in (tmp_path / "raw/read_after_write.faulty.racecheck.txt").read_text()


def test_counters_are_given_for_one_instruction(tmp_path: Path) -> None:
    result = compare(tmp_path, {"ncu": NCU}, "--skip", "sanitizer")
    assert "| `load4_stride2` | 1 + 1 = 2 | 2.00 | 1.00 | yes |" in result.stdout
    assert "| `load4_stride1` | 1 + 0 = 1 | 2.00 | 1.00 | **no** |" in result.stdout
    assert "| `ldmatrix_plain_column` | 4 + 28 = 32 | no data |" in result.stdout
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("tools", "answer"),
    [
        ({}, "cannot start"),
        ({"compute-sanitizer": "/bin/sleep 600"}, "timed out"),
        ({"compute-sanitizer": "echo '========= ERROR SUMMARY: 0 errors'"}, "failed"),
    ],
)
def test_a_tool_that_did_not_run_is_not_called_silent(
    tmp_path: Path, tools: dict[str, str], answer: str
) -> None:
    result = compare(tmp_path, tools, "--skip", "ncu", "--timeout", "0.2" if answer == "timed out" else "20")
    assert f"| race | {answer} |" in result.stdout
    assert "silent" not in result.stdout
    assert result.returncode == 1


@pytest.mark.parametrize(
    ("pattern", "instruction"),
    [
        ("load2_stride1", "ld.shared.b16"),
        ("load8_stride1", "ld.shared.v2.b32"),
        ("load16_stride1", "ld.shared.v4.b32"),
        ("store2_stride1", "st.shared.b16"),
        ("store8_stride1", "st.shared.v2.b32"),
        ("store16_stride1", "st.shared.v4.b32"),
        ("ldmatrix_plain_column", "ldmatrix.sync.aligned.m8n8.x4"),
        ("stmatrix_plain_column", "stmatrix.sync.aligned.m8n8.x4"),
    ],
)
def test_the_compiler_keeps_each_access_and_its_width(pattern: str, instruction: str) -> None:
    assert instruction in subprocess.check_output([PROGRAM, "ptx", pattern], text=True)
