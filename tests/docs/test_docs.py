"""Check the manual's links, repository paths, flags and generated CLI reference."""

import re
import runpy
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
INDEX_PAGE = ROOT / "docs/index.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def get_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    tokens = parse_page(page)
    titles = (tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def iter_relative_links(page):
    """Yield the target path and the anchor of each relative link and image in `page`."""
    for token in (child for block in parse_page(page) for child in block.children or ()):
        if (link := token.attrGet("href") or token.attrGet("src")) and "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_relative_links_resolve():
    broken_links = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in iter_relative_links(page)
        if not target.exists() or (anchor and anchor not in get_anchors(target))
    ]
    assert not broken_links


def test_index_links_to_every_page():
    linked_pages = {target for target, _ in iter_relative_links(INDEX_PAGE)}
    assert {page.resolve() for page in PAGES[1:] if page != INDEX_PAGE} <= linked_pages


def test_repository_paths_exist():
    pattern = r"(?<![\w/.-])(?:benchmarks|deploy|helm|kernels|proto|scripts|services|tests)/[\w/.-]*\w"
    missing_paths = [
        (page.name, path)
        for page in PAGES
        for path in re.findall(pattern, re.sub(r"\]\([^)]*\)", "]", page.read_text()))
        if not (ROOT / path).exists()
    ]
    assert not missing_paths


def test_example_commands_use_existing_flags():
    known_flags = set(re.findall(r"--[a-z][a-z-]*", (ROOT / "docs/reference/cli.md").read_text()))
    used_flags = {
        flag
        for page in PAGES
        for command in re.findall(r"^kvferry .*", page.read_text().replace("\\\n", " "), re.MULTILINE)
        for flag in re.findall(r"--[a-z][a-z-]*", command)
    }
    assert used_flags
    assert used_flags <= known_flags


def test_cli_reference_is_up_to_date():
    generator = runpy.run_path(str(ROOT / "scripts/generate_cli_reference.py"))
    assert generator["OUTPUT_PATH"].read_text() == generator["render_reference"](), (
        "Run `python scripts/generate_cli_reference.py`."
    )
