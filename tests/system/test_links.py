"""Every link of the manual leads somewhere, every page is in its index, and the source names only pages that exist."""

import re

import pytest

from harness.machine import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    """Pairs of a file and a heading's anchor, which may be empty."""
    targets = re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(PAGES[0])} == set()


def test_the_source_names_only_pages_that_exist():
    folders = [ROOT / name for name in ("common", "worker", "schemas", "deploy", "tests")]
    named = set(run("grep", "-rhoIE", "--exclude-dir=fixtures", r"\bdocs/[a-z0-9/-]+\.md", *folders).split())
    assert named and [name for name in named if not (ROOT / name).exists()] == []
