"""Results show as HTML and as text, with or without the extension."""

from html.parser import HTMLParser

import pytest
from IPython.core.formatters import DisplayFormatter

import stormlog
from stormlog.plugin import Estimate, Finding, Location, Part

HOSTILE = "<img src=x onerror=alert(1)>$a$\x1b[2J"
SHOWN = "<img src=x onerror=alert(1)>$a$\\x1b[2J"
LINE = Location(file="/work/train.py", line=7, source=HOSTILE)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def a_finding(tmp_path):
    finding = Finding(kind="leak", severity="high", title="A leak", holder=HOSTILE, location=LINE)
    return finding, ["HIGH", "A leak", "held by", f"train.py:7   {SHOWN}"]


def an_estimate(tmp_path):
    estimate = Estimate(
        peak_bytes=3 * 2**30,
        backend="a GPU",
        categories={"parameters": 2**30, "activations": 2**31},
        largest=[Part(name=f"part {n}", bytes=n * 2**20, location=LINE) for n in range(20)],
        notes=["A note."],
    )
    return estimate, ["3.0 GiB, for a GPU", "activations", "part 19", "and 8 ", "A note.", SHOWN]


def a_report(tmp_path):
    with stormlog.record(tmp_path / "run", disable="cuda"), stormlog.phase(HOSTILE):
        stormlog.step()
    return stormlog.analyze(tmp_path / "run"), ["completed", "host at the peak", "Phase", SHOWN]


@pytest.mark.parametrize("make", [a_finding, an_estimate, a_report])
def test_both_forms_tell_the_result_and_keep_text_as_text(make, tmp_path):
    result, expected = make(tmp_path)
    shown, _ = DisplayFormatter().format(result)
    page = Page(shown["text/html"])
    assert page.tags == {"div", "span", "table", "tr", "td"}
    for text in (page.text, shown["text/plain"]):
        assert [part for part in expected if part not in text] == []
        assert "\x1b" not in text


def test_a_list_of_findings_reads_as_they_do(tmp_path):
    shown, _ = DisplayFormatter().format([a_finding(tmp_path)[0]])
    assert shown["text/plain"].startswith("[HIGH      A leak\n")


def test_an_inventory_shows_without_the_extension(notebook):
    notebook.run("%unload_ext stormlog\nclass Box: pass\nbox = Box(); setattr(box, '<b>', Model())")
    shown = notebook.run("stormlog.inspect()").value
    page = Page(shown["text/html"])
    assert not {"b", "hidden"}.intersection(page.tags)
    assert "box.<hidden>.weights" in page.text
    assert "box.<hidden>.weights" in shown["text/plain"]
