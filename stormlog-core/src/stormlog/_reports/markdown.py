"""A comparison as a pull request's comment, in which the user's text stays text.

Only a code span is safe: outside one, GitHub makes mentions, links and emoji even of escaped text.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from stormlog._analysis.diff.comparison import Diff
from stormlog._base.text import printable
from stormlog._reports import diff as wording

# A word or a figure to which no renderer gives a meaning.
_PLAIN = re.compile(r"\(?(?:[A-Za-z][A-Za-z'-]*|[+-]?\d[\d,.]*%?)\)?[,.:;]?", re.ASCII)
# GitHub refuses a comment of more than 65,536 characters.
_LONGEST_TEXT = 400


def markdown(diff: Diff) -> str:
    return "\n\n".join(filter(None, _blocks(diff)))


def _blocks(diff: Diff) -> Iterator[str]:
    yield f"### Stormlog: {_prose(wording.headline(diff))}"
    if verdict := wording.verdict(diff):
        yield f"**{verdict[0]}** {_prose(verdict[1])}"
    yield _list(
        f"**{label}** {_code(side.path)}: {_prose(wording.course(side))}"
        + (f", {_code(side.command)}" if side.command else "")
        for label, side in (("Before", diff.before), ("After", diff.after))
    )
    for title, sentences in (("Not comparable", diff.reasons), ("Notes", diff.notes)):
        if sentences:
            yield from (f"#### {title}", _list(map(_prose, sentences)))
    for title, findings, more in wording.finding_groups(diff):
        items = []
        for finding in findings:
            lines = [f"**{wording.badge(finding)}** {_prose(finding.title)}"]
            for label, value in wording.details(finding, with_advice=finding in diff.findings.new):
                lines.append(f"  - {label}: {_prose(value) if label == 'fix' else _code(value)}")
            items.append("\n".join(lines))
        yield from (f"#### {title}", _list(items), _prose(more))
    for table in wording.tables(diff):
        name = _code if table.is_users else _prose
        rows = [
            [header.lstrip(">") for header in table.headers],
            ["--:" if header.startswith(">") else "---" for header in table.headers],
            *([name(row[0]), *map(_prose, row[1:])] for row in table.rows),
        ]
        yield "\n".join(map(_row, rows))
        yield _prose(table.footnote)


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _row(cells: list[str]) -> str:
    # A bar ends a cell even within a code span.
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def _code(text: str) -> str:
    text = _short(text) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * (len(fence) > 1)
    return f"{fence}{padding}{text}{padding}{fence}"


def _prose(text: str) -> str:
    """A sentence that may quote the user. Whatever is not a plain word becomes code."""
    runs = groupby(_short(text).split(), key=lambda word: bool(_PLAIN.fullmatch(word)))
    return " ".join(" ".join(run) if is_plain else _quoted(" ".join(run)) for is_plain, run in runs)


def _quoted(words: str) -> str:
    # The sentence's own punctuation stays outside.
    return _code(words[:-1]) + words[-1] if words[1:] and words[-1] in ",.:;" else _code(words)
