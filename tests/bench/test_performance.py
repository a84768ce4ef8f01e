"""The command that makes docs/performance.md. Its benchmarks run here at tiny sizes, on the simulator."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "bench"))
import gemm  # noqa: E402
import performance  # noqa: E402
import performance_page  # noqa: E402
import results  # noqa: E402

BUILD = Path(os.environ.get("WAVESMITH_BUILD", ROOT / "build"))
STORED = results.load(ROOT / "docs/performance.json")


def run(folder, *words, status=0):
    command = [sys.executable, ROOT / "bench/performance.py", "--build", BUILD, "--out", folder, *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == status, done.stderr
    return done.stderr


def test_the_page_and_the_chart_are_made_from_the_data(tmp_path):
    run(tmp_path, "--render")
    for name in ["performance.md", "performance.svg"]:
        assert (tmp_path / name).read_bytes() == (ROOT / "docs" / name).read_bytes()


def test_every_measurement_runs_and_replaces_its_own_section(tmp_path):
    run(tmp_path, "--smoke")
    sections = results.load(tmp_path / "performance.json")
    for name in performance.MEASUREMENTS:
        section = sections.pop(name)
        assert section.setup.startswith("a simulator; PyTorch")
        assert all(table.rows for table in section.tables)
        assert not any("FAILED" in row for table in section.tables for row in table.rows)
        if name == "tiles-code":
            ratios = [float(cell.rpartition("=")[2]) for cell in section.tables[0].column("Lines")]
            assert (len(ratios), max(ratios) <= 1.2) == (9, True)
        if name == "cold-start":
            on_demand, ahead = section.tables[0].column("Waits")
            assert (int(on_demand) > 0, int(ahead)) == (True, 0)
    assert sections == {name: kept for name, kept in STORED.items() if name not in performance.MEASUREMENTS}
    assert "not been measured" not in (tmp_path / "performance.md").read_text()


def test_a_section_that_fails_or_is_late_keeps_its_figures(tmp_path):
    log = run(tmp_path, "--smoke", "--only", "llama", "norms", "--timeout", "0.001", status=1)
    assert log.count("TIMED OUT") == 2
    assert "gemm-swiglu: FAILED" in run(
        tmp_path, "--smoke", "--only", "gemm-swiglu", "--build", tmp_path, status=1
    )
    assert results.load(tmp_path / "performance.json") == STORED


def test_a_smoke_run_cannot_reach_the_manual():
    assert "do not belong in the manual" in run(ROOT / "docs", "--smoke", status=2)


def test_the_page_shows_losses_and_keeps_names_as_text(tmp_path):
    timing = {"microseconds": 1}
    row = {"group": "<a&b>|c", "shape": dict.fromkeys("mnk", 8), "baseline": timing, "ours": timing}
    rows = [row | {"ratio": ratio, "model_ratio": ratio / 2} for ratio in [0.5, 8]]
    tables = gemm.dense_tables(rows, [{"ours": 10, "Triton": 20, "torch.mm": 40}] * 2)
    sections = {"gemm": results.Section("By hand.", tables, "<card>")}
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- gemm -->stale<!-- /gemm -->\nafter\n")
    performance_page.write(sections, page, tmp_path)

    text = page.read_text()
    assert (text[:6], text[-6:], "stale" in text) == ("before", "after\n", False)
    assert r"| \<a&b>\|c | 2 | 2.000 (worst 0.50) | 1.000 (worst 0.25) | 1.000 (worst 0.25) | 0.500" in text
    assert "<a&b>|c" in ElementTree.parse(tmp_path / "performance.svg").getroot().itertext()
    with pytest.raises(ValueError, match="no place for gemm"):
        performance_page.page_text("no marks", sections)
