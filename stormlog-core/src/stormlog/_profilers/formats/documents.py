"""Turn a file's text into data, whether it is JSON, JSON Lines or CSV."""

import ast
import csv
import io
import itertools
import json
import math
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from stormlog._base.errors import StormlogError
from stormlog._profilers.formats.events import FIELDS, TEXTS
from stormlog._profilers.formats.files import FORMULA_STARTS
from stormlog._profilers.formats.recognition import column_name, header_line, uncommented
from stormlog._storage.foreign.input import Input, decoded
from stormlog._storage.foreign.parsing import parse_json
from stormlog._storage.foreign.table import (
    DELIMITERS,
    ROWS_FOR_MARK,
    decimal_mark,
    is_filler,
    plain_number,
    rows_of,
)

_TEXT_COLUMNS = {*TEXTS, "job_id", "context", "message", "type", "name", "operation", "backend"}
_LARGEST_BYTES = 2**31
# As a spreadsheet saves a number that is too long for its cell.
_ROUNDED = re.compile(r"\d(?:\.\d{1,5})?E\+\d+")


def read_document(path: Path, warnings: list[str]) -> Any:
    with ExitStack() as stack:
        return parse_document(Input(path, stack), warnings)


def parse_document(source: Input, warnings: list[str]) -> Any:
    """The file's data, with a list for lines or rows. Raises ValueError, naming the file."""
    try:
        text = uncommented(decoded(source._whole(_LARGEST_BYTES, "a file of Stormlog 0.4")))
        if not text.strip():
            raise ValueError("it is empty")
        if text.lstrip().startswith(("{", "[")):
            return _json(text, source, warnings)
        return _rows(text)
    except StormlogError as error:
        raise ValueError(str(error)) from None
    except (ValueError, RecursionError, csv.Error) as error:
        raise ValueError(f"Cannot read {source.name}: {error}.") from None


def _json(text: str, source: Input, warnings: list[str]) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and source.path.suffix != ".jsonl":
            raise ValueError(f"its JSON is cut short or damaged at line {error.lineno}") from None
    records, lines = [], text.rstrip().split("\n")
    for number, line in enumerate(lines, 1):
        try:
            records += [parse_json(line)] if line.strip() else []
        except json.JSONDecodeError:
            if number < len(lines):
                raise ValueError(f"line {number} is damaged, or is not JSON") from None
            warnings.append(f"the last line of {source.path.name} is cut short")
    return records


def _rows(text: str) -> list[dict[str, Any]]:
    if (titles := header_line(text)) is None:
        raise ValueError(
            "it is neither JSON, nor CSV with columns for a timestamp and for memory."
            f" It starts with {text.lstrip()[:30]!r}"
        )
    table = text.split("\n", titles)[-1]
    delimiter = max(DELIMITERS, key=table.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(table), delimiter=delimiter, skipinitialspace=True, strict=True)
    filled = itertools.filterfalse(is_filler, reader)
    lines = table.split("\n", ROWS_FOR_MARK)[:ROWS_FOR_MARK]
    mark = decimal_mark(rows_of(lines, delimiter), delimiter)
    rows = []
    try:
        header = list(map(column_name, next(reader)))
        # A versioned event has no room for a column that was added in a spreadsheet.
        known = FIELDS if "schema_version" in header else header
        for row in filled:
            if len(row) != len(header):
                raise ValueError(f"it has {len(row)} fields of {len(header)}, so may be cut short")
            cells = zip(header, row, strict=True)
            rows.append({name: _value(name, cell, mark) for name, cell in cells if name in known})
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {titles + reader.line_num}: {error}") from None
    return rows


def _value(column: str, cell: str, mark: str | None) -> Any:
    if column == "metadata":
        for parse in (parse_json, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return parse(cell.strip() or "{}")
        raise ValueError("its metadata is cut short, or is not a dict of plain values")
    if column == "event_type":
        return cell.strip().lower()
    if column not in _TEXT_COLUMNS:
        plain = plain_number(cell.strip(), mark)
        if column.startswith("timestamp") and _ROUNDED.fullmatch(plain):
            raise ValueError(
                f"a spreadsheet has rounded its {column} to {plain}. Use the file that 0.4 wrote"
            )
        with suppress(ValueError):
            return int(plain)
        with suppress(ValueError):
            # pandas and spreadsheets save a column of counters as floats, if it has gaps.
            number = float(plain)
            return int(number) if math.isfinite(number) and number.is_integer() else number
    guarded = cell.startswith("'") and cell.lstrip("'").startswith(FORMULA_STARTS)
    return cell[guarded:] if cell.strip() else None
