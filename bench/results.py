"""What a section of docs/performance.md holds, and the data file that keeps it."""

import dataclasses
import json
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)

    def add(self, *cells: object) -> None:
        """It also prints the row at once, so that a section that fails later still leaves it in the log."""
        row = [str(cell) for cell in cells]
        if len(row) != len(self.columns):
            raise ValueError(f"a row of {len(row)} cells does not suit the columns {self.columns}")
        if not self.rows:
            print(*self.columns, sep=" | ", file=sys.stderr)
        print(*row, sep=" | ", file=sys.stderr, flush=True)
        self.rows.append(row)

    def column(self, name: str) -> list[str]:
        return [row[self.columns.index(name)] for row in self.rows]


@dataclass
class Section:
    method: str  # In Markdown. The other members are plain text.
    tables: list[Table]
    setup: str = ""  # The card and the versions.

    def __post_init__(self) -> None:
        self.method = " ".join(self.method.split())


def shape_text(sizes: Iterable[object]) -> str:
    return TIMES.join(map(str, sizes))


def replace_file(path: Path, text: str) -> None:
    """A run that is killed leaves the old file or the new one."""
    draft = path.with_name(path.name + ".draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def load(path: Path) -> dict[str, Section]:
    return {
        name: Section(entry["method"], [Table(**table) for table in entry["tables"]], entry["setup"])
        for name, entry in json.loads(path.read_text(encoding="utf-8")).items()
    }


def save(sections: Mapping[str, Section], path: Path) -> None:
    data = {name: dataclasses.asdict(section) for name, section in sections.items()}
    text = json.dumps(data, indent=2, ensure_ascii=False)
    # With a line for each row, a diff reads as the table does.
    text = re.sub(r'\[\n(?: +".*",?\n)+ +\]', lambda row: re.sub(r"\n +", " ", row[0]), text)
    replace_file(path, text + "\n")
