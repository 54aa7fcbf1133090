"""The links in the README and the manual lead somewhere, and the source paths in them exist."""

import re

import pytest

from tests.support.commands import ROOT

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
SOURCE_FOLDERS = "launcher|server|tests|benchmarks|examples|profiles|docs|\\.ci|\\.github"
SOURCE_PATH = re.compile(rf"(?<![\w/.-])(?:{SOURCE_FOLDERS})/[\w./*-]*[\w*]")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    """Return a page without its code blocks, whose comments would look like headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Return the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links_of(page):
    prose = re.sub(r"`[^`]*`", "", prose_of(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@every_page
def test_every_relative_link_resolves(page):
    assert [link for link in relative_links_of(page) if not resolves(page, link)] == []


@every_page
def test_every_source_path_exists(page):
    paths = SOURCE_PATH.findall(page.read_text())
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in relative_links_of(ROOT / "README.md")}
    assert MANUAL
    assert [page.name for page in MANUAL if page not in linked] == []
