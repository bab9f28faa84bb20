"""Checks the manual's links, and that it lists every page and failure code."""
import re

from support.process import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*/*.md")]


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_existing_target():
    broken_links = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                broken_links.append(f"{page.name}: {file}#{anchor}")
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_every_failure_code_is_documented():
    codes = re.findall(r'k\w+ = "(\w+)"', (ROOT / "control/failure.hpp").read_text())
    page = (ROOT / "docs/reference/commands.md").read_text()
    assert codes and [code for code in codes if f"`{code}`" not in page] == []
