"""Writes the tables and the chart of docs/performance.md from the stored results."""

import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

from chart import chart
from results import Section, Table, replace_file

CHART = "performance.svg"
CHARTED_SERIES = ["Wavesmith, tuned", "Wavesmith, cost model", "Triton"]
MARKS = re.compile(r"<!-- ([\w-]+) -->.*?<!-- /\1 -->", re.DOTALL)


def escaped(text: str) -> str:
    return re.sub(r"([\\|<*_`\[])", r"\\\1", " ".join(text.split()))


def table_text(table: Table) -> str:
    lines = [table.columns, ["---"] * len(table.columns), *table.rows]
    return "\n".join(f"| {' | '.join(map(escaped, line))} |" for line in lines)


def section_text(section: Section) -> str:
    words = " ".join(f"{section.method} Measured on: {escaped(section.setup)}.".split())
    paragraph = textwrap.fill(words, 130, break_long_words=False, break_on_hyphens=False)
    return "\n\n".join([paragraph, *map(table_text, section.tables)])


def page_text(page: str, sections: Mapping[str, Section]) -> str:
    """Replaces what lies between each `<!-- NAME -->` and its `<!-- /NAME -->`."""
    if missing := sections.keys() - MARKS.findall(page):
        raise ValueError(f"the page has no place for {', '.join(sorted(missing))}")

    def filled(marks: re.Match[str]) -> str:
        name = marks[1]
        text = section_text(sections[name]) if name in sections else "This has not been measured yet."
        return f"<!-- {name} -->\n\n{text}\n\n<!-- /{name} -->"

    return MARKS.sub(filled, page)


def gemm_chart(section: Section) -> str:
    shapes = section.tables[-1]
    series = {
        name: [None if cell == "-" else float(cell) for cell in shapes.column(name)]
        for name in CHARTED_SERIES
    }
    title = f"bf16 GEMM on {section.setup.split(';')[0]}: speed over cuBLASLt. Right of 1 is faster."
    return chart(title, [(row[0], row[1]) for row in shapes.rows], series)


def write(sections: Mapping[str, Section], page: Path, folder: Path) -> None:
    replace_file(folder / page.name, page_text(page.read_text(encoding="utf-8"), sections))
    if "gemm" in sections:
        replace_file(folder / CHART, gemm_chart(sections["gemm"]))
