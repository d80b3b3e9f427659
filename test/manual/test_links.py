import re

import pytest

from support.manual import PAGES, ROOT, prose


def relative_links(page):
    """Returns the file and the anchor of each link that stays within the repository."""
    links = [link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in links]


def anchors(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in relative_links(ROOT / "README.md")}
    assert {page.resolve() for page in PAGES if page.name != "README.md"} <= linked
