"""Turns the results of performance.py into the chart and the tables of docs/performance.md."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from chart import chart

Json = dict[str, Any]
TIMES = "\u00d7"
CHART = "performance.svg"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    escaped = [[re.sub(r"([\\|<*_`\[])", r"\\\1", " ".join(cell.split())) for cell in line] for line in lines]
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def time_text(timing: Json | None) -> str:
    return "-" if timing is None else f"{timing['microseconds']:.1f}"


def name_of(row: Json) -> str:
    return TIMES.join(str(row["shape"][size]) for size in "mnk")


def is_aligned(row: Json) -> bool:
    return bool(row["shape"]["n"] % 8 == 0 and row["shape"]["k"] % 8 == 0)


def summary(ratios: Sequence[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio is not None]
    if not known or len(known) < len(ratios):
        return "-"
    return f"{statistics.geometric_mean(known):.3f} (worst {min(known):.2f})"


def dense_ratios(results: Json) -> dict[str, list[float | None]]:
    """Over the baseline. A peer was timed beside our tuned kernel, and that kernel beside the baseline."""
    rows = results["bf16"]["rows"]
    peers = results.get("peers") or [{}] * len(rows)

    def through_ours(peer: str) -> list[float | None]:
        return [
            row["ratio"] * times["ours"] / times[peer] if row["ratio"] and peer in times else None
            for row, times in zip(rows, peers, strict=True)
        ]

    return {
        "Wavesmith, tuned": [row["ratio"] for row in rows],
        "Wavesmith, cost model": [row["model_ratio"] for row in rows],
        "Triton": through_ours("triton"),
        "torch.mm": through_ours("torch"),
    }


def dense_section(results: Json) -> str:
    report, ratios = results["bf16"], dense_ratios(results)
    rows = report["rows"]
    parts = {"all aligned": [i for i, row in enumerate(rows) if is_aligned(row)]}
    for i, row in enumerate(rows):
        parts.setdefault(row["group"], []).append(i)
    means = table(
        ["Geometric mean", "Rows", *ratios],
        (
            [name, str(len(part)), *(summary([values[i] for i in part]) for values in ratios.values())]
            for name, part in parts.items()
        ),
    )
    full = table(
        ["Group", f"M{TIMES}N{TIMES}K", "Baseline, µs", "Tuned, µs", *ratios],
        (
            [
                *(row["group"], name_of(row), time_text(row["baseline"]), time_text(row["ours"])),
                *(ratio_text(values[i]) for values in ratios.values()),
            ]
            for i, row in enumerate(rows)
        ),
    )
    where = f"{report['description']}; {report['baseline'] or 'no baseline'}; {results['versions']}."
    return f"{where}\n\n![Speed relative to the baseline, by shape]({CHART})\n\n{means}\n{full}"


def variants_table(reports: dict[str, Json]) -> str:
    lines = []
    for name, report in reports.items():
        rows = report["rows"]
        for row in rows:
            times = [time_text(row["baseline"]), time_text(row["ours"]), f"{row['ours']['teraflops']:.0f}"]
            lines.append(
                [name, name_of(row), *times, ratio_text(row["ratio"]), ratio_text(row["model_ratio"])]
            )
        if len(rows) > 1:
            means = [summary([row[key] for row in rows]) for key in ["ratio", "model_ratio"]]
            lines.append([name, "geometric mean", "", "", "", *means])
    return table(
        ["", f"M{TIMES}N{TIMES}K", "Baseline, µs", "Tuned, µs", "TFLOP/s", "Tuned", "Cost model"], lines
    )


def grouped_table(rows: list[Json]) -> str:
    ratios = [[row["torch"] / row[key] for row in rows] for key in ["ours", "model"]]
    lines = [
        [
            *(str(size) for size in [row["groups"], row["n"], row["k"], sum(row["sizes"])]),
            f"{min(row['sizes'])} to {max(row['sizes'])}",
            *(f"{row[key]:.1f}" for key in ["torch", "ours"]),
            *(ratio_text(values[i]) for values in ratios),
        ]
        for i, row in enumerate(rows)
    ]
    heading = ["Groups", "N", "K", "Rows", "In a group", "PyTorch, µs", "Tuned, µs", "Tuned", "Cost model"]
    return table(heading, [*lines, ["geometric mean", *[""] * 6, *map(summary, ratios)]])


def compile_table(rows: list[Json]) -> str:
    return table(
        [
            "Target",
            "Tile",
            "Our stages, ms",
            "Whole command, ms",
            "Triton, ms",
            "Command / Triton",
            "Disk hit, ms",
        ],
        (
            [
                *(row["target"], TIMES.join(map(str, row["tile"]))),
                *(f"{row[key]:.0f}" for key in ["stages", "command", "triton"]),
                *(ratio_text(row["command"] / row["triton"]), f"{row['disk_hit']:.2f}"),
            ]
            for row in rows
        ),
    )


def sections(results: Json) -> dict[str, str]:
    """By the name of their marks in the page. What was not measured is left out."""
    found = {}
    if "bf16" in results:
        found["bf16"] = dense_section(results)
    if "fp8" in results:
        found["fp8"] = variants_table(results["fp8"])
    if "swiglu" in results:
        found["swiglu"] = variants_table({"SwiGLU": results["swiglu"]})
    if "grouped" in results:
        found["grouped"] = grouped_table(results["grouped"])
    if "compile" in results:
        found["compile"] = compile_table(results["compile"])
    return found


def with_sections(page: str, texts: dict[str, str]) -> str:
    """Replaces what lies between `<!-- NAME -->` and `<!-- /NAME -->`."""
    for name, text in texts.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = page.partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise ValueError(f"the page has no {opening} and {closing} to put a table between")
        page = f"{before}{opening}\n\n{text}\n{closing}{after}"
    return page


def write(results: Json, page: Path, folder: Path) -> None:
    text = with_sections(page.read_text(encoding="utf-8"), sections(results))
    (folder / page.name).write_text(text, encoding="utf-8")
    if "bf16" in results:
        report, ratios = results["bf16"], dense_ratios(results)
        del ratios["torch.mm"]
        title = (
            f"bf16 GEMM on {report['description']}: speed over {report['baseline']}. Right of 1 is faster."
        )
        labels = [(row["group"], name_of(row)) for row in report["rows"]]
        (folder / CHART).write_text(chart(title, labels, ratios), encoding="utf-8")
