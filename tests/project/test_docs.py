"""The docs' Python runs, their links lead somewhere, and the plugin reference is whole."""

import re
import subprocess
import sys
from collections import defaultdict
from urllib.parse import unquote

import pytest

import stormlog.plugin
import stormlog.testing
import stormlog.trainers
from stormlog._plugins import hookspecs
from support import ROOT

PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "stormlog-*/*.md", "examples/*/*.md")
    for path in ROOT.glob(pattern)
)
FENCE = re.compile(r"^```(.*)\n((?s:.*?))^```$", re.MULTILINE)


def prose(path):
    return FENCE.sub("", path.read_text())


def snippets(page):
    """A page's `python` blocks. A fragment that cannot run is fenced as `py`."""
    blocks = FENCE.findall((ROOT / page).read_text())
    return [code for language, code in blocks if language == "python"]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = unquote(link).partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)])
def test_the_snippets_run(page, tmp_path):
    """A page's snippets are one program. One that opens with `# name.py` belongs to that file."""
    files = defaultdict(str)
    for code in snippets(page):
        named = re.match(r"# (\w+\.py)\n", code)
        files[named[1] if named else "page.py"] += code
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    for name in ["page.py"] if "page.py" in files else files:
        process = subprocess.run(
            [sys.executable, name], cwd=tmp_path, capture_output=True, text=True, timeout=180
        )
        assert process.returncode == 0, process.stderr


def test_relative_links_resolve():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(ROOT / page)))
        if not re.match(r"\w+:", link)
    ]
    assert links
    assert [(page, link) for page, link in links if not resolves(link, ROOT / page)] == []


def test_the_plugin_page_names_every_hook_and_public_name():
    hooks = [name for name in vars(hookspecs) if name.startswith("stormlog_")]
    code = " ".join(re.findall(r"`([^`\n]+)`", prose(ROOT / "docs/plugins/reference.md")))
    names = {*hooks, *stormlog.plugin.__all__, *stormlog.testing.__all__}
    names.update(stormlog.trainers.__all__)
    assert names - set(re.findall(r"\w+", code)) == set()
