"""Every relative link in the README, CONTRIBUTING.md and the manual leads to a file, and to a heading in it."""

import re

import pytest

from tests.support.paths import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def relative_links(page):
    text = without_code_blocks(page)
    targets = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r"^\[[^\]]+\]: (\S+)", text, re.MULTILINE)
    return [target for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them: a heading in lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    return target.is_relative_to(ROOT) and target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


@pytest.mark.parametrize("link", ["missing.md", "cli.md#missing", "#missing", "../.."])
def test_a_broken_link_is_noticed(link):
    assert not resolves(ROOT / "docs" / "cli.md", link)


def test_the_readme_links_to_every_page():
    links = relative_links(ROOT / "README.md")
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in links] == ["README.md"]
