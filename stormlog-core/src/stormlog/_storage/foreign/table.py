"""The rows and numbers of a table, also after a spreadsheet has saved it in its own locale."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator

DELIMITERS = ",;\t"
MOST_TITLE_LINES = 10
# So many are enough to show the decimal mark.
ROWS_FOR_MARK = 1000

_GROUPED = r"[1-9]\d{{0,2}}(?P<group>[{} \xa0\u202f'’])\d{{3}}(?:(?P=group)\d{{3}})*"  # noqa: RUF001
# For each decimal mark, a number that may have groups of thousands, and then its unit.
_NUMBERS = {
    mark: re.compile(
        rf"(?P<whole>-?(?:{_GROUPED.format(other)}|\d+))(?:[{mark}](?P<fraction>\d+))?"
        r"(?P<rest>(?:[eE][+-]?\d+)?(?: ?[A-Za-z%]{1,3})?)"
    )
    for mark, other in (".,", ",.")
}
_LONGEST_NUMBER = 60
_REMARK = re.compile(r"#|```|sep=|(?:(?:grand )?totals?|sum|average|mean)\W?$", re.IGNORECASE)

Row = list[str]


class AmbiguousNumberError(ValueError):
    """Nothing in the table shows whether a mark is a decimal one."""


def rows_of(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """A row for each line, so that a stray quote spoils only its own."""
    for line in lines:
        cells = line.split(delimiter)
        if '"' in line and len(line) <= csv.field_size_limit():
            cells = next(
                csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True)
            )
        yield [cell.strip() for cell in cells]


def is_filler(row: Row) -> bool:
    """Whether it is blank, a comment, a code fence or a spreadsheet's totals."""
    first = next(filter(None, map(str.strip, row)), None)
    return first is None or bool(_REMARK.match(first))


def decimal_mark(rows: Iterable[Row], delimiter: str) -> str | None:
    """By the numbers that can be read in one way only. None if nothing shows it."""
    cells = (cell.strip() for row in rows for cell in row)
    marked = (c for c in cells if len(c) <= _LONGEST_NUMBER and ("." in c or "," in c))
    readings = ([m for m, number in _NUMBERS.items() if number.fullmatch(c)] for c in marked)
    votes = Counter(marks[0] for marks in readings if len(marks) == 1)
    return max(votes, key=votes.__getitem__, default="." if delimiter == "," else None)


def plain_number(cell: str, mark: str | None) -> str:
    """With a decimal point and no groups of thousands. Any other text is left as it is."""
    if cell.isdecimal() or len(cell) > _LONGEST_NUMBER:
        return cell
    if mark is None:
        readings = {plain_number(cell, each) for each in _NUMBERS}
        if all(number.fullmatch(cell) for number in _NUMBERS.values()) and len(readings) > 1:
            raise AmbiguousNumberError(
                f"{cell!r} may have a decimal mark or one between thousands."
                " Save the table without separators of thousands, or with commas between its cells"
            )
        return next(iter(readings - {cell}), cell)
    if not (found := _NUMBERS[mark].fullmatch(cell)):
        return cell
    whole = found["whole"].replace(found["group"] or " ", "")
    return f"{whole}{'.' if found['fraction'] else ''}{found['fraction'] or ''}{found['rest']}"
