"""docs/api.md names all that is public, under the right header, and nothing that is gone."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PUBLIC = ROOT / "include/wavesmith"
HEADERS = sorted(str(path.relative_to(PUBLIC)) for path in PUBLIC.glob("*/*.hpp"))


def code_of(header):
    return re.sub(r"//.*", "", (PUBLIC / header).read_text())


def declared_in(code):
    """The types, aliases and functions at namespace level, which clang-format starts in the first column."""
    types = re.findall(r"^(?:class|struct|enum class) (\w+)[^;\n]*\{", code, re.MULTILINE)
    aliases = re.findall(r"^using (\w+) =", code, re.MULTILINE)
    functions = re.findall(r"^(?!using )[\w\[][^(=\n]* (\w+)\(", code, re.MULTILINE)
    return {*types, *aliases, *functions}


def documented():
    """The names in the second column of the tables, by header. A row with none goes on from the last."""
    names = {}
    current = None
    for header, cell in re.findall(
        r"^\| (?:`(\S+)` )?\|(.*?)\|", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    ):
        current = header or current
        names.setdefault(current, set()).update(re.findall(r"`(?:\w+::)?(\w+)`", cell))
    return names


def test_the_reader_finds_every_kind_of_declaration():
    assert declared_in(code_of("runtime/program.hpp")) == {"Grid", "LaunchOptions", "Argument", "Program"}
    assert declared_in(code_of("ir/type.hpp")) == {"AddressSpace", "Type", "vector_of", "pointer_to"}


def test_every_header_is_listed():
    assert sorted(documented()) == HEADERS


@pytest.mark.parametrize("header", HEADERS)
def test_its_names_agree_with_the_page(header):
    code, listed = code_of(header), documented().get(header, set())
    assert declared_in(code) - listed == set(), "add these to docs/api.md"
    assert listed - set(re.findall(r"\w+", code)) == set(), "take these out of docs/api.md"


def test_one_include_brings_in_every_header():
    reached, pending = set(), ["wavesmith.hpp"]
    while pending:
        found = set(re.findall(r'#include "wavesmith/(.+)"', code_of(pending.pop()))) - reached
        reached |= found
        pending += found
    assert sorted(reached) == HEADERS
