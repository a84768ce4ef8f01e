"""The manual's links lead somewhere, and the guide to operators quotes code that is built."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def without_samples(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_samples(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links_of(page):
    prose = re.sub(r"`[^`\n]*`", "", without_samples(page))
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    return broken


def test_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# 1. Split-K\n[a](#1-split-k) [b](page.md#stream-k) [c](other.md) `f[0](x)`\n")
    assert broken_links_of(page) == ["page.md#stream-k", "other.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert broken_links_of(page) == []


def test_the_guide_to_operators_quotes_its_sources():
    sources = "".join(
        (ROOT / path).read_text()
        for path in (
            "examples/own_operator.cpp",
            "src/kernels/rope/rope.cpp",
            "src/kernels/embedding/embedding.cpp",
        )
    )
    samples = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/adding-an-operator.md").read_text(), re.DOTALL)
    assert samples
    assert [sample for sample in samples if sample not in sources] == []
