"""Parse a segment of samples into rows of time, series and value."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from stormlog._model.format import LONGEST_S, SAMPLES_HEADER
from stormlog._storage.foreign import table
from stormlog._storage.foreign.input import decoded

Floats = NDArray[np.float64]

# A value past this is damage, and sums of such would overflow.
_LARGEST_VALUE = 1e30
_COLUMNS = SAMPLES_HEADER.strip().split(",")
# Whole numbers are parsed twice as fast. But an older NumPy cuts a fraction off, and only warns.
_REFUSES_FRACTIONS = np.lib.NumpyVersion(np.__version__) >= "2.3.0"
_ROW_TYPES = ("f8,i8,i8", "f8,i8,f8") if _REFUSES_FRACTIONS else ("f8,f8,f8",)


def parse_samples(content: bytes, unbounded: Sequence[float] = ()) -> tuple[Floats, int]:
    """The whole rows, and how many others there are. Raises ValueError if it is another table.

    The `unbounded` series may have any finite value.
    """
    header = SAMPLES_HEADER.encode()
    if header.startswith(content):
        return np.empty((0, 3)), int(content not in (b"", header))
    whole, _, torn = content.rpartition(b"\n")
    rows = _as_written(whole[len(header) :]) if content.startswith(header) else None
    if rows is None:
        text, _, rest = decoded(content).rpartition("\n")
        rows, torn = _as_resaved(text.split("\n")), rest.encode()
    within = np.abs(rows) < (LONGEST_S, _LARGEST_VALUE, _LARGEST_VALUE)
    if unbounded:
        within[:, 2] |= np.isin(rows[:, 1], unbounded) & np.isfinite(rows[:, 2])
    is_sound = within.all(axis=1)
    skipped = len(rows) - int(is_sound.sum())
    return rows[is_sound] if skipped else rows, skipped + bool(torn)


def by_series(rows: Floats) -> Iterator[tuple[float, Floats, Floats]]:
    """Each series' number, times and values."""
    order = np.argsort(rows[:, 1], kind="stable")
    numbers, starts = np.unique(rows[order, 1], return_index=True)
    for number, chosen in zip(numbers, np.split(order, starts[1:]), strict=False):
        yield number, rows[chosen, 0], rows[chosen, 2]


def _as_written(text: bytes) -> Floats | None:
    for types in _ROW_TYPES if text.strip() else ():
        with suppress(ValueError, OverflowError):
            rows = np.loadtxt(io.BytesIO(text), types, comments=None, delimiter=",", ndmin=1)
            return np.column_stack([rows[name] for name in ("f0", "f1", "f2")])
    return None


def _as_resaved(lines: list[str]) -> Floats:
    delimiter, start, names = _layout(lines)
    places = [names.index(name) for name in _COLUMNS]
    rows = [row for row in table.rows_of(lines[start:], delimiter) if not table.is_filler(row)]
    fitting = (len(row) > max(places) and not any(row[len(names) :]) for row in rows)
    cells = [
        [row[p] for p in places] if fits else [] for row, fits in zip(rows, fitting, strict=True)
    ]
    # Times are written with three decimals, so "12,345" has no thousands there.
    first_rows = cells[: table.ROWS_FOR_MARK]
    in_times = "," if any("," in row[0] for row in first_rows if row) else "."
    mark = table.decimal_mark(first_rows, delimiter) or in_times
    numbers = np.array([_numbers(row, mark) for row in cells]).reshape(-1, 3)
    if len(rows) > 1 and np.isnan(numbers).all():
        raise ValueError(
            f"no row has numbers for {', '.join(_COLUMNS)}: one is {delimiter.join(rows[1])!r:.60}"
        )
    return numbers


def _numbers(cells: table.Row, mark: str) -> tuple[float, float, float]:
    try:
        time_s, series, value = (float(table.plain_number(cell, mark)) for cell in cells)
    except ValueError:
        return math.nan, math.nan, math.nan
    return time_s, series, value


def _layout(lines: list[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the first line below the header, and the columns' names."""
    for delimiter in table.DELIMITERS:
        top = table.rows_of(lines[: table.MOST_TITLE_LINES], delimiter)
        for number, row in enumerate(top, 1):
            names = [name.lower().replace(" ", "_") for name in row]
            if set(names) >= set(_COLUMNS):
                return delimiter, number, names
    # A damaged header is one more damaged row.
    return ",", 0, _COLUMNS
