"""Operators and portable tile code ask a target for features, never for its vendor or its name."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PORTABLE = [
    "src/kernels",
    "src/operator",
    "src/tile",
    "src/ir",
    "include/wavesmith/kernels",
    "include/wavesmith/tile",
]
ONE_FAMILY = ROOT / "src/tile/arch"

NAME_OF_A_TARGET = r"\btarget\w*(?:\(\))?(?:\.|->)name\b"
CHIP_TEST = re.compile(
    "|".join(
        [
            r"\bis_amd\b",
            r"\b(?:Chip|Vendor)::",
            r"\benum (?:Chip|Vendor)\b",
            r"(?:\.|->)(?:chip|vendor)\b",
            rf"{NAME_OF_A_TARGET}(?:\s*[=!]=|\.(?:starts_with|ends_with|find|compare|substr)\b|\[)",
            rf"[=!]=\s*[\w.>()-]*{NAME_OF_A_TARGET}",
            r'"(?:gfx|sm_)\w*"',
        ]
    )
)
STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*')


def chip_tests_in(source: str) -> list[int]:
    """The numbers of the lines that test for a chip. Comments may name one."""
    code = STRING_OR_COMMENT.sub(lambda match: match[1] or "", source)
    return [code.count("\n", 0, match.start()) + 1 for match in CHIP_TEST.finditer(code)]


@pytest.mark.parametrize(
    "line",
    [
        "if (b.target().is_amd()) return;",
        "case Chip::gfx950:",
        "using enum Chip;",
        "const bool same = one.chip == other.chip;",
        "switch (function.target->vendor) {",
        "if (target.name == wanted) return;",
        "if (wanted != b.target().name) return;",
        "if (target_.name.starts_with(prefix)) return;",
        'if (&target == &Target::named("sm_90a")) return;',
        'print("a // b", target.is_amd());',
    ],
)
def test_the_reader_finds_every_kind_of_test(line: str) -> None:
    assert set(chip_tests_in(f"int first;\n{line}")) == {2}


@pytest.mark.parametrize(
    "line",
    [
        "if (target.has(Feature::tma)) return;  // Not is_amd(), and not Chip::sm_90a.",
        'fail("{} has no TMA.", target.name);',
        "const bool shares_l2 = target.chiplets == 1;",
    ],
)
def test_the_reader_allows_features_messages_and_comments(line: str) -> None:
    assert chip_tests_in(line) == []


def test_at_most_ten_lines_elsewhere_test_for_a_chip_or_a_vendor() -> None:
    """A line that compares two targets, or only binds a name for Python, tests for no particular one."""
    allowed = [ROOT / "src" / folder for folder in ("target", "tile/arch", "codegen", "sim")]
    particular = re.compile(
        "|".join(
            [
                r"\bis_(?:amd|nvidia|hip|cuda)\(",
                r"(?:[=!]=|case) (?:Chip|Vendor)::",
                r'"(?:gfx|sm_)\w*"',
                r'(?:[=!]= |starts_with\()"(?:hip|cuda)',
                r"[=!]= &(?:cublas|hipblas)",
            ]
        )
    )
    found = [
        f"{path.relative_to(ROOT)}:{number}"
        for folder in ("src", "c", "cli", "python/src")
        for path in (ROOT / folder).rglob("*.[ch]pp")
        if not any(map(path.is_relative_to, allowed))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if particular.search(line.partition("//")[0])
    ]
    assert 0 < len(found) <= 10, found


@pytest.mark.parametrize("folder", PORTABLE)
def test_portable_code_tests_for_no_chip_or_vendor(folder: str) -> None:
    paths = [
        path for path in (ROOT / folder).rglob("*") if path.is_file() and not path.is_relative_to(ONE_FAMILY)
    ]
    assert paths
    found = [f"{path.relative_to(ROOT)}:{line}" for path in paths for line in chip_tests_in(path.read_text())]
    assert found == [], "ask for a `Feature` or a field of the `Target` instead"
